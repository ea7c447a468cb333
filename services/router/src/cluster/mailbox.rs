//! The queue of one job's events, between the workers' connections, which never wait, and the job's client.
//!
//! It also pays for what it holds, and charges the job's tokens to the client's key.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use baton_protocol::{Logprobs, ServedWeights, Token};
use baton_request::{Charge, QuotaReservation, SubmitOptions};
use baton_routing::{Ending, JobEvent, JobRecord, PromptResult, Refusal, RoutedJob};
use parking_lot::{Mutex, MutexGuard};
use tracing::Span;

/// A client that falls this far behind, or reads nothing for this long, is dropped.
const MAX_UNREAD_BYTES: usize = 16 << 20;
const MAX_STALL: Duration = Duration::from_secs(60);
/// The queue and the lists in a token grow by doubling, so they may take this many times what they hold.
const SLACK: usize = 2;
/// A queue that has been longer than this gives its memory back once it is empty.
const KEPT_PLACES: usize = 256;

pub struct Mailbox {
    /// The job's log lines belong to this span.
    pub span: Span,
    prompt_tokens: u64,
    state: Mutex<MailboxState>,
}

#[derive(Default)]
struct MailboxState {
    events: VecDeque<JobEvent>,
    token_bytes: usize,
    /// This pays for the tokens in `events`.
    memory: Charge,
    quota: Option<Arc<QuotaReservation>>,
    /// The router itself reads the tokens, so only `memory` bounds them.
    gathered: bool,
    /// When the first token since the last read arrived.
    unread_since: Option<Instant>,
    /// Why a token could not be queued. No later one is, or the answer would have a hole.
    overflow: Option<Refusal>,
    reader: Option<Waker>,
    /// This is set with the last event.
    end: Option<(Ending, Box<JobRecord>)>,
    /// The job has left its worker set. The client's task moves it on, so that a hang-up cannot miss it on the way.
    withdrawn: Option<Box<RoutedJob>>,
}

impl Mailbox {
    /// This takes the quota reservation out of `options`, to give it back as soon as the job ends.
    pub fn new(prompt_tokens: usize, options: &mut SubmitOptions, span: Span) -> Self {
        let state = MailboxState {
            memory: options.memory.clone(),
            quota: options.reservation.take(),
            gathered: options.gathered,
            ..MailboxState::default()
        };
        Self { span, prompt_tokens: prompt_tokens as u64, state: Mutex::new(state) }
    }

    pub fn post_prompt(&self, prompt: Box<PromptResult>, now: Instant) {
        let mut state = self.state.lock();
        state.spend_quota(self.prompt_tokens, now);
        state.events.push_back(JobEvent::Prompt(prompt));
        wake_reader(state);
    }

    /// A token follows at once, which wakes the reader.
    pub fn post_weights(&self, weights: Arc<ServedWeights>) {
        self.state.lock().events.push_back(JobEvent::Weights(weights));
    }

    /// Says whether the token was queued. If not, the job must be cancelled, and the client will be told why.
    pub fn post_token(&self, token: Token, now: Instant) -> bool {
        let mut state = self.state.lock();
        state.spend_quota(1, now);
        if state.overflow.is_some() {
            return false;
        }
        if let Err(refusal) = state.make_space(token_bytes(&token), now) {
            state.overflow = Some(refusal);
            state.events = VecDeque::new();
            return false;
        }
        state.events.push_back(JobEvent::Token(token));
        wake_reader(state);
        true
    }

    pub fn post_end(&self, ending: Ending, record: Box<JobRecord>, now: Instant) {
        let mut state = self.state.lock();
        if record.used_prompt && !record.opened {
            state.spend_quota(self.prompt_tokens, now);
        }
        // The quota goes back before the client hears of the end, since it may send its next request at once.
        state.quota = None;
        let ending = state.overflow.take().map_or(ending, Ending::Failed);
        state.events.push_back(match &ending {
            Ending::Failed(refusal) => JobEvent::Failed(refusal.clone()),
            Ending::Done | Ending::Cancelled | Ending::Aborted => JobEvent::Done(Box::new(record.summary.clone())),
        });
        state.end = Some((ending, record));
        wake_reader(state);
    }

