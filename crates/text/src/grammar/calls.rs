//! Writes the grammar of tool calls, and of what an answer may be in their place.

use serde_json::{Value, json};

use super::lark::{ANY_TEXT, Lark, one_of};
use super::quote::quote;
use super::refusal::invalid;
use super::{NoCall, Tool, schema};
use crate::output::{HERMES_CLOSER, MISTRAL_ARGUMENTS};
use crate::{Error, Result, ToolFormat};

/// Llama's parser would take a brace at the start for a call.
const TEXT_WITHOUT_LEADING_BRACE: &str = r"/\s*(?:[^\s{](?s:.*))?/";

pub fn tool_calls(
    lark: &mut Lark,
    format: ToolFormat,
    tools: &[Tool],
    parallel: bool,
    instead: &NoCall,
) -> Result<String> {
    let arguments = tools.iter().map(|tool| arguments_schema(tool, &mut lark.steps)).collect::<Result<Vec<_>>>()?;
    if let (ToolFormat::Llama, NoCall::Json(answer)) = (format, instead) {
        return bare_call_or_answer(lark, tools, arguments, answer);
    }
    let headed = format == ToolFormat::Mistral && lark.tokenizer.token_id(MISTRAL_ARGUMENTS).is_some();
    let key = if format == ToolFormat::Llama { "parameters" } else { "arguments" };
    let call = one_of(tools.iter().zip(arguments).map(|(tool, arguments)| {
        let arguments = lark.simple_json(arguments)?;
        Ok(if headed {
            format!("{} {} {arguments}", quote(&tool.name), lark.literal(MISTRAL_ARGUMENTS))
        } else {
            format!("{} {arguments} \"}}\"", quote(&format!("{{\"name\": {}, \"{key}\": ", json!(tool.name))))
        })
    }))?;
    let call = lark.rule("", &call);

    let opener = format.opener();
    let (first, between, last) = match format {
        ToolFormat::Hermes => ("\n", format!("\n{HERMES_CLOSER}\n{opener}\n"), format!("\n{HERMES_CLOSER}")),
        ToolFormat::Llama => ("", "; ".into(), String::new()),
        ToolFormat::Mistral if headed => ("", opener.into(), String::new()),
        ToolFormat::Mistral => ("[", ", ".into(), "]".into()),
    };
    let more = if parallel { format!("({} {call})*", lark.literal(&between)) } else { String::new() };
    let calls = lark.rule("", &format!("{call} {more} {}", lark.literal(&last)));
    let opened = match format {
        ToolFormat::Llama => calls.clone(),
        _ => format!("{} {calls}", lark.literal(&format!("{opener}{first}"))),
    };
    Ok(match instead {
        NoCall::Forbidden => opened,
        NoCall::Json(answer) => format!("({opened} | {})", lark.json(answer)?),
        NoCall::Text if format == ToolFormat::Llama => {
            let text = TEXT_WITHOUT_LEADING_BRACE;
            format!("({text} | {opened} | {} {calls})", until_opener(lark, text, opener))
        }
        NoCall::Text => format!("({ANY_TEXT} | {} {} {calls})", until_opener(lark, ANY_TEXT, opener), quote(first)),
    })
}

/// Matches `text` up to the opener of a call. The output parser takes a special token's name for the opener also if the
/// model spells it out.
fn until_opener(lark: &mut Lark, text: &str, opener: &str) -> String {
    let spelled = lark.rule("[lazy]", &format!("{text} {}", quote(opener)));
    match lark.first_special(opener) {
        Some(_) => format!("({spelled} | {text} {})", lark.literal(opener)),
        None => spelled,
    }
}

/// Matches a Llama call or a JSON answer. Both may start with a brace, and a lexer cannot follow two grammars at once,
/// so they become one schema.
fn bare_call_or_answer(lark: &mut Lark, tools: &[Tool], arguments: Vec<Value>, answer: &Value) -> Result<String> {
    let embedded = |mut schema: Value, name: String| {
        // With an id of its own, the embedded schema's references stay relative to it.
        schema["$id"] = format!("json-schema:///{name}").into();
        schema
    };
    let calls = tools.iter().zip(arguments).enumerate().map(|(index, (tool, arguments))| {
        let properties = json!({"name": {"const": tool.name}, "parameters": embedded(arguments, index.to_string())});
        json!({"type": "object", "properties": properties, "required": ["name", "parameters"], "additionalProperties": false})
    });
    let options: Vec<_> =
        calls.chain([embedded(schema::simplify(answer, &mut lark.steps)?, "answer".into())]).collect();
    lark.simple_json(json!({"anyOf": options}))
}

/// Arguments are always an object, and hold only the declared parameters unless the schema says otherwise.
fn arguments_schema(tool: &Tool, steps: &mut usize) -> Result<Value> {
    let mut schema = if tool.parameters.is_null() { json!({"properties": {}}) } else { tool.parameters.clone() };
    if let Some(fields) = schema.as_object_mut() {
        fields.entry("type").or_insert(json!("object"));
        let composed = ["$ref", "allOf", "anyOf", "oneOf"].iter().any(|key| fields.contains_key(*key));
        if fields.contains_key("properties") && !composed {
            fields.entry("additionalProperties").or_insert(json!(false));
        }
    }
    schema::simplify(&schema, steps).map_err(|error| match error {
        Error::Grammar(reason) => invalid(format!("in the parameters of the tool `{}`: {reason}", tool.name)),
        other => other,
    })
}
