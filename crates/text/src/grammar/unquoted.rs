//! Turns the keywords of a string's schema into regexes, for the formats that write a string without JSON's escapes.

use llguidance::regex_to_lark;
use regex_syntax::hir::{Class, Dot, Hir, HirKind, Look, Repetition};
use serde_json::Value;

use super::quote::{regex, without};
use super::refusal::unsupported_in_format;
use crate::Result;

const HOST: &str = r"[a-zA-Z0-9](?:[-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?(?:\.[a-zA-Z0-9](?:[-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?)*";
const URI_PART: &str = r"(?:[-a-zA-Z0-9._~!$&'()*+,;=:@/?]|%[0-9a-fA-F]{2})*";

/// The regexes that the whole string must all match, and which keep `mark` out of it. Each one more makes masks slower.
pub(super) fn string_demands(schema: &Value, mark: Option<&str>) -> Result<Vec<String>> {
    let (mut demands, mut may_hold_mark) = (Vec::new(), true);
    for part in [schema].into_iter().chain(schema["allOf"].as_array().into_iter().flatten()) {
        if let Some(pattern) = part["pattern"].as_str() {
            let parsed = regex_syntax::parse(&regex_to_lark(pattern, "dw")).ok().map(|it| whole(&it, true, true));
            let plain = parsed.filter(|it| it.properties().look_set().is_empty());
            let plain = plain.ok_or_else(|| unsupported_in_format("a `pattern` with inner anchors"))?;
            may_hold_mark &= takes_angle_bracket(&plain);
            demands.push(regex(&plain.to_string()));
        }
        if let Some(format) = part["format"].as_str() {
            may_hold_mark = false;
            demands.push(regex(&format_pattern(format)?));
        }
    }
    let [least, most] = ["minLength", "maxLength"].map(|keyword| schema[keyword].as_u64());
    if least.is_some() || most.is_some() {
        let most = most.map(|most| most.to_string()).unwrap_or_default();
        demands.push(regex(&format!("(?s:.){{{},{most}}}", least.unwrap_or(0))));
    }
    demands.extend(may_hold_mark.then(|| without(mark.as_slice())));
    Ok(demands)
}

/// These leave out some rare values that are valid.
fn format_pattern(format: &str) -> Result<String> {
    match format {
        "hostname" => Ok(HOST.into()),
        "email" => Ok(format!(r"[-+_a-zA-Z0-9]+(?:\.[-+_a-zA-Z0-9]+)*@{HOST}")),
        "uri" => Ok(format!("[a-z][-a-z0-9+.]*://(?:{HOST}(?::[0-9]+)?)?(?:[/?]{URI_PART})?(?:#{URI_PART})?")),
        other => Err(unsupported_in_format(&format!("the `format` {other}"))),
    }
}

/// Every mark has a `<`.
fn takes_angle_bracket(part: &Hir) -> bool {
    match part.kind() {
        HirKind::Literal(text) => text.0.contains(&b'<'),
        HirKind::Class(Class::Unicode(class)) => class.iter().any(|range| (range.start()..=range.end()).contains(&'<')),
        HirKind::Class(Class::Bytes(_)) => true,
        other => other.subs().iter().any(takes_angle_bracket),
    }
}

/// Turns a search into a match of the whole text, at each of the two ends that is asked for.
fn whole(part: &Hir, start: bool, end: bool) -> Hir {
    let any = || Hir::repetition(Repetition { min: 0, max: None, greedy: true, sub: Box::new(Hir::dot(Dot::AnyChar)) });
    match part.kind() {
        HirKind::Look(Look::Start) if start => {
            if end {
                any()
            } else {
                Hir::empty()
            }
        }
        HirKind::Look(Look::End) if end => {
            if start {
                any()
            } else {
                Hir::empty()
            }
        }
        HirKind::Capture(group) => whole(&group.sub, start, end),
        HirKind::Alternation(options) => Hir::alternation(options.iter().map(|it| whole(it, start, end)).collect()),
        HirKind::Concat(parts) => {
            let ends = |index| (start && index == 0, end && index + 1 == parts.len());
            Hir::concat(parts.iter().enumerate().map(|(index, it)| whole(it, ends(index).0, ends(index).1)).collect())
        }
        _ => Hir::concat(start.then(any).into_iter().chain([part.clone()]).chain(end.then(any)).collect()),
    }
}
