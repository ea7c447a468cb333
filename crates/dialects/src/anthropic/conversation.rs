//! The fields that make up the prompt, in `/v1/messages` and in `/v1/messages/count_tokens`.

use baton_request::{ApiError, Conversation, require};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::tools::{InputTool, InputToolChoice};
use super::turns::{InputMessage, chat_messages};
use crate::json::{JsonDocument, refuse_fields};
use crate::openai::variables::VariableFields;

#[derive(Deserialize, JsonSchema)]
pub struct MessagesPromptFields {
    /// A text, or a list of `text` blocks.
    system: Option<Value>,
    /// If the last one is the assistant's, the answer continues its text.
    messages: Vec<InputMessage>,
    tools: Option<Vec<InputTool>>,
    tool_choice: Option<InputToolChoice>,
    /// `{"effort", "format": {"type": "json_schema", "schema"}}`.
    output_config: Option<Value>,
    /// Its `edits` may only be of the type `clear_thinking_*`, and the chat template decides what those clear.
    context_management: Option<Value>,
}

refuse_fields! {
    /// The first two ask the server to run tools, and the others are chat's.
    UnsupportedMessages: container, mcp_servers, chat_template, logprobs,
}

pub fn read_conversation(document: JsonDocument) -> Result<Conversation, ApiError> {
    let fields: MessagesPromptFields = document.read()?;
    document.read::<UnsupportedMessages>()?;
    let mut edits = fields.context_management.iter().filter_map(|it| it["edits"].as_array()).flatten();
    require!(
        edits.all(|edit| edit["type"].as_str().is_some_and(|kind| kind.starts_with("clear_thinking"))),
        "context_management.edits",
        "only `clear_thinking` is accepted; shorten the conversation in the client"
    );

    let mut template_variables = document.read::<VariableFields>()?.into_variables()?;
    if let Some(effort) = fields.output_config.as_ref().map(|it| &it["effort"]).filter(|it| !it.is_null()) {
        require!(effort.is_string(), "output_config.effort", "must be a word such as `low`");
        template_variables.entry("reasoning_effort").or_insert_with(|| effort.clone());
    }
    let (messages, continue_final_message) = chat_messages(fields.system, fields.messages)?;
    let tools = fields.tools.unwrap_or_default().into_iter().enumerate();
    let choice = fields.tool_choice.unwrap_or_default();
    Ok(Conversation {
        messages,
        tools: tools.map(|(index, tool)| tool.into_function(index)).collect::<Result<_, _>>()?,
        parallel_tool_calls: choice.disable_parallel_tool_use != Some(true),
        tool_choice: choice.into_choice()?,
        add_generation_prompt: true,
        continue_final_message,
        template_variables,
        ..Conversation::default()
    })
}

/// Gives this API's name for a field that validation found at fault.
pub fn spell(field: &str) -> String {
    match field {
        "prompt" | "images" | "videos" | "audio_clips" | "continue_final_message" => "messages",
        // The chat's messages are numbered otherwise than the request's.
        _ if field.starts_with("messages[") => "messages",
        "stop" => "stop_sequences",
        "thinking_token_budget" => "thinking.budget_tokens",
        field => field,
    }
    .to_owned()
}
