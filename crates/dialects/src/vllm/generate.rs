//! `POST /inference/v1/generate`: tokens in, tokens out.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::answer::{Answer, Update};
use crate::front::{ApiError, require};
use crate::http::choices::{ChoiceDialect, Ending, Totals};
use crate::http::constraints::Constraints;
use crate::http::json::{Document, refuse_fields};
use crate::http::lazy::Lazy;
use crate::http::logprobs::{PromptLogprobs, TokenLogprobs, TokenNames};
use crate::http::options::{Envelope, ReplyOptions, Scoring, read_settings};
use crate::request::{Alternatives, Caller, Prompt, Report, Request, Sampling, Settings, Text};

#[derive(Deserialize, JsonSchema)]
pub struct TokensFields {
    token_ids: Vec<u32>,
    /// Without `max_tokens`, a choice may fill the context.
    #[schemars(with = "Option<SamplingParams>")]
    sampling_params: Option<Box<RawValue>>,
    /// `text` adds the decoded text.
    output_mode: Option<OutputMode>,
    /// Under a constraint, only true: it applies from the first token.
    reasoning_ended: Option<bool>,
}

#[derive(JsonSchema)]
#[expect(dead_code, reason = "describes the groups of fields that are read one by one")]
struct SamplingParams {
    #[schemars(flatten)]
    sampling: Sampling,
    #[schemars(flatten)]
    logprobs: LogprobsField,
    #[schemars(flatten)]
    scoring: Scoring,
    #[schemars(flatten)]
    constraints: Constraints,
}

#[derive(Deserialize, JsonSchema)]
struct LogprobsField {
    /// Score each token, with this many alternatives.
    logprobs: Option<Alternatives>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum OutputMode {
    #[default]
    Tokens,
    Text,
}

refuse_fields!(UnsupportedInputs: content_parts, features);

/// A whole reply, or one event of a stream, whose `token_ids` are only the new ones.
#[derive(Serialize, JsonSchema)]
pub struct TokensReply<'a> {
    request_id: &'a str,
    model: &'a str,
    created: u64,
    output_mode: OutputMode,
    choices: Lazy<'a, TokensChoice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
    prompt_logprobs: Option<PromptLogprobs<'a>>,
    #[serde(flatten)]
    totals: Totals,
}

#[derive(Serialize, JsonSchema)]
pub struct TokensChoice<'a> {
    index: usize,
    token_ids: &'a [u32],
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<&'a str>,
    logprobs: Option<TokenLogprobs<'a>>,
    #[serde(flatten)]
    ending: Ending<'a>,
}

pub struct Tokens {
    options: ReplyOptions,
    mode: OutputMode,
}

fn read_sampling_params(body: Document, value: &RawValue) -> Result<(Settings, Report), ApiError> {
    let document = body.nested("sampling_params", value)?;
    let read = || read_settings(document, document.read::<LogprobsField>()?.logprobs);
    read().map_err(|error| error.respell(spell))
}

fn spell(field: &str) -> String {
    match field {
        "prompt" | "images" => "token_ids".to_owned(),
        "model" | "output_mode" | "worker" => field.to_owned(),
        field => format!("sampling_params.{field}"),
    }
}

impl ChoiceDialect for Tokens {
    type Choice<'a> = TokensChoice<'a>;
    type Reply<'a> = TokensReply<'a>;

    fn parse(document: Document, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let fields: TokensFields = document.read()?;
        document.read::<UnsupportedInputs>()?;
        let (settings, mut report) =
            fields.sampling_params.map(|value| read_sampling_params(document, &value)).transpose()?.unwrap_or_default();
        let waits = fields.reasoning_ended == Some(false) && settings.grammar.is_some();
        require!(!waits, "reasoning_ended", "a constraint can follow reasoning only in a chat");
        let mode = fields.output_mode.unwrap_or_default();
        if mode == OutputMode::Text {
            report.text = Text::Required("output_mode");
        }
        let prompts = vec![Prompt::Tokens(fields.token_ids)];
        let (request, options) = document.read::<Envelope>()?.into_request(caller, "", prompts, settings, report)?;
        Ok((request, Self { options, mode }))
    }

    fn spell(&self, field: &str) -> String {
        spell(field)
    }

    fn options(&self) -> &ReplyOptions {
        &self.options
    }

    fn choice<'a>(&self, answer: &'a Answer, Update { choice: index, .. }: Update, _: &mut usize) -> TokensChoice<'a> {
        let part = &answer.parts[0];
        let choice = &part.choices[index];
        let with_text = self.mode == OutputMode::Text;
        TokensChoice {
            index,
            token_ids: &choice.produced.ids,
            text: with_text.then_some(&choice.produced.text),
            logprobs: TokenLogprobs::of(part, &choice.produced, TokenNames(answer.tokenizer().filter(|_| with_text))),
            ending: Ending::of(choice),
        }
    }

    fn reply<'a>(&'a self, answer: &'a Answer, choices: Lazy<'a, TokensChoice<'a>>, totals: Totals) -> Self::Reply<'a> {
        let part = &answer.parts[0];
        let is_first = part.choices.iter().all(|choice| !choice.announced);
        TokensReply {
            request_id: &self.options.id,
            model: answer.model.name(),
            created: self.options.created,
            output_mode: self.mode,
            choices,
            prompt_token_ids: (is_first && self.options.prompt_token_ids).then_some(&part.prompt_ids),
            prompt_logprobs: is_first.then(|| PromptLogprobs::of(part, answer.tokenizer())).flatten(),
            totals,
        }
    }
}
