//! The variables that a chat request gives its template, among them each client's way to turn thinking on or off.

use baton_request::{ApiError, require};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Deserialize, JsonSchema)]
pub struct VariableFields {
    /// Variables for the template. They take the place of what the next fields set.
    chat_template_kwargs: Option<Map<String, Value>>,
    documents: Option<Vec<Value>>,
    /// Sets both `enable_thinking` and `thinking`, since templates differ in which they read.
    enable_thinking: Option<bool>,
    /// Also turns thinking on, or with `none` off.
    reasoning_effort: Option<Value>,
    /// `{"effort", "enabled", "max_tokens"}`. The last is a thinking budget.
    reasoning: Option<Value>,
    /// `{"type": "enabled" or "disabled", "effort", "budget_tokens"}`, or a boolean.
    thinking: Option<Value>,
}

impl VariableFields {
    pub fn into_variables(self) -> Result<Map<String, Value>, ApiError> {
        let (reasoning, thinking) = (self.reasoning.unwrap_or_default(), self.thinking.unwrap_or_default());
        let efforts = [&thinking["effort"], &reasoning["effort"], &self.reasoning_effort.unwrap_or_default()];
        let effort = efforts.into_iter().find(|effort| !effort.is_null());
        let effort = effort.map(|effort| if effort == "off" { Value::from("none") } else { effort.clone() });
        let is_tier_or_share = effort.as_ref().is_none_or(|effort| effort.is_string() || effort.is_number());
        require!(is_tier_or_share, "reasoning_effort", "must be a word such as `low`, or a number");
        let thinks = (self.enable_thinking.or(thinking.as_bool()))
            .or(thinking["type"].as_str().map(|kind| kind != "disabled"))
            .or(effort.as_ref().map(|effort| effort != "none"))
            .or(reasoning["enabled"].as_bool());

        let shorthands = [
            ("documents", self.documents.map(Value::from)),
            ("enable_thinking", thinks.map(Value::from)),
            ("thinking", thinks.map(Value::from)),
            ("reasoning_effort", effort),
        ];
        let mut variables = self.chat_template_kwargs.unwrap_or_default();
        for (name, value) in shorthands {
            if let Some(value) = value {
                variables.entry(name).or_insert(value);
            }
        }
        Ok(variables)
    }
}
