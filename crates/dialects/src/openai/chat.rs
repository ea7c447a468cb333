//! OpenAI's chat route, `POST /v1/chat/completions`.

use std::borrow::Cow;

use baton_request::{
    Alternatives, Answer, AnswerChoice, ApiError, ChoiceUpdate, ExpertsWanted, Prompt, Request, TextWanted,
    VersionSpan, require,
};
use baton_text::Delta;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::choices::{ChoiceDialect, ChoiceEnding, ReplyTotals};
use super::conversation::read_conversation;
use super::logprobs::{PromptLogprobs, TokenLogprobs};
use super::options::{Envelope, ReplyOptions, read_settings};
use crate::caller::Caller;
use crate::json::{JsonDocument, LazyList};
use crate::routed_experts::{EncodedExperts, ExpertFields, SglangExtension};

#[derive(Deserialize, JsonSchema)]
pub struct ChatFields {
    /// Takes the place of `max_tokens`. By default, all that the context has room for.
    max_completion_tokens: Option<u32>,
    logprobs: Option<bool>,
    /// How many alternatives to list for each token. Needs `logprobs`.
    top_logprobs: Option<Alternatives>,
    /// Only `text`.
    modalities: Option<Vec<String>>,
    /// Add what the template made of the conversation to the reply.
    return_prompt_text: Option<bool>,
}

/// A whole reply, or one event of a stream.
#[derive(Serialize, JsonSchema)]
pub struct ChatReply<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    /// The name of the model's version.
    system_fingerprint: &'a str,
    choices: LazyList<'a, ChatChoice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_text: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sglext: Option<SglangExtension<'a>>,
    #[serde(flatten)]
    totals: ReplyTotals,
}

#[derive(Serialize, JsonSchema)]
pub struct ChatChoice<'a> {
    index: usize,
    /// In a whole reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<ChatMessage<'a>>,
    /// In a stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<ChatMessage<'a>>,
    logprobs: Option<TokenLogprobs<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<&'a [u32]>,
    /// Once the choice has ended: base64 of a `.npy` file, of positions by layers by top-k.
    #[serde(skip_serializing_if = "Option::is_none")]
    routed_experts: Option<EncodedExperts<'a>>,
    /// Once the choice has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    weight_versions: Option<&'a [VersionSpan]>,
    #[serde(flatten)]
    ending: ChoiceEnding<'a>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Message")]
struct ChatMessage<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<Cow<'a, str>>,
    /// The same as `reasoning`.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ChatToolCall<'a>>,
}

/// In a stream, only a call's first piece has `id`, `type` and the function's name.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ToolCall")]
struct ChatToolCall<'a> {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: CalledFunction<'a>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Function")]
struct CalledFunction<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    arguments: Cow<'a, str>,
}

impl<'a> ChatMessage<'a> {
    /// `may_lack_content` makes an empty content null.
    fn of(choice: &'a AnswerChoice, may_lack_content: bool) -> Self {
        let (content, reasoning) = (choice.produced.text(), choice.produced.reasoning());
        let reasoning = if reasoning.is_empty() { None } else { Some(reasoning) };
        Self {
            role: (!choice.announced).then_some("assistant"),
            content: if content.is_empty() && may_lack_content { None } else { Some(content) },
            reasoning: reasoning.clone(),
            reasoning_content: reasoning,
            tool_calls: tool_calls(choice),
        }
    }
}

