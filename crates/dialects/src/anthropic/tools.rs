//! Reads a request's tools and its choice among them.

use baton_request::{ApiError, ToolChoice, require};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::openai::conversation::function_tool;

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `name` and an `input_schema`")]
pub struct InputTool {
    /// Only `custom`.
    r#type: Option<String>,
    name: Option<String>,
    description: Option<String>,
    input_schema: Option<Map<String, Value>>,
    /// They are added to the description.
    input_examples: Option<Vec<Value>>,
    /// Have a grammar enforce the schema.
    strict: Option<bool>,
}

impl InputTool {
    /// Gives the tool at `index` the shape that it has in a chat.
    pub fn into_function(self, index: usize) -> Result<Value, ApiError> {
        let field = |name| format!("tools[{index}].{name}");
        require!(
            self.r#type.is_none_or(|kind| kind == "custom"),
            field("type"),
            "Anthropic's own tools are not supported; give the tool an `input_schema`, and run it in the client"
        );
        let name = self.name.filter(|name| !name.is_empty());
        let name = name.ok_or_else(|| ApiError::invalid(field("name"), "is required"))?;
        let schema = self.input_schema.ok_or_else(|| ApiError::invalid(field("input_schema"), "is required"))?;
        let mut description = self.description;
        for example in self.input_examples.unwrap_or_default() {
            *description.get_or_insert_default() += &format!("\nExample input: {example}");
        }
        Ok(function_tool(&name, description.into(), schema.into(), self.strict.into()))
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `type`")]
pub struct InputToolChoice {
    r#type: ToolChoiceType,
    /// The tool to call, if `type` is `tool`.
    name: Option<String>,
    pub disable_parallel_tool_use: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ToolChoiceType {
    #[default]
    Auto,
    Any,
    Tool,
    None,
}

impl InputToolChoice {
    pub fn into_choice(self) -> Result<ToolChoice, ApiError> {
        match self.r#type {
            ToolChoiceType::Auto => Ok(ToolChoice::Auto),
            ToolChoiceType::Any => Ok(ToolChoice::Required),
            ToolChoiceType::None => Ok(ToolChoice::None),
            ToolChoiceType::Tool => {
                self.name.map(ToolChoice::Named).ok_or_else(|| ApiError::invalid("tool_choice.name", "is required"))
            }
        }
    }
}
