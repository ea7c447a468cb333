//! Checks what each client of a finished run saw.

use std::collections::BTreeMap;

use baton_routing::limits::MAX_FAILURES_TO_MOVE;
use baton_routing::{Ending, FailoverCause, Refusal};
use baton_sim::model::{self, BROKEN_GRAMMAR};
use baton_sim::{ClientRecord, SimCluster};

use crate::scenario::{Excuses, FIRST_RELEASE};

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
        coverage.add("answers that went on under new weights", check_weights(request, record, cluster).into());
        check_tokens(request, record);
        check_prompt(request, record);
        let ending = allowed_ending(record, excuses, cluster);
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
            ("steps past a job that lacks masks", shell.steps_past_maskless),
            ("chunks that follow a step in flight", shell.following_chunks),
            ("chunks past a window", shell.chunks_past_window),
            ("states saved for snapshots and drafts", shell.extra_state_saves),
            ("jobs retracted", shell.retracted),
            ("halves of handoffs retracted", shell.retracted_handoffs),
            ("jobs kept through an update", shell.kept),
            ("releases of pages", shell.page_releases),
            ("streams taken by a draining worker", shell.taken_while_draining),
        ] {
            coverage.add(what, count);
        }
    }
}

/// An answer may change its weights only where the trainer asked for that. Returns whether it did.
fn check_weights(request: usize, record: &ClientRecord, cluster: &SimCluster) -> bool {
    let Some(first) = record.prompt.as_ref().map(|prompt| model::weights_number(&prompt.weights)) else { return false };
    for weights in &record.token_weights {
        let is_asked = [first].iter().chain(weights).zip(weights).all(|(&from, &to)| cluster.continues(from, to));
        assert!(is_asked, "request {request} mixed weights unasked: {first} for the prompt, and then {weights:?}");
    }
    record.weights != Some(first)
}

/// Each token must be the one that the weights which the client was told of would give.
fn check_tokens(request: usize, record: &ClientRecord) {
    for ((choice, tokens), weights) in (0..).zip(&record.tokens).zip(&record.token_weights) {
        let weights = |position: usize| weights.get(position).copied().or(record.weights).unwrap_or(0);
        let (got, right): (Vec<u32>, _) =
            (tokens.iter().map(|(id, _)| *id).collect(), model::answer(&record.job, choice, weights));
        let must_be_whole = record.ending == Some(Ending::Done) && !record.stopped.contains(&choice);
        assert!(right.starts_with(&got), "request {request} got wrong tokens: {got:?}, not {right:?}");
        assert!(!must_be_whole || got == right, "request {request} lost tokens: {got:?}, not {right:?}");
    }
}

fn check_prompt(request: usize, ClientRecord { job, prompt, ending, .. }: &ClientRecord) {
    let Some(prompt) = prompt else {
        return assert_ne!(*ending, Some(Ending::Done), "request {request} never got its prompt's results");
    };
    let weights = model::weights_number(&prompt.weights);
    let (mut logprobs, mut states) = (model::prompt_logprobs(job, weights), model::hidden_states(job, weights));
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
fn allowed_ending(record: &ClientRecord, excuses: Excuses, cluster: &SimCluster) -> Option<&'static str> {
    let is_harm = |(cause, _): &&(FailoverCause, String)| {
        matches!(cause, FailoverCause::WorkerLost | FailoverCause::WorkerFailed)
    };
    let harms = record.failovers.iter().filter(is_harm).count() as u32;
    let was_outranked = record.failovers.iter().any(|(_, reason)| reason.contains("more urgent"));
    let has_no_tokens = record.tokens.iter().all(Vec::is_empty);
    let is_broken = record.job.grammar.as_deref() == Some(BROKEN_GRAMMAR) && !record.job.choices.is_empty();
    // The first worker can go on with any other stream, and only a stream that has left its worker needs it to.
    let lost_its_weights = (excuses.retracts || !record.failovers.is_empty())
        && record
            .weights
            .is_some_and(|last| last >= FIRST_RELEASE || !cluster.continues(last, cluster.trained_weights()));
    match record.ending.as_ref()? {
        Ending::Done if !is_broken => Some("answered"),
        Ending::Cancelled => Some("cancelled"),
        Ending::Aborted if excuses.aborts => Some("aborted"),
        Ending::Failed(Refusal::Unavailable(_)) if lost_its_weights => Some("weights gone"),
        Ending::Failed(Refusal::Invalid { .. }) if is_broken => Some("invalid"),
        Ending::Failed(Refusal::Overloaded { .. }) if excuses.has_tight_queues && has_no_tokens => Some("refused"),
        Ending::Failed(Refusal::Unavailable(_)) if excuses.may_lose_every_worker => Some("unavailable"),
        // An import that loses its pages to a more urgent request gets only one more try.
        Ending::Failed(Refusal::Overloaded { .. }) if was_outranked && has_no_tokens => Some("outranked twice"),
        // A request that is lost with its worker three times is taken for the cause.
        Ending::Failed(Refusal::Failed(_)) if harms >= 2 => Some("given up"),
        // Nor is such a request passed on to the workers of another version for ever.
        Ending::Failed(Refusal::Unavailable(_)) if record.prompt.is_none() && harms > MAX_FAILURES_TO_MOVE => {
            Some("given up")
        }
        _ => None,
    }
}
