//! The output items of a response: one for each block of reasoning, text or call.

use baton_request::{AnswerChoice, FinishCause};
use schemars::JsonSchema;
use serde::Serialize;

use super::custom_input;
use super::tools::ToolNames;
use crate::blocks::{Block, BlockKind};

#[derive(Serialize, JsonSchema)]
pub struct OutputItem<'a> {
    id: String,
    /// `in_progress`, `completed` or `incomplete`.
    status: &'static str,
    #[serde(flatten)]
    pub body: ItemBody<'a>,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ItemBody<'a> {
    Reasoning {
        /// Is empty, since `content` has the reasoning itself.
        summary: [(); 0],
        content: Vec<OutputPart<'a>>,
    },
    Message {
        role: &'static str,
        content: Vec<OutputPart<'a>>,
    },
    FunctionCall {
        #[serde(flatten)]
        tool: CalledTool<'a>,
        arguments: &'a str,
    },
    CustomToolCall {
        #[serde(flatten)]
        tool: CalledTool<'a>,
        input: String,
    },
}

#[derive(Serialize, JsonSchema)]
pub struct CalledTool<'a> {
    call_id: &'a str,
    name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<&'a str>,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputPart<'a> {
    ReasoningText { text: &'a str },
    OutputText { text: &'a str, annotations: [(); 0], logprobs: [(); 0] },
}

impl<'a> OutputPart<'a> {
    /// A call has no parts.
    pub fn of(kind: BlockKind, text: &'a str) -> Option<Self> {
        match kind {
            BlockKind::Reasoning => Some(Self::ReasoningText { text }),
            BlockKind::Text => Some(Self::OutputText { text, annotations: [], logprobs: [] }),
            BlockKind::Call { .. } => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ItemKind {
    Reasoning,
    Message,
    FunctionCall,
    CustomToolCall,
}

pub fn is_cut_short(choice: &AnswerChoice) -> bool {
    matches!(choice.finish, Some(FinishCause::Length | FinishCause::Abort))
}

/// Makes the items of one response.
pub struct ItemWriter {
    tools: ToolNames,
    /// Keeps the items' ids apart from those of other responses, whose own ids a client may have chosen alike.
    nonce: u64,
}

impl ItemWriter {
    pub fn new(tools: ToolNames) -> Self {
        Self { tools, nonce: rand::random() }
    }

    pub fn kind(&self, block: Block) -> ItemKind {
        match block.kind {
            BlockKind::Reasoning => ItemKind::Reasoning,
            BlockKind::Text => ItemKind::Message,
            BlockKind::Call { name, .. } if self.tools.get(name).is_some_and(|tool| tool.is_custom) => {
                ItemKind::CustomToolCall
            }
            BlockKind::Call { .. } => ItemKind::FunctionCall,
        }
    }

    pub fn id(&self, block: Block) -> String {
        let prefix = match self.kind(block) {
            ItemKind::Reasoning => "rs",
            ItemKind::Message => "msg",
            ItemKind::FunctionCall => "fc",
            ItemKind::CustomToolCall => "ctc",
        };
        format!("{prefix}_{:016x}{:08x}", self.nonce, block.index)
    }

    /// Gives the item as a stream announces it, with nothing in it.
    pub fn begun<'a>(&'a self, block: Block<'a>) -> OutputItem<'a> {
        self.item(Block { text: "", ..block }, None, "in_progress")
    }

    pub fn ended<'a>(&'a self, block: Block<'a>, choice: &AnswerChoice) -> OutputItem<'a> {
        let status = if block.is_last && is_cut_short(choice) { "incomplete" } else { "completed" };
        self.item(block, OutputPart::of(block.kind, block.text), status)
    }

    fn item<'a>(&'a self, block: Block<'a>, part: Option<OutputPart<'a>>, status: &'static str) -> OutputItem<'a> {
        let body = match block.kind {
            BlockKind::Reasoning => ItemBody::Reasoning { summary: [], content: Vec::from_iter(part) },
            BlockKind::Text => ItemBody::Message { role: "assistant", content: Vec::from_iter(part) },
            BlockKind::Call { id, name } => {
                // A name that the model has made up is passed on, for the client to answer with an error.
                let declared = self.tools.get(name);
                let name = declared.map_or(name, |tool| &tool.name);
                let tool = CalledTool { call_id: id, name, namespace: declared.and_then(|it| it.namespace.as_deref()) };
                match self.kind(block) {
                    ItemKind::CustomToolCall => {
                        ItemBody::CustomToolCall { tool, input: custom_input::decode(block.text, 0).0 }
                    }
                    _ => ItemBody::FunctionCall { tool, arguments: block.text },
                }
            }
        };
        OutputItem { id: self.id(block), status, body }
    }
}
