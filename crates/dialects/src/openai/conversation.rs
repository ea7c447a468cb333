//! The fields that make up a conversation, in chat and in `/tokenize`.

use baton_request::{ApiError, Conversation, ReasoningText, ToolChoice, require};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::variables::VariableFields;
use crate::json::{JsonDocument, refuse_fields};

#[derive(Deserialize, JsonSchema)]
pub struct ConversationFields {
    /// Each has a `role`, and a `content` that is a text or a list of parts: `text`, `image_url`, `video_url`,
    /// `input_audio` and `audio_url`.
    messages: Vec<Value>,
    /// Each is `{"type": "function", "function": {"name", "description", "parameters", "strict"}}`.
    tools: Option<Vec<Value>>,
    /// `none`, `auto`, `required`, `{"type": "function", "function": {"name"}}`, or
    /// `{"type": "allowed_tools", "allowed_tools": {"mode", "tools"}}`.
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
    add_generation_prompt: Option<bool>,
    /// Leave the last message open, for the model to go on with.
    continue_final_message: Option<bool>,
    /// Needs `--trust-request-chat-template`.
    chat_template: Option<String>,
    /// False drops reasoning from the reply.
    include_reasoning: Option<bool>,
    /// False leaves reasoning in `content`.
    separate_reasoning: Option<bool>,
}

refuse_fields! {
    UnsupportedChat: audio, doc_split_options, echo, function_call, functions, images_config, input_ids,
    max_dynamic_patch, media_io_kwargs, min_dynamic_patch, mm_processor_kwargs, task, web_search_options,
}

pub fn read_conversation(document: JsonDocument) -> Result<Conversation, ApiError> {
    let fields: ConversationFields = document.read()?;
    document.read::<UnsupportedChat>()?;
    let template_variables = document.read::<VariableFields>()?.into_variables()?;
    Ok(Conversation {
        messages: fields.messages,
        tools: fields.tools.unwrap_or_default(),
        tool_choice: fields.tool_choice.as_ref().map_or(Ok(ToolChoice::Auto), tool_choice)?,
        parallel_tool_calls: fields.parallel_tool_calls != Some(false),
        add_generation_prompt: fields.add_generation_prompt != Some(false),
        continue_final_message: fields.continue_final_message == Some(true),
        template: fields.chat_template,
        template_variables,
        reasoning: match (fields.include_reasoning, fields.separate_reasoning) {
            (Some(false), _) => ReasoningText::Dropped,
            (_, Some(false)) => ReasoningText::InContent,
            _ => ReasoningText::Separate,
        },
        ..Conversation::default()
    })
}

/// Builds a tool as a chat request has it, leaving out what is null. Templates print the keys in their order, so every
/// API must use this one to get the same tokens.
pub fn function_tool(name: &str, description: Value, parameters: Value, strict: Value) -> Value {
    let fields = [("name", json!(name)), ("description", description), ("parameters", parameters), ("strict", strict)];
    let function = fields.into_iter().filter(|(_, value)| !value.is_null()).collect();
    Value::from_iter([("type", json!("function")), ("function", function)])
}

fn tool_choice(choice: &Value) -> Result<ToolChoice, ApiError> {
    require!(choice["type"] != "custom", "tool_choice", "custom tools are served only on /v1/responses");
    match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("required"), _) => Ok(ToolChoice::Required),
        (_, Some(name)) => Ok(ToolChoice::Named(name.to_owned())),
        _ if choice["type"] == "allowed_tools" => allowed_tools(&choice["allowed_tools"]),
        _ => Err(ApiError::invalid(
            "tool_choice",
            "must be `none`, `auto`, `required`, a named function or `allowed_tools`",
        )),
    }
}

fn allowed_tools(allowed: &Value) -> Result<ToolChoice, ApiError> {
    let required = allowed["mode"] == "required";
    require!(required || allowed["mode"] == "auto", "tool_choice.allowed_tools.mode", "must be `auto` or `required`");
    let name = |tool: &Value| tool["function"]["name"].as_str().map(str::to_owned);
    let names = allowed["tools"].as_array().and_then(|tools| tools.iter().map(name).collect());
    let names = names
        .ok_or_else(|| ApiError::invalid("tool_choice.allowed_tools.tools", "must be a list of named functions"))?;
    Ok(ToolChoice::Allowed { names, required })
}
