//! Turning a conversation into a prompt, and into what its answer is parsed and constrained by.

use baton_text::{Chat, ChatTemplate, Reasoning, Rendered, ToolFormat};
use serde_json::{Map, Value};

use super::prepare::Preparer;
use super::tools::{Calling, ToolChoice};
use super::{limits, text_error};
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
    /// `None` if no tool may be called.
    pub calling: Option<Calling>,
}

impl Conversation {
    pub(super) fn render(&self, preparer: &Preparer) -> Result<RenderedChat, ApiError> {
        require!(!self.messages.is_empty(), "messages", "must not be empty");
        require!(self.messages.len() <= limits::MESSAGES, "messages", "has more than {} entries", limits::MESSAGES);
        require!(self.tools.len() <= limits::TOOLS, "tools", "has more than {} entries", limits::TOOLS);
        let calling = Calling::new(&self.tools, &self.tool_choice, self.parallel_tool_calls)?;
        let template = self.template(preparer)?;
        let mut variables = preparer.front.args.default_chat_template_kwargs.clone().unwrap_or_default();
        variables.extend(self.template_variables.clone());
        let chat = Chat {
            messages: &self.messages,
            tools: &self.tools,
            add_generation_prompt: self.add_generation_prompt,
            continue_final_message: self.continue_final_message,
            kwargs: Some(&variables),
        };
        let prompt = template.render(&chat).map_err(|error| text_error("messages", error))?;

        let (args, model) = (&preparer.front.args, &preparer.model.served_name);
        // A grammar can hold any model to this form, so forced calls work even where the template teaches none.
        let format = args.tool_call_parser_of(model).or(template.tool_format()).unwrap_or(ToolFormat::Hermes);
        let reasoning_format = args.reasoning_parser_of(model).or(template.reasoning_format());
        let parsing = Parsing {
            reasoning: reasoning_format.and_then(|format| format.after(&prompt.text)),
            reasoning_text: self.reasoning,
            tools: calling.is_some().then_some(format),
            parallel_tool_calls: self.parallel_tool_calls,
            continues_message: self.continue_final_message,
        };
        Ok(RenderedChat { prompt, parsing, calling })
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
}
