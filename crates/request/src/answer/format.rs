//! What validation has decided about the answer to one prompt, which the router needs and the workers do not.

use std::sync::Arc;

use baton_text::{OutputOptions, Reasoning, ToolFormat};

use crate::conversation::ReasoningText;
use crate::request::{GenerationSettings, OutputsWanted};

pub struct AnswerFormat {
    pub settings: Arc<GenerationSettings>,
    pub outputs: Arc<OutputsWanted>,
    /// How tokens become text. It is `None` if no text is made.
    pub text: Option<OutputOptions>,
    /// `None` unless the prompt is a conversation.
    pub parsing: Option<Parsing>,
    /// The prompt as it was sent or rendered, if it was not ids and the reply repeats it.
    pub prompt_text: Option<String>,
}

/// How the answer to a conversation is taken apart. The default leaves it as plain text.
#[derive(Clone, Copy, Debug, Default)]
pub struct Parsing {
    pub reasoning: Option<Reasoning>,
    pub reasoning_text: ReasoningText,
    pub tools: Option<ToolFormat>,
    pub has_response_template: bool,
    pub parallel_tool_calls: bool,
    pub continues_message: bool,
}
