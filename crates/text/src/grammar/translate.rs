//! Turns a constraint, with any reasoning before it, into one llguidance grammar.

use llguidance::api::TopLevelGrammar;
use regex_syntax::hir::{Hir, HirKind};
use serde_json::json;

use super::calls::tool_calls;
use super::lark::Lark;
use super::quote::regex;
use super::reasoning::{answer_header, reasoning};
use super::refusal::{check_size, invalid};
use super::tags::structural_tag;
use super::{Constraint, GrammarSpec};
use crate::{Result, Tokenizer};

/// Between JSON tokens there may be one space, or a new line and its indent. With no limit, small models write
/// whitespace until they run out of tokens.
const JSON_WHITESPACE: &str = r"\x20|\n[\x20\t]{0,20}";
/// Each optional part of a regex may be followed by any later one, so the time to compile a run of them grows with its
/// square.
const MAX_OPTIONAL_PARTS: usize = 1_000;

pub(super) fn translate(spec: &GrammarSpec, tokenizer: &Tokenizer) -> Result<TopLevelGrammar> {
    let mut lark = Lark::new(tokenizer, spec.whitespace.as_deref().unwrap_or(JSON_WHITESPACE));
    let before = spec.reasoning.map(|it| reasoning(&mut lark, it)).unwrap_or_default();
    let mut header = answer_header(&lark, spec.reasoning);
    let body = match &spec.constraint {
        Constraint::JsonSchema(schema) => lark.json(schema)?,
        Constraint::JsonObject => lark.json(&json!({"type": "object"}))?,
        Constraint::Regex(pattern) => check_optional_parts(pattern).map(|()| regex(pattern))?,
        Constraint::Choice(choices) => lark.choice(choices)?,
        Constraint::Grammar(text) => lark.grammar(text)?,
        Constraint::StructuralTag(tag) => structural_tag(&mut lark, tag)?,
        Constraint::ToolCalls { format, tools, parallel, instead } => {
            // Such calls have headers of their own.
            let is_at_header = format.reasoning().is_some() && !std::mem::take(&mut header).is_empty();
            tool_calls(&mut lark, *format, tools, *parallel, instead, is_at_header)?
        }
    };
    Ok(lark.finish(&format!("{before} {header} {body}")))
}

/// Refuses a regex with too many optional parts in a row. One that does not parse is left for llguidance to describe.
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
