//! Predicts what a job would cost on each worker, from the worker's cache, load and measured speed.

use baton_protocol::Role;

use super::demand::{AttemptHistory, Demand, PrefixHolder};
use super::fleet::Fleet;
use super::index::OverlapSearch;
use super::worker::{Presence, WorkerState};
use crate::settings::Policy;

/// Most answers end well before `max_tokens`, so no more than this many tokens are expected.
const TYPICAL_ANSWER: u32 = 256;
/// The round trips that set up any transfer take about this many seconds.
const HANDSHAKE: f64 = 1e-3;
/// A byte is taken to need this many seconds until a worker has timed a transfer.
const UNTIMED_BYTE: f64 = 1e-9;
/// Computing also delays the jobs that come later, so it weighs more than waiting does.
const WORK_WEIGHT: f64 = 4.0;
/// A worker that cannot fetch computes again what another holds, and the copy then crowds its cache. That work gets
/// this weight on top.
const MISS_WEIGHT: f64 = 12.0;
/// A fetched copy evicts other pages, for which this share of its computing time is charged.
const COPY_WEIGHT: f64 = 0.25;
/// A turn may wait this share of the TTFT target longer, so that its last answer is fetched and not computed again.
const ANSWER_FETCH_SHARE: f64 = 0.1;
/// Stepping through the workers by this prime visits each of them once, in a scattered order.
const SCATTER: usize = 1_000_003;

/// What the job would cost on one worker. Times are in seconds.
pub struct Estimate<'a> {
    pub worker: &'a WorkerState,
    /// Tokens that it need not compute, counting those from the prefix source.
    pub cached_tokens: u32,
    pub prefix_source: Option<PrefixHolder>,
    /// Its queue has no place for the job.
    pub is_full: bool,
    /// The prefill that goes before the job's first step.
    pub wait: f64,
    /// The prefill that goes before the last step of the job's prompt.
    pub backlog: f64,
    pub fetch: f64,
    pub compute: f64,
    /// Computing and fetching, weighted by what they cost other jobs.
    pub burden: f64,
    /// Receiving the pages that it lacks from an exporter.
    pub import: f64,
    /// One decode step, with this job added.
    pub step: f64,
    /// Generating a typical answer.
    pub decode: f64,
}

impl Estimate<'_> {
    pub fn prompt_ready(&self) -> f64 {
        self.backlog + self.fetch + self.compute
    }
}

/// Gives an estimate for each worker that can run the job and hold at least one more token of it.
pub fn estimate_all<'a>(fleet: &'a Fleet, demand: &Demand, history: &AttemptHistory) -> Vec<Estimate<'a>> {
    let (overlaps, holders) = overlaps(fleet, demand);
    // Decode workers take in far less than the others do, so each kind is compared with its own.
    let decode_intake = mean_intake(fleet, |role| role == Role::Decode);
    let prefill_intake = mean_intake(fleet, |role| role != Role::Decode);
    let shortest = demand.context_tokens() + u32::from(demand.choices > 0);
    let mut longest = [0; 2];
    for (worker, &pages) in fleet.workers().iter().zip(&overlaps) {
        let longest = &mut longest[usize::from(worker.role() == Role::Decode)];
        *longest = pages.max(*longest);
    }
    let mut estimates = Vec::with_capacity(overlaps.len());
    for (worker, pages) in fleet.workers().iter().zip(overlaps) {
        if worker.can_run(demand) && worker.profile().max_length >= shortest {
            let holder = holders.get(worker.profile().arithmetic).copied().flatten();
            let mean_intake = if worker.role() == Role::Decode { decode_intake } else { prefill_intake };
            let mut estimate = estimate(fleet, demand, history, worker, pages, holder, mean_intake);
            if !worker.profile().capabilities.fetches() {
                let best = longest[usize::from(worker.role() == Role::Decode)] as u32 * fleet.settings().page_tokens();
                estimate.burden += MISS_WEIGHT * worker.load().cost.prefill(estimate.cached_tokens, best);
            }
            estimates.push(estimate);
        }
    }
    estimates
}

/// Gives each worker's cached pages of the prompt, and for each arithmetic the worker that could send the most.
fn overlaps(fleet: &Fleet, demand: &Demand) -> (Vec<usize>, Vec<Option<PrefixHolder>>) {
    let workers = fleet.workers();
    let mut holders: Vec<Option<PrefixHolder>> = vec![None; demand.names.len()];
    // Decode workers are searched apart from the others, because a disaggregated attempt needs the best of each kind.
    let mut searches: Vec<[OverlapSearch; 2]> = demand.names.iter().map(|_| Default::default()).collect();
    let mut overlaps = vec![0; workers.len()];
    // A search does the most work when each worker beats the last, which a scattered order makes unlikely.
    for position in (0..workers.len()).map(|visit| visit * SCATTER % workers.len()) {
        let worker = &workers[position];
        let arithmetic = worker.profile().arithmetic;
        let Some(chain) = demand.names.get(arithmetic).filter(|_| worker.has_weights_of(demand)) else { continue };
        let pages = searches[arithmetic][usize::from(worker.role() == Role::Decode)].overlap(worker.cache(), chain);
        let tokens = pages as u32 * fleet.settings().page_tokens();
        let can_send =
            worker.presence() != Presence::Quiet && worker.profile().capabilities.fetches() && !worker.is_paused();
        if can_send && tokens > holders[arithmetic].map_or(0, |holder| holder.tokens) {
            holders[arithmetic] = Some(PrefixHolder { worker: worker.id(), tokens });
        }
        overlaps[position] = worker.arriving_overlap(chain, pages);
    }
    (overlaps, holders)
}

