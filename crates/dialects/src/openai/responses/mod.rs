//! OpenAI's Responses API, `POST /v1/responses`. A request becomes the conversation that chat would make of it.

mod custom_input;
mod events;
mod fields;
mod input;
mod items;
mod reply;
mod tools;

use std::io;

use baton_request::{
    Answer, ApiError, ChoiceUpdate, Conversation, Delivery, OutputsWanted, Prompt, Request, TextWanted,
};

use self::events::{EventWriter, StreamProgress};
pub use self::fields::ResponsesFields;
use self::input::read_input;
use self::items::ItemWriter;
use self::reply::ResponseHead;
pub use self::reply::ResponseObject;
use self::tools::ToolList;
use super::options::Envelope;
use super::variables::VariableFields;
use crate::caller::Caller;
use crate::http::Dialect;
use crate::json::JsonDocument;
use crate::writer::ReplyWriter;

pub struct Responses {
    head: ResponseHead,
    items: ItemWriter,
    /// For each message of the conversation, the input item that began it.
    origins: Vec<Option<u32>>,
    progress: StreamProgress,
}

impl Dialect for Responses {
    const TERMINATOR: Option<&str> = None;
    const ERROR_EVENT: Option<&str> = Some("error");
    const KEEPS_ALIVE_EARLY: bool = true;

    fn parse(document: JsonDocument, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let mut fields: ResponsesFields = document.read()?;
        fields.refuse_unserved()?;
        let settings = fields.settings(document)?;
        let repeated = fields.repeated(&settings.sampling);

        let mut tools = ToolList::default();
        tools.add("tools", fields.tools.take().unwrap_or_default())?;
        let transcript = read_input(fields.instructions, fields.input, &mut tools, document.memory)?;
        let conversation = Conversation {
            messages: transcript.messages,
            tool_choice: tools.choice(&fields.tool_choice.unwrap_or_default())?,
            tools: tools.functions,
            input_grammars: tools.grammars,
            parallel_tool_calls: fields.parallel_tool_calls != Some(false),
            add_generation_prompt: true,
            template_variables: document.read::<VariableFields>()?.into_variables()?,
            ..Conversation::default()
        };

        let kept_bytes = repeated.bytes() + tools.names.bytes() + size_of_val(&transcript.origins[..]);
        let outputs = OutputsWanted { text: TextWanted::Required("input"), kept_bytes, ..OutputsWanted::default() };
        let prompts = vec![Prompt::Chat(Box::new(conversation))];
        let (mut request, options) =
            document.read::<Envelope>()?.into_request(caller, "resp_", prompts, settings, outputs)?;
        if options.stream {
            // The events that end an item, and the stream, repeat all of it.
            request.delivery = Delivery::Cumulative;
        }
        let head = ResponseHead::new(options, request.model.as_deref(), repeated);
        let items = ItemWriter::new(tools.names);
        Ok((request, Self { head, items, origins: transcript.origins, progress: StreamProgress::default() }))
    }

    fn spell(&self, field: &str) -> String {
        let message = field.strip_prefix("messages[").and_then(|rest| rest.split_once(']')?.0.parse::<usize>().ok());
        if let Some(item) = message.and_then(|message| *self.origins.get(message)?) {
            return format!("input[{item}]");
        }
        match field.split(['[', '.']).next().unwrap_or(field) {
            "messages" | "prompt" | "images" | "videos" | "audio_clips" => "input",
            "max_tokens" => "max_output_tokens",
            "tools" => "tools",
            _ => field,
        }
        .to_owned()
    }

    fn write_whole(&self, answer: &Answer, out: &mut ReplyWriter) -> io::Result<()> {
        out.json(&self.head.ended(answer, &self.items))
    }

    fn write_start(&mut self, answer: &Answer, events: &mut ReplyWriter) -> io::Result<()> {
        let mut writer = EventWriter { events, progress: self.progress };
        for name in ["response.created", "response.in_progress"] {
            writer.response(name, self.head.begun(&answer.model.name))?;
        }
        self.progress = writer.progress;
        self.head.model.clone_from(&answer.model.name);
        Ok(())
    }

    fn write_update(&mut self, answer: &Answer, update: ChoiceUpdate, events: &mut ReplyWriter) -> io::Result<()> {
        let mut writer = EventWriter { events, progress: self.progress };
        writer.items(answer.choice(update), &self.items)?;
        self.progress = writer.progress;
        Ok(())
    }

    fn write_end(&mut self, answer: &Answer, events: &mut ReplyWriter) -> io::Result<()> {
        let response = self.head.ended(answer, &self.items);
        let name = if response.status == "completed" { "response.completed" } else { "response.incomplete" };
        EventWriter { events, progress: self.progress }.response(name, response)
    }

    fn write_error(&self, error: &ApiError, events: &mut ReplyWriter) {
        EventWriter { events, progress: self.progress }.failure(&self.head, error);
    }

    /// Codex recognizes a full context only by its code in `response.failed`.
    fn refuses_in_stream(&self, error: &ApiError) -> bool {
        error.is_context_overflow()
    }
}
