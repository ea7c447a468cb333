//! Reads calls whose name stands between marks, before the arguments.

use super::format::ToolFormat;
use super::json::JsonScanner;
use super::literal::{LiteralArguments, is_name_char};
use super::nested::NestedArguments;
use super::reader::{ArgumentReader, CallProgress, CallReader, FoundCalls};
use super::syntax::{ArgumentSyntax, MAX_NAME_BYTES};
use super::tagged::TaggedArguments;
use super::types::ToolTypes;
use crate::output::Delta;
use crate::output::marker::{ExpectedMark, MarkFit};

pub(super) struct FramedCalls {
    format: ToolFormat,
    state: FrameState,
    mark: ExpectedMark,
    /// The name of the call that is being read, until the call is announced.
    name: String,
}

enum FrameState {
    First,
    Name,
    NameEnd,
    Arguments(Box<dyn ArgumentReader>),
    AfterCall,
    AfterLast,
}

impl FramedCalls {
    pub fn new(format: ToolFormat, opener: &str) -> Self {
        let state = if format.syntax().first_after(opener).is_empty() { FrameState::Name } else { FrameState::First };
        Self { format, state, mark: ExpectedMark::default(), name: String::new() }
    }

    fn push_name(&mut self, c: char, found: &mut FoundCalls, deltas: &mut Vec<Delta>) -> CallProgress {
        let syntax = self.format.syntax();
        let name_end = syntax.name_end.trim();
        let is_part = match syntax.arguments {
            ArgumentSyntax::Python => is_name_char(c),
            _ => c != '<' && !c.is_whitespace() && !name_end.starts_with(c),
        };
        if is_part && self.name.len() < MAX_NAME_BYTES {
            self.name.push(c);
            return CallProgress::More;
        } else if self.name.is_empty() && c.is_whitespace() {
            return CallProgress::More;
        }
        self.name = tool_name(self.format, &self.name, &found.types).into();
        if is_part || self.name.is_empty() {
            return CallProgress::Broken;
        }
        self.state = if name_end.is_empty() { self.arguments(&found.types) } else { FrameState::NameEnd };
        self.push(c, found, deltas)
    }

    fn arguments(&self, types: &ToolTypes) -> FrameState {
        let (syntax, parameters) = (self.format.syntax(), types.of_tool(&self.name));
        FrameState::Arguments(match syntax.arguments {
            ArgumentSyntax::Envelope(_) | ArgumentSyntax::Json => Box::new(JsonScanner::default()),
            ArgumentSyntax::Tagged(tags) => Box::new(TaggedArguments::new(syntax, tags, parameters)),
            ArgumentSyntax::Nested => Box::new(NestedArguments::new(syntax.call_end, parameters)),
            ArgumentSyntax::Gemma => Box::new(LiteralArguments::gemma()),
            ArgumentSyntax::Python => Box::new(LiteralArguments::python()),
        })
    }

    fn add_arguments(&mut self, json: String, found: &mut FoundCalls, deltas: &mut Vec<Delta>) {
        if !json.is_empty() {
            if !self.name.is_empty() {
                found.begin(std::mem::take(&mut self.name), deltas);
            }
            found.add_arguments(json, deltas);
        }
    }
}

/// The tool's own name, without what the format adds to it.
fn tool_name<'a>(format: ToolFormat, written: &'a str, types: &ToolTypes) -> &'a str {
    match format {
        ToolFormat::Kimi => {
            let name = written.strip_prefix("functions.").unwrap_or(written);
            name.rsplit_once(':').filter(|(_, number)| number.parse::<u64>().is_ok()).map_or(name, |(name, _)| name)
        }
        // Muse's template lists a tool as a namespace too, and the model may then write both.
        ToolFormat::Muse if !types.knows(written) => {
            written.split_once('.').filter(|(space, name)| space == name).map_or(written, |(_, name)| name)
        }
        _ => written,
    }
}

impl CallReader for FramedCalls {
    fn push(&mut self, c: char, found: &mut FoundCalls, deltas: &mut Vec<Delta>) -> CallProgress {
        let syntax = self.format.syntax();
        let had_begun = self.mark.has_begun();
        let fit = match &mut self.state {
            FrameState::Name => return self.push_name(c, found, deltas),
            FrameState::Arguments(reader) => {
                let mut json = String::new();
                let progress = reader.read(c, &mut json);
                // The closing mark ends JSON that is missing or lacks a brace.
                let is_ended =
                    progress == CallProgress::Broken && c == '<' && matches!(syntax.arguments, ArgumentSyntax::Json);
                if is_ended && !self.name.is_empty() {
                    json += "{}";
                }
                self.add_arguments(json, found, deltas);
                if progress == CallProgress::Done || is_ended {
                    self.state = if syntax.last.is_empty() { FrameState::AfterLast } else { FrameState::AfterCall };
                    found.held.clear();
                }
                if is_ended {
                    found.held.push(c);
                    return self.push(c, found, deltas);
                }
                return if progress == CallProgress::Broken { progress } else { CallProgress::More };
            }
            FrameState::First => self.mark.push(c, &[syntax.first]),
            FrameState::NameEnd => self.mark.push(c, &[syntax.name_end]),
            FrameState::AfterCall => self.mark.push(c, &[syntax.last, syntax.next, syntax.first]),
            FrameState::AfterLast => self.mark.push(c, &[syntax.closer]),
        };
        match (&self.state, fit) {
            (FrameState::AfterCall, MarkFit::Wrong) if !had_begun && syntax.next.trim().is_empty() => {
                (self.state, self.mark) = (FrameState::Name, ExpectedMark::default());
                return self.push_name(c, found, deltas);
            }
            (_, MarkFit::Wrong) => return CallProgress::Broken,
            (FrameState::AfterCall | FrameState::AfterLast, MarkFit::Whole(0)) => {
                self.state = FrameState::AfterLast;
                found.held.clear();
            }
            (FrameState::AfterCall | FrameState::AfterLast, MarkFit::Partial) if !self.mark.has_begun() => {
                found.held.clear();
            }
            (_, MarkFit::Partial) => {}
            (FrameState::NameEnd, MarkFit::Whole(_)) => self.state = self.arguments(&found.types),
            (_, MarkFit::Whole(_)) => self.state = FrameState::Name,
        }
        CallProgress::More
    }

    fn finish(&mut self, found: &mut FoundCalls, deltas: &mut Vec<Delta>) {
        match &mut self.state {
            FrameState::Arguments(reader) => {
                let mut json = String::new();
                reader.cut(&mut json);
                self.add_arguments(json, found, deltas);
            }
            FrameState::AfterCall | FrameState::AfterLast => found.held.clear(),
            _ => {}
        }
    }
}
