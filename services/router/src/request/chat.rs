//! Turning a conversation into a prompt, and into what its answer is parsed and constrained by.

use baton_text::{Chat, ChatTemplate, Constraint, Reasoning, Rendered, Tool, ToolFormat};
use serde_json::{Map, Value};

use super::prepare::Preparer;
use super::{Grammar, limits, text_error};
use crate::front::{ApiError, require};

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub tool_choice: ToolChoice,
    pub parallel_tool_calls: bool,
    pub add_generation_prompt: bool,
    pub continue_final_message: bool,
    /// The source of a template to use in place of the model's.
    pub template: Option<String>,
    pub template_variables: Map<String, Value>,
    pub reasoning: ReasoningText,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    None,
    #[default]
    Auto,
    Required,
    Named(String),
}

/// Where the model's reasoning goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReasoningText {
    #[default]
    Separate,
    InContent,
    Dropped,
}

/// How the answer to a conversation is taken apart. The default leaves it as plain text.
#[derive(Clone, Copy, Debug, Default)]
pub struct Parsing {
    pub reasoning: Option<Reasoning>,
    pub reasoning_text: ReasoningText,
    pub tools: Option<ToolFormat>,
    pub parallel_tool_calls: bool,
    pub continues_message: bool,
}

pub struct RenderedChat {
    pub prompt: Rendered,
    pub parsing: Parsing,
    /// Forces the tool call that `tool_choice` demands.
    pub grammar: Option<Grammar>,
}

impl Conversation {
    pub(super) fn render(&self, preparer: &Preparer) -> Result<RenderedChat, ApiError> {
        require!(!self.messages.is_empty(), "messages", "must not be empty");
        require!(self.messages.len() <= limits::MESSAGES, "messages", "has more than {} entries", limits::MESSAGES);
        require!(self.tools.len() <= limits::TOOLS, "tools", "has more than {} entries", limits::TOOLS);
        let names: Vec<&str> = self.tools.iter().enumerate().map(tool_name).collect::<Result<_, _>>()?;
        let template = self.template(preparer)?;
        let chat = Chat {
            messages: &self.messages,
            tools: &self.tools,
            add_generation_prompt: self.add_generation_prompt,
            continue_final_message: self.continue_final_message,
            kwargs: Some(&self.template_variables),
        };
        let prompt = template.render(&chat).map_err(|error| text_error("messages", error))?;

        let (args, model) = (&preparer.front.args, &preparer.model.served_name);
        // A grammar can hold any model to this form, so forced calls work even where the template teaches none.
        let format = args.tool_call_parser_of(model).or(template.tool_format()).unwrap_or(ToolFormat::Hermes);
        let reasoning_format = args.reasoning_parser_of(model).or(template.reasoning_format());
        let parsing = Parsing {
            reasoning: reasoning_format.and_then(|format| format.after(&prompt.text)),
            reasoning_text: self.reasoning,
            tools: (!names.is_empty() && self.tool_choice != ToolChoice::None).then_some(format),
            parallel_tool_calls: self.parallel_tool_calls,
            continues_message: self.continue_final_message,
        };
        Ok(RenderedChat { prompt, parsing, grammar: self.forced_call(&names, format)? })
    }

    fn template(&self, preparer: &Preparer) -> Result<ChatTemplate, ApiError> {
        let Some(source) = &self.template else {
            let template = preparer.front.templates.of(&preparer.model.served_name, preparer.text);
            let template = template.map_err(|error| text_error("messages", error))?;
            let missing = "this model has no chat template; give one with --chat-template";
            return template.ok_or_else(|| ApiError::invalid("messages", missing));
        };
        require!(
            preparer.front.args.trust_request_chat_template,
            "chat_template",
            "needs --trust-request-chat-template"
        );
        ChatTemplate::from_source(source, &preparer.text.files).map_err(|error| text_error("chat_template", error))
    }

    fn forced_call(&self, names: &[&str], format: ToolFormat) -> Result<Option<Grammar>, ApiError> {
        let (only, parallel) = match &self.tool_choice {
            ToolChoice::None | ToolChoice::Auto => return Ok(None),
            ToolChoice::Required => (None, self.parallel_tool_calls),
            ToolChoice::Named(name) => (Some(name.as_str()), false),
        };
        let tools: Vec<Tool> = (names.iter().zip(&self.tools))
            .filter(|(name, _)| only.is_none_or(|only| only == **name))
            .map(|(&name, tool)| Tool { name: name.into(), parameters: tool["function"]["parameters"].clone() })
            .collect();
        require!(!tools.is_empty(), "tool_choice", "demands a tool that is not in `tools`");
        Ok(Some(Grammar { field: "tools", spec: Constraint::ToolCalls { format, tools, parallel }.into() }))
    }
}

fn tool_name((index, tool): (usize, &Value)) -> Result<&str, ApiError> {
    require!(
        tool["type"].is_null() || tool["type"] == "function",
        format!("tools[{index}].type"),
        "must be `function`"
    );
    let parameters = &tool["function"]["parameters"];
    require!(
        parameters.is_null() || parameters.is_object(),
        format!("tools[{index}].function.parameters"),
        "must be a JSON schema object"
    );
    let name = tool["function"]["name"].as_str().filter(|name| !name.is_empty());
    name.ok_or_else(|| ApiError::invalid(format!("tools[{index}].function.name"), "is required"))
}
