//! What chat, completions and vLLM's tokens route share: a reply that lists choices. Each event of their streams is
//! such a reply with one choice.

use std::io;

use baton_request::{Answer, AnswerChoice, ApiError, ChoiceUpdate, FinishCause, Request};
use schemars::JsonSchema;
use serde::Serialize;

use super::options::ReplyOptions;
use crate::caller::Caller;
use crate::http::Dialect;
use crate::json::{JsonDocument, LazyList};
use crate::usage::{TimingsMs, Usage};
use crate::writer::ReplyWriter;

/// A [`Dialect`] that only has to say how a choice looks, and what surrounds a list of them.
pub trait ChoiceDialect: Sized + Send + Sync + Unpin + 'static {
    type Choice<'a>: 'a;
    type Reply<'a>: Serialize;

    fn parse(document: JsonDocument, caller: &Caller) -> Result<(Request, Self), ApiError>;

    fn spell(&self, field: &str) -> String;

    fn options(&self) -> &ReplyOptions;

    fn choice<'a>(&self, answer: &'a Answer, update: ChoiceUpdate) -> Self::Choice<'a>;

    fn reply<'a>(
        &'a self,
        answer: &'a Answer,
        choices: LazyList<'a, Self::Choice<'a>>,
        totals: ReplyTotals,
    ) -> Self::Reply<'a>;

    /// Lets the dialect remember what it needs of a choice that a stream has just written.
    fn note_written(&mut self, _answer: &Answer, _update: ChoiceUpdate) {}
}

impl<D: ChoiceDialect> Dialect for D {
    fn parse(document: JsonDocument, caller: &Caller) -> Result<(Request, Self), ApiError> {
        <D as ChoiceDialect>::parse(document, caller)
    }

    fn spell(&self, field: &str) -> String {
        ChoiceDialect::spell(self, field)
    }

    fn write_whole(&self, answer: &Answer, out: &mut ReplyWriter) -> io::Result<()> {
        let choices = LazyList::new(answer.every_choice().map(|update| self.choice(answer, update)));
        out.json(&self.reply(answer, choices, ReplyTotals::with_usage(answer)))
    }

    fn write_update(&mut self, answer: &Answer, update: ChoiceUpdate, events: &mut ReplyWriter) -> io::Result<()> {
        let totals =
            if self.options().continuous_usage { ReplyTotals::with_usage(answer) } else { ReplyTotals::of(answer) };
        events.event(&self.reply(answer, LazyList::new([self.choice(answer, update)]), totals))?;
        self.note_written(answer, update);
        Ok(())
    }

    fn write_end(&mut self, answer: &Answer, events: &mut ReplyWriter) -> io::Result<()> {
        if self.options().final_usage {
            events.event(&self.reply(answer, LazyList::new([]), ReplyTotals::with_usage(answer)))?;
        }
        Ok(())
    }
}

/// What a reply, or an event of a stream, says about the whole request.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Totals")]
pub struct ReplyTotals {
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    /// In a whole reply, and in the events that end a stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<TimingsMs>,
}

impl ReplyTotals {
    fn of(answer: &Answer) -> Self {
        Self { usage: None, timings: answer.is_complete().then(|| TimingsMs::of(&answer.prompts)) }
    }

    fn with_usage(answer: &Answer) -> Self {
        Self { usage: Some(Usage::of(&answer.prompts)), ..Self::of(answer) }
    }
}

/// Why a choice ended.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Ending")]
pub struct ChoiceEnding<'a> {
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

impl<'a> ChoiceEnding<'a> {
    pub fn of(choice: &'a AnswerChoice) -> Self {
        let stop = || Some(if choice.has_tool_calls() { "tool_calls" } else { "stop" });
        let (finish_reason, stop_reason, matched_stop) = match &choice.finish {
            None => (None, None, None),
            Some(FinishCause::Length) => (Some("length"), None, None),
            Some(FinishCause::Abort) => (Some("abort"), None, None),
            Some(FinishCause::EndOfSequence(id)) => (stop(), None, Some(Stop::Id(*id))),
            Some(FinishCause::StopToken(id)) => (stop(), Some(Stop::Id(*id)), Some(Stop::Id(*id))),
            Some(FinishCause::StopText(text)) => (stop(), Some(Stop::Text(text)), Some(Stop::Text(text))),
        };
        Self { finish_reason, stop_reason, matched_stop }
    }
}
