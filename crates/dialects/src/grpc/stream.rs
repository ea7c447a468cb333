//! The stream of messages of one `Generate` call.

use std::collections::VecDeque;
use std::mem::take;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use baton_request::{Answer, ChoiceUpdate};
use baton_wire::v1;
use tonic::Status;

use super::error::grpc_status;
use super::reply::{self, PieceLimit};
use super::request::spell;

pub struct GenerateResponses {
    answer: Answer,
    limit: PieceLimit,
    has_running_usage: bool,
    /// The messages about the prompt that are still to be sent. The update in `held` waits behind them.
    pieces: VecDeque<v1::PromptResult>,
    held: Option<ChoiceUpdate>,
    is_first: bool,
}

impl GenerateResponses {
    pub fn new(answer: Answer, limit: PieceLimit, has_running_usage: bool) -> Self {
        Self { answer, limit, has_running_usage, pieces: VecDeque::new(), held: None, is_first: true }
    }

    fn message(&mut self, update: ChoiceUpdate) -> v1::GenerateResponse {
        let mut request_id = String::new();
        if take(&mut self.is_first) {
            request_id.clone_from(&self.answer.prompts[0].id);
            self.pieces = reply::prompt_results(&mut self.answer, self.limit);
        }
        let message = if let Some(piece) = self.pieces.pop_front() {
            self.held = Some(update);
            v1::GenerateResponse { prompt: Some(piece), ..Default::default() }
        } else {
            let message = reply::choice_message(&mut self.answer.prompts[0], update.choice);
            self.answer.mark_sent(update);
            message
        };
        let is_last = self.held.is_none() && self.answer.is_complete();
        v1::GenerateResponse {
            request_id,
            usage: (is_last || self.has_running_usage).then(|| reply::usage(&self.answer)),
            timings: is_last.then(|| reply::timings(&self.answer)),
            ..message
        }
    }
}

impl futures::Stream for GenerateResponses {
    type Item = Result<v1::GenerateResponse, Status>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        let update = match self.held.take() {
            Some(update) => Some(Ok(update)),
            None => ready!(self.answer.poll_update(context)),
        };
        Poll::Ready(update.map(|update| match update {
            Ok(update) => Ok(self.message(update)),
            Err(error) => Err(grpc_status(error.respell(spell))),
        }))
    }
}