/// Gathers the pieces of each call, since this API lists calls apart from the text.
fn tool_calls(choice: &AnswerChoice) -> Vec<ChatToolCall<'_>> {
    let mut calls: Vec<ChatToolCall> = Vec::new();
    for delta in &choice.produced.deltas {
        match delta {
            Delta::Content(_) | Delta::Reasoning(_) => {}
            &Delta::ToolCall { index, ref name } => {
                let function = CalledFunction { name: Some(name), arguments: Cow::default() };
                calls.push(ChatToolCall {
                    index,
                    id: Some(&choice.call_ids[index]),
                    r#type: Some("function"),
                    function,
                });
            }
            &Delta::ToolArguments { index, ref text } => match calls.last_mut() {
                Some(call) if call.index == index => call.function.arguments += text.as_str(),
                _ => {
                    let function = CalledFunction { name: None, arguments: text.into() };
                    calls.push(ChatToolCall { index, id: None, r#type: None, function });
                }
            },
        }
    }
    calls
}

pub struct ChatCompletions {
    options: ReplyOptions,
    length_field: &'static str,
    prompt_text: bool,
}

impl ChoiceDialect for ChatCompletions {
    type Choice<'a> = ChatChoice<'a>;
    type Reply<'a> = ChatReply<'a>;

    fn parse(document: JsonDocument, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let conversation = read_conversation(document)?;
        let fields: ChatFields = document.read()?;
        require!(
            fields.modalities.iter().flatten().all(|kind| kind == "text"),
            "modalities",
            "only `text` is supported"
        );
        let top = fields.top_logprobs.unwrap_or(Alternatives(0));
        require!(top.0 == 0 || fields.logprobs == Some(true), "top_logprobs", "needs `logprobs` to be true");
        let (mut settings, mut outputs) = read_settings(document, (fields.logprobs == Some(true)).then_some(top))?;
        document.read::<ExpertFields>()?.apply(&mut outputs, ExpertsWanted::IfEnabled)?;
        outputs.text = TextWanted::Required("messages");
        let prompt_text = fields.return_prompt_text == Some(true);
        outputs.prompt = prompt_text;

        let length_field = if fields.max_completion_tokens.is_some() { "max_completion_tokens" } else { "max_tokens" };
        settings.sampling.max_tokens = fields.max_completion_tokens.or(settings.sampling.max_tokens);
        require!(settings.sampling.max_tokens != Some(0), length_field, "must be at least 1");

        let prompts = vec![Prompt::Chat(Box::new(conversation))];
        let (request, options) =
            document.read::<Envelope>()?.into_request(caller, "chatcmpl-", prompts, settings, outputs)?;
        Ok((request, Self { options, length_field, prompt_text }))
    }

    fn spell(&self, field: &str) -> String {
        match field {
            "prompt" | "images" | "videos" | "audio_clips" => "messages",
            "max_tokens" => self.length_field,
            "logprobs" => "top_logprobs",
            field => field,
        }
        .to_owned()
    }

    fn options(&self) -> &ReplyOptions {
        &self.options
    }

    fn choice<'a>(
        &self,
        answer: &'a Answer,
        update @ ChoiceUpdate { choice: index, .. }: ChoiceUpdate,
    ) -> ChatChoice<'a> {
        let (prompt, stream) = (&answer.prompts[0], self.options.stream);
        let choice = &prompt.choices[index];
        let names = self.options.token_names(answer);
        ChatChoice {
            index,
            message: (!stream).then(|| ChatMessage::of(choice, choice.has_tool_calls())),
            delta: stream.then(|| ChatMessage::of(choice, choice.is_parsed())),
            logprobs: TokenLogprobs::of(prompt, &choice.produced, names),
            token_ids: self.options.token_ids.then_some(&choice.produced.ids),
            routed_experts: EncodedExperts::for_vllm(answer, update),
            weight_versions: self.options.spans(choice),
            ending: ChoiceEnding::of(choice),
        }
    }

    fn reply<'a>(
        &'a self,
        answer: &'a Answer,
        choices: LazyList<'a, ChatChoice<'a>>,
        totals: ReplyTotals,
    ) -> Self::Reply<'a> {
        let prompt = &answer.prompts[0];
        let is_first = !prompt.is_announced();
        ChatReply {
            id: &self.options.id,
            object: if self.options.stream { "chat.completion.chunk" } else { "chat.completion" },
            created: self.options.created,
            model: &answer.model.name,
            system_fingerprint: &answer.version,
            choices,
            prompt_token_ids: (is_first && self.options.prompt_token_ids).then_some(&prompt.token_ids),
            prompt_text: if is_first && self.prompt_text { prompt.text.as_deref() } else { None },
            prompt_logprobs: if is_first { PromptLogprobs::of(prompt, answer.model.tokenizer.as_ref()) } else { None },
            sglext: SglangExtension::of(answer),
            totals,
        }
    }
}
