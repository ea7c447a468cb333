//! Checks what each client of a finished run saw.

use std::collections::BTreeMap;

use baton_routing::{Ending, FailoverCause, Refusal};
use baton_sim::model::{self, BROKEN_GRAMMAR};
use baton_sim::{ClientRecord, SimCluster};

use crate::scenario::Excuses;

/// How often each interesting thing happened. A sweep in which one never does proves nothing about it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Coverage(pub BTreeMap<&'static str, u64>);

impl Coverage {
    pub fn add(&mut self, what: &'static str, count: u64) {
        *self.0.entry(what).or_default() += count;
    }
}

pub fn judge(cluster: &SimCluster, excuses: Excuses, coverage: &mut Coverage) {
    for (request, record) in cluster.records().iter().enumerate() {
        check_tokens(request, record);
        check_prompt(request, record);
        let ending = allowed_ending(record, excuses);
        coverage.add(
            ending.unwrap_or_else(|| {
                panic!("request {request} failed: {:?} after {:?}", record.ending, record.failovers)
            }),
            1,
        );
        coverage.add("failovers", record.failovers.len() as u64);
    }
    for (core, shell) in cluster.counters() {
        for (what, count) in [
            ("preemptions", core.preemptions),
            ("imports displaced", shell.displaced),
            ("tokens found in the pool", core.pool_hits),
            ("tokens fetched from a peer", core.peer_hits),
            ("tokens loaded from storage", core.storage_hits),
            ("pages restored from the host tier", shell.restored_pages),
            ("draft tokens accepted", core.accepted),
            ("failed steps", shell.failed_steps),
            ("imports of another arithmetic", shell.foreign_imports),
            ("chunks with an adapter", shell.adapter_chunks),
            ("adapters unloaded", shell.adapter_unloads),
            ("jobs ended while compiling", shell.ended_compiling),
            ("steps past a paused job", shell.steps_past_paused),
            ("chunks that follow a step in flight", shell.following_chunks),
            ("chunks past a window", shell.chunks_past_window),
            ("states saved for snapshots and drafts", shell.extra_state_saves),
        ] {
            coverage.add(what, count);
        }
    }
}

fn check_tokens(request: usize, record: &ClientRecord) {
    for (choice, tokens) in (0..).zip(&record.tokens) {
        let (got, right): (Vec<u32>, _) =
            (tokens.iter().map(|(id, _)| *id).collect(), model::answer(&record.job, choice));
        let must_be_whole = record.ending == Some(Ending::Done) && !record.stopped.contains(&choice);
        assert!(right.starts_with(&got), "request {request} got wrong tokens: {got:?}, not {right:?}");
        assert!(!must_be_whole || got == right, "request {request} lost tokens: {got:?}, not {right:?}");
    }
}

fn check_prompt(request: usize, ClientRecord { job, prompt, ending, .. }: &ClientRecord) {
    let Some(prompt) = prompt else {
        return assert_ne!(*ending, Some(Ending::Done), "request {request} never got its prompt's results");
    };
    let (mut logprobs, mut states) = (model::prompt_logprobs(job), model::hidden_states(job));
    let unscored =
        if job.prompt_logprobs.is_some() { job.prompt_logprobs_from.max(1) as usize - 1 } else { logprobs.len() };
    logprobs.drain(..unscored);
    let embedding = if job.embedding { states.last().cloned() } else { None };
    states.retain(|_| job.hidden_states);
    let is_right = prompt.logprobs == logprobs && prompt.hidden_states == states && prompt.embedding == embedding;
    assert!(is_right, "request {request} got wrong prompt outputs");
    assert!(prompt.cached_tokens as usize <= job.prompt.len(), "request {request} has more cached tokens than tokens");
}

/// Names the way in which a request ended, unless that breaks a promise.
fn allowed_ending(record: &ClientRecord, excuses: Excuses) -> Option<&'static str> {
    let is_harm = |(cause, _): &&(FailoverCause, String)| {
        matches!(cause, FailoverCause::WorkerLost | FailoverCause::WorkerFailed)
    };
    let was_outranked = record.failovers.iter().any(|(_, reason)| reason.contains("more urgent"));
    let has_no_tokens = record.tokens.iter().all(Vec::is_empty);
    let is_broken = record.job.grammar.as_deref() == Some(BROKEN_GRAMMAR) && !record.job.choices.is_empty();
    match record.ending.as_ref()? {
        Ending::Done if !is_broken => Some("answered"),
        Ending::Cancelled => Some("cancelled"),
        Ending::Failed(Refusal::Invalid { .. }) if is_broken => Some("invalid"),
        Ending::Failed(Refusal::Overloaded { .. }) if excuses.has_tight_queues && has_no_tokens => Some("refused"),
        Ending::Failed(Refusal::Unavailable(_)) if excuses.may_lose_every_worker => Some("unavailable"),
        // An import that loses its pages to a more urgent request gets only one more try.
        Ending::Failed(Refusal::Overloaded { .. }) if was_outranked && has_no_tokens => Some("outranked twice"),
        // A request that is lost with its worker three times is taken for the cause.
        Ending::Failed(Refusal::Failed(_)) if record.failovers.iter().filter(is_harm).count() >= 2 => Some("given up"),
        _ => None,
    }
}
