//! Follows JSON as it streams.

use super::reader::{ArgumentReader, CallProgress};

/// Finds the end of one JSON value, without judging what is inside.
#[derive(Default)]
pub(super) struct JsonScanner {
    pub text: String,
    depth: usize,
    pub in_string: bool,
    escaped: bool,
}

impl JsonScanner {
    pub fn push(&mut self, c: char) -> CallProgress {
        let mut closes = false;
        match c {
            _ if self.escaped => self.escaped = false,
            '\\' if self.in_string => self.escaped = true,
            '"' if self.in_string => (self.in_string, closes) = (false, true),
            _ if self.in_string => {}
            _ if self.text.is_empty() && c.is_whitespace() => return CallProgress::More,
            '"' if self.depth > 0 || self.text.is_empty() => self.in_string = true,
            '{' | '[' if self.depth > 0 || self.text.is_empty() => self.depth += 1,
            '}' | ']' if self.depth > 0 => (self.depth, closes) = (self.depth - 1, true),
            // A closing tag ends arguments that lack a brace.
            '<' => return CallProgress::Broken,
            _ if self.depth > 0 || c.is_ascii_alphanumeric() || "+-.".contains(c) => {}
            _ => return CallProgress::Broken,
        }
        self.text.push(c);
        if closes && self.depth == 0 { CallProgress::Done } else { CallProgress::More }
    }

    pub fn is_container(&self) -> bool {
        self.text.starts_with(['{', '['])
    }

    pub fn string(&self) -> Option<String> {
        serde_json::from_str(&self.text).ok()
    }
}

/// Arguments that are a JSON object pass through as the model wrote them.
impl ArgumentReader for JsonScanner {
    fn read(&mut self, c: char, json: &mut String) -> CallProgress {
        if self.text.is_empty() && c != '{' && !c.is_whitespace() {
            return CallProgress::Broken;
        }
        let progress = self.push(c);
        if progress != CallProgress::Broken && !self.text.is_empty() {
            json.push(c);
        }
        progress
    }
}

pub(super) fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
