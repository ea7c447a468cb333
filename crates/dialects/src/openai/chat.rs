//! `POST /v1/chat/completions`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::conversation::read_conversation;
use crate::answer::{self, Answer, Choice, Update};
use crate::front::{ApiError, require};
use crate::http::choices::{ChoiceDialect, Ending, Totals};
use crate::http::json::Document;
use crate::http::lazy::Lazy;
use crate::http::logprobs::{PromptLogprobs, TokenLogprobs, TokenNames};
use crate::http::options::{Envelope, ReplyOptions, read_settings};
use crate::request::{Alternatives, Caller, Prompt, Request, Text};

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
    choices: Lazy<'a, ChatChoice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_text: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs<'a>>,
    #[serde(flatten)]
    totals: Totals,
}

#[derive(Serialize, JsonSchema)]
pub struct ChatChoice<'a> {
    index: usize,
    /// In a whole reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Message<'a>>,
    /// In a stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Message<'a>>,
    logprobs: Option<TokenLogprobs<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<&'a [u32]>,
    #[serde(flatten)]
    ending: Ending<'a>,
}

#[derive(Serialize, JsonSchema)]
struct Message<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<&'a str>,
    /// The same as `reasoning`.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCall<'a>>,
}

/// In a stream, only a call's first piece has `id`, `type` and the function's name.
#[derive(Serialize, JsonSchema)]
struct ToolCall<'a> {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: Function<'a>,
}

#[derive(Serialize, JsonSchema)]
struct Function<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    arguments: &'a str,
}

impl<'a> Message<'a> {
    fn of(choice: &'a Choice, is_delta: bool) -> Self {
        let produced = &choice.produced;
        let reasoning = Some(&*produced.reasoning).filter(|text| !text.is_empty());
        let may_lack_content = if is_delta { choice.is_parsed() } else { choice.has_tool_calls() };
        Self {
            role: (!choice.announced).then_some("assistant"),
            content: Some(&*produced.text).filter(|text| !text.is_empty() || !may_lack_content),
            reasoning,
            reasoning_content: reasoning,
            tool_calls: produced.calls.iter().map(ToolCall::of).collect(),
        }
    }
}

impl<'a> ToolCall<'a> {
    fn of(call: &'a answer::ToolCall) -> Self {
        let (id, name) = call.head.as_ref().map(|(id, name)| (id.as_str(), name.as_str())).unzip();
        let function = Function { name, arguments: &call.arguments };
        Self { index: call.index, id, r#type: id.map(|_| "function"), function }
    }
}

pub struct Chat {
    options: ReplyOptions,
    length_field: &'static str,
    prompt_text: bool,
}

impl ChoiceDialect for Chat {
    type Choice<'a> = ChatChoice<'a>;
    type Reply<'a> = ChatReply<'a>;

    fn parse(document: Document, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let conversation = read_conversation(document)?;
        let fields: ChatFields = document.read()?;
        require!(
            fields.modalities.iter().flatten().all(|kind| kind == "text"),
            "modalities",
            "only `text` is supported"
        );
        let top = fields.top_logprobs.unwrap_or(Alternatives(0));
        require!(top.0 == 0 || fields.logprobs == Some(true), "top_logprobs", "needs `logprobs` to be true");
        let (mut settings, mut report) = read_settings(document, (fields.logprobs == Some(true)).then_some(top))?;
        report.text = Text::Required("messages");
        let prompt_text = fields.return_prompt_text == Some(true);
        report.prompt = prompt_text;

        let length_field = if fields.max_completion_tokens.is_some() { "max_completion_tokens" } else { "max_tokens" };
        settings.sampling.max_tokens = fields.max_completion_tokens.or(settings.sampling.max_tokens);
        require!(settings.sampling.max_tokens != Some(0), length_field, "must be at least 1");

        let prompts = vec![Prompt::Chat(Box::new(conversation))];
        let (request, options) =
            document.read::<Envelope>()?.into_request(caller, "chatcmpl-", prompts, settings, report)?;
        Ok((request, Self { options, length_field, prompt_text }))
    }

    fn spell(&self, field: &str) -> String {
        match field {
            "prompt" | "images" => "messages",
            "max_tokens" => self.length_field,
            "logprobs" => "top_logprobs",
            field => field,
        }
        .to_owned()
    }

    fn options(&self) -> &ReplyOptions {
        &self.options
    }

    fn choice<'a>(&self, answer: &'a Answer, Update { choice: index, .. }: Update, _: &mut usize) -> ChatChoice<'a> {
        let (part, stream) = (&answer.parts[0], self.options.stream);
        let choice = &part.choices[index];
        let names = TokenNames(answer.tokenizer().filter(|_| !self.options.tokens_as_ids));
        ChatChoice {
            index,
            message: (!stream).then(|| Message::of(choice, false)),
            delta: stream.then(|| Message::of(choice, true)),
            logprobs: TokenLogprobs::of(part, &choice.produced, names),
            token_ids: self.options.token_ids.then_some(&choice.produced.ids),
            ending: Ending::of(choice),
        }
    }

    fn reply<'a>(&'a self, answer: &'a Answer, choices: Lazy<'a, ChatChoice<'a>>, totals: Totals) -> Self::Reply<'a> {
        let part = &answer.parts[0];
        let is_first = part.choices.iter().all(|choice| !choice.announced);
        ChatReply {
            id: &self.options.id,
            object: if self.options.stream { "chat.completion.chunk" } else { "chat.completion" },
            created: self.options.created,
            model: answer.model.name(),
            choices,
            prompt_token_ids: (is_first && self.options.prompt_token_ids).then_some(&part.prompt_ids),
            prompt_text: part.prompt_text.as_deref().filter(|_| is_first && self.prompt_text),
            prompt_logprobs: is_first.then(|| PromptLogprobs::of(part, answer.tokenizer())).flatten(),
            totals,
        }
    }
}
