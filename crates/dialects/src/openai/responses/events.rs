//! The numbered events of a streamed response.

use std::io;

use baton_request::{AnswerChoice, ApiError};
use serde::Serialize;

use super::custom_input;
use super::items::{ItemBody, ItemKind, ItemWriter, OutputItem, OutputPart};
use super::reply::{ResponseHead, ResponseObject};
use crate::blocks::{Block, BlockCursor, BlockStep};
use crate::writer::ReplyWriter;

#[derive(Serialize)]
struct NumberedEvent<'a, T> {
    r#type: &'a str,
    sequence_number: u64,
    #[serde(flatten)]
    body: T,
}

#[derive(Serialize)]
struct AboutResponse<'a> {
    response: ResponseObject<'a>,
}

#[derive(Serialize)]
struct AboutItem<'a> {
    output_index: usize,
    item: OutputItem<'a>,
}

#[derive(Serialize)]
struct WithinItem<'a> {
    item_id: String,
    output_index: usize,
    /// An item has at most one part.
    #[serde(skip_serializing_if = "Option::is_none")]
    content_index: Option<u32>,
    #[serde(flatten)]
    piece: ItemPiece<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<[(); 0]>,
}

/// Each variant's name is its key in the event.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum ItemPiece<'a> {
    Part(OutputPart<'a>),
    Delta(&'a str),
    Text(&'a str),
    Arguments(&'a str),
    Input(&'a str),
}

/// How far a stream has come. A call that writes events works on a copy, since it may have to be made again.
#[derive(Clone, Copy, Default)]
pub struct StreamProgress {
    next_number: u64,
    cursor: BlockCursor,
    /// The bytes of an open custom call's arguments whose input has been told.
    input_read: usize,
}

pub struct EventWriter<'a> {
    pub events: &'a mut ReplyWriter,
    pub progress: StreamProgress,
}

impl EventWriter<'_> {
    pub fn response(&mut self, name: &str, response: ResponseObject) -> io::Result<()> {
        self.write(name, AboutResponse { response })
    }

    /// The SDKs' stream helpers insist on `response.created`, even if the request was never started.
    pub fn failure(&mut self, head: &ResponseHead, error: &ApiError) {
        let created = (self.progress.next_number == 0).then(|| ("response.created", head.begun(&head.model)));
        for (name, response) in created.into_iter().chain([("response.failed", head.failed(error))]) {
            let event = self.number(name, AboutResponse { response });
            self.events.short_event(Some(name), &serde_json::to_string(&event).unwrap_or_default());
        }
    }

    /// Tells what is new in the choice.
    pub fn items(&mut self, choice: &AnswerChoice, items: &ItemWriter) -> io::Result<()> {
        let cursor = self.progress.cursor;
        self.progress.cursor = cursor.advance(choice, |step| match step {
            BlockStep::Open(block) => self.open(items, block),
            BlockStep::Grow(block, text) => self.grow(items, block, text),
            BlockStep::Close(block) => self.close(items, block, choice),
        })?;
        Ok(())
    }

    fn open(&mut self, items: &ItemWriter, block: Block) -> io::Result<()> {
        self.progress.input_read = 0;
        self.write("response.output_item.added", AboutItem { output_index: block.index, item: items.begun(block) })?;
        self.part("response.content_part.added", items, Block { text: "", ..block })
    }

    fn grow(&mut self, items: &ItemWriter, block: Block, text: &str) -> io::Result<()> {
        let name = match items.kind(block) {
            ItemKind::Reasoning => "response.reasoning_text.delta",
            ItemKind::Message => "response.output_text.delta",
            ItemKind::FunctionCall => "response.function_call_arguments.delta",
            ItemKind::CustomToolCall => return self.grow_input(items, block),
        };
        self.within(name, items, block, ItemPiece::Delta(text))
    }

    fn grow_input(&mut self, items: &ItemWriter, block: Block) -> io::Result<()> {
        let input;
        (input, self.progress.input_read) = custom_input::decode(block.text, self.progress.input_read);
        if input.is_empty() {
            return Ok(());
        }
        self.within("response.custom_tool_call_input.delta", items, block, ItemPiece::Delta(&input))
    }

    fn close(&mut self, items: &ItemWriter, block: Block, choice: &AnswerChoice) -> io::Result<()> {
        let item = items.ended(block, choice);
        let (name, whole) = match &item.body {
            ItemBody::Reasoning { .. } => ("response.reasoning_text.done", ItemPiece::Text(block.text)),
            ItemBody::Message { .. } => ("response.output_text.done", ItemPiece::Text(block.text)),
            ItemBody::FunctionCall { .. } => {
                ("response.function_call_arguments.done", ItemPiece::Arguments(block.text))
            }
            ItemBody::CustomToolCall { input, .. } => ("response.custom_tool_call_input.done", ItemPiece::Input(input)),
        };
        self.within(name, items, block, whole)?;
        self.part("response.content_part.done", items, block)?;
        self.write("response.output_item.done", AboutItem { output_index: block.index, item })
    }

    fn part(&mut self, name: &str, items: &ItemWriter, block: Block) -> io::Result<()> {
        let part = OutputPart::of(block.kind, block.text);
        part.map_or(Ok(()), |part| self.within(name, items, block, ItemPiece::Part(part)))
    }

    fn within(&mut self, name: &str, items: &ItemWriter, block: Block, piece: ItemPiece) -> io::Result<()> {
        let kind = items.kind(block);
        let content_index = matches!(kind, ItemKind::Reasoning | ItemKind::Message).then_some(0);
        let logprobs = (kind == ItemKind::Message && !matches!(piece, ItemPiece::Part(_))).then_some([]);
        let (item_id, output_index) = (items.id(block), block.index);
        self.write(name, WithinItem { item_id, output_index, content_index, piece, logprobs })
    }

    fn write(&mut self, name: &str, body: impl Serialize) -> io::Result<()> {
        let event = self.number(name, body);
        self.events.named_event(name, &event)
    }

    fn number<'a, T>(&mut self, name: &'a str, body: T) -> NumberedEvent<'a, T> {
        self.progress.next_number += 1;
        NumberedEvent { r#type: name, sequence_number: self.progress.next_number - 1, body }
    }
}
