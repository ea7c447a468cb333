//! `POST /v1/completions`.

use std::borrow::Cow;

use baton_text::Tokenizer;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::answer::{Answer, Part, Update};
use crate::front::ApiError;
use crate::http::choices::{ChoiceDialect, Ending, Totals};
use crate::http::json::{Document, Prompts, Refused};
use crate::http::lazy::Lazy;
use crate::http::logprobs::{CompletionLogprobs, PromptLogprobs, TokenNames};
use crate::http::options::{Envelope, ReplyOptions, read_settings};
use crate::request::{Alternatives, Caller, Request, Text};

#[derive(Deserialize, JsonSchema)]
pub struct CompletionFields {
    prompt: Prompts,
    /// Put the prompt before the text, and with `logprobs` score it too.
    echo: Option<bool>,
    /// Score each token, with this many alternatives.
    logprobs: Option<Alternatives>,
    /// Null is all that the context has room for.
    #[serde(default = "default_max_tokens")]
    max_tokens: Option<u32>,
    /// Takes the place of `max_tokens`.
    max_completion_tokens: Option<u32>,
    #[serde(default, rename = "suffix")]
    #[schemars(skip)]
    _suffix: Refused,
}

fn default_max_tokens() -> Option<u32> {
    Some(16)
}

/// A whole reply, or one event of a stream.
#[derive(Serialize, JsonSchema)]
pub struct CompletionReply<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: Lazy<'a, CompletionChoice<'a>>,
    #[serde(flatten)]
    totals: Totals,
}

#[derive(Serialize, JsonSchema)]
pub struct CompletionChoice<'a> {
    /// The prompt's number times `n`, plus the choice's.
    index: usize,
    text: Cow<'a, str>,
    logprobs: Option<CompletionLogprobs<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs<'a>>,
    #[serde(flatten)]
    ending: Ending<'a>,
}

pub struct Completions {
    options: ReplyOptions,
    echo: bool,
    /// Asked for by name, as opposed to implied by `echo`.
    prompt_logprobs: bool,
}

fn prompt_text(answer: &Answer, part: &Part) -> String {
    let decoded = || answer.tokenizer().map(|tokenizer| tokenizer.decode(&part.prompt_ids, false));
    part.prompt_text.clone().or_else(decoded).unwrap_or_default()
}

/// Where each token starts in the choice's text, in characters. `next` is where the first does, and moves past the last.
fn text_offsets(
    tokenizer: Option<&Tokenizer>,
    part: &Part,
    echoed: Option<&str>,
    generated: &[u32],
    next: &mut usize,
) -> Vec<usize> {
    // A character that is spread over several tokens belongs to the first.
    let length = |id| tokenizer.map_or(0, |it| it.token_bytes(id).iter().filter(|&&byte| byte & 0xC0 != 0x80).count());
    let mut offsets = Vec::new();
    if let Some(text) = echoed {
        *next = text.chars().count();
        // Counted from the end: a start token, and SentencePiece's first space, are not in the text.
        let mut start = *next;
        offsets.extend(part.prompt_ids.iter().rev().map(|&id| {
            start = start.saturating_sub(length(id));
            start
        }));
        offsets.reverse();
    }
    for &id in generated {
        offsets.push(*next);
        if !(part.skips_special_tokens && tokenizer.is_some_and(|tokenizer| tokenizer.is_special(id))) {
            *next += length(id);
        }
    }
    offsets
}

impl ChoiceDialect for Completions {
    type Choice<'a> = CompletionChoice<'a>;
    type Reply<'a> = CompletionReply<'a>;

    fn parse(document: Document, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let fields: CompletionFields = document.read()?;
        let (mut settings, mut report) = read_settings(document, fields.logprobs)?;
        settings.sampling.max_tokens = fields.max_completion_tokens.or(settings.sampling.max_tokens);
        settings.sampling.default_max_tokens = fields.max_tokens;

        let (echo, prompt_logprobs) = (fields.echo == Some(true), report.prompt_logprobs.is_some());
        report.text = Text::IfPossible;
        report.prompt = echo;
        if echo && !prompt_logprobs {
            report.prompt_logprobs = report.logprobs.clone();
        }
        let prompts = fields.prompt.0.into_vec();
        let (request, options) =
            document.read::<Envelope>()?.into_request(caller, "cmpl-", prompts, settings, report)?;
        Ok((request, Self { options, echo, prompt_logprobs }))
    }

    fn spell(&self, field: &str) -> String {
        field.to_owned()
    }

    fn options(&self) -> &ReplyOptions {
        &self.options
    }

    fn choice<'a>(&self, answer: &'a Answer, update: Update, offset: &mut usize) -> CompletionChoice<'a> {
        let part = &answer.parts[update.part];
        let choice = &part.choices[update.choice];
        let (produced, is_first, tokenizer) = (&choice.produced, !choice.announced, answer.tokenizer());
        let echoed = (self.echo && is_first).then(|| prompt_text(answer, part));
        let names = TokenNames(tokenizer.filter(|_| !self.options.tokens_as_ids));
        let offsets = || text_offsets(tokenizer, part, echoed.as_deref(), &produced.ids, offset);
        let logprobs = CompletionLogprobs::of(part, produced, echoed.is_some(), names, offsets);
        CompletionChoice {
            index: part.first_index + update.choice,
            text: echoed.map_or(produced.text.as_str().into(), |prompt| (prompt + &produced.text).into()),
            logprobs,
            token_ids: (self.options.token_ids || tokenizer.is_none()).then_some(&produced.ids),
            prompt_token_ids: (is_first && self.options.prompt_token_ids).then_some(&part.prompt_ids),
            prompt_logprobs: (is_first && self.prompt_logprobs).then(|| PromptLogprobs::of(part, tokenizer)).flatten(),
            ending: Ending::of(choice),
        }
    }

    fn reply<'a>(
        &'a self,
        answer: &'a Answer,
        choices: Lazy<'a, CompletionChoice<'a>>,
        totals: Totals,
    ) -> Self::Reply<'a> {
        CompletionReply {
            id: &self.options.id,
            object: "text_completion",
            created: self.options.created,
            model: answer.model.name(),
            choices,
            totals,
        }
    }
}
