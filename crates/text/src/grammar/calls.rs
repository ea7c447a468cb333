//! Tool calls, and what may be written in their place.

use serde_json::{Value, json};

use super::lark::{ANY_TEXT, Lark, one_of, quote};
use super::{NoCall, Tool, invalid, schema};
use crate::output::{HERMES_CLOSER, MISTRAL_ARGUMENTS};
use crate::{Error, Result, ToolFormat};

/// Llama's parser would take a brace at the start for a call.
const TEXT_WITHOUT_LEADING_BRACE: &str = r"/\s*(?:[^\s{](?s:.*))?/";

impl Lark<'_> {
    pub fn tool_calls(
        &mut self,
        format: ToolFormat,
        tools: &[Tool],
        parallel: bool,
        instead: &NoCall,
    ) -> Result<String> {
        let arguments = tools.iter().map(|tool| arguments_schema(tool, &mut self.steps)).collect::<Result<Vec<_>>>()?;
        if let (ToolFormat::Llama, NoCall::Json(answer)) = (format, instead) {
            return self.bare_call_or_answer(tools, arguments, answer);
        }
        let headed = format == ToolFormat::Mistral && self.tokenizer.token_id(MISTRAL_ARGUMENTS).is_some();
        let key = if format == ToolFormat::Llama { "parameters" } else { "arguments" };
        let call = one_of(tools.iter().zip(arguments).map(|(tool, arguments)| {
            let arguments = self.simple_json(arguments)?;
            Ok(if headed {
                format!("{} {} {arguments}", quote(&tool.name), self.literal(MISTRAL_ARGUMENTS))
            } else {
                format!("{} {arguments} \"}}\"", quote(&format!("{{\"name\": {}, \"{key}\": ", json!(tool.name))))
            })
        }))?;
        let call = self.rule("", &call);

        let opener = format.opener();
        let (first, between, last) = match format {
            ToolFormat::Hermes => ("\n", format!("\n{HERMES_CLOSER}\n{opener}\n"), format!("\n{HERMES_CLOSER}")),
            ToolFormat::Llama => ("", "; ".into(), String::new()),
            ToolFormat::Mistral if headed => ("", opener.into(), String::new()),
            ToolFormat::Mistral => ("[", ", ".into(), "]".into()),
        };
        let more = if parallel { format!("({} {call})*", self.literal(&between)) } else { String::new() };
        let calls = self.rule("", &format!("{call} {more} {}", self.literal(&last)));
        let opened = match format {
            ToolFormat::Llama => calls.clone(),
            _ => format!("{} {calls}", self.literal(&format!("{opener}{first}"))),
        };
        Ok(match instead {
            NoCall::Forbidden => opened,
            NoCall::Json(answer) => format!("({opened} | {})", self.json(answer)?),
            NoCall::Text if format == ToolFormat::Llama => {
                let text = TEXT_WITHOUT_LEADING_BRACE;
                format!("({text} | {opened} | {} {calls})", self.until_opener(text, opener))
            }
            NoCall::Text => format!("({ANY_TEXT} | {} {} {calls})", self.until_opener(ANY_TEXT, opener), quote(first)),
        })
    }

    /// The parser also takes a special token's name for the opener if the model spells it out.
    fn until_opener(&mut self, text: &str, opener: &str) -> String {
        let spelled = self.rule("[lazy]", &format!("{text} {}", quote(opener)));
        match self.first_special(opener) {
            Some(_) => format!("({spelled} | {text} {})", self.literal(opener)),
            None => spelled,
        }
    }

    /// Both may start with a brace, and a lexer cannot follow two grammars at once. So they become one schema.
    fn bare_call_or_answer(&mut self, tools: &[Tool], arguments: Vec<Value>, answer: &Value) -> Result<String> {
        let embedded = |mut schema: Value, name: String| {
            // Its references are relative to it.
            schema["$id"] = format!("json-schema:///{name}").into();
            schema
        };
        let calls = tools.iter().zip(arguments).enumerate().map(|(index, (tool, arguments))| {
            let properties = json!({"name": {"const": tool.name}, "parameters": embedded(arguments, index.to_string())});
            json!({"type": "object", "properties": properties, "required": ["name", "parameters"], "additionalProperties": false})
        });
        let options: Vec<_> =
            calls.chain([embedded(schema::simplify(answer, &mut self.steps)?, "answer".into())]).collect();
        self.simple_json(json!({"anyOf": options}))
    }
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
