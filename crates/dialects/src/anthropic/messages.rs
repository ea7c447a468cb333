//! Anthropic's route `POST /v1/messages`.

use std::io;

use baton_request::{
    Answer, AnswerChoice, ApiError, ChoiceUpdate, Delivery, OneOrMany, Prompt, Request, TextWanted, require,
};
use baton_text::Constraint;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::conversation::{read_conversation, spell};
use super::error::error_body;
use super::reply::{BlockDelta, MessageEnding, MessagesEvent, MessagesReply, MessagesUsage, OutputBlock, ToolInput};
use super::signature::sign;
use crate::blocks::{Block, BlockCursor, BlockKind, BlockStep, blocks};
use crate::caller::Caller;
use crate::http::Dialect;
use crate::json::{JsonDocument, LazyList};
use crate::openai::constraints::add_constraint;
use crate::openai::options::{Envelope, UnsupportedChoiceOutputs, read_settings};
use crate::usage::TimingsMs;
use crate::writer::ReplyWriter;

#[derive(Deserialize, JsonSchema)]
pub struct MessagesFields {
    /// The context's end may come first. With 0, the prompt is only cached.
    max_tokens: u32,
    stop_sequences: Option<Vec<String>>,
    /// Its `budget_tokens` ends the reasoning after that many tokens.
    thinking: Option<ThinkingConfig>,
    output_config: Option<OutputConfig>,
    /// The older name of `output_config.format`.
    output_format: Option<JsonFormat>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `type`")]
struct ThinkingConfig {
    #[serde(rename = "type")]
    _type: ThinkingType,
    /// With `omitted`, a block's reasoning is in its `signature` only.
    display: Option<String>,
}

/// The template's variables are made from this where the conversation is read. Here it is only checked.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ThinkingType {
    Enabled,
    Adaptive,
    BetweenTools,
    Disabled,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct OutputConfig {
    format: Option<JsonFormat>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `schema`")]
struct JsonFormat {
    schema: Map<String, Value>,
}

pub struct Messages {
    id: String,
    max_tokens: u32,
    /// Reasoning goes into each block's signature, in place of its text.
    omits_thinking: bool,
    cursor: BlockCursor,
}

fn only_choice(answer: &Answer) -> &AnswerChoice {
    &answer.prompts[0].choices[0]
}

fn send(events: &mut ReplyWriter, event: MessagesEvent) -> io::Result<()> {
    events.named_event(event.name(), &event)
}

impl Messages {
    fn reply<'a>(&'a self, answer: &'a Answer) -> MessagesReply<'a> {
        MessagesReply {
            id: &self.id,
            r#type: "message",
            role: "assistant",
            model: &answer.model.name,
            system_fingerprint: &answer.version,
            content: LazyList::new([]),
            ending: MessageEnding::default(),
            usage: MessagesUsage::of(answer),
            timings: None,
        }
    }

    /// Gives a block's shown reasoning and its signature.
    fn signed<'a>(&self, reasoning: &'a str) -> (&'a str, String) {
        if self.omits_thinking { ("", sign(reasoning)) } else { (reasoning, sign("")) }
    }

    fn whole_block<'a>(&self, Block { kind, text, .. }: Block<'a>) -> OutputBlock<'a> {
        match kind {
            BlockKind::Text => OutputBlock::Text { text },
            BlockKind::Reasoning => {
                let (thinking, signature) = self.signed(text);
                OutputBlock::Thinking { thinking, signature }
            }
            BlockKind::Call { id, name } => OutputBlock::ToolUse { id, name, input: ToolInput::of(text) },
        }
    }

    fn write_step(&self, step: BlockStep, events: &mut ReplyWriter) -> io::Result<()> {
        match step {
            BlockStep::Open(Block { index, kind, .. }) => {
                let content_block = match kind {
                    BlockKind::Text => OutputBlock::Text { text: "" },
                    BlockKind::Reasoning => OutputBlock::Thinking { thinking: "", signature: String::new() },
                    BlockKind::Call { id, name } => OutputBlock::ToolUse { id, name, input: ToolInput::Empty {} },
                };
                send(events, MessagesEvent::ContentBlockStart { index, content_block })
            }
            BlockStep::Grow(Block { index, kind, .. }, text) => {
                let delta = match kind {
                    BlockKind::Text => BlockDelta::Text { text },
                    // An empty delta still tells clients and proxies that the stream is alive.
                    BlockKind::Reasoning if self.omits_thinking => BlockDelta::Thinking { thinking: "" },
                    BlockKind::Reasoning => BlockDelta::Thinking { thinking: text },
                    BlockKind::Call { .. } => BlockDelta::InputJson { partial_json: text },
                };
                send(events, MessagesEvent::ContentBlockDelta { index, delta })
            }
            BlockStep::Close(Block { index, kind, text, .. }) => {
                if let BlockKind::Reasoning = kind {
                    let delta = BlockDelta::Signature { signature: self.signed(text).1 };
                    send(events, MessagesEvent::ContentBlockDelta { index, delta })?;
                }
                send(events, MessagesEvent::ContentBlockStop { index })
            }
        }
    }
}

