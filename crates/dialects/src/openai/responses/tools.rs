//! Presents a request's tools as the flat list of functions that chat templates know, and remembers what each was.

use std::collections::HashMap;

use baton_request::{ApiError, ToolChoice, limits, require};
use baton_text::{INPUT_PARAMETER, InputGrammar};
use serde_json::{Value, json};

use crate::openai::conversation::function_tool;

/// Stands between a namespace and a name. Every format of calls can write it.
const SEPARATOR: &str = "__";
/// About what a name costs in memory besides its text.
const NAME_BYTES: usize = 96;

/// The name under which the model knows a tool.
pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace.filter(|namespace| !namespace.is_empty()) {
        Some(namespace) if namespace.ends_with(SEPARATOR) => [namespace, name].concat(),
        Some(namespace) => [namespace, SEPARATOR, name].concat(),
        None => name.to_owned(),
    }
}

/// A tool as the client knows it.
pub struct DeclaredTool {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

/// The request's tools, by their flat names.
#[derive(Default)]
pub struct ToolNames(HashMap<String, DeclaredTool>);

impl ToolNames {
    pub fn get(&self, flat_name: &str) -> Option<&DeclaredTool> {
        self.0.get(flat_name)
    }

    pub fn bytes(&self) -> usize {
        self.0.keys().map(|name| 2 * (NAME_BYTES + name.len())).sum()
    }
}

#[derive(Default)]
pub struct ToolList {
    pub functions: Vec<Value>,
    pub grammars: HashMap<String, InputGrammar>,
    pub names: ToolNames,
}

impl ToolList {
    pub fn add(&mut self, field: &str, tools: Vec<Value>) -> Result<(), ApiError> {
        for (index, mut tool) in tools.into_iter().enumerate() {
            let field = format!("{field}[{index}]");
            if tool["type"] != "namespace" {
                self.add_one(&field, tool, None, "")?;
                continue;
            }
            let Value::Array(members) = tool["tools"].take() else {
                return Err(ApiError::invalid(field + ".tools", "must be a list"));
            };
            let (namespace, most) = (name_of(&field, &tool)?, limits::NAMESPACE_BYTES);
            require!(namespace.len() <= most, field + ".name", "is longer than {most} bytes");
            // A template has no place for a namespace's description, so it leads that of the first member.
            let mut lead = tool["description"].as_str();
            for (index, member) in members.into_iter().enumerate() {
                self.add_one(&format!("{field}.tools[{index}]"), member, Some(namespace), lead.take().unwrap_or(""))?;
            }
        }
        Ok(())
    }

    fn add_one(&mut self, field: &str, mut tool: Value, namespace: Option<&str>, lead: &str) -> Result<(), ApiError> {
        require!(self.functions.len() < limits::TOOLS, "tools", "has more than {} entries", limits::TOOLS);
        let is_custom = tool["type"] == "custom";
        require!(
            is_custom || tool["type"] == "function",
            format!("{field}.type"),
            "{} is not served, since Baton hosts no tools; leave it out, or declare a `function` or `custom` tool \
             that the client runs",
            tool["type"]
        );
        let name = name_of(field, &tool)?.to_owned();
        let flat = flat_name(namespace, &name);
        let description = match tool["description"].take() {
            own if lead.is_empty() => own,
            Value::String(own) => format!("{lead}\n\n{own}").into(),
            _ => lead.into(),
        };
        let (parameters, strict) = if is_custom {
            let grammar = input_grammar(field, &tool["format"])?;
            let parameters = input_parameters(grammar.as_ref());
            self.grammars.extend(grammar.map(|grammar| (flat.clone(), grammar)));
            // Only a grammar can make sure that the call has its input, and nothing else.
            (parameters, true.into())
        } else {
            (tool["parameters"].take(), tool["strict"].take())
        };
        require!(parameters.is_null() || parameters.is_object(), format!("{field}.parameters"), "must be an object");
        require!(strict.is_null() || strict.is_boolean(), format!("{field}.strict"), "must be a boolean");

        self.functions.push(function_tool(&flat, description, parameters, strict));
        let declared = DeclaredTool { name, namespace: namespace.map(str::to_owned), is_custom };
        let is_new = self.names.0.insert(flat.clone(), declared).is_none();
        require!(is_new, format!("{field}.name"), "another tool also has the name `{flat}`");
        Ok(())
    }

