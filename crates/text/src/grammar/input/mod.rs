//! Writes the grammar of a custom tool's input. The model writes that input as the one string argument of a call, so
//! the tool's grammar is spelled anew for the way in which the format of calls holds strings.

mod definitions;
mod spelling;

use llguidance::regex_to_lark;

use self::definitions::{Definition, Definitions, LarkItem};
use self::spelling::StringSpelling;
use super::InputGrammar;
use super::gbnf::regular_rules;
use super::lark::Lark;
use super::quote::{quote, regex};
use super::refusal::{check_size, unsupported_in_format};
use crate::Result;

/// Matches the input as a JSON string, with its quotes.
pub(super) fn quoted_input(lark: &mut Lark, grammar: &InputGrammar) -> Result<String> {
    let (start, _) = write(lark, grammar, StringSpelling::Json)?;
    Ok(format!("{mark} {start} {mark}", mark = quote("\"")))
}

/// Gives a terminal that matches the input as it is. Only a terminal can be kept from swallowing the mark after it.
pub(super) fn unquoted_input(lark: &mut Lark, grammar: &InputGrammar) -> Result<String> {
    match write(lark, grammar, StringSpelling::Plain)? {
        (start, true) => Ok(start),
        _ => Err(unsupported_in_format("a recursive grammar")),
    }
}

/// Adds the grammar's definitions. Returns the expression that starts it, and whether that is a terminal.
fn write(lark: &mut Lark, grammar: &InputGrammar, spelling: StringSpelling) -> Result<(String, bool)> {
    let (InputGrammar::Lark(text) | InputGrammar::Regex(text)) = grammar;
    check_size(text.len())?;
    if let InputGrammar::Regex(_) = grammar {
        let pattern = spelling.spell(&definitions::parse_regex(&regex_to_lark(text, "dw"))?)?;
        return Ok((regex(&pattern.to_string()), true));
    }
    let Definitions { all, start, ignored } = Definitions::parse(text)?;
    // The lexer does not go back, and all escapes start alike. As one terminal, a grammar is matched exactly.
    let is_regular = regular_rules(&Vec::from_iter(all.iter().map(Definition::uses)))[start];
    let prefix = lark.rule_count();
    let name =
        |number: usize| format!("{}{prefix}_{number}", if is_regular || all[number].is_terminal { 'T' } else { 'r' });
    let skip = ignored.map(|ignored| format!("{}*", name(ignored))).unwrap_or_default();
    for (number, definition) in all.iter().enumerate() {
        if let Some(common) = definition.imported {
            lark.statement(format!("%import common.{common} -> {}", name(number)));
            continue;
        }
        let skip = if definition.is_terminal { "" } else { &skip };
        let mut line = format!("{}:", name(number));
        for item in &definition.body {
            line += &match item {
                LarkItem::Operator(operator) => format!(" {operator}"),
                LarkItem::Name(used) if !all[*used].is_terminal => format!(" {}", name(*used)),
                LarkItem::Name(used) => format!(" ({} {skip})", name(*used)),
                LarkItem::Pattern(pattern) => format!(" ({} {skip})", regex(&spelling.spell(pattern)?.to_string())),
            };
        }
        lark.statement(line);
    }
    Ok((format!("({skip} {})", name(start)), is_regular))
}
