//! A job's events, on their way from the workers' sessions to one client.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use baton_protocol::{Job, Logprobs, Token};
use baton_request::Charge;
use baton_routing::recovery::{End, JobId};
use baton_wire::{continue_trace, traceparent, tracing_enabled};
use futures::Stream;
use parking_lot::Mutex;
use tracing::{Span, field};

use super::flight::{Flight, Record};
use super::{Cluster, JobEvent, Refusal, ServedModel, SubmitOptions};

/// A session never waits for a client. One that falls this far behind, or reads nothing for this long, is dropped.
const MAX_UNREAD_BYTES: usize = 16 << 20;
const MAX_STALL: Duration = Duration::from_secs(60);
/// The queue, and the lists in a token, grow by doubling.
const SLACK: usize = 2;
/// A queue that has been longer gives its memory back once it is empty.
const KEPT_PLACES: usize = 256;

pub(super) struct Stalled;

#[derive(Default)]
pub(super) struct Mailbox(Mutex<Inbox>);

#[derive(Default)]
struct Inbox {
    events: VecDeque<JobEvent>,
    token_bytes: usize,
    /// Pays for the tokens in `events`.
    memory: Charge,
    /// Only `memory` bounds them.
    gathered: bool,
    /// When the first token since the last read arrived.
    unread_since: Option<Instant>,
    reader: Option<Waker>,
    /// Set with the last event.
    record: Option<Box<Record>>,
    /// The job has left its pool. The client's task moves it, so that a hang-up cannot miss it on the way.
    redirected: Option<(Box<Flight>, ServedModel)>,
}

impl Inbox {
    fn push(&mut self, event: JobEvent) -> Option<Waker> {
        self.events.push_back(event);
        self.reader.take()
    }

    fn pop(&mut self) -> Option<JobEvent> {
        let event = self.events.pop_front()?;
        self.unread_since = None;
        if let JobEvent::Token(token) = &event {
            self.token_bytes -= weight(token);
            self.memory.refund(SLACK * weight(token));
        }
        if self.events.is_empty() {
            self.events.shrink_to(KEPT_PLACES);
        }
        Some(event)
    }
}

impl Mailbox {
    pub fn post(&self, event: JobEvent) {
        let reader = self.0.lock().push(event);
        reader.into_iter().for_each(Waker::wake);
    }

    pub fn post_token(&self, token: Token, now: Instant) -> Result<(), Refusal> {
        let mut inbox = self.0.lock();
        let is_behind = inbox.token_bytes > MAX_UNREAD_BYTES && !inbox.gathered;
        let paid = if is_behind || now - *inbox.unread_since.get_or_insert(now) > MAX_STALL {
            Err(Refusal::Failed("the client fell too far behind in reading the answer".into()))
        } else {
            inbox.memory.spend(SLACK * weight(&token)).map_err(Refusal::from)
        };
        if paid.is_err() {
            (inbox.events, inbox.token_bytes) = (VecDeque::new(), 0);
            return paid;
        }
        inbox.token_bytes += weight(&token);
        let reader = inbox.push(JobEvent::Token(token));
        drop(inbox);
        reader.into_iter().for_each(Waker::wake);
        Ok(())
    }

    pub fn redirect(&self, flight: Box<Flight>, successor: ServedModel) {
        let mut inbox = self.0.lock();
        inbox.redirected = Some((flight, successor));
        let reader = inbox.reader.take();
        drop(inbox);
        reader.into_iter().for_each(Waker::wake);
    }

    pub fn close(&self, last: JobEvent, record: Box<Record>) {
        self.0.lock().record = Some(record);
        self.post(last);
    }
}

fn weight(token: &Token) -> usize {
    let scores = |of: &Logprobs| size_of::<Logprobs>() + 4 * (2 * of.top.len() + of.ids.len());
    size_of::<JobEvent>()
        + token.logprobs.as_deref().map_or(0, scores)
        + token.hidden_state.as_ref().map_or(0, |state| 4 * state.len())
}

/// One job's events, with failover hidden inside. Dropping it cancels the job.
pub struct Generation {
    cluster: Cluster,
    model: ServedModel,
    mailbox: Arc<Mailbox>,
    span: Span,
    /// `None` once the last event has been read.
    job: Option<JobId>,
}