    pub fn post_withdrawn(&self, job: Box<RoutedJob>) {
        let mut state = self.state.lock();
        state.withdrawn = Some(job);
        wake_reader(state);
    }

    /// Takes the next event. Without one, `reader` is woken by the next post.
    pub fn take_event(&self, reader: &Waker) -> Option<JobEvent> {
        let mut state = self.state.lock();
        let Some(event) = state.events.pop_front() else {
            state.reader = Some(reader.clone());
            return None;
        };
        state.unread_since = None;
        if let JobEvent::Token(token) = &event {
            state.token_bytes -= token_bytes(token);
            state.memory.refund(SLACK * token_bytes(token));
        }
        if state.events.is_empty() {
            state.events.shrink_to(KEPT_PLACES);
        }
        Some(event)
    }

    pub fn take_withdrawn(&self) -> Option<Box<RoutedJob>> {
        self.state.lock().withdrawn.take()
    }

    pub fn take_end(&self) -> Option<(Ending, Box<JobRecord>)> {
        self.state.lock().end.take()
    }
}

impl MailboxState {
    fn spend_quota(&self, tokens: u64, now: Instant) {
        if let Some(quota) = &self.quota {
            quota.spend(tokens, now);
        }
    }

    fn make_space(&mut self, bytes: usize, now: Instant) -> Result<(), Refusal> {
        let is_behind = self.token_bytes > MAX_UNREAD_BYTES && !self.gathered;
        if is_behind || now - *self.unread_since.get_or_insert(now) > MAX_STALL {
            return Err(Refusal::Failed("the client fell too far behind in reading the answer".into()));
        }
        self.memory.spend(SLACK * bytes)?;
        self.token_bytes += bytes;
        Ok(())
    }
}

/// The lock is released first, so that the reader does not wake up only to wait for it.
fn wake_reader(mut state: MutexGuard<MailboxState>) {
    let reader = state.reader.take();
    drop(state);
    if let Some(reader) = reader {
        reader.wake();
    }
}

fn token_bytes(token: &Token) -> usize {
    let scores = |of: &Logprobs| size_of::<Logprobs>() + 4 * (2 * of.top.len() + of.ids.len());
    size_of::<JobEvent>()
        + token.logprobs.as_deref().map_or(0, scores)
        + token.hidden_state.as_ref().map_or(0, |state| 4 * state.len())
        + size_of_val(&token.routed_experts[..])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mailbox(mut options: SubmitOptions) -> Mailbox {
        Mailbox::new(0, &mut options, Span::none())
    }

    #[test]
    fn only_a_client_can_fall_too_far_behind() {
        for (gathered, taken) in [(false, 16), (true, 40)] {
            let (mailbox, now) = (mailbox(SubmitOptions { gathered, ..SubmitOptions::default() }), Instant::now());
            let token = Token { hidden_state: Some(vec![0.0; 1 << 18]), ..Token::default() };
            assert_eq!((0..40).take_while(|_| mailbox.post_token(token.clone(), now)).count(), taken);
        }
    }

    #[test]
    fn a_reader_may_lag_but_not_stop() {
        let (mailbox, start) = (mailbox(SubmitOptions::default()), Instant::now());
        let post = |seconds| mailbox.post_token(Token::default(), start + Duration::from_secs(seconds));
        assert!(post(0) && post(59));
        mailbox.take_event(Waker::noop());
        assert!(post(100) && post(160));
        assert!(!post(161));
        assert!(mailbox.take_event(Waker::noop()).is_none());
        assert!(!post(0), "no token may follow one that was dropped");

        mailbox.post_end(Ending::Done, Box::default(), start);
        assert!(matches!(mailbox.take_event(Waker::noop()), Some(JobEvent::Failed(_))));
    }
}
