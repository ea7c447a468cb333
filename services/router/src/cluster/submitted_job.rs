//! The client's end of one job: it submits the job, reads its events, and cancels it when dropped.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use baton_protocol::{Job, Peer, ServedWeights};
use baton_request::SubmitOptions;
use baton_routing::{Ending, HandoffHalf, JobEvent, JobId, JobTerms, Refusal, RoutedJob};
use baton_wire::{continue_trace, traceparent, tracing_enabled};
use futures::Stream;
use tokio_util::sync::DropGuard;
use tracing::{Span, field};

use super::mailbox::Mailbox;
use super::model::ServedModel;
use super::recent::RequestLog;
use super::worker_sets::WorkerSets;
use crate::args::RoutingArgs;

/// What every job needs of the cluster.
pub(super) struct Submitter {
    pub args: RoutingArgs,
    pub sets: Arc<WorkerSets>,
    pub log: Arc<RequestLog>,
    /// The cluster's tasks run for as long as this lives, so an open job keeps them running.
    pub _running: DropGuard,
}

/// One job's events, with failover hidden inside. Dropping it cancels the job.
pub struct SubmittedJob {
    submitter: Arc<Submitter>,
    model: ServedModel,
    options: SubmitOptions,
    mailbox: Arc<Mailbox>,
    /// The job's id in the set of `model`. It is `None` once the job is known to have ended.
    job: Option<JobId>,
    /// A job can be withdrawn only until it has given its first event.
    has_begun: bool,
    /// The name of the version that gives its events now.
    version: Arc<str>,
    /// [`take_new_version`](Self::take_new_version) has yet to give that name.
    is_version_new: bool,
}

impl SubmittedJob {
    pub(super) fn begin(
        submitter: Arc<Submitter>,
        model: ServedModel,
        mut job: Job,
        mut options: SubmitOptions,
    ) -> Result<Self, Refusal> {
        let mut span = Span::none();
        if tracing_enabled() {
            let (request_id, model) = (&job.request_id, model.name());
            span = tracing::info_span!(parent: None, "request", otel.kind = "server", otel.status_code = field::Empty, request_id, model);
            continue_trace(&span, &options.traceparent);
            options.traceparent = traceparent(&span);
        }
        let (args, set) = (&submitter.args, &model.set);
        let terms = JobTerms {
            tenant: options.tenant.clone(),
            version: model.version.key(),
            pins: std::mem::take(&mut options.pin),
            arrived: set.time(Instant::now()).saturating_sub(options.held),
            queue_timeout: options.queue_timeout_within(args.queue_timeout_ms),
            worker_wait: options.worker_wait(args.queue_timeout_ms, args.wait_for_workers),
            deadline: options.call.as_ref().map(|call| set.time(call.end)),
            traceparent: std::mem::take(&mut options.traceparent),
            request_key: options.request_key,
            half: options.half.clone(),
        };
        let mailbox = Arc::new(Mailbox::new(job.prompt.len(), &mut options, span));
        job.adapter = model.adapter.clone();
        let request_id = job.request_id.clone();
        let job = set.submit(RoutedJob::new(job, terms, &set.info().page_namer), mailbox.clone());
        // This follows the submission, so that an abort at any moment finds the prompt in one place or the other.
        let was_aborted = options.unsubmitted.as_ref().is_some_and(|prompts| prompts.mark_submitted(&request_id));
        if let Some(job) = job.filter(|_| was_aborted) {
            set.abort_one(job);
        }

        let version = model.version.name.clone();
        let submitted =
            Self { submitter, model, options, mailbox, job, has_begun: false, version, is_version_new: false };
        if job.is_none()
            && let Some(JobEvent::Failed(refusal)) = submitted.mailbox.take_event(Waker::noop())
        {
            return Err(refusal);
        }
        Ok(submitted)
    }

    /// The worker that runs the job now, if one does.
    pub fn worker(&self) -> Option<Peer> {
        self.model.set.read(|dispatcher| dispatcher.worker_of(self.job?))
    }

    /// Stops one choice. Tokens of it that are already queued still come. `Done` follows the last choice.
    pub fn cancel_choice(&self, choice: u32) {
        if let Some(job) = self.job {
            self.model.set.cancel_choice(job, choice);
        }
    }