    pub fn choice(&self, choice: &Value) -> Result<ToolChoice, ApiError> {
        match (choice.as_str(), choice["type"].as_str()) {
            _ if choice.is_null() => Ok(ToolChoice::Auto),
            (Some("auto"), _) => Ok(ToolChoice::Auto),
            (Some("none"), _) => Ok(ToolChoice::None),
            (Some("required"), _) => Ok(ToolChoice::Required),
            (_, Some("function" | "custom")) => self.chosen("tool_choice", choice).map(ToolChoice::Named),
            (_, Some("allowed_tools")) => {
                let required = choice["mode"] == "required";
                require!(required || choice["mode"] == "auto", "tool_choice.mode", "must be `auto` or `required`");
                let (field, most) = ("tool_choice.tools", limits::TOOLS);
                let tools = choice["tools"].as_array().filter(|tools| tools.len() <= most);
                let tools =
                    tools.ok_or_else(|| ApiError::invalid(field, format!("must be a list of at most {most}")))?;
                let names = tools.iter().map(|tool| self.chosen(field, tool)).collect::<Result<_, _>>()?;
                Ok(ToolChoice::Allowed { names, required })
            }
            _ => Err(ApiError::invalid(
                "tool_choice",
                "must be `none`, `auto`, `required`, a named function or custom tool, or `allowed_tools`",
            )),
        }
    }

    /// Gives the flat name of the tool that a choice means. It need not name the namespace if that leaves no doubt.
    fn chosen(&self, field: &str, choice: &Value) -> Result<String, ApiError> {
        let name = flat_name(choice["namespace"].as_str(), name_of(field, choice)?);
        let mut alike = self.names.0.iter().filter(|(_, tool)| tool.name == name);
        Ok(match (self.names.get(&name), alike.next(), alike.next()) {
            (None, Some((flat, _)), None) => flat.clone(),
            _ => name.clone(),
        })
    }
}

fn name_of<'a>(field: &str, tool: &'a Value) -> Result<&'a str, ApiError> {
    let name = tool["name"].as_str().filter(|name| !name.is_empty());
    name.ok_or_else(|| ApiError::invalid(format!("{field}.name"), "is required"))
}

fn input_grammar(field: &str, format: &Value) -> Result<Option<InputGrammar>, ApiError> {
    if format.is_null() || format["type"] == "text" {
        return Ok(None);
    }
    require!(format["type"] == "grammar", format!("{field}.format.type"), "must be `text` or `grammar`");
    match (format["syntax"].as_str(), format["definition"].as_str()) {
        (Some("lark"), Some(text)) => Ok(Some(InputGrammar::Lark(text.into()))),
        (Some("regex"), Some(text)) => Ok(Some(InputGrammar::Regex(text.into()))),
        (_, None) => Err(ApiError::invalid(format!("{field}.format.definition"), "must be a string")),
        _ => Err(ApiError::invalid(format!("{field}.format.syntax"), "must be `lark` or `regex`")),
    }
}

/// The model is shown the grammar, since one that only meets it as a mask writes poor input.
fn input_parameters(grammar: Option<&InputGrammar>) -> Value {
    let description = match grammar {
        None => "The whole input, as plain text.".to_owned(),
        Some(InputGrammar::Lark(text)) => format!("The whole input, which must match this Lark grammar:\n{text}"),
        Some(InputGrammar::Regex(text)) => format!("The whole input, which must match this regex: {text}"),
    };
    let properties = json!({INPUT_PARAMETER: {"type": "string", "description": description}});
    json!({"type": "object", "properties": properties, "required": [INPUT_PARAMETER]})
}
