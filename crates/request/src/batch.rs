//! The jobs of one request in the cluster: it submits them a window at a time, and merges their events.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use baton_protocol::Job;
use baton_routing::{JobEvent, JobSummary};
use futures::StreamExt;
use tokio::task::yield_now;

use crate::cluster::{ClusterApi, JobStream};
use crate::error::{ApiError, ErrorKind};
use crate::handoff::PromptImport;
use crate::model::ResolvedModel;
use crate::submit_options::SubmitOptions;

/// How many jobs of a request are in the cluster at once, so that a large batch cannot overflow a queue by itself.
pub const JOBS_AT_ONCE: usize = 128;
/// Submitting a job hashes its prompt. After this many bytes, the thread's other tasks get a turn.
const BYTES_SUBMITTED_AT_ONCE: usize = 128 << 10;

/// An event of the job with this number.
pub struct BatchEvent {
    pub job: usize,
    /// The version that gives this event and the job's later ones, if it has changed.
    pub new_version: Option<Arc<str>>,
    pub event: JobEvent,
}

/// Jobs are numbered by their place in the request. Dropping the batch cancels them.
pub struct JobBatch {
    cluster: Arc<dyn ClusterApi>,
    model: Arc<ResolvedModel>,
    options: SubmitOptions,
    waiting: std::iter::Enumerate<std::vec::IntoIter<Job>>,
    running: Vec<(usize, Box<dyn JobStream>)>,
    pub imports: Vec<PromptImport>,
    /// The place in `running` that was polled last. Jobs take turns, so that a fast one cannot starve the others.
    turn: usize,
    /// The jobs that the cluster has not seen yet end when any other is aborted.
    is_aborted: bool,
}

impl JobBatch {
    pub fn new(
        cluster: Arc<dyn ClusterApi>,
        model: Arc<ResolvedModel>,
        jobs: Vec<Job>,
        options: SubmitOptions,
    ) -> Self {
        let waiting = jobs.into_iter().enumerate();
        Self { cluster, model, options, waiting, running: Vec::new(), imports: Vec::new(), turn: 0, is_aborted: false }
    }

    /// Submits the first [`JOBS_AT_ONCE`] jobs. Each later one follows when an earlier one has ended.
    pub async fn submit_first(&mut self) -> Result<(), ApiError> {
        while self.fill_window()?.is_pending() {
            yield_now().await;
        }
        Ok(())
    }

    /// Returns `Pending` if it stopped early to let other tasks run, and must be called again.
    fn fill_window(&mut self) -> Result<Poll<()>, ApiError> {
        let mut bytes = 0;
        while self.running.len() < JOBS_AT_ONCE
            && let Some((number, job)) = self.waiting.next()
        {
            bytes += job_bytes(&job);
            let half = self.imports.iter().find(|import| import.prompt == number).map(|import| import.half.clone());
            let options = SubmitOptions { half, ..self.options.clone() };
            self.running.push((number, self.cluster.submit(&self.model, job, options)?));
            if self.waiting.len() == 0 {
                // Now only the jobs hold the quota, so it is settled when they end and not when the reply has been
                // read.
                self.options.reservation = None;
                self.drop_waiting();
            } else if bytes >= BYTES_SUBMITTED_AT_ONCE {
                return Ok(Poll::Pending);
            }
        }
        Ok(Poll::Ready(()))
    }

    pub fn is_finished(&self) -> bool {
        self.running.is_empty() && self.waiting.len() == 0
    }

    /// Gives the next event of any job.
    pub fn poll_event(&mut self, context: &mut Context) -> Poll<Option<Result<BatchEvent, ApiError>>> {
        if self.is_aborted {
            self.options.reservation = None;
            if let Some((number, _)) = self.waiting.next() {
                let summary = JobSummary { aborted: true, ..JobSummary::default() };
                let event = JobEvent::Done(Box::new(summary));
                return Poll::Ready(Some(Ok(BatchEvent { job: number, new_version: None, event })));
            }
        } else if self.fill_window()?.is_pending() {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        for _ in 0..self.running.len() {
            self.turn = (self.turn + 1) % self.running.len();
            if let Poll::Ready(event) = self.poll_running(self.turn, context) {
                return Poll::Ready(Some(event));
            }
        }
        if self.running.is_empty() { Poll::Ready(None) } else { Poll::Pending }
    }

    /// Gives the next event of the oldest running job. There must be one.
    pub fn poll_oldest(&mut self, context: &mut Context) -> Poll<Result<BatchEvent, ApiError>> {
        self.poll_running(0, context)
    }

    fn poll_running(&mut self, place: usize, context: &mut Context) -> Poll<Result<BatchEvent, ApiError>> {
        let (number, events) = &mut self.running[place];
        let Some(event) = ready!(events.poll_next_unpin(context)) else {
            return Poll::Ready(Err(ApiError::new(ErrorKind::Internal, "the answer ended early")));
        };
        let (job, new_version) = (*number, events.take_new_version());
        if let JobEvent::Done(summary) = &event {
            self.running.remove(place);
            self.is_aborted |= summary.aborted;
        }
        Poll::Ready(Ok(BatchEvent { job, new_version, event }))
    }

    pub fn cancel_choice(&self, job: usize, choice: u32) {
        if let Some((_, events)) = self.running.iter().find(|(number, _)| *number == job) {
            events.cancel_choice(choice);
        }
    }

    pub fn cancel(&mut self) {
        self.running.clear();
        self.drop_waiting();
    }

    /// This also frees the list's buffer, which a long stream would otherwise hold to its end.
    fn drop_waiting(&mut self) {
        self.waiting = Vec::new().into_iter().enumerate();
    }
}

/// Estimates the memory that a job takes.
pub fn job_bytes(job: &Job) -> usize {
    let scored_ids: usize = job.output_logprobs.iter().chain(&job.prompt_logprobs).map(|it| it.ids.len()).sum();
    let biases = size_of_val(&*job.sampling.logit_bias);
    let media: usize = job.media.iter().map(|item| item.data.len()).sum();
    let texts = job.grammar.as_deref().map_or(0, str::len) + job.cache_salt.len() + job.request_id.len();
    size_of::<u32>() * (job.prompt.len() + job.stop_ids.len() + scored_ids)
        + biases
        + media
        + texts
        + token_rule_bytes(job)
}

/// Estimates the memory that a job's bad words and thinking budget take, once it has its own copy of them.
pub fn token_rule_bytes(job: &Job) -> usize {
    let words: usize = job.bad_words.iter().map(|word| size_of_val(word) + size_of_val(&word[..])).sum();
    words + job.thinking_budget.as_ref().map_or(0, |budget| budget.automaton.bytes())
}