impl Dialect for Messages {
    const TERMINATOR: Option<&'static str> = None;
    const ERROR_EVENT: Option<&'static str> = Some("error");
    const PING: &'static str = "event: ping\ndata: {\"type\":\"ping\"}\n\n";
    const KEEPS_ALIVE_EARLY: bool = true;

    fn parse(document: JsonDocument, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let fields: MessagesFields = document.read()?;
        let prompts = vec![Prompt::Chat(Box::new(read_conversation(document)?))];
        document.read::<UnsupportedChoiceOutputs>()?;
        let (mut settings, mut outputs) = read_settings(document, None)?;
        outputs.text = TextWanted::Required("messages");
        require!(outputs.logprobs.is_none() && outputs.prompt_logprobs.is_none(), "logprobs", "are not in this API");

        let sampling = &mut settings.sampling;
        require!(sampling.choices() == 1, "n", "must be 1, since a message has no choices");
        // Agents ask for tens of thousands of tokens, however full the context is.
        sampling.max_tokens_gives_way = true;
        sampling.stop = fields.stop_sequences.map(OneOrMany::Many).or(sampling.stop.take());
        if let Some(JsonFormat { schema }) = fields.output_config.and_then(|it| it.format).or(fields.output_format) {
            add_constraint(&mut settings, "output_config.format", Constraint::JsonSchema(schema.into()))?;
        }

        let (mut request, options) =
            document.read::<Envelope>()?.into_request(caller, "msg_", prompts, settings, outputs)?;
        if options.stream {
            request.delivery = Delivery::Cumulative;
        }
        let omits_thinking = fields.thinking.and_then(|it| it.display).is_some_and(|it| it == "omitted");
        let max_tokens = fields.max_tokens;
        Ok((request, Self { id: options.id, max_tokens, omits_thinking, cursor: BlockCursor::default() }))
    }

    fn spell(&self, field: &str) -> String {
        spell(field)
    }

    fn error_body(error: &ApiError) -> String {
        error_body(error)
    }

    fn write_whole(&self, answer: &Answer, out: &mut ReplyWriter) -> io::Result<()> {
        let choice = only_choice(answer);
        let content = LazyList::new(blocks(choice).map(|block| self.whole_block(block)));
        let (ending, timings) = (MessageEnding::of(choice, self.max_tokens), Some(TimingsMs::of(&answer.prompts)));
        out.json(&MessagesReply { content, ending, timings, ..self.reply(answer) })
    }

    fn write_start(&mut self, answer: &Answer, events: &mut ReplyWriter) -> io::Result<()> {
        send(events, MessagesEvent::MessageStart { message: self.reply(answer) })
    }

    fn write_update(&mut self, answer: &Answer, update: ChoiceUpdate, events: &mut ReplyWriter) -> io::Result<()> {
        self.cursor = self.cursor.advance(answer.choice(update), |step| self.write_step(step, events))?;
        Ok(())
    }

    fn write_end(&mut self, answer: &Answer, events: &mut ReplyWriter) -> io::Result<()> {
        let delta = MessageEnding::of(only_choice(answer), self.max_tokens);
        send(events, MessagesEvent::MessageDelta { delta, usage: MessagesUsage::of(answer) })?;
        send(events, MessagesEvent::MessageStop { timings: TimingsMs::of(&answer.prompts) })
    }
}