    /// Names the version that the event just given comes from, if that is not the version of the event before.
    pub fn take_new_version(&mut self) -> Option<Arc<str>> {
        std::mem::take(&mut self.is_version_new).then(|| self.version.clone())
    }

    fn note_weights(&mut self, weights: &ServedWeights) {
        let name = self.model.version.name_on(weights);
        self.is_version_new |= name != self.version;
        self.version = name;
    }

    /// Submits a withdrawn job to the version that has replaced its own. If that is gone again, the job goes back.
    fn resubmit(&mut self, mut job: Box<RoutedJob>) {
        let (old, lineup) = (&self.model, self.submitter.sets.lineup(&self.model.set.name));
        let adapter = old.adapter().map(|adapter| adapter.name.as_str());
        let successor = match &self.options.version {
            Some(version) => lineup.named(version, adapter),
            None => {
                Ok(lineup.choose(adapter, self.options.affinity.unwrap_or_default()).unwrap_or_else(|| old.clone()))
            }
        };
        let is_alike = |model: &ServedModel| model.version.settings.key == old.version.settings.key;
        let model = match successor {
            Ok(model) if model.takes_tokens_of(old) && (is_alike(&model) || !self.options.has_spare) => model,
            // The request is prepared again, and counted when that ends.
            Ok(_) if self.options.has_spare => {
                self.end_withdrawn(job, Ending::Failed(Refusal::no_worker()));
                return drop(self.mailbox.take_end());
            }
            Ok(model) => {
                let (old, new) = (&old.version.name, &model.version.name);
                let message = format!("the version `{old}` is no longer served, and `{new}` has another tokenizer");
                return self.end_withdrawn(job, Ending::Failed(Refusal::Unavailable(message)));
            }
            Err(refusal) => return self.end_withdrawn(job, Ending::Failed(refusal)),
        };
        job.redirect(model.adapter.clone(), model.version.key(), &model.set.info().page_namer);
        // A refusal comes as an event.
        if let Some(id) = model.set.submit(job, self.mailbox.clone()) {
            self.model = model;
            self.job = Some(id);
        }
    }

    fn end_withdrawn(&self, job: Box<RoutedJob>, ending: Ending) {
        let now = Instant::now();
        let record = job.into_record(&ending, self.model.set.time(now));
        self.mailbox.post_end(ending, record, now);
    }

    /// This runs on the client's task, so that a slow log never holds the worker set's lock.
    fn account(&self) {
        let Some((ending, record)) = self.mailbox.take_end() else { return };
        // Its prompt was counted with the prefill leg.
        if matches!(self.options.half, Some(HandoffHalf::Export(_))) {
            return;
        }
        let outcome = match ending {
            Ending::Done => "done",
            Ending::Cancelled => self.options.cancellation(Instant::now()),
            Ending::Aborted => "aborted",
            Ending::Failed(refusal) => refusal.label(),
        };
        let ServedModel { set, version, .. } = &self.model;
        let weights = record.weights.as_deref().unwrap_or(&version.weights);
        let (name, is_updated) = (version.name_on(weights), weights.epoch > 0);
        set.metrics.count_request(outcome, &record);
        self.submitter.sets.metrics.versions.count(&set.name, &name, is_updated, outcome, &record);
        self.submitter.log.account(self.model.name(), Some(&set.name), &name, outcome, *record, &self.mailbox.span);
    }
}

impl Stream for SubmittedJob {
    type Item = JobEvent;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<JobEvent>> {
        if self.job.is_none() {
            return Poll::Ready(None);
        }
        let Some(event) = self.mailbox.take_event(context.waker()) else {
            if !self.has_begun
                && let Some(job) = self.mailbox.take_withdrawn()
            {
                self.resubmit(job);
            }
            return Poll::Pending;
        };
        self.has_begun = true;
        match &event {
            JobEvent::Prompt(prompt) => self.note_weights(&prompt.weights),
            JobEvent::Weights(weights) => self.note_weights(weights),
            _ => {}
        }
        if matches!(event, JobEvent::Done(_) | JobEvent::Failed(_)) {
            self.job = None;
            self.account();
        }
        Poll::Ready(Some(event))
    }
}

impl Drop for SubmittedJob {
    fn drop(&mut self) {
        if let Some(job) = self.job {
            self.model.set.cancel(job);
        }
        if let Some(job) = self.mailbox.take_withdrawn() {
            self.end_withdrawn(job, Ending::Cancelled);
        }
        self.account();
    }
}
