//! The trait that a generating route implements.

use std::io;

use baton_request::{Answer, ApiError, ChoiceUpdate, Request};

use super::error::error_json;
use super::keep_alive::COMMENT;
use crate::caller::Caller;
use crate::json::JsonDocument;
use crate::writer::ReplyWriter;

/// One route's spelling of requests and replies. A value serves one request, and holds what that said about its reply.
///
/// A stream is `write_start`, then `write_update` for each token, then `write_end`. Each may write any number of
/// events. **A call that fails is made again**: its output was too large for the connection's task, so that output is
/// discarded and a thread takes over. Change `self` only after the call's last write.
pub trait Dialect: Sized + Send + Sync + Unpin + 'static {
    /// The data of a stream's very last event, which also follows an error.
    const TERMINATOR: Option<&'static str> = Some("[DONE]");
    /// The name of the event that carries an error once a stream has begun.
    const ERROR_EVENT: Option<&'static str> = None;
    /// The whole text that a silent stream sends, once it has had its `write_start`. Until then it sends a comment.
    const PING: &'static str = COMMENT;
    /// If set, a keep-alive may go out before the outcome is known, so a later refusal comes under the status 200. Other
    /// routes do that only with `--keep-alive-early`, since their clients rely on a refusal's status.
    const KEEPS_ALIVE_EARLY: bool = false;

    /// Translates a body. The request's `delivery` decides whether the reply is a stream.
    fn parse(document: JsonDocument, caller: &Caller) -> Result<(Request, Self), ApiError>;

    /// Gives this route's name for a field that validation found at fault.
    fn spell(&self, field: &str) -> String;

    /// Gives an error as JSON on one line: the body of a refusal, or the data of a stream's error event.
    fn error_body(error: &ApiError) -> String {
        error_json(error)
    }

    fn write_whole(&self, answer: &Answer, out: &mut ReplyWriter) -> io::Result<()>;

    /// Writes a stream's opening events, as soon as a worker has taken the request.
    fn write_start(&mut self, _answer: &Answer, _events: &mut ReplyWriter) -> io::Result<()> {
        Ok(())
    }

    /// Writes the events for a choice that has a new token, or has ended.
    fn write_update(&mut self, _answer: &Answer, _update: ChoiceUpdate, _events: &mut ReplyWriter) -> io::Result<()> {
        Ok(())
    }

    /// Writes the events that follow the last update, unless the answer failed.
    fn write_end(&mut self, _answer: &Answer, _events: &mut ReplyWriter) -> io::Result<()> {
        Ok(())
    }

    /// Writes the events that end a failed stream, which may not have had its `write_start`.
    fn write_error(&self, error: &ApiError, events: &mut ReplyWriter) {
        events.short_event(Self::ERROR_EVENT, &Self::error_body(error));
    }

    /// Tells whether a request for a stream learns of this refusal from `write_error`, and not from an HTTP status.
    fn refuses_in_stream(&self, _error: &ApiError) -> bool {
        false
    }
}
