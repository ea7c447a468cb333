//! Replies that list choices, as chat, completions and vLLM's tokens route do. A stream's event is such a reply with one.

use std::io;

use schemars::JsonSchema;
use serde::Serialize;

use super::dialect::Dialect;
use super::json::Document;
use super::lazy::Lazy;
use super::options::ReplyOptions;
use super::writer::Writer;
use crate::answer::{Answer, Choice, Delivery, Finish, Timings, Update, Usage};
use crate::front::ApiError;
use crate::request::{Caller, Request};

/// A [`Dialect`] that only has to say how a choice looks, and what surrounds a list of them.
pub trait ChoiceDialect: Sized + Send + Sync + Unpin + 'static {
    type Choice<'a>: 'a;
    type Reply<'a>: Serialize;

    fn parse(document: Document, caller: &Caller) -> Result<(Request, Self), ApiError>;

    fn spell(&self, field: &str) -> String;

    fn options(&self) -> &ReplyOptions;

    /// A dialect that reports where tokens start in the text moves `text_offset` past them.
    fn choice<'a>(&self, answer: &'a Answer, update: Update, text_offset: &mut usize) -> Self::Choice<'a>;

    fn reply<'a>(&'a self, answer: &'a Answer, choices: Lazy<'a, Self::Choice<'a>>, totals: Totals) -> Self::Reply<'a>;
}

impl<D: ChoiceDialect> Dialect for D {
    fn parse(document: Document, caller: &Caller) -> Result<(Request, Self), ApiError> {
        <D as ChoiceDialect>::parse(document, caller)
    }

    fn spell(&self, field: &str) -> String {
        ChoiceDialect::spell(self, field)
    }

    fn write_whole(&self, answer: &Answer, out: &mut Writer) -> io::Result<()> {
        let choices = Lazy::new(answer.every_choice().map(|update| self.choice(answer, update, &mut 0)));
        out.json(&self.reply(answer, choices, Totals::of(answer, true)))
    }

    fn streams(&self) -> bool {
        self.options().stream
    }

    fn delivery(&self) -> Delivery {
        if self.streams() { Delivery::Incremental } else { Delivery::Whole }
    }

    fn write_update(&self, answer: &mut Answer, update: Update, events: &mut Writer) -> io::Result<()> {
        let mut offset = answer.parts[update.part].choices[update.choice].text_offset;
        let totals = Totals::of(answer, self.options().continuous_usage);
        events.event(&self.reply(answer, Lazy::new([self.choice(answer, update, &mut offset)]), totals))?;
        answer.mark_sent(update).text_offset = offset;
        Ok(())
    }

    fn write_end(&self, answer: &Answer, events: &mut Writer) -> io::Result<()> {
        if self.options().final_usage {
            events.event(&self.reply(answer, Lazy::new([]), Totals::of(answer, true)))?;
        }
        Ok(())
    }
}

/// What a reply, or an event of a stream, says about the whole request.
#[derive(Serialize, JsonSchema)]
pub struct Totals {
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    /// In a whole reply, and in the events that end a stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Timings>,
}

impl Totals {
    fn of(answer: &Answer, has_usage: bool) -> Self {
        Self {
            usage: has_usage.then(|| Usage::of(&answer.parts)),
            timings: answer.is_complete().then(|| Timings::of(&answer.parts)),
        }
    }
}

/// Why a choice ended.
#[derive(Serialize, JsonSchema)]
pub struct Ending<'a> {
    /// `stop`, `length`, `tool_calls` or `abort`; null until the choice ends.
    finish_reason: Option<&'static str>,
    /// The stop string or stop id of the request that ended it.
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_reason: Option<Stop<'a>>,
    /// The same, or the model's own stop id.
    #[serde(skip_serializing_if = "Option::is_none")]
    matched_stop: Option<Stop<'a>>,
}

#[derive(Clone, Copy, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Stop<'a> {
    Id(u32),
    Text(&'a str),
}

impl<'a> Ending<'a> {
    pub fn of(choice: &'a Choice) -> Self {
        let stop = || Some(if choice.has_tool_calls() { "tool_calls" } else { "stop" });
        let (finish_reason, stop_reason, matched_stop) = match &choice.finish {
            None => (None, None, None),
            Some(Finish::Length) => (Some("length"), None, None),
            Some(Finish::Abort) => (Some("abort"), None, None),
            Some(Finish::EndOfSequence(id)) => (stop(), None, Some(Stop::Id(*id))),
            Some(Finish::StopToken(id)) => (stop(), Some(Stop::Id(*id)), Some(Stop::Id(*id))),
            Some(Finish::StopText(text)) => (stop(), Some(Stop::Text(text)), Some(Stop::Text(text))),
        };
        Self { finish_reason, stop_reason, matched_stop }
    }
}
