//! Parses an answer that is a series of messages, as gpt-oss and Muse write it. Each header has a channel or a
//! recipient, which says whether the body is reasoning, content or a call.

use super::calls::{ToolFormat, ToolParser};
use super::marker::MarkerMatcher;
use super::parser::AnswerParser;
use super::reasoning_format::{BODY_ENDS, HEADER_END, MESSAGE_START};
use super::{Delta, emit};

const MAX_HEADER_BYTES: usize = 512;
/// Text that begins in any other way has no header, and is content.
const HEADER_STARTS: [&str; 5] = [MESSAGE_START, "<|channel|>", "<|constrain|>", HEADER_END, "to="];

pub(super) struct ChannelParser {
    state: MessageState,
    body_end: MarkerMatcher,
    tools: Option<ToolParser>,
    /// The calls that are whole messages, which `tools` does not see.
    message_calls: usize,
}

enum MessageState {
    Header(String),
    Reasoning,
    Content,
    /// The body is the JSON arguments of the call that the header named.
    Arguments {
        is_empty: bool,
    },
    /// The body has calls in a format of their own.
    Calls,
}

impl ChannelParser {
    /// Unless the answer starts `at_header`, it continues the text of a message.
    pub fn new(at_header: bool, tools: Option<ToolParser>) -> Self {
        let mut parser =
            Self { state: MessageState::Content, body_end: MarkerMatcher::default(), tools, message_calls: 0 };
        parser.state = if at_header { MessageState::Header(String::new()) } else { parser.text_for_user() };
        parser
    }

    /// A flag may have named a format of calls that knows nothing of channels.
    fn text_for_user(&self) -> MessageState {
        let is_apart = self.tools.as_ref().is_some_and(|tools| tools.format().reasoning().is_none());
        if is_apart { MessageState::Calls } else { MessageState::Content }
    }

    fn push_char(&mut self, c: char, deltas: &mut Vec<Delta>) {
        let MessageState::Header(header) = &mut self.state else {
            let mut passed = String::new();
            let end = self.body_end.push(c, &BODY_ENDS, &mut passed);
            self.add_to_body(passed, deltas);
            if let Some(end) = end {
                self.end_body(deltas);
                self.state = MessageState::Header(if MESSAGE_START.starts_with(end) { end } else { "" }.into());
            }
            return;
        };
        header.push(c);
        let visible = header.trim_start();
        let is_header = HEADER_STARTS.iter().any(|start| start.starts_with(visible) || visible.starts_with(start));
        if !is_header || header.len() > MAX_HEADER_BYTES {
            let text = std::mem::take(header);
            self.state = self.text_for_user();
            // Read again, a start mark would only lead back to this header.
            if text.contains(BODY_ENDS[0]) { self.add_to_body(text, deltas) } else { self.push(&text, deltas) }
        } else if header.ends_with(HEADER_END) {
            let header = std::mem::take(header);
            self.state = self.begin_body(&header, deltas);
        }
    }

    fn begin_body(&mut self, header: &str, deltas: &mut Vec<Delta>) -> MessageState {
        let format = self.tools.as_ref().map(ToolParser::format);
        match (word_after(header, "to="), word_after(header, "<|channel|>")) {
            (Some("self"), _) | (None, Some("analysis")) => MessageState::Reasoning,
            (None | Some("user" | "commentary"), _) => self.text_for_user(),
            (Some(recipient), _) if format == Some(ToolFormat::Harmony) => {
                let name = recipient.strip_prefix("functions.").unwrap_or(recipient).into();
                emit(deltas, Delta::ToolCall { index: self.message_calls, name });
                self.message_calls += 1;
                MessageState::Arguments { is_empty: true }
            }
            (Some(_), _) => MessageState::Calls,
        }
    }

    fn add_to_body(&mut self, text: String, deltas: &mut Vec<Delta>) {
        match (&mut self.state, &mut self.tools) {
            (MessageState::Reasoning, _) => emit(deltas, Delta::Reasoning(text)),
            (MessageState::Arguments { is_empty }, _) => {
                *is_empty &= text.is_empty();
                emit(deltas, Delta::ToolArguments { index: self.message_calls - 1, text });
            }
            (MessageState::Calls, Some(tools)) => tools.push(&text, deltas),
            _ => emit(deltas, Delta::Content(text)),
        }
    }

    fn end_body(&mut self, deltas: &mut Vec<Delta>) {
        match (&self.state, &mut self.tools) {
            (MessageState::Arguments { is_empty: true }, _) => self.add_to_body("{}".into(), deltas),
            (MessageState::Calls, Some(tools)) => tools.finish(deltas),
            _ => {}
        }
    }
}

fn word_after<'a>(header: &'a str, mark: &str) -> Option<&'a str> {
    let (_, rest) = header.split_once(mark)?;
    rest.split(|c: char| c == '<' || c.is_whitespace()).next().filter(|word| !word.is_empty())
}

impl AnswerParser for ChannelParser {
    fn push(&mut self, text: &str, deltas: &mut Vec<Delta>) {
        text.chars().for_each(|c| self.push_char(c, deltas));
    }

    fn finish(&mut self, deltas: &mut Vec<Delta>) {
        match &mut self.state {
            // A header that was cut short says nothing, unless it had come to name a tool.
            MessageState::Header(header) => {
                let recipient = word_after(header, "to=");
                let names_tool = recipient.is_some_and(|name| !["self", "user"].iter().any(|it| it.starts_with(name)));
                if names_tool || !header.contains("<|") && !header.contains("to=") && !header.trim().is_empty() {
                    emit(deltas, Delta::Content(std::mem::take(header)));
                }
            }
            _ => {
                let held = self.body_end.finish();
                self.add_to_body(held, deltas);
                self.end_body(deltas);
            }
        }
        self.state = MessageState::Header(String::new());
    }

    fn is_reasoning(&self) -> bool {
        matches!(self.state, MessageState::Reasoning)
    }

    fn calls(&self) -> usize {
        self.message_calls + self.tools.as_ref().map_or(0, ToolParser::calls)
    }
}
