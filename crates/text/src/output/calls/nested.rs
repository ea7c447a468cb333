//! Reads MiniMax-M3's arguments, in which every value is an element. They are held until the call is whole.

use std::iter::Peekable;

use super::json::quoted;
use super::literal::MAX_DEPTH;
use super::reader::{ArgumentReader, CallProgress};
use super::syntax::MINIMAX_MARK;
use super::types::{DeclaredValue, ValueKinds};
use super::unquoted::to_json;

pub(super) struct NestedArguments {
    call_end: &'static str,
    parameters: DeclaredValue,
    text: String,
}

impl NestedArguments {
    pub fn new(call_end: &'static str, parameters: DeclaredValue) -> Self {
        Self { call_end, parameters, text: String::new() }
    }
}

impl ArgumentReader for NestedArguments {
    fn read(&mut self, c: char, json: &mut String) -> CallProgress {
        self.text.push(c);
        if !self.text.ends_with(self.call_end) {
            return CallProgress::More;
        }
        // Each piece is a tag and the text after it.
        let mut pieces = self.text.split(MINIMAX_MARK).peekable();
        let is_blank = pieces.next().is_some_and(|text| text.trim().is_empty());
        match children(&mut pieces, &self.parameters, false, 0) {
            Some(object) if is_blank && pieces.next().is_none() => {
                *json = object;
                CallProgress::Done
            }
            _ => CallProgress::Broken,
        }
    }
}

/// Reads elements, and the closing tag of their parent.
fn children<'a>(
    pieces: &mut Peekable<impl Iterator<Item = &'a str>>,
    place: &DeclaredValue,
    is_list: bool,
    depth: usize,
) -> Option<String> {
    let mut members = Vec::new();
    loop {
        let (name, text) = pieces.next()?.strip_prefix('<')?.split_once('>')?;
        if name.starts_with('/') {
            let (open, close) = if is_list { ('[', ']') } else { ('{', '}') };
            return text.trim().is_empty().then(|| format!("{open}{}{close}", members.join(", ")));
        }
        let place = if is_list { place.item(members.len()) } else { place.member(name) };
        let value = element(pieces, text, &place, depth + 1)?;
        members.push(if is_list { value } else { format!("{}: {value}", quoted(name)) });
    }
}

/// Reads the rest of an element whose opening tag was followed by `text`.
fn element<'a>(
    pieces: &mut Peekable<impl Iterator<Item = &'a str>>,
    text: &str,
    place: &DeclaredValue,
    depth: usize,
) -> Option<String> {
    let (kinds, next) = (place.kinds(), *pieces.peek()?);
    let (is_leaf, is_blank) = (next.starts_with("</"), text.trim().is_empty());
    let is_empty_container = is_blank && !kinds.may_be_string() && kinds.allow(ValueKinds::CONTAINER);
    if is_leaf && !is_empty_container {
        let (_, after) = pieces.next()?.split_once('>')?;
        return after.trim().is_empty().then(|| to_json(text, kinds));
    }
    let is_list = kinds.allow(ValueKinds::LIST) && (is_leaf || next.starts_with("<item>"));
    if is_blank && depth < MAX_DEPTH { children(pieces, place, is_list, depth) } else { None }
}
