//! The ways in which models mark reasoning and tool calls.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub(crate) const HERMES_CLOSER: &str = "</tool_call>";
pub(crate) const MISTRAL_ARGUMENTS: &str = "[ARGS]";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToolFormat {
    /// `<tool_call>{"name": …, "arguments": {…}}</tool_call>`, anywhere in the text. Qwen uses it too.
    Hermes,
    /// `{"name": …, "parameters": {…}}`, at the start or after `<|python_tag|>`.
    Llama,
    /// `[TOOL_CALLS][{"name": …, "arguments": {…}}, …]`, or the newer `[TOOL_CALLS]name[ARGS]{…}`.
    Mistral,
}

impl ToolFormat {
    pub(crate) fn detect(template: &str) -> Option<Self> {
        let has = |text| template.contains(text);
        if has("[TOOL_CALLS]") {
            Some(Self::Mistral)
        } else if has("<tool_call>") {
            // Some models put XML or plain lines between the same tags.
            (!has("<function=") && !has("<arg_key>")).then_some(Self::Hermes)
        } else {
            (has("<|python_tag|>") || has("<|start_header_id|>") && has("\"parameters\"")).then_some(Self::Llama)
        }
    }

    /// Every mark of the format, starting with the one that opens a call.
    pub(crate) fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes => &["<tool_call>", HERMES_CLOSER],
            Self::Llama => &["<|python_tag|>"],
            Self::Mistral => &["[TOOL_CALLS]", "[CALL_ID]", MISTRAL_ARGUMENTS],
        }
    }

    pub(crate) fn opener(self) -> &'static str {
        self.markers()[0]
    }
}

impl FromStr for ToolFormat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "hermes" | "qwen" | "qwen25" => Ok(Self::Hermes),
            "llama" | "llama3" | "llama3_json" => Ok(Self::Llama),
            "mistral" => Ok(Self::Mistral),
            _ => Err(format!("unknown tool call format `{name}`; choose hermes, llama or mistral")),
        }
    }
}

impl fmt::Display for ToolFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Hermes => "hermes",
            Self::Llama => "llama",
            Self::Mistral => "mistral",
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReasoningFormat {
    /// `<think>…</think>`: Qwen3, DeepSeek-R1, GLM.
    Think,
    /// `[THINK]…[/THINK]`.
    Mistral,
}

impl ReasoningFormat {
    pub(crate) fn detect(template: &str) -> Option<Self> {
        [Self::Think, Self::Mistral]
            .into_iter()
            .find(|format| template.contains(format.opener()) || template.contains(format.closer()))
    }

    pub(crate) fn opener(self) -> &'static str {
        match self {
            Self::Think => "<think>",
            Self::Mistral => "[THINK]",
        }
    }

    pub(crate) fn closer(self) -> &'static str {
        match self {
            Self::Think => "</think>",
            Self::Mistral => "[/THINK]",
        }
    }

    /// Where the answer to a rendered `prompt` starts: some templates open the reasoning themselves, and some close it
    /// to turn it off.
    pub fn after(self, prompt: &str) -> Option<Reasoning> {
        let prompt = prompt.trim_end();
        (!prompt.ends_with(self.closer())).then(|| Reasoning { format: self, open: prompt.ends_with(self.opener()) })
    }
}

impl FromStr for ReasoningFormat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "think" | "qwen3" | "deepseek-r1" | "deepseek_r1" => Ok(Self::Think),
            "mistral" => Ok(Self::Mistral),
            _ => Err(format!("unknown reasoning format `{name}`; choose think or mistral")),
        }
    }
}

impl fmt::Display for ReasoningFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Think => "think",
            Self::Mistral => "mistral",
        })
    }
}

/// Reasoning that an answer may start with. `ReasoningFormat::after` makes one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reasoning {
    pub format: ReasoningFormat,
    /// The prompt has already opened it.
    pub open: bool,
}
