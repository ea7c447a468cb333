//! Turning a conversation into a prompt, and into what its answer is parsed and constrained by.

use std::sync::atomic::Ordering;

use baton_text::{Reasoning, ToolFormat};
use serde_json::{Map, Value};

use super::encode::Encoded;
use super::preparation::Preparation;
use super::prepare::Preparer;
use super::tools::{Calling, ToolChoice};
use super::{Image, limits, text_error};
use crate::front::{ApiError, require};
use crate::sandbox::{ChatTask, Question, RenderedChat, Task};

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

impl Preparation<'_> {
    /// Gives the prompt's text, which is yet to be tokenized.
    pub(super) async fn render(self, chat: Conversation) -> Result<Encoded, ApiError> {
        let at_fault = if chat.template.is_some() { "chat_template" } else { "messages" };
        let (reasoning_text, parallel_tool_calls, continues_message) =
            (chat.reasoning, chat.parallel_tool_calls, chat.continue_final_message);
        let tools_checked = &self.model.text().tools_checked;
        let check_tools = !chat.tools.is_empty() && chat.template.is_none() && !tools_checked.load(Ordering::Relaxed);
        let (question, calling) = self.run(self.bytes, move |preparer| chat.question(preparer, check_tools)).await?;
        let rendered: RenderedChat =
            self.ask(at_fault, question).await?.map_err(|error| text_error("messages", error))?;
        if check_tools && !tools_checked.swap(true, Ordering::Relaxed) && rendered.ignores_tools {
            tracing::warn!(
                "the chat template ignores `tools`, so the model is not told of them; \
                 give one that lists them with --chat-template"
            );
        }

        let (args, model) = (&self.front.args, &self.model.info().served_name);
        // A grammar can hold any model to this form, so forced calls work even where the template teaches none.
        let format = args.tool_call_parser_of(model).or(rendered.tool_format).unwrap_or(ToolFormat::Hermes);
        let reasoning_format = args.reasoning_parser_of(model).or(rendered.reasoning_format);
        let parsing = Parsing {
            reasoning: reasoning_format.and_then(|format| format.after(&rendered.prompt.text)),
            reasoning_text,
            tools: calling.is_some().then_some(format),
            parallel_tool_calls,
            continues_message,
        };
        Ok(Encoded {
            text: Some(rendered.prompt.text),
            images: rendered.prompt.images.into_iter().map(|url| Image::Url(url.into())).collect(),
            parsing: Some(parsing),
            calling,
            ..Encoded::default()
        })
    }
}

impl Conversation {
    /// What the sandbox is to render, and the calls that the answer may make, if any.
    fn question(mut self, preparer: Preparer, check_tools: bool) -> Result<(Question, Option<Calling>), ApiError> {
        let (args, tokenizer) = (&preparer.front.args, preparer.front.tokenizer_for("messages", preparer.text)?);
        require!(!self.messages.is_empty(), "messages", "must not be empty");
        require!(self.messages.len() <= limits::MESSAGES, "messages", "has more than {} entries", limits::MESSAGES);
        require!(self.tools.len() <= limits::TOOLS, "tools", "has more than {} entries", limits::TOOLS);
        let calling = Calling::new(&self.tools, &self.tool_choice, self.parallel_tool_calls)?;
        let is_allowed = self.template.is_none() || args.trust_request_chat_template;
        require!(is_allowed, "chat_template", "needs --trust-request-chat-template");
        tokenizer.hide_image_markers(&mut self.messages);
        let mut variables = args.default_chat_template_kwargs.clone().unwrap_or_default();
        variables.extend(self.template_variables);
        let Self { template, messages, tools, add_generation_prompt, continue_final_message, .. } = self;
        let chat = ChatTask {
            template,
            messages,
            tools,
            add_generation_prompt,
            continue_final_message,
            variables,
            check_tools,
        };
        Ok((Question::new(&Task::Render { model: preparer.text.id, chat }, None), calling))
    }
}