impl Generation {
    pub(super) fn begin(
        cluster: &Cluster,
        model: &ServedModel,
        job: Job,
        mut options: SubmitOptions,
    ) -> Result<Self, Refusal> {
        let mut span = Span::none();
        if tracing_enabled() {
            let (request_id, model) = (&job.request_id, model.name());
            span = tracing::info_span!(parent: None, "request", otel.kind = "server", otel.status_code = field::Empty, request_id, model);
            continue_trace(&span, &options.traceparent);
            options.traceparent = traceparent(&span);
        }
        let inbox = Inbox { memory: options.memory.clone(), gathered: options.gathered, ..Inbox::default() };
        let mailbox = Arc::new(Mailbox(Mutex::new(inbox)));
        let flight = Flight::new(job, mailbox.clone(), span.clone(), options);
        let mut generation = Self { cluster: cluster.clone(), model: model.clone(), mailbox, span, job: None };
        generation.job = Some(model.pool.submit(flight)?);
        Ok(generation)
    }

    /// Waits for the first event without taking it, so that a refusal by a worker can still become an HTTP status.
    pub async fn started(&mut self) -> Result<(), Refusal> {
        poll_fn(|context| {
            let mut inbox = self.mailbox.0.lock();
            match inbox.events.front() {
                Some(JobEvent::Failed(refusal)) => Poll::Ready(Err(refusal.clone())),
                None if self.job.is_some() => {
                    inbox.reader = Some(context.waker().clone());
                    let redirected = inbox.redirected.take();
                    drop(inbox);
                    self.resubmit(redirected);
                    Poll::Pending
                }
                _ => Poll::Ready(Ok(())),
            }
        })
        .await
    }

    /// Stops one choice. Tokens of it that are already buffered still come. `Done` follows the last choice.
    pub fn cancel_choice(&self, choice: u32) {
        if let Some(job) = self.job {
            self.model.pool.cancel(job, Some(choice));
        }
    }

    fn resubmit(&mut self, redirected: Option<(Box<Flight>, ServedModel)>) {
        // A refusal comes as an event.
        if let Some((flight, successor)) = redirected
            && let Ok(job) = successor.pool.submit(flight)
        {
            (self.model, self.job) = (successor, Some(job));
        }
    }

    fn take(&mut self, reader: &Waker) -> Option<JobEvent> {
        let mut inbox = self.mailbox.0.lock();
        let Some(event) = inbox.pop() else {
            inbox.reader = Some(reader.clone());
            let redirected = inbox.redirected.take();
            drop(inbox);
            self.resubmit(redirected);
            return None;
        };
        drop(inbox);
        if matches!(event, JobEvent::Done(_) | JobEvent::Failed(_)) {
            self.job = None;
            self.account();
        }
        Some(event)
    }

    /// Runs on the client's task, so that a slow log never holds the pool's lock.
    fn account(&mut self) {
        let record = self.mailbox.0.lock().record.take();
        if let Some(record) = record {
            let span = std::mem::replace(&mut self.span, Span::none());
            self.model.pool.metrics.count_request(&record);
            self.cluster.shared.recent.account(self.model.name(), Some(&self.model.pool.name), *record, &span);
        }
    }
}

impl Stream for Generation {
    type Item = JobEvent;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<JobEvent>> {
        if self.job.is_none() {
            return Poll::Ready(None);
        }
        self.take(context.waker()).map_or(Poll::Pending, |event| Poll::Ready(Some(event)))
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        if let Some(job) = self.job {
            self.model.pool.cancel(job, None);
        }
        let redirected = self.mailbox.0.lock().redirected.take();
        if let Some((flight, _)) = redirected {
            flight.end(End::Cancelled, Instant::now());
        }
        self.account();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_client_can_fall_too_far_behind() {
        for (gathered, taken) in [(false, 16), (true, 40)] {
            let (mailbox, now) = (Mailbox(Mutex::new(Inbox { gathered, ..Inbox::default() })), Instant::now());
            let state = vec![0.0; 1 << 18];
            let token = Token { hidden_state: Some(state), ..Token::default() };
            assert_eq!((0..40).take_while(|_| mailbox.post_token(token.clone(), now).is_ok()).count(), taken);
        }
    }

    #[test]
    fn a_reader_may_lag_but_not_stop() {
        let (mailbox, start) = (Mailbox::default(), Instant::now());
        let post = |seconds| mailbox.post_token(Token::default(), start + Duration::from_secs(seconds)).is_ok();
        assert!(post(0) && post(59));
        mailbox.0.lock().pop();
        assert!(post(100) && post(160));
        assert!(!post(161));
        assert!(mailbox.0.lock().events.is_empty());
    }
}
