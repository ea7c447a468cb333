//! OpenAI's completions route, `POST /v1/completions`.

use std::borrow::Cow;

use baton_request::{
    Alternatives, Answer, ApiError, ChoiceUpdate, ExpertsWanted, Lenient, Request, TextWanted, VersionSpan,
};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::choices::{ChoiceDialect, ChoiceEnding, ReplyTotals};
use super::logprobs::{CompletionLogprobs, PromptLogprobs};
use super::options::{Envelope, ReplyOptions, read_settings};
use crate::caller::Caller;
use crate::json::{JsonDocument, LazyList, Prompts, Unsupported};
use crate::routed_experts::{EncodedExperts, ExpertFields, SglangExtension};

#[derive(Deserialize, JsonSchema)]
pub struct CompletionFields {
    prompt: Prompts,
    /// Put the prompt before the text, and with `logprobs` score it too.
    echo: Option<bool>,
    /// Score each token, with this many alternatives. `true` counts as 1.
    #[serde(default, deserialize_with = "count_or_flag")]
    logprobs: Option<Alternatives>,
    /// Null is all that the context has room for.
    #[serde(default = "default_max_tokens")]
    max_tokens: Option<u32>,
    /// Takes the place of `max_tokens`.
    max_completion_tokens: Option<u32>,
    #[serde(default, rename = "suffix")]
    #[schemars(skip)]
    _suffix: Unsupported,
}

/// vLLM reads `true` as the number 1, and some trainers rely on that.
fn count_or_flag<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Alternatives>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Null | Value::Bool(false) => Ok(None),
        Value::Bool(true) => Ok(Some(Alternatives(1))),
        count => Alternatives::deserialize(Lenient(count)).map(Some).map_err(serde::de::Error::custom),
    }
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
    /// The name of the model's version.
    system_fingerprint: &'a str,
    choices: LazyList<'a, TextChoice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sglext: Option<SglangExtension<'a>>,
    #[serde(flatten)]
    totals: ReplyTotals,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "CompletionChoice")]
pub struct TextChoice<'a> {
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
    /// Once the choice has ended: base64 of a `.npy` file, of positions by layers by top-k.
    #[serde(skip_serializing_if = "Option::is_none")]
    routed_experts: Option<EncodedExperts<'a>>,
    /// Once the choice has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    weight_versions: Option<&'a [VersionSpan]>,
    #[serde(flatten)]
    ending: ChoiceEnding<'a>,
}

pub struct Completions {
    options: ReplyOptions,
    echo: bool,
    /// Set if the request asked for `prompt_logprobs` by name, and not only through `echo`.
    prompt_logprobs: bool,
    /// Where each choice's next token starts in its text. Only a stream with logprobs fills it.
    next_offsets: Vec<usize>,
}

impl Completions {
    /// Gives the prompt's text, if this is where the reply repeats it.
    fn echoed(&self, answer: &Answer, update: ChoiceUpdate) -> Option<String> {
        if !self.echo || answer.choice(update).announced {
            return None;
        }
        let prompt = &answer.prompts[update.prompt];
        let decoded = || answer.model.tokenizer.as_ref().map(|tokenizer| tokenizer.decode(&prompt.token_ids, false));
        Some(prompt.text.clone().or_else(decoded).unwrap_or_default())
    }

    /// Gives where each token starts in the choice's text, in characters, and where the token after them will.
    fn text_offsets(&self, answer: &Answer, update: ChoiceUpdate, echoed: Option<&str>) -> (Vec<usize>, usize) {
        let (prompt, tokenizer) = (&answer.prompts[update.prompt], answer.model.tokenizer.as_ref());
        // A character that is spread over several tokens belongs to the first.
        let starts_character = |byte: &&u8| *byte & 0xC0 != 0x80;
        let length = |id| tokenizer.map_or(0, |it| it.token_bytes(id).iter().filter(starts_character).count());
        let mut offsets = Vec::new();
        let mut next = self.next_offsets.get(prompt.first_index + update.choice).copied().unwrap_or(0);
        if let Some(text) = echoed {
            next = text.chars().count();
            // The prompt is counted from its end, because a start token and SentencePiece's first space are not in the
            // text.
            let mut start = next;
            for &id in prompt.token_ids.iter().rev() {
                start = start.saturating_sub(length(id));
                offsets.push(start);
            }
            offsets.reverse();
        }
        for &id in &answer.choice(update).produced.ids {
            offsets.push(next);
            if !(prompt.skips_special_tokens && tokenizer.is_some_and(|tokenizer| tokenizer.is_special(id))) {
                next += length(id);
            }
        }
        (offsets, next)
    }
}

