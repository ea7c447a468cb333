//! Writes a constraint in llguidance's dialect of Lark.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::{Constraint, GrammarSpec, Tool, check_size, gbnf, invalid};
use crate::output::{HERMES_CLOSER, MISTRAL_ARGUMENTS};
use crate::{Reasoning, Result, Tokenizer, ToolFormat};

/// One space, or a new line and its indent. Given free rein, small models write whitespace until they run out.
const JSON_WHITESPACE: &str = r"\x20|\n[\x20\t]{0,20}";
pub(super) const ANY_TEXT: &str = "/(?s:.*)/";

pub(super) fn translate(spec: &GrammarSpec, tokenizer: &Tokenizer) -> Result<TopLevelGrammar> {
    let whitespace = spec.whitespace.as_deref().unwrap_or(JSON_WHITESPACE);
    let mut lark = Lark { tokenizer, whitespace, rules: Vec::new(), grammars: Vec::new(), bytes: 0 };
    let reasoning = spec.reasoning.map(|reasoning| lark.reasoning(reasoning)).unwrap_or_default();
    let body = match &spec.constraint {
        Constraint::JsonSchema(schema) => lark.json(schema)?,
        Constraint::JsonObject => lark.json(&json!({"type": "object"}))?,
        Constraint::Regex(pattern) => regex(pattern),
        Constraint::Choice(choices) => {
            // As one terminal, so that a choice may be the start of another.
            let terminal = format!("CHOICE: {}", one_of(choices.iter().map(|choice| Ok(quote(choice))))?);
            lark.rules.push(terminal);
            "CHOICE".into()
        }
        Constraint::Grammar(text) => lark.grammar(text)?,
        Constraint::StructuralTag(tag) => lark.structural_tag(tag)?,
        Constraint::ToolCalls { format, tools, parallel } => lark.tool_calls(*format, tools, *parallel)?,
    };
    let start = GrammarWithLexer::from_lark(format!("start: {reasoning} {body}\n{}\n", lark.rules.join("\n")));
    lark.grammars.insert(0, start);
    Ok(TopLevelGrammar { grammars: lark.grammars, max_tokens: None })
}

/// A grammar being written. Its methods return expressions, and keep the rules that those refer to.
pub(super) struct Lark<'a> {
    tokenizer: &'a Tokenizer,
    whitespace: &'a str,
    rules: Vec<String>,
    grammars: Vec<GrammarWithLexer>,
    bytes: usize,
}

pub(super) fn quote(text: &str) -> String {
    json!(text).to_string().replace('\x7f', "\\u007f")
}

pub(super) fn regex(pattern: &str) -> String {
    format!("/(?:{})/", regex_to_lark(pattern, "dw"))
}

pub(super) fn one_of(options: impl IntoIterator<Item = Result<String>>) -> Result<String> {
    let options = options.into_iter().collect::<Result<Vec<_>>>()?;
    if options.is_empty() {
        return Err(invalid("there is nothing to choose from"));
    }
    Ok(format!("({})", options.join(" | ")))
}

