//! Spells text and regexes as Lark wants them.

use llguidance::regex_to_lark;
use serde_json::json;

pub(super) fn quote(text: &str) -> String {
    json!(text).to_string().replace('\x7f', "\\u007f")
}

pub(super) fn regex(pattern: &str) -> String {
    format!("/(?:{})/", regex_to_lark(pattern, "dw"))
}
