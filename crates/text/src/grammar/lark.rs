//! Writes a constraint in llguidance's dialect of Lark.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::regex_to_lark;
use regex_syntax::hir::{Hir, HirKind};
use serde_json::{Value, json};

use super::{Constraint, GrammarSpec, check_size, gbnf, invalid, schema};
use crate::{Reasoning, Result, Tokenizer};

/// One space, or a new line and its indent. Given free rein, small models write whitespace until they run out.
const JSON_WHITESPACE: &str = r"\x20|\n[\x20\t]{0,20}";
pub(super) const ANY_TEXT: &str = "/(?s:.*)/";
/// Each may be followed by any of the later ones, so the time to compile them grows with the square of their number.
const MAX_OPTIONAL_PARTS: usize = 1_000;

pub(super) fn translate(spec: &GrammarSpec, tokenizer: &Tokenizer) -> Result<TopLevelGrammar> {
    let whitespace = spec.whitespace.as_deref().unwrap_or(JSON_WHITESPACE);
    let mut lark = Lark { tokenizer, whitespace, rules: Vec::new(), grammars: Vec::new(), bytes: 0, steps: 0 };
    let reasoning = spec.reasoning.map(|reasoning| lark.reasoning(reasoning)).unwrap_or_default();
    let body = match &spec.constraint {
        Constraint::JsonSchema(schema) => lark.json(schema)?,
        Constraint::JsonObject => lark.json(&json!({"type": "object"}))?,
        Constraint::Regex(pattern) => check_optional_parts(pattern).map(|()| regex(pattern))?,
        Constraint::Choice(choices) => {
            // As one terminal, so that a choice may be the start of another.
            let terminal = format!("CHOICE: {}", one_of(choices.iter().map(|choice| Ok(quote(choice))))?);
            lark.rules.push(terminal);
            "CHOICE".into()
        }
        Constraint::Grammar(text) => lark.grammar(text)?,
        Constraint::StructuralTag(tag) => lark.structural_tag(tag)?,
        Constraint::ToolCalls { format, tools, parallel, instead } => {
            lark.tool_calls(*format, tools, *parallel, instead)?
        }
    };
    let start = GrammarWithLexer::from_lark(format!("start: {reasoning} {body}\n{}\n", lark.rules.join("\n")));
    lark.grammars.insert(0, start);
    Ok(TopLevelGrammar { grammars: lark.grammars, max_tokens: None })
}

/// A grammar being written. Its methods return expressions, and keep the rules that those refer to.
pub(super) struct Lark<'a> {
    pub tokenizer: &'a Tokenizer,
    whitespace: &'a str,
    rules: Vec<String>,
    grammars: Vec<GrammarWithLexer>,
    bytes: usize,
    /// Spent on simplifying schemas.
    pub steps: usize,
}

pub(super) fn quote(text: &str) -> String {
    json!(text).to_string().replace('\x7f', "\\u007f")
}

pub(super) fn regex(pattern: &str) -> String {
    format!("/(?:{})/", regex_to_lark(pattern, "dw"))
}

/// A pattern that does not parse is left for llguidance to describe.
fn check_optional_parts(pattern: &str) -> Result<()> {
    fn longest_run(part: &Hir) -> usize {
        let parts = part.kind().subs();
        let runs = parts.split(|part| part.properties().minimum_len() != Some(0)).map(<[Hir]>::len);
        let own = runs.filter(|_| matches!(part.kind(), HirKind::Concat(_)));
        own.chain(parts.iter().map(longest_run)).max().unwrap_or(0)
    }
    check_size(pattern.len())?;
    if regex_syntax::parse(pattern).is_ok_and(|whole| longest_run(&whole) > MAX_OPTIONAL_PARTS) {
        return Err(invalid(format!("it has more than {MAX_OPTIONAL_PARTS} optional parts in a row")));
    }
    Ok(())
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
        let simple = schema::simplify(schema, &mut self.steps)?;
        self.simple_json(simple)
    }

    /// A schema that is simplified already.
    pub fn simple_json(&mut self, mut schema: Value) -> Result<String> {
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
        let opener = reasoning.format.opener();
        match self.first_special(opener) {
            _ if reasoning.open => rest,
            Some(_) => format!("({} {rest})?", self.literal(opener)),
            // Free text that may come in its place would otherwise swallow the opener.
            None => format!("({} {rest})?", self.rule("[lazy]", &quote(opener))),
        }
    }
}
