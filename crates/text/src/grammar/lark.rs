//! Builds a grammar in llguidance's dialect of Lark.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::{Value, json};

use super::quote::quote;
use super::refusal::{check_size, invalid};
use super::{gbnf, schema};
use crate::{Result, Tokenizer};

pub(super) const ANY_TEXT: &str = "/(?s:.*)/";

/// A grammar being written. Its methods return expressions, and keep the rules that those refer to.
pub(super) struct Lark<'a> {
    pub tokenizer: &'a Tokenizer,
    whitespace: &'a str,
    rules: Vec<String>,
    grammars: Vec<GrammarWithLexer>,
    bytes: usize,
    /// The steps spent on simplifying schemas, which share one limit.
    pub steps: usize,
}

pub(super) fn one_of(options: impl IntoIterator<Item = Result<String>>) -> Result<String> {
    let options = options.into_iter().collect::<Result<Vec<_>>>()?;
    if options.is_empty() {
        return Err(invalid("there is nothing to choose from"));
    }
    Ok(format!("({})", options.join(" | ")))
}

impl<'a> Lark<'a> {
    pub fn new(tokenizer: &'a Tokenizer, whitespace: &'a str) -> Self {
        Self { tokenizer, whitespace, rules: Vec::new(), grammars: Vec::new(), bytes: 0, steps: 0 }
    }

    /// Returns the whole grammar, which begins with the expression `start`.
    pub fn finish(mut self, start: &str) -> TopLevelGrammar {
        self.grammars.insert(0, GrammarWithLexer::from_lark(format!("start: {start}\n{}\n", self.rules.join("\n"))));
        TopLevelGrammar { grammars: self.grammars, max_tokens: None }
    }

    /// The choices become one terminal, so that one of them may be the start of another.
    pub fn choice(&mut self, choices: &[String]) -> Result<String> {
        self.rules.push(format!("CHOICE: {}", one_of(choices.iter().map(|choice| Ok(quote(choice))))?));
        Ok("CHOICE".into())
    }

    pub fn rule(&mut self, attributes: &str, body: &str) -> String {
        let name = format!("r{}", self.rules.len());
        self.rules.push(format!("{name}{attributes}: {body}"));
        name
    }

    /// Adds a line that names what it defines itself. A name that has the [`rule_count`](Self::rule_count) is free.
    pub fn statement(&mut self, line: String) {
        self.rules.push(line);
    }

    pub fn rule_count(&self) -> usize {
        self.rules.len()
    }

    /// Returns the name of a rule that may refer to itself, and its place for [`define_rule`](Self::define_rule).
    pub fn reserve_rule(&mut self) -> (String, usize) {
        (self.rule("", ""), self.rules.len() - 1)
    }

    pub fn define_rule(&mut self, place: usize, body: &str) {
        self.rules[place] += body;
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

    /// Matches a schema that has been simplified already.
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

    /// Matches exactly `text`, in which the name of a special token stands for that token.
    pub fn literal(&self, text: &str) -> String {
        let (mut items, mut rest) = (Vec::new(), text);
        while let Some((at, length, id)) = self.first_special(rest) {
            items.extend([quote(&rest[..at]), format!("<[{id}]>")]);
            rest = &rest[at + length..];
        }
        items.push(quote(rest));
        items.join(" ")
    }

    /// Matches any text, up to and including the first `end`.
    pub fn until(&mut self, end: &str) -> String {
        match self.first_special(end) {
            Some((at, ..)) => format!("{ANY_TEXT} {}", self.literal(&end[at..])),
            None => {
                let body = format!("{ANY_TEXT} {}", quote(end));
                self.rule("[lazy]", &body)
            }
        }
    }

    /// Matches text that fits all the terminals in `demands`, and then `end`, which they must keep out of the text.
    pub fn text_before(&mut self, demands: &[String], end: &str) -> String {
        // The lexer does not go back, so all that is plain text in `end` must be part of the same terminal.
        let (plain, rest) = end.split_at(self.first_special(end).map_or(end.len(), |(at, ..)| at));
        let name = format!("T{}", self.rules.len());
        self.rules.push(format!("{name}: ({}) {}", demands.join(" & "), quote(plain)));
        format!("{name} {}", self.literal(rest))
    }

    /// The offset, length and id of the first special token's name in `text`.
    pub fn first_special(&self, text: &str) -> Option<(usize, usize, u32)> {
        self.tokenizer.specials_in(text).next()
    }
}
