//! The formats of tool calls: their names, and how a chat template shows which one its model writes.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::syntax::{self, CallSyntax};
use crate::output::ReasoningFormat;
use crate::output::names::{self, FormatNames};

/// The constant of the same name in `syntax` shows each format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToolFormat {
    Hermes,
    Llama,
    Mistral,
    Granite,
    Phi,
    QwenXml,
    Glm45,
    Glm47,
    DeepseekV3,
    DeepseekV31,
    DeepseekV32,
    DeepseekV4,
    MinimaxM2,
    MinimaxM3,
    Kimi,
    Harmony,
    Muse,
    Gemma4,
    Lfm2,
    Pythonic,
    PythonCode,
}

const NAMES: &FormatNames<ToolFormat> = &[
    (ToolFormat::Hermes, &["hermes", "qwen", "qwen25", "granite4"]),
    (ToolFormat::Llama, &["llama", "llama3", "llama3_json"]),
    (ToolFormat::Mistral, &["mistral"]),
    (ToolFormat::Granite, &["granite"]),
    (ToolFormat::Phi, &["phi4_mini_json"]),
    (ToolFormat::QwenXml, &["qwen3_coder", "qwen3_xml"]),
    (ToolFormat::Glm45, &["glm45", "glm"]),
    (ToolFormat::Glm47, &["glm47"]),
    (ToolFormat::DeepseekV3, &["deepseek_v3", "deepseekv3"]),
    (ToolFormat::DeepseekV31, &["deepseek_v31", "deepseekv31"]),
    (ToolFormat::DeepseekV32, &["deepseek_v32", "deepseekv32"]),
    (ToolFormat::DeepseekV4, &["deepseek_v4", "deepseekv4"]),
    (ToolFormat::MinimaxM2, &["minimax_m2"]),
    (ToolFormat::MinimaxM3, &["minimax_m3"]),
    (ToolFormat::Kimi, &["kimi_k2"]),
    (ToolFormat::Harmony, &["harmony", "openai", "gpt_oss"]),
    (ToolFormat::Muse, &["muse", "muse_glimmer"]),
    (ToolFormat::Gemma4, &["gemma4"]),
    (ToolFormat::Lfm2, &["lfm2"]),
    (ToolFormat::Pythonic, &["pythonic", "llama4_pythonic"]),
    (ToolFormat::PythonCode, &["python_code"]),
];

/// A template teaches the first format for which it has all the texts. Many formats share Hermes's tags, so it is late.
const SIGNS: &[(ToolFormat, &[&str])] = &[
    (ToolFormat::Mistral, &["[TOOL_CALLS]"]),
    (ToolFormat::Muse, &["<atem:invoke"]),
    (ToolFormat::Harmony, &["<|channel|>", "<|call|>"]),
    (ToolFormat::Gemma4, &["<|tool_call>"]),
    (ToolFormat::MinimaxM3, &[syntax::MINIMAX_MARK, "<invoke"]),
    (ToolFormat::MinimaxM2, &["<minimax:tool_call>"]),
    (ToolFormat::Kimi, &["<|tool_calls_section_begin|>"]),
    (ToolFormat::DeepseekV32, &["｜DSML｜", "function_calls"]),
    (ToolFormat::DeepseekV4, &["｜DSML｜"]),
    (ToolFormat::DeepseekV3, &["<｜tool▁sep｜>", "```json"]),
    (ToolFormat::DeepseekV31, &["<｜tool▁sep｜>"]),
    (ToolFormat::QwenXml, &["<tool_call>", "<function="]),
    (ToolFormat::Glm47, &["<tool_call>", "</arg_key><arg_value>"]),
    (ToolFormat::Glm45, &["<tool_call>", "<arg_key>"]),
    (ToolFormat::Lfm2, &["<|tool_call_start|>"]),
    (ToolFormat::Lfm2, &["<|im_start|>", "List of tools: "]),
    (ToolFormat::Phi, &["<|tool|>", "<|/tool|>"]),
    (ToolFormat::Phi, &["functools["]),
    (ToolFormat::Granite, &["<|tool_call|>"]),
    (ToolFormat::Hermes, &["<tool_call>"]),
    (ToolFormat::Pythonic, &["[func_name1("]),
    (ToolFormat::Llama, &["<|python_tag|>"]),
    (ToolFormat::Llama, &["<|start_header_id|>", "\"parameters\""]),
];

impl ToolFormat {
    pub fn all() -> impl Iterator<Item = Self> {
        NAMES.iter().map(|(format, _)| *format)
    }

    pub(crate) fn detect(template: &str) -> Option<Self> {
        SIGNS.iter().find(|(_, signs)| signs.iter().all(|sign| template.contains(sign))).map(|(format, _)| *format)
    }

    pub(crate) fn syntax(self) -> &'static CallSyntax {
        match self {
            Self::Hermes => &syntax::HERMES,
            Self::Llama => &syntax::LLAMA,
            Self::Mistral => &syntax::MISTRAL,
            Self::Granite => &syntax::GRANITE,
            Self::Phi => &syntax::PHI,
            Self::QwenXml => &syntax::QWEN_XML,
            Self::Glm45 => &syntax::GLM_45,
            Self::Glm47 => &syntax::GLM_47,
            Self::DeepseekV3 => &syntax::DEEPSEEK_V3,
            Self::DeepseekV31 => &syntax::DEEPSEEK_V31,
            Self::DeepseekV32 => &syntax::DEEPSEEK_V32,
            Self::DeepseekV4 => &syntax::DEEPSEEK_V4,
            Self::MinimaxM2 => &syntax::MINIMAX_M2,
            Self::MinimaxM3 => &syntax::MINIMAX_M3,
            Self::Kimi => &syntax::KIMI,
            Self::Harmony => &syntax::HARMONY,
            Self::Muse => &syntax::MUSE,
            Self::Gemma4 => &syntax::GEMMA_4,
            Self::Lfm2 => &syntax::LFM_2,
            Self::Pythonic => &syntax::PYTHONIC,
            Self::PythonCode => &syntax::PYTHON_CODE,
        }
    }

    /// Texts that hold every mark of the format.
    pub(crate) fn marks(self) -> Vec<&'static str> {
        let mut marks = self.syntax().marks();
        if self == Self::Mistral {
            marks.extend(["[CALL_ID]", syntax::MISTRAL_HEADED.name_end]);
        }
        marks
    }

    /// The format with channels of which this one is a part, if it is.
    pub fn reasoning(self) -> Option<ReasoningFormat> {
        match self {
            Self::Harmony => Some(ReasoningFormat::Harmony),
            Self::Muse => Some(ReasoningFormat::Muse),
            _ => None,
        }
    }

    /// The token with which the model hands over to a tool. Not every checkpoint lists it among its stop ids.
    pub fn stop_token(self) -> Option<&'static str> {
        match self {
            Self::Harmony => Some("<|call|>"),
            Self::Gemma4 => Some("<|tool_response>"),
            Self::Glm45 | Self::Glm47 => Some("<|observation|>"),
            _ => None,
        }
    }
}

impl FromStr for ToolFormat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        names::find(NAMES, "tool call", name)
    }
}

impl fmt::Display for ToolFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(names::name_of(NAMES, self))
    }
}