impl Lark<'_> {
    pub fn rule(&mut self, attributes: &str, body: &str) -> String {
        let name = format!("r{}", self.rules.len());
        self.rules.push(format!("{name}{attributes}: {body}"));
        name
    }

    fn nested(&mut self, grammar: GrammarWithLexer, bytes: usize) -> Result<String> {
        self.bytes += bytes;
        check_size(self.bytes)?;
        let name = format!("g{}", self.grammars.len());
        self.grammars.push(GrammarWithLexer { name: Some(name.clone()), ..grammar });
        Ok(format!("@{name}"))
    }

    pub fn json(&mut self, schema: &Value) -> Result<String> {
        let mut schema = match schema {
            Value::Bool(true) => json!({}),
            Value::Object(_) => schema.clone(),
            _ => return Err(invalid("a JSON schema must be an object")),
        };
        schema["x-guidance"] = match self.whitespace {
            "" => json!({"whitespace_flexible": false}),
            pattern => json!({"whitespace_pattern": pattern}),
        };
        let bytes = schema.to_string().len();
        self.nested(GrammarWithLexer::from_json_schema(schema), bytes)
    }

    pub fn grammar(&mut self, text: &str) -> Result<String> {
        check_size(text.len())?;
        let lark = if gbnf::is_gbnf(text) { gbnf::to_lark(text)? } else { text.to_owned() };
        self.nested(GrammarWithLexer::from_lark(lark), text.len())
    }

    /// Exactly `text`, in which the name of a special token stands for that token.
    pub fn literal(&self, text: &str) -> String {
        let (mut items, mut rest) = (Vec::new(), text);
        while let Some((at, length, id)) = self.first_special(rest) {
            items.extend([quote(&rest[..at]), format!("<[{id}]>")]);
            rest = &rest[at + length..];
        }
        items.push(quote(rest));
        items.join(" ")
    }

    /// Any text, up to and including the first `end`.
    pub fn until(&mut self, end: &str) -> String {
        match self.first_special(end) {
            Some((at, ..)) => format!("{ANY_TEXT} {}", self.literal(&end[at..])),
            None => {
                let body = format!("{ANY_TEXT} {}", quote(end));
                self.rule("[lazy]", &body)
            }
        }
    }

    /// Its offset, length and id.
    pub fn first_special(&self, text: &str) -> Option<(usize, usize, u32)> {
        const MAX_NAME_BYTES: usize = 64;
        text.match_indices(['<', '[']).find_map(|(at, _)| {
            let length = text.as_bytes()[at..].iter().take(MAX_NAME_BYTES).position(|byte| b">]".contains(byte))? + 1;
            Some((at, length, self.tokenizer.special_id(&text[at..at + length])?))
        })
    }

    fn reasoning(&mut self, reasoning: Reasoning) -> String {
        let rest = format!(r"{} /\n{{0,2}}/", self.until(reasoning.format.closer()));
        if reasoning.open { rest } else { format!("({} {rest})?", self.literal(reasoning.format.opener())) }
    }

    fn tool_calls(&mut self, format: ToolFormat, tools: &[Tool], parallel: bool) -> Result<String> {
        let opener = format.opener();
        let headed = format == ToolFormat::Mistral && self.tokenizer.token_id(MISTRAL_ARGUMENTS).is_some();
        let key = if format == ToolFormat::Llama { "parameters" } else { "arguments" };
        let call = one_of(tools.iter().map(|tool| {
            let arguments = self.json(&arguments_schema(&tool.parameters))?;
            Ok(if headed {
                format!("{} {} {arguments}", quote(&tool.name), self.literal(MISTRAL_ARGUMENTS))
            } else {
                format!("{} {arguments} \"}}\"", quote(&format!("{{\"name\": {}, \"{key}\": ", json!(tool.name))))
            })
        }))?;
        let call = self.rule("", &call);
        let (first, between, last) = match format {
            ToolFormat::Hermes => (format!("{opener}\n"), format!("\n{opener}\n"), format!("\n{HERMES_CLOSER}")),
            ToolFormat::Llama => (String::new(), "; ".into(), String::new()),
            ToolFormat::Mistral if headed => (opener.into(), opener.into(), String::new()),
            ToolFormat::Mistral => (format!("{opener}["), ", ".into(), "]".into()),
        };
        let [first, between, last] = [first, between, last].map(|text| self.literal(&text));
        Ok(match format {
            _ if !parallel => format!("{first} {call} {last}"),
            ToolFormat::Hermes => format!("{first} {call} {last} ({between} {call} {last})*"),
            _ => format!("{first} {call} ({between} {call})* {last}"),
        })
    }
}

/// Arguments are always an object, and hold only the declared parameters unless the schema says otherwise.
fn arguments_schema(parameters: &Value) -> Value {
    let mut schema = if parameters.is_null() { json!({"properties": {}}) } else { parameters.clone() };
    if let Some(fields) = schema.as_object_mut() {
        fields.entry("type").or_insert(json!("object"));
        let composed = ["$ref", "allOf", "anyOf", "oneOf"].iter().any(|key| fields.contains_key(*key));
        if fields.contains_key("properties") && !composed {
            fields.entry("additionalProperties").or_insert(json!(false));
        }
    }
    schema
}
