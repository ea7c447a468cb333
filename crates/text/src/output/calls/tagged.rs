//! Reads arguments that each stand between tags. A string streams, and any other value is held until it is whole.

use super::json::{JsonScanner, quoted};
use super::reader::{ArgumentReader, CallProgress};
use super::syntax::{ArgumentTags, CallSyntax, MAX_NAME_BYTES};
use super::types::{DeclaredValue, ValueKinds};
use super::unquoted::to_json;
use crate::output::marker::{ExpectedMark, MarkFit, MarkerMatcher};

pub(super) struct TaggedArguments {
    syntax: &'static CallSyntax,
    tags: &'static ArgumentTags,
    parameters: DeclaredValue,
    state: TagState,
    mark: ExpectedMark,
    value_end: MarkerMatcher,
    key: String,
    has_members: bool,
    /// The line break that follows the key's tag is no part of the value.
    skips_line_break: bool,
}

enum TagState {
    BeforeKey,
    Key,
    KeyEnd,
    Text,
    Whole { text: String, kinds: ValueKinds, scanner: JsonScanner },
}

impl TaggedArguments {
    pub fn new(syntax: &'static CallSyntax, tags: &'static ArgumentTags, parameters: DeclaredValue) -> Self {
        Self {
            syntax,
            tags,
            parameters,
            state: TagState::BeforeKey,
            mark: ExpectedMark::default(),
            value_end: MarkerMatcher::default(),
            key: String::new(),
            has_members: false,
            skips_line_break: false,
        }
    }

    fn write_key(&mut self, json: &mut String) {
        *json += if std::mem::replace(&mut self.has_members, true) { ", " } else { "{" };
        *json += &quoted(std::mem::take(&mut self.key).trim());
        *json += ": ";
    }

    fn begin_value(&mut self, is_marked_json: bool, json: &mut String) {
        let kinds = match self.tags.json_key_end {
            Some(_) if is_marked_json => ValueKinds::ALL_BUT_STRING,
            Some(_) => ValueKinds::STRING,
            None => self.parameters.member(self.key.trim()).kinds(),
        };
        self.skips_line_break = self.tags.key_end.ends_with('\n');
        self.state = if kinds == ValueKinds::STRING {
            self.write_key(json);
            json.push('"');
            TagState::Text
        } else {
            TagState::Whole { text: String::new(), kinds, scanner: JsonScanner::default() }
        };
    }
}

fn escape(text: &str, json: &mut String) {
    let quoted = quoted(text);
    *json += &quoted[1..quoted.len() - 1];
}

impl ArgumentReader for TaggedArguments {
    fn read(&mut self, c: char, json: &mut String) -> CallProgress {
        let tags = self.tags;
        if std::mem::take(&mut self.skips_line_break) && c == '\n' {
            return CallProgress::More;
        }
        match &mut self.state {
            // A model may leave out the end of its last call.
            TagState::BeforeKey => match self.mark.push(c, &[tags.key_start, self.syntax.call_end, self.syntax.last]) {
                MarkFit::Partial => {}
                MarkFit::Whole(0) => self.state = TagState::Key,
                MarkFit::Whole(_) => {
                    *json += if self.has_members { "}" } else { "{}" };
                    return CallProgress::Done;
                }
                MarkFit::Wrong => return CallProgress::Broken,
            },
            TagState::Key if tags.key_end.starts_with(c) => {
                self.state = TagState::KeyEnd;
                return self.read(c, json);
            }
            TagState::Key if self.key.len() < MAX_NAME_BYTES => self.key.push(c),
            TagState::Key => return CallProgress::Broken,
            TagState::KeyEnd => match self.mark.push(c, &[tags.key_end, tags.json_key_end.unwrap_or_default()]) {
                MarkFit::Partial => {}
                MarkFit::Whole(index) => self.begin_value(index == 1, json),
                MarkFit::Wrong => return CallProgress::Broken,
            },
            TagState::Text => {
                let mut passed = String::new();
                let has_ended = self.value_end.push(c, tags.value_ends, &mut passed).is_some();
                escape(&passed, json);
                if has_ended {
                    json.push('"');
                    self.state = TagState::BeforeKey;
                }
            }
            TagState::Whole { text, kinds, scanner } => {
                // The closing tag may be part of a string in a list or an object, but JSON's strings have no line breaks.
                scanner.push(c);
                scanner.in_string &= c != '\n';
                if scanner.in_string && scanner.is_container() && !kinds.may_be_string() {
                    *text += &self.value_end.finish();
                    text.push(c);
                } else if self.value_end.push(c, tags.value_ends, text).is_some() {
                    let value = to_json(text, *kinds);
                    self.write_key(json);
                    *json += &value;
                    self.state = TagState::BeforeKey;
                }
            }
        }
        CallProgress::More
    }

    fn cut(&mut self, json: &mut String) {
        if let TagState::Text = self.state {
            escape(&self.value_end.finish(), json);
        }
    }
}