fn mean_intake(fleet: &Fleet, counts: impl Fn(Role) -> bool) -> f64 {
    let workers = fleet.workers().iter().filter(|worker| counts(worker.role()));
    let (count, sum) = workers.fold((0u32, 0), |(count, sum), worker| (count + 1, sum + worker.intake()));
    sum as f64 / f64::from(count.max(1))
}

/// The worker has `pages` of the prompt cached, and `holder` has the most of any worker with its arithmetic.
fn estimate<'a>(
    fleet: &Fleet,
    demand: &Demand,
    history: &AttemptHistory,
    worker: &'a WorkerState,
    pages: usize,
    holder: Option<PrefixHolder>,
    mean_intake: f64,
) -> Estimate<'a> {
    let (settings, profile, cost) = (fleet.settings(), worker.profile(), &worker.load().cost);
    let (context, held) = (demand.context_tokens(), pages as u32 * settings.page_tokens());
    let token_bytes =
        (settings.page_bytes * settings.groups.attention() as u64) as f64 / f64::from(settings.page_tokens());
    let transfer_byte = worker.load().transfer_byte.unwrap_or(UNTIMED_BYTE);
    let transfer = |to: u32| HANDSHAKE + worker.footprint(to.saturating_sub(held)) as f64 * token_bytes * transfer_byte;
    // A prefix source answers between two of its steps.
    let fetch = |source: PrefixHolder| cost.step + transfer(source.tokens);
    // What only a decode worker holds is usually an answer. It is often too short to outweigh the fixed wait of a
    // fetch, but that wait costs other jobs nothing, and computing the answer again would.
    let patience = |source: PrefixHolder| match fleet.get(source.worker).map(WorkerState::role) {
        Some(Role::Decode) if worker.role() == Role::Prefill && held > 0 => {
            ANSWER_FETCH_SHARE * settings.first_token_target.as_secs_f64()
        }
        _ => 0.0,
    };

    let can_send = |source: &WorkerState| source.id() != worker.id() && source.has_weights_of(demand);
    let prefix_source = match history.prefix_source.filter(|&draining| fleet.get(draining).is_some_and(can_send)) {
        Some(draining) => {
            let whole_pages = context.saturating_sub(1) / settings.page_tokens();
            Some(PrefixHolder { worker: draining, tokens: whole_pages * settings.page_tokens() })
        }
        None => holder.filter(|&holder| {
            settings.policy == Policy::PredictedTime
                && fetch(holder) < cost.prefill(held, holder.tokens) + patience(holder)
                && !fleet.unreachable_pairs.contains(holder.worker, worker.id())
        }),
    };
    let prefix_source = prefix_source.filter(|source| source.tokens > held && profile.capabilities.fetches());
    let cached_tokens = prefix_source.map_or(held, |source| source.tokens);
    let (fetch, compute) = (prefix_source.map_or(0.0, fetch), cost.prefill(cached_tokens, context));
    // New pages should go where the fewest went lately, so that all caches age alike and act as one.
    let slack = profile.kv_tokens as f64 / 4.0;
    let share = (worker.intake() as f64 + slack) / (mean_intake + slack);
    let burden = fetch + WORK_WEIGHT * share * (compute + COPY_WEIGHT * cost.prefill(held, cached_tokens));

    let sequences = worker.sequences().saturating_add(demand.choices);
    let tokens = worker.tokens() + worker.footprint(context);
    let step = cost.decode_step(sequences.min(profile.max_running), tokens.min(profile.kv_tokens));
    // Past its slots or its pages, a worker serves its sequences in turns.
    let crowding = f64::max(
        (worker.sequences_for(demand.tenant) as f64 + f64::from(demand.choices)) / f64::from(profile.max_running),
        (worker.tokens_for(demand.tenant, context) + worker.footprint(context)) as f64 / profile.kv_tokens as f64,
    );
    let answer = demand.max_tokens.saturating_sub(demand.replayed_tokens).min(TYPICAL_ANSWER);
    Estimate {
        worker,
        cached_tokens,
        prefix_source,
        is_full: worker.is_full_for(demand.tenant),
        wait: worker.backlog_for(demand.tenant, cost.step),
        backlog: worker.backlog_for(demand.tenant, compute),
        fetch,
        compute,
        burden,
        import: transfer(context),
        step,
        decode: f64::from(answer) * step * crowding.max(1.0),
    }
}
