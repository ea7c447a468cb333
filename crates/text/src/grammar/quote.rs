//! Spells text and regexes as Lark wants them.

use std::collections::BTreeSet;

use llguidance::regex_to_lark;
use serde_json::json;

pub(super) fn quote(text: &str) -> String {
    json!(text).to_string().replace('\x7f', "\\u007f")
}

pub(super) fn regex(pattern: &str) -> String {
    format!("/(?:{})/", regex_to_lark(pattern, "dw"))
}

/// Matches text that has none of the `marks`, each of which has one `<` and is taken to start there. A negated regex
/// would be shorter, but the lexer runs out of fuel on it.
pub(super) fn without(marks: &[&str]) -> String {
    let rests: Vec<_> = marks.iter().filter_map(|mark| Some(mark.split_once('<')?.1)).collect();
    regex(&format!("[^<]*(?:<{})*", not_starting_with(&rests)))
}

/// Matches text without `<` that starts with none of `rests`, none of which is empty.
fn not_starting_with(rests: &[&str]) -> String {
    let firsts: BTreeSet<char> = rests.iter().filter_map(|rest| rest.chars().next()).collect();
    let escape = |first: &char| regex_syntax::escape(&first.to_string());
    let mut options = format!("[^<{}][^<]*", firsts.iter().map(escape).collect::<String>());
    for first in &firsts {
        let shorter: Vec<_> = rests.iter().filter_map(|rest| rest.strip_prefix(*first)).collect();
        if !shorter.contains(&"") {
            options += &format!("|{}{}", escape(first), not_starting_with(&shorter));
        }
    }
    format!("(?:{options})?")
}
