//! Writes the grammar of tool calls, and of what an answer may be in their place.

use serde_json::{Value, json};

use super::input::quoted_input;
use super::lark::{ANY_TEXT, Lark, one_of};
use super::quote::quote;
use super::reasoning::{body, body_before_next};
use super::refusal::{invalid, unsupported_in_format};
use super::values::{ArgumentGrammar, check_name};
use super::{INPUT_PARAMETER, NoCall, Tool, schema};
use crate::output::calls::syntax::{ArgumentSyntax, CallSyntax, MISTRAL_HEADED};
use crate::output::reasoning_format::{HEADER_END, MESSAGE_START};
use crate::{Error, ReasoningFormat, Result, ToolFormat};

/// In a format with channels, `is_at_header` says that the answer starts with a header, and not within a message.
pub fn tool_calls(
    lark: &mut Lark,
    format: ToolFormat,
    tools: &[Tool],
    parallel: bool,
    instead: &NoCall,
    is_at_header: bool,
) -> Result<String> {
    let schemas = tools.iter().map(|tool| arguments_schema(tool, &mut lark.steps)).collect::<Result<Vec<_>>>()?;
    if let (ToolFormat::Llama, NoCall::Json(answer)) = (format, instead) {
        return bare_call_or_answer(lark, tools, schemas, answer);
    }
    let is_headed = format == ToolFormat::Mistral && lark.tokenizer.token_id(MISTRAL_HEADED.name_end).is_some();
    let syntax = if is_headed { &MISTRAL_HEADED } else { format.syntax() };
    let call = one_of(tools.iter().zip(schemas).map(|(tool, schema)| {
        one_call(lark, format, syntax, tool, schema).map_err(|error| in_parameters(tool, error))
    }))?;
    let call = lark.rule("", &call);
    match format.reasoning() {
        Some(channels) => {
            let parallel = parallel && format != ToolFormat::Harmony;
            among_messages(lark, channels, &call, parallel, instead, is_at_header)
        }
        None => among_text(lark, syntax, &call, parallel, instead),
    }
}

/// Matches a call from its name on, or in a format with channels its whole message.
fn one_call(lark: &mut Lark, format: ToolFormat, syntax: &CallSyntax, tool: &Tool, schema: Value) -> Result<String> {
    let name = &tool.name;
    let arguments = match syntax.arguments {
        ArgumentSyntax::Envelope(key) => {
            let head = quote(&format!("{{\"name\": {}, \"{key}\": ", json!(name)));
            return Ok(format!("{head} {} \"}}\"", json_arguments(lark, tool, schema)?));
        }
        ArgumentSyntax::Json => json_arguments(lark, tool, schema)?,
        other => ArgumentGrammar::write(lark, other, &schema, tool.input.as_ref())?,
    };
    check_name(name, syntax.arguments, false)?;
    let CallSyntax { first, name_end, call_end, last, .. } = syntax;
    let (head, end) = match format {
        ToolFormat::Kimi => {
            let head = quote(&format!("functions.{name}:"));
            return Ok(format!("{head} /[0-9]{{1,6}}/ {} {arguments}", lark.literal(name_end)));
        }
        ToolFormat::Harmony => (format!("{first}{name}{name_end}"), String::new()),
        ToolFormat::Muse => {
            (format!(" to={name}{HEADER_END}{}{first}{name}{name_end}", syntax.openers[0]), format!("{call_end}{last}"))
        }
        _ => (format!("{name}{name_end}"), (*call_end).into()),
    };
    Ok(format!("{} {arguments} {}", lark.literal(&head), lark.literal(&end)))
}

fn json_arguments(lark: &mut Lark, tool: &Tool, schema: Value) -> Result<String> {
    let Some(input) = &tool.input else { return lark.simple_json(schema) };
    let key = quote(&format!("{{\"{INPUT_PARAMETER}\":"));
    Ok(format!("{key} \" \"? {} \"}}\"", quoted_input(lark, input)?))
}

