//! The top-level fields of a request for a response: those that are served, repeated or refused.

use baton_request::{ApiError, GenerationSettings, SamplingOptions, require};
use baton_text::Constraint;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use crate::json::{JsonDocument, refuse_fields};
use crate::openai::constraints::add_constraint;
use crate::openai::options::{UnsupportedChoiceOutputs, read_settings};

const SEND_HISTORY: &str = "Baton stores no responses, so send the whole conversation in `input`";
const NO_LOGPROBS: &str = "this route gives no logprobs; use /v1/chat/completions";

#[derive(Deserialize, JsonSchema)]
pub struct ResponsesFields {
    /// A text, or a list of messages, reasoning, calls and their outputs.
    #[serde(default)]
    pub input: Value,
    /// Becomes the first system message.
    pub instructions: Option<String>,
    /// Each has the `type` `function`, `custom` or `namespace`.
    pub tools: Option<Vec<Value>>,
    /// `none`, `auto`, `required`, `{"type": "function" or "custom", "name"}`, or
    /// `{"type": "allowed_tools", "mode", "tools"}`.
    pub tool_choice: Option<Value>,
    pub parallel_tool_calls: Option<bool>,
    /// Counts reasoning too. By default, all that the context has room for.
    max_output_tokens: Option<u32>,
    /// Chat's name for `max_output_tokens`.
    max_completion_tokens: Option<u32>,
    /// `{"format": {"type": "text", "json_object" or "json_schema", "schema"}}`.
    text: Option<Value>,
    /// Is only repeated in the reply.
    metadata: Option<Value>,
    #[schemars(skip)]
    reasoning: Option<Value>,
    #[schemars(skip)]
    include: Option<Vec<String>>,
    #[schemars(skip)]
    top_logprobs: Option<u32>,
    #[schemars(skip)]
    previous_response_id: Option<String>,
    #[schemars(skip)]
    conversation: Option<Value>,
    #[schemars(skip)]
    prompt: Option<Value>,
    #[schemars(skip)]
    background: Option<bool>,
    #[schemars(skip)]
    truncation: Option<String>,
}

refuse_fields! {
    UnsupportedResponses: chat_template, context_management, continue_final_message, logprob_token_ids, logprobs,
    media_io_kwargs, messages, mm_processor_kwargs, moderation, previous_input_messages,
}

impl ResponsesFields {
    /// Refuses what needs a server that keeps state, and says what to do instead.
    pub fn refuse_unserved(&self) -> Result<(), ApiError> {
        let previous = self.previous_response_id.as_deref().unwrap_or_default();
        require!(previous.is_empty(), "previous_response_id", "{SEND_HISTORY}");
        require!(self.conversation.is_none(), "conversation", "{SEND_HISTORY}");
        require!(self.prompt.is_none(), "prompt", "Baton stores no prompts, so send the text in `instructions`");
        require!(
            self.background != Some(true),
            "background",
            "Baton stores no responses, so use `stream` for a long answer, or `baton batch` for many"
        );
        require!(
            self.truncation.as_deref().is_none_or(|truncation| truncation == "disabled"),
            "truncation",
            "must be `disabled`; shorten `input` when a request fails with context_length_exceeded"
        );
        require!(self.top_logprobs.unwrap_or(0) == 0, "top_logprobs", "{NO_LOGPROBS}");
        require!(!self.include.iter().flatten().any(|it| it.ends_with(".logprobs")), "include", "{NO_LOGPROBS}");
        Ok(())
    }

    pub fn settings(&self, document: JsonDocument) -> Result<GenerationSettings, ApiError> {
        document.read::<UnsupportedResponses>()?;
        require!(
            self.reasoning.as_ref().is_none_or(Value::is_object),
            "reasoning",
            "must be an object with an `effort`"
        );
        document.read::<UnsupportedChoiceOutputs>()?;
        let (mut settings, outputs) = read_settings(document, None)?;
        require!(outputs.prompt_logprobs.is_none(), "prompt_logprobs", "{NO_LOGPROBS}");
        let sampling = &mut settings.sampling;
        require!(sampling.choices() == 1, "n", "must be 1, since a response has one answer");
        sampling.max_tokens = self.max_output_tokens.or(self.max_completion_tokens).or(sampling.max_tokens);
        require!(sampling.max_tokens != Some(0), "max_output_tokens", "must be at least 1");
        if let Some(constraint) = self.text.as_ref().map_or(Ok(None), text_constraint)? {
            add_constraint(&mut settings, "text.format", constraint)?;
        }
        Ok(settings)
    }

    pub fn repeated(&self, sampling: &SamplingOptions) -> RepeatedFields {
        RepeatedFields {
            instructions: self.instructions.clone(),
            tools: raw(&self.tools.as_deref().unwrap_or_default()),
            tool_choice: raw(self.tool_choice.as_ref().unwrap_or(&json!("auto"))),
            text: raw(self.text.as_ref().unwrap_or(&json!({"format": {"type": "text"}}))),
            reasoning: raw(&self.reasoning),
            metadata: raw(self.metadata.as_ref().unwrap_or(&json!({}))),
            parallel_tool_calls: self.parallel_tool_calls != Some(false),
            max_output_tokens: sampling.max_tokens,
            temperature: sampling.temperature,
            top_p: sampling.top_p,
        }
    }
}

fn text_constraint(text: &Value) -> Result<Option<Constraint>, ApiError> {
    require!(text.is_object(), "text", "must be an object");
    let format = &text["format"];
    match format["type"].as_str() {
        _ if format.is_null() => Ok(None),
        Some("text") => Ok(None),
        Some("json_object") => Ok(Some(Constraint::JsonObject)),
        Some("json_schema") if format["schema"].is_null() => {
            Err(ApiError::invalid("text.format.schema", "is required"))
        }
        Some("json_schema") => Ok(Some(Constraint::JsonSchema(format["schema"].clone()))),
        _ => Err(ApiError::invalid("text.format.type", "must be `text`, `json_object` or `json_schema`")),
    }
}

/// What a response repeats of its request. JSON is kept as text, which is far smaller than its parsed form.
#[derive(Serialize, JsonSchema)]
pub struct RepeatedFields {
    instructions: Option<String>,
    #[schemars(with = "Vec<Value>")]
    tools: Box<RawValue>,
    #[schemars(with = "Value")]
    tool_choice: Box<RawValue>,
    #[schemars(with = "Value")]
    text: Box<RawValue>,
    #[schemars(with = "Value")]
    reasoning: Box<RawValue>,
    #[schemars(with = "Value")]
    metadata: Box<RawValue>,
    parallel_tool_calls: bool,
    max_output_tokens: Option<u32>,
    temperature: Option<f32>,
    top_p: Option<f32>,
}

impl RepeatedFields {
    /// Counts the fields, and their copies in the two events of a failure, which are written in one piece.
    pub fn bytes(&self) -> usize {
        let json = [&self.tools, &self.tool_choice, &self.text, &self.reasoning, &self.metadata];
        3 * (json.map(|it| it.get().len()).iter().sum::<usize>() + self.instructions.as_ref().map_or(0, String::len))
    }
}

fn raw(value: &impl Serialize) -> Box<RawValue> {
    to_raw_value(value).unwrap_or_default()
}
