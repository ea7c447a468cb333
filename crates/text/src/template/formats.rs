//! Finds out from a template's source how its model writes tool calls and reasoning.

use super::sources;
use crate::{ReasoningFormat, ResponseTemplate, TextFiles, ToolFormat};

/// The forms of tool call and of reasoning that a template teaches. Finding them does not even parse it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Formats {
    pub tools: Option<ToolFormat>,
    pub reasoning: Option<ReasoningFormat>,
}

impl Formats {
    pub fn of_source(source: &str) -> Self {
        Self { tools: ToolFormat::detect(source), reasoning: ReasoningFormat::detect(source) }
    }

    /// The formats of the model's own template.
    pub fn of_model(files: &TextFiles) -> Self {
        let sources = sources::templates(files).unwrap_or_default();
        let of = |name| sources.get(name).map(|source| Self::of_source(source));
        let plain = of(sources::DEFAULT).unwrap_or_default();
        Self { tools: of(sources::WITH_TOOLS).unwrap_or(plain).tools, ..plain }
    }

    /// What an operator should know if the template takes tools, and its format of calls is unknown.
    pub fn warning_of_source(source: &str) -> Option<&'static str> {
        let takes_tools = source.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == "tools");
        (takes_tools && ToolFormat::detect(source).is_none()).then_some(
            "the chat template takes tools, but its format of tool calls is not recognized; unless \
             --tool-call-parser names one, calls that `tool_choice` does not force may come back as content",
        )
    }

    /// What an operator should know about how the model's own files will serve chats.
    pub fn warnings(files: &TextFiles) -> Vec<String> {
        let (mut warnings, mut has_calls) = (Vec::new(), false);
        match ResponseTemplate::of_model(files) {
            Ok(None) => {}
            Ok(Some(template)) => {
                has_calls = template.has_calls();
                warnings.extend(template.ignored.iter().map(|what| format!("of the `response_template`, {what}")));
            }
            Err(error) => warnings.push(format!("{error}; so it is not used, and the chat template picks the parsers")),
        }
        let Ok(sources) = sources::templates(files) else { return warnings };
        match sources.get(sources::WITH_TOOLS).or(sources.get(sources::DEFAULT)) {
            Some(source) => warnings.extend(Self::warning_of_source(source).filter(|_| !has_calls).map(String::from)),
            // For most models this only means that they are not meant for chats.
            None if files
                .json("config.json")
                .is_ok_and(|config| matches!(config["model_type"].as_str(), Some("deepseek_v32" | "deepseek_v4"))) =>
            {
                warnings.push(
                    "the model has no chat template, since DeepSeek publishes its prompt format only as Python code; \
                     to serve chats, give routers a Jinja file that writes that format with --chat-template FILE"
                        .into(),
                );
            }
            None => {}
        }
        warnings
    }
}