fn among_text(lark: &mut Lark, syntax: &CallSyntax, call: &str, parallel: bool, instead: &NoCall) -> Result<String> {
    let more = if parallel { format!("({} {call})*", lark.literal(syntax.next)) } else { String::new() };
    let calls = lark.rule("", &format!("{call} {more}"));
    let run = |lark: &Lark, start: &str, closer: &str| {
        format!("{} {calls} {}", lark.literal(start), lark.literal(&[syntax.last, closer].concat()))
    };
    let opened = match syntax.unmarked {
        Some(_) => run(lark, syntax.first, ""),
        None => run(lark, &[syntax.openers[0], syntax.first].concat(), syntax.closer),
    };
    Ok(match instead {
        NoCall::Forbidden => opened,
        // A lexer cannot follow two grammars that start alike.
        NoCall::Json(answer) if syntax.unmarked.is_some() && answer["type"] != "object" => {
            return Err(unsupported_in_format("a choice between calls and JSON that need not be an object"));
        }
        NoCall::Json(answer) => format!("({opened} | {})", lark.json(answer)?),
        NoCall::Text => {
            // The parser would take text that starts like an unmarked call for one.
            let text = syntax.unmarked.map_or(ANY_TEXT.into(), |start| format!(r"/\s*(?:[^\s\{start}](?s:.*))?/"));
            let mut options = vec![text.clone()];
            options.extend(syntax.unmarked.map(|_| opened));
            for (index, opener) in syntax.openers.iter().enumerate() {
                let lead = until_opener(lark, &text, opener);
                // A model that writes another opener than the usual one may not know the end that goes with that.
                let ends = if index == 0 {
                    run(lark, syntax.first, syntax.closer)
                } else {
                    run(lark, syntax.first_after(opener), "")
                };
                options.push(format!("{lead} {ends}"));
            }
            format!("({})", options.join(" | "))
        }
    })
}

fn among_messages(
    lark: &mut Lark,
    format: ReasoningFormat,
    call: &str,
    parallel: bool,
    instead: &NoCall,
    is_at_header: bool,
) -> Result<String> {
    let next = lark.literal(&[format.closer(), MESSAGE_START].concat());
    let calls = if parallel { format!("{call} ({next} {call})*") } else { call.into() };
    let (opened, answer, commentary) = match format.headers().filter(|_| is_at_header) {
        Some(headers) => (calls.clone(), lark.literal(headers.answer), lark.literal(headers.commentary)),
        None => (format!("{next} {calls}"), String::new(), String::new()),
    };
    Ok(match instead {
        NoCall::Forbidden => opened,
        NoCall::Json(schema) => format!("({opened} | {answer} {})", lark.json(schema)?),
        NoCall::Text => {
            format!(
                "({opened} | {answer} {} | {commentary} {} {calls})",
                body(lark, ""),
                body_before_next(lark, format)
            )
        }
    })
}

/// Matches `text` up to the opener of a call. The output parser takes a special token's name for the opener also if the
/// model spells it out.
fn until_opener(lark: &mut Lark, text: &str, opener: &str) -> String {
    let spelled = lark.rule("[lazy]", &format!("{text} {}", quote(opener)));
    match lark.first_special(opener) {
        Some(_) => format!("({spelled} | {})", lark.text_before(&[text.into()], opener)),
        None => spelled,
    }
}

/// Matches a Llama call or a JSON answer. Both may start with a brace, and a lexer cannot follow two grammars at once,
/// so they become one schema.
fn bare_call_or_answer(lark: &mut Lark, tools: &[Tool], arguments: Vec<Value>, answer: &Value) -> Result<String> {
    if tools.iter().any(|tool| tool.input.is_some()) {
        return Err(unsupported_in_format("a custom tool's grammar beside a JSON answer"));
    }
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
    schema::simplify(&schema, steps).map_err(|error| in_parameters(tool, error))
}

fn in_parameters(tool: &Tool, error: Error) -> Error {
    match error {
        Error::Grammar(reason) => invalid(format!("in the parameters of the tool `{}`: {reason}", tool.name)),
        other => other,
    }
}
