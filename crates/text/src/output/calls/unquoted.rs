//! Decides what a value is, in the formats that write a string without quotes.

use serde::de::IgnoredAny;

use super::json::quoted;
use super::literal;
use super::types::ValueKinds;

/// Text that reads as a value of another kind is that value, unless the schema allows a string and not that kind. Some
/// templates write Python's literals, so models do too.
pub(super) fn to_json(text: &str, kinds: ValueKinds) -> String {
    let is_json = serde_json::from_str::<IgnoredAny>(text).is_ok();
    let json = if is_json { Some(text.trim().to_owned()) } else { literal::value(text) };
    let fits =
        |json: &String| !kinds.may_be_string() || !json.starts_with('"') && kinds.allow(ValueKinds::of_json(json));
    json.filter(fits).unwrap_or_else(|| quoted(text))
}
