//! vLLM's route that takes and gives token ids, `POST /inference/v1/generate`.

use std::borrow::Cow;

use baton_request::{
    Alternatives, Answer, ApiError, ChoiceUpdate, ExpertsWanted, GenerationSettings, OutputsWanted, Prompt, Request,
    SamplingOptions, TextWanted, VersionSpan, require,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::caller::Caller;
use crate::json::{JsonDocument, LazyList, refuse_fields};
use crate::openai::choices::{ChoiceDialect, ChoiceEnding, ReplyTotals};
use crate::openai::constraints::Constraints;
use crate::openai::logprobs::{PromptLogprobs, TokenLogprobs, TokenNames};
use crate::openai::options::{Envelope, ReplyOptions, ScoringFields, read_settings};
use crate::routed_experts::{EncodedExperts, ExpertFields};

#[derive(Deserialize, JsonSchema)]
pub struct TokensFields {
    token_ids: Vec<u32>,
    /// Without `max_tokens`, a choice may fill the context.
    #[schemars(with = "Option<VllmSampling>")]
    sampling_params: Option<Box<RawValue>>,
    /// `text` adds the decoded text.
    output_mode: Option<OutputMode>,
    /// Under a constraint, only true: it applies from the first token.
    reasoning_ended: Option<bool>,
    #[schemars(skip)]
    return_routed_experts: Option<bool>,
}

#[derive(JsonSchema)]
#[schemars(rename = "SamplingParams")]
#[expect(dead_code, reason = "describes the groups of fields that are read one by one")]
struct VllmSampling {
    #[schemars(flatten)]
    sampling: SamplingOptions,
    #[schemars(flatten)]
    logprobs: LogprobsField,
    #[schemars(flatten)]
    scoring: ScoringFields,
    #[schemars(flatten)]
    constraints: Constraints,
    #[schemars(flatten)]
    experts: ExpertFields,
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

refuse_fields!(UnsupportedParts: content_parts, features);

/// A whole reply, or one event of a stream, whose `token_ids` are only the new ones.
#[derive(Serialize, JsonSchema)]
pub struct TokensReply<'a> {
    request_id: &'a str,
    model: &'a str,
    /// The name of the model's version.
    system_fingerprint: &'a str,
    created: u64,
    output_mode: OutputMode,
    choices: LazyList<'a, TokensChoice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
    prompt_logprobs: Option<PromptLogprobs<'a>>,
    #[serde(flatten)]
    totals: ReplyTotals,
}

#[derive(Serialize, JsonSchema)]
pub struct TokensChoice<'a> {
    index: usize,
    token_ids: &'a [u32],
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<Cow<'a, str>>,
    logprobs: Option<TokenLogprobs<'a>>,
    /// Once the choice has ended: base64 of a `.npy` file, of positions by layers by top-k.
    #[serde(skip_serializing_if = "Option::is_none")]
    routed_experts: Option<EncodedExperts<'a>>,
    /// Once the choice has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    weight_versions: Option<&'a [VersionSpan]>,
    #[serde(flatten)]
    ending: ChoiceEnding<'a>,
}

pub struct VllmGenerate {
    options: ReplyOptions,
    mode: OutputMode,
}

fn read_sampling_params(body: JsonDocument, value: &RawValue) -> Result<(GenerationSettings, OutputsWanted), ApiError> {
    let document = body.nested("sampling_params", value)?;
    let read = || -> Result<_, ApiError> {
        let (settings, mut outputs) = read_settings(document, document.read::<LogprobsField>()?.logprobs)?;
        document.read::<ExpertFields>()?.apply(&mut outputs, ExpertsWanted::IfEnabled)?;
        Ok((settings, outputs))
    };
    read().map_err(|error| error.respell(spell))
}

fn spell(field: &str) -> String {
    match field {
        "prompt" | "images" => "token_ids".to_owned(),
        "routed_experts_start_len" => "sampling_params.routed_experts_prompt_start".to_owned(),
        "model" | "output_mode" | "worker" => field.to_owned(),
        field => format!("sampling_params.{field}"),
    }
}

impl ChoiceDialect for VllmGenerate {
    type Choice<'a> = TokensChoice<'a>;
    type Reply<'a> = TokensReply<'a>;

    fn parse(document: JsonDocument, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let fields: TokensFields = document.read()?;
        document.read::<UnsupportedParts>()?;
        require!(fields.return_routed_experts.is_none(), "return_routed_experts", "belongs in `sampling_params`");
        let (settings, mut outputs) = match fields.sampling_params {
            Some(value) => read_sampling_params(document, &value)?,
            None => (
                GenerationSettings::default(),
                OutputsWanted { routed_experts: ExpertsWanted::IfEnabled, ..OutputsWanted::default() },
            ),
        };
        let waits = fields.reasoning_ended == Some(false) && settings.grammar.is_some();
        require!(!waits, "reasoning_ended", "a constraint can follow reasoning only in a chat");
        let mode = fields.output_mode.unwrap_or_default();
        if mode == OutputMode::Text {
            outputs.text = TextWanted::Required("output_mode");
        }
        let prompts = vec![Prompt::Tokens(fields.token_ids)];
        let (request, options) = document.read::<Envelope>()?.into_request(caller, "", prompts, settings, outputs)?;
        Ok((request, Self { options, mode }))
    }

    fn spell(&self, field: &str) -> String {
        spell(field)
    }

    fn options(&self) -> &ReplyOptions {
        &self.options
    }

    fn choice<'a>(
        &self,
        answer: &'a Answer,
        update @ ChoiceUpdate { choice: index, .. }: ChoiceUpdate,
    ) -> TokensChoice<'a> {
        let prompt = &answer.prompts[0];
        let choice = &prompt.choices[index];
        let with_text = self.mode == OutputMode::Text;
        let names = TokenNames(if with_text { answer.model.tokenizer.as_ref() } else { None });
        TokensChoice {
            index,
            token_ids: &choice.produced.ids,
            text: with_text.then(|| choice.produced.text()),
            logprobs: TokenLogprobs::of(prompt, &choice.produced, names),
            routed_experts: EncodedExperts::for_vllm(answer, update),
            weight_versions: choice.finish.is_some().then_some(&choice.spans),
            ending: ChoiceEnding::of(choice),
        }
    }

    fn reply<'a>(
        &'a self,
        answer: &'a Answer,
        choices: LazyList<'a, TokensChoice<'a>>,
        totals: ReplyTotals,
    ) -> Self::Reply<'a> {
        let prompt = &answer.prompts[0];
        let is_first = !prompt.is_announced();
        TokensReply {
            request_id: &self.options.id,
            model: &answer.model.name,
            system_fingerprint: &answer.version,
            created: self.options.created,
            output_mode: self.mode,
            choices,
            prompt_token_ids: (is_first && self.options.prompt_token_ids).then_some(&prompt.token_ids),
            prompt_logprobs: if is_first { PromptLogprobs::of(prompt, answer.model.tokenizer.as_ref()) } else { None },
            totals,
        }
    }
}
