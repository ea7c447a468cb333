//! The ways in which models mark their reasoning.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::names::{self, FormatNames};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ReasoningFormat {
    /// `<think>…</think>`, as Qwen3, DeepSeek-R1 and GLM write it.
    Think,
    /// `[THINK]…[/THINK]`.
    Mistral,
    /// `<|channel>thought…<channel|>`.
    Gemma4,
    /// `<mm:think>…</mm:think>`.
    MinimaxM3,
    /// Messages on the channel `analysis`, as gpt-oss writes them.
    Harmony,
    /// Messages to the recipient `self`.
    Muse,
}

const NAMES: &FormatNames<ReasoningFormat> = &[
    (
        ReasoningFormat::Think,
        &[
            "think",
            "qwen3",
            "qwen3_thinking",
            "deepseek_r1",
            "deepseek_v3",
            "glm45",
            "glm47",
            "kimi_k2",
            "minimax",
            "minimax_m2",
            "nemotron_3",
            "nemotron_v3",
        ],
    ),
    (ReasoningFormat::Mistral, &["mistral"]),
    (ReasoningFormat::Gemma4, &["gemma4"]),
    (ReasoningFormat::MinimaxM3, &["minimax_m3"]),
    (ReasoningFormat::Harmony, &["harmony", "openai_gptoss", "gpt_oss"]),
    (ReasoningFormat::Muse, &["muse", "muse_glimmer"]),
];

/// In a format with channels, this begins each message of an answer. The prompt has the first one.
pub(crate) const MESSAGE_START: &str = "<|start|>assistant";
pub(crate) const HEADER_END: &str = "<|message|>";
/// A model sometimes starts its next message without ending the last.
pub(crate) const BODY_ENDS: [&str; 6] = ["<|start|>", "<|end|>", "<|call|>", "<|return|>", "<|eom|>", "<|eot|>"];
pub(crate) const CHANNEL_MARKS: [&str; 2] =
    ["<|channel|><|constrain|><|message|>", "<|start|><|end|><|call|><|return|><|eom|><|eot|>"];

/// The headers of the messages that are not reasoning or calls.
pub(crate) struct ChannelHeaders {
    pub answer: &'static str,
    /// A remark to the user before a call.
    pub commentary: &'static str,
}

impl ReasoningFormat {
    pub(crate) fn detect(template: &str) -> Option<Self> {
        let has = |text| template.contains(text);
        if has(HEADER_END) && has("<|channel|>") {
            return Some(Self::Harmony);
        } else if has(HEADER_END) && has("to=self") {
            return Some(Self::Muse);
        }
        [Self::Gemma4, Self::MinimaxM3, Self::Think, Self::Mistral]
            .into_iter()
            .find(|format| has(format.opener()) || has(format.closer()))
    }

    pub(crate) fn opener(self) -> &'static str {
        match self {
            Self::Think => "<think>",
            Self::Mistral => "[THINK]",
            Self::Gemma4 => "<|channel>thought",
            Self::MinimaxM3 => "<mm:think>",
            Self::Harmony => "<|channel|>analysis<|message|>",
            Self::Muse => " to=self<|message|>",
        }
    }

    pub(crate) fn closer(self) -> &'static str {
        match self {
            Self::Think => "</think>",
            Self::Mistral => "[/THINK]",
            Self::Gemma4 => "<channel|>",
            Self::MinimaxM3 => "</mm:think>",
            Self::Harmony => "<|end|>",
            Self::Muse => "<|eom|>",
        }
    }

    /// The mark with which the model begins an answer that has no reasoning, if it writes one.
    pub(crate) fn mark_of_none(self) -> Option<&'static str> {
        (self == Self::MinimaxM3).then(|| self.closer())
    }

    pub(crate) fn headers(self) -> Option<ChannelHeaders> {
        let (answer, commentary) = match self {
            Self::Harmony => ("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
            Self::Muse => (" to=user<|message|>", " to=commentary<|message|>"),
            _ => return None,
        };
        Some(ChannelHeaders { answer, commentary })
    }

    /// Whether the whole answer is a series of messages with headers, which must be parsed even to get plain text.
    pub fn has_channels(self) -> bool {
        self.headers().is_some()
    }

    /// The reasoning that may begin the answer to a rendered `prompt`. Some templates open the reasoning themselves,
    /// and some close it to turn it off.
    pub fn after(self, prompt: &str) -> Option<Reasoning> {
        let prompt = prompt.trim_end();
        if self.has_channels() {
            return prompt.ends_with(MESSAGE_START).then_some(Reasoning { format: self, open: false });
        } else if prompt.ends_with(self.closer()) {
            return None;
        }
        Some(Reasoning { format: self, open: prompt.ends_with(self.opener()) })
    }

    /// The same for a prompt that is not a chat, and so may stop in the middle of its reasoning.
    pub fn after_raw(self, prompt: &str) -> Option<Reasoning> {
        let open = prompt.rfind(self.opener()) > prompt.rfind(self.closer());
        if open { Some(Reasoning { format: self, open }) } else { self.after(prompt) }
    }
}

impl FromStr for ReasoningFormat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        names::find(NAMES, "reasoning", name)
    }
}

impl fmt::Display for ReasoningFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(names::name_of(NAMES, self))
    }
}

/// Reasoning that an answer may start with. `ReasoningFormat::after` makes one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reasoning {
    pub format: ReasoningFormat,
    /// The prompt has already opened it.
    pub open: bool,
}
