//! Decides which tools an answer may call, and how much of that a grammar enforces.

use baton_text::{Constraint, GrammarSpec, NoCall, Tool, ToolFormat, ToolTypes};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::conversation::{Conversation, ToolChoice};
use crate::error::ApiError;
use crate::json::Lenient;
use crate::request::RequestedGrammar;
use crate::require;

/// The calls that an answer may make.
pub struct AllowedCalls {
    tools: Vec<Tool>,
    pub(super) types: ToolTypes,
    parallel: bool,
    demand: CallDemand,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum CallDemand {
    Nothing,
    /// Any call that is made must be valid.
    Validity,
    Call,
}

fn is_strict(tool: &Value) -> bool {
    strictness(tool) == Some(true)
}

/// Reads a tool's `strict`. Returns `None` if that is given and is not a boolean.
fn strictness(tool: &Value) -> Option<bool> {
    Option::<bool>::deserialize(Lenient(&tool["function"]["strict"])).ok().map(Option::unwrap_or_default)
}

impl AllowedCalls {
    /// Checks the tools against the choice. Returns `None` if there is nothing to call.
    pub(super) fn new(chat: &Conversation) -> Result<Option<Self>, ApiError> {
        let (tools, choice) = (&chat.tools, &chat.tool_choice);
        let names: Vec<&str> = tools.iter().enumerate().map(tool_name).collect::<Result<_, _>>()?;
        let (only, demand) = match choice {
            ToolChoice::None => return Ok(None),
            ToolChoice::Auto if tools.iter().any(is_strict) => (None, CallDemand::Validity),
            ToolChoice::Auto => (None, CallDemand::Nothing),
            ToolChoice::Required => (None, CallDemand::Call),
            ToolChoice::Named(name) => (Some(std::slice::from_ref(name)), CallDemand::Call),
            ToolChoice::Allowed { names, required: true } => (Some(&names[..]), CallDemand::Call),
            ToolChoice::Allowed { names, required: false } => (Some(&names[..]), CallDemand::Validity),
        };
        let are_known = only.into_iter().flatten().all(|name| names.contains(&name.as_str()));
        let tool = |(name, tool): (&str, &Value)| {
            let is_checked = demand == CallDemand::Call || is_strict(tool);
            Tool {
                name: name.into(),
                parameters: if is_checked { tool["function"]["parameters"].clone() } else { json!({}) },
                input: chat.input_grammars.get(name).cloned(),
            }
        };
        let types =
            ToolTypes::new(names.iter().zip(tools).map(|(name, tool)| (*name, &tool["function"]["parameters"])));
        let is_allowed = |name: &str| only.is_none_or(|only| only.iter().any(|allowed| allowed == name));
        let tools: Vec<Tool> = names.into_iter().zip(tools).filter(|(name, _)| is_allowed(name)).map(tool).collect();
        require!(
            are_known && (demand != CallDemand::Call || !tools.is_empty()),
            "tool_choice",
            "demands a tool that is not in `tools`"
        );
        let parallel = chat.parallel_tool_calls && !matches!(choice, ToolChoice::Named(_));
        Ok((!tools.is_empty()).then_some(Self { tools, types, parallel, demand }))
    }

    /// Whether a grammar must tell calls from other answers, for which it needs the model's own format.
    pub(super) fn are_optional_under_grammar(&self, given: Option<&RequestedGrammar>) -> bool {
        match (self.demand, given.map(|given| &given.spec.constraint)) {
            (CallDemand::Call, _) => false,
            (_, Some(constraint)) => matches!(constraint, Constraint::JsonSchema(_) | Constraint::JsonObject),
            (demand, None) => demand == CallDemand::Validity,
        }
    }

    /// Gives the grammar that replaces the request's own, if the calls need one.
    pub(super) fn grammar(self, format: ToolFormat, given: Option<&RequestedGrammar>) -> Option<RequestedGrammar> {
        let instead = match (self.demand, given.map(|given| &given.spec.constraint)) {
            (CallDemand::Call, _) => NoCall::Forbidden,
            (_, Some(Constraint::JsonSchema(schema))) => NoCall::Json(schema.clone()),
            (_, Some(Constraint::JsonObject)) => NoCall::Json(json!({"type": "object"})),
            (CallDemand::Validity, None) => NoCall::Text,
            _ => return None,
        };
        let answer = if let NoCall::Json(_) = instead { given } else { None };
        let constraint = Constraint::ToolCalls { format, tools: self.tools, parallel: self.parallel, instead };
        Some(RequestedGrammar {
            field: answer.map_or("tools", |answer| answer.field),
            spec: GrammarSpec { whitespace: answer.and_then(|it| it.spec.whitespace.clone()), ..constraint.into() },
        })
    }
}

fn tool_name((index, tool): (usize, &Value)) -> Result<&str, ApiError> {
    require!(
        tool["type"].is_null() || tool["type"] == "function",
        format!("tools[{index}].type"),
        "must be `function`; custom tools are served only on /v1/responses"
    );
    let parameters = &tool["function"]["parameters"];
    require!(
        parameters.is_null() || parameters.is_object(),
        format!("tools[{index}].function.parameters"),
        "must be a JSON schema object"
    );
    require!(strictness(tool).is_some(), format!("tools[{index}].function.strict"), "must be a boolean");
    let name = tool["function"]["name"].as_str().filter(|name| !name.is_empty());
    name.ok_or_else(|| ApiError::invalid(format!("tools[{index}].function.name"), "is required"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strict_is_read_like_any_other_boolean() {
        let read = [json!(null), json!(true), json!("true"), json!(1), json!(0), json!([])]
            .map(|strict| strictness(&json!({"function": {"strict": strict}})));
        assert_eq!(read, [Some(false), Some(true), Some(true), Some(true), Some(false), None]);
    }
}
