//! The ways in which models mark reasoning and tool calls.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::tool_syntax::{HermesSyntax, LlamaSyntax, MistralSyntax, ToolSyntax};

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
    pub(super) fn syntax(self) -> &'static dyn ToolSyntax {
        match self {
            Self::Hermes => &HermesSyntax,
            Self::Llama => &LlamaSyntax,
            Self::Mistral => &MistralSyntax,
        }
    }

    pub(crate) fn detect(template: &str) -> Option<Self> {
        [Self::Mistral, Self::Hermes, Self::Llama].into_iter().find(|format| format.syntax().is_taught_by(template))
    }

    pub(crate) fn opener(self) -> &'static str {
        self.syntax().markers()[0]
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
    /// `<think>…</think>`, as Qwen3, DeepSeek-R1 and GLM write it.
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

    /// The reasoning that may begin the answer to a rendered `prompt`. Some templates open the reasoning themselves,
    /// and some close it to turn it off.
    pub fn after(self, prompt: &str) -> Option<Reasoning> {
        let prompt = prompt.trim_end();
        if prompt.ends_with(self.closer()) {
            return None;
        }
        Some(Reasoning { format: self, open: prompt.ends_with(self.opener()) })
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
