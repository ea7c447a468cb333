//! The ways in which clients other than vLLM's ask for a thinking budget.

use baton_request::{ApiError, require};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::json::JsonDocument;

/// SGLang's arguments for logit processors, of which only this one is known.
#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct CustomParams {
    /// The same as `thinking_token_budget`.
    pub thinking_budget: Option<i64>,
}

/// These also give the template its variables, and are described there.
#[derive(Deserialize)]
struct NestedBudgets {
    thinking: Option<Value>,
    reasoning: Option<Value>,
}

/// Reads `thinking.budget_tokens` and `reasoning.max_tokens`.
pub fn nested_budgets(document: JsonDocument) -> Result<[(&'static str, Option<i64>); 2], ApiError> {
    let NestedBudgets { thinking, reasoning } = document.read()?;
    let read = |field: &'static str, tokens: &Value| {
        require!(tokens.is_null() || tokens.is_i64(), field, "must be a whole number");
        Ok::<_, ApiError>((field, tokens.as_i64()))
    };
    Ok([
        read("thinking.budget_tokens", &thinking.unwrap_or_default()["budget_tokens"])?,
        read("reasoning.max_tokens", &reasoning.unwrap_or_default()["max_tokens"])?,
    ])
}

/// Gives the budget that honours all of these fields.
pub fn least_budget(budgets: impl IntoIterator<Item = (&'static str, Option<i64>)>) -> Result<Option<i64>, ApiError> {
    let mut least = None;
    for (field, tokens) in budgets {
        let Some(tokens) = tokens.filter(|&tokens| tokens != -1) else { continue };
        require!(tokens >= 0, field, "must be 0 or more, or -1 for no limit");
        least = Some(least.map_or(tokens, |least: i64| least.min(tokens)));
    }
    Ok(least)
}