impl ChoiceDialect for Completions {
    type Choice<'a> = TextChoice<'a>;
    type Reply<'a> = CompletionReply<'a>;

    fn parse(document: JsonDocument, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let fields: CompletionFields = document.read()?;
        let (mut settings, mut outputs) = read_settings(document, fields.logprobs)?;
        settings.sampling.max_tokens = fields.max_completion_tokens.or(settings.sampling.max_tokens);
        settings.sampling.default_max_tokens = fields.max_tokens;

        let (echo, prompt_logprobs) = (fields.echo == Some(true), outputs.prompt_logprobs.is_some());
        document.read::<ExpertFields>()?.apply(&mut outputs, ExpertsWanted::IfEnabled)?;
        outputs.text = TextWanted::IfPossible;
        outputs.prompt = echo;
        if echo && !prompt_logprobs {
            outputs.prompt_logprobs = outputs.logprobs.clone();
        }
        let prompts = fields.prompt.0.into_vec();
        let (request, options) =
            document.read::<Envelope>()?.into_request(caller, "cmpl-", prompts, settings, outputs)?;
        Ok((request, Self { options, echo, prompt_logprobs, next_offsets: Vec::new() }))
    }

    fn spell(&self, field: &str) -> String {
        field.to_owned()
    }

    fn options(&self) -> &ReplyOptions {
        &self.options
    }

    fn choice<'a>(&self, answer: &'a Answer, update: ChoiceUpdate) -> TextChoice<'a> {
        let (prompt, choice) = (&answer.prompts[update.prompt], answer.choice(update));
        let (produced, is_first, tokenizer) = (&choice.produced, !choice.announced, answer.model.tokenizer.as_ref());
        let (echoed, names) = (self.echoed(answer, update), self.options.token_names(answer));
        let offsets = || self.text_offsets(answer, update, echoed.as_deref()).0;
        TextChoice {
            index: prompt.first_index + update.choice,
            logprobs: CompletionLogprobs::of(prompt, produced, echoed.is_some(), names, offsets),
            text: match echoed {
                Some(prompt_text) => Cow::Owned(prompt_text + &produced.text()),
                None => produced.text(),
            },
            token_ids: (self.options.token_ids || tokenizer.is_none()).then_some(&produced.ids),
            prompt_token_ids: (is_first && self.options.prompt_token_ids).then_some(&prompt.token_ids),
            prompt_logprobs: if is_first && self.prompt_logprobs {
                PromptLogprobs::of(prompt, tokenizer)
            } else {
                None
            },
            routed_experts: EncodedExperts::for_vllm(answer, update),
            weight_versions: self.options.spans(choice),
            ending: ChoiceEnding::of(choice),
        }
    }

    fn note_written(&mut self, answer: &Answer, update: ChoiceUpdate) {
        let prompt = &answer.prompts[update.prompt];
        if prompt.outputs.logprobs.is_some() {
            let (_, next) = self.text_offsets(answer, update, self.echoed(answer, update).as_deref());
            let index = prompt.first_index + update.choice;
            self.next_offsets.resize(self.next_offsets.len().max(index + 1), 0);
            self.next_offsets[index] = next;
        }
    }

    fn reply<'a>(
        &'a self,
        answer: &'a Answer,
        choices: LazyList<'a, TextChoice<'a>>,
        totals: ReplyTotals,
    ) -> Self::Reply<'a> {
        CompletionReply {
            id: &self.options.id,
            object: "text_completion",
            created: self.options.created,
            model: &answer.model.name,
            system_fingerprint: &answer.version,
            choices,
            sglext: SglangExtension::of(answer),
            totals,
        }
    }
}
