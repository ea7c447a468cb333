//! The choice itself: first by rank, which says how fit a worker is, then by the policy's score.

use std::time::Duration;

use super::index::Search;
use super::{
    Demand, Disaggregate, Donor, Fleet, History, Links, Plan, Policy, Presence, Role, Settings, Unplaced, Worker,
    WorkerId,
};

/// Most answers end well before `max_tokens`.
const TYPICAL_ANSWER: u32 = 256;
/// Round trips that set up any transfer, in seconds.
const HANDSHAKE: f64 = 1e-3;
/// Seconds for each byte, until a worker has timed a transfer.
const UNTIMED_BYTE: f64 = 1e-9;
/// Computing delays the requests that come later too, so it weighs more than waiting does.
const WORK_WEIGHT: f64 = 4.0;
/// A fetched copy evicts other pages; this share of its computing time is charged for that.
const COPY_WEIGHT: f64 = 0.25;
const LARGE_PRIME: usize = 1_000_003;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Prefill,
    Decode,
    /// Decodes a prompt that it has computed itself.
    Local,
}

/// Reasons against a worker, gravest first. Lower is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    not_pinned: bool,
    too_small: bool,
    presence: Presence,
    other_arithmetic: bool,
    other_role: bool,
    /// Its queue has no place for the job, or is longer than the job may wait.
    refuses: bool,
    avoided: bool,
    /// Its partner in a handoff would have another arithmetic.
    mixed: bool,
}

/// What the job would cost on one worker. Times are in seconds.
struct Candidate<'a> {
    worker: &'a Worker,
    /// Tokens that it need not compute, with the donor's if there is one.
    cached: u32,
    donor: Option<Donor>,
    /// The prefill that goes before the job's first step, and before its prompt's last.
    wait: f64,
    backlog: f64,
    /// Its queue has no place for the job.
    full: bool,
    fetch: f64,
    compute: f64,
    /// Computing and fetching, weighted by what they cost others.
    burden: f64,
    import: f64,
    step: f64,
    decode: f64,
}

impl Candidate<'_> {
    fn role(&self) -> Role {
        self.worker.status().role
    }

    fn prompt_ready(&self) -> f64 {
        self.backlog + self.fetch + self.compute
    }
}

struct Choice<'a> {
    settings: &'a Settings,
    links: &'a Links,
    demand: &'a Demand,
    history: &'a History,
    candidates: Vec<Candidate<'a>>,
    /// The arithmetics of the workers that may export. Empty while all workers have the same.
    exported: Vec<usize>,
}

impl Fleet {
    /// Chooses workers for one attempt at a job. It books nothing.
    pub fn place(&self, demand: &Demand, history: &History) -> Result<Plan, Unplaced> {
        let able = |worker: &Worker| {
            !worker.status().draining && demand.adapter.is_none_or(|id| worker.status().adapters.contains(&id))
        };
        let lengths = self.workers().iter().filter(|worker| able(worker)).map(|worker| worker.profile.max_length);
        let longest = lengths.max().ok_or(Unplaced::NoWorker)?;
        if !history.admitted && longest < demand.longest_sequence() {
            return Err(Unplaced::TooLong { longest });
        }

        let (settings, links, exported) = (&self.settings, &self.links, self.exported_arithmetics());
        let mut choice = Choice { settings, links, demand, history, candidates: Vec::new(), exported };
        let (overlaps, holders) = self.overlaps(demand);
        let shortest = demand.prompt_tokens + history.replayed + u32::from(demand.choices > 0);
        let mean_intake = [true, false].map(|decode_only| self.mean_intake(decode_only));
        choice.candidates = (self.workers().iter().zip(overlaps))
            .filter(|(worker, _)| able(worker) && worker.profile.max_length >= shortest)
            .map(|(worker, pages)| {
                let holder = holders.get(worker.profile.arithmetic).copied().flatten();
                choice.assess(worker, pages, holder, mean_intake[usize::from(worker.status().role != Role::Decode)])
            })
            .collect();

        let (main, exporter) = choice.choose().ok_or(Unplaced::NoWorker)?;
        let computer = exporter.unwrap_or(main);
        let chosen = |pin: Option<WorkerId>| pin.is_none_or(|id| choice.candidates.iter().any(|c| c.worker.id == id));
        if !history.admitted {
            if !chosen(demand.pin.prefill) || !chosen(demand.pin.decode) {
                return Err(Unplaced::NoWorker);
            }
            if !demand.open_ended && main.worker.profile.max_length < demand.longest_sequence() {
                return Err(Unplaced::TooLong { longest: main.worker.profile.max_length });
            }
            if demand.priority >= 0 && (main.full || choice.refuses_prompt(computer)) {
                return Err(Unplaced::Overloaded { wait: Duration::from_secs_f64(computer.wait) });
            }
        }
        Ok(Plan {
            main: main.worker.id,
            exporter: exporter.map(|exporter| exporter.worker.id),
            donor: computer.donor,
            cached_tokens: computer.cached,
            max_tokens: demand.max_tokens.min(main.worker.profile.max_length - demand.prompt_tokens),
            starts_at_once: computer.worker.backlog() == 0.0
                && [main, computer].iter().all(|candidate| candidate.worker.has_room(choice.context())),
        })
    }

    fn exported_arithmetics(&self) -> Vec<usize> {
        if self.workers().windows(2).all(|pair| pair[0].profile.arithmetic == pair[1].profile.arithmetic) {
            return Vec::new();
        }
        let exports = |worker: &&Worker| {
            worker.status().role != Role::Decode && !worker.status().draining && worker.presence == Presence::Present
        };
        let mut arithmetics: Vec<_> = self.workers().iter().filter(exports).map(|it| it.profile.arithmetic).collect();
        arithmetics.sort_unstable();
        arithmetics.dedup();
        arithmetics
    }

    /// Each worker's cached pages of the prompt, and for each arithmetic the worker with the most.
    fn overlaps(&self, demand: &Demand) -> (Vec<usize>, Vec<Option<Donor>>) {
        let mut holders: Vec<Option<Donor>> = vec![None; demand.names.len()];
        let mut searches: Vec<[Search; 2]> = demand.names.iter().map(|_| Default::default()).collect();
        let mut overlaps = vec![0; self.workers().len()];
        // A search does the most work when each worker beats the last, so they are visited in a scattered order.
        for position in (0..overlaps.len()).map(|visit| visit * LARGE_PRIME % self.workers().len()) {
            let worker = &self.workers()[position];
            let arithmetic = worker.profile.arithmetic;
            let Some(chain) = demand.names.get(arithmetic) else { continue };
            let search = &mut searches[arithmetic][usize::from(worker.status().role == Role::Decode)];
            let pages = search.overlap(&worker.cache, chain);
            let tokens = pages as u32 * self.settings.page_tokens;
            if worker.presence != Presence::Quiet && tokens > holders[arithmetic].map_or(0, |holder| holder.tokens) {
                holders[arithmetic] = Some(Donor { worker: worker.id, tokens });
            }
            overlaps[position] = worker.arriving_overlap(chain, pages);
        }
        (overlaps, holders)
    }

    fn mean_intake(&self, decode_only: bool) -> f64 {
        let peers = self.workers().iter().filter(|worker| (worker.status().role == Role::Decode) == decode_only);
        let (count, sum) = peers.fold((0u32, 0), |(count, sum), worker| (count + 1, sum + worker.intake));
        sum as f64 / f64::from(count.max(1))
    }
}

impl Demand {
    fn longest_sequence(&self) -> u32 {
        self.prompt_tokens.saturating_add(if self.choices > 0 { self.max_tokens } else { 0 })
    }

    /// What a worker must hold to be as good as any. Without this, the largest pool would get every open-ended job.
    fn needed_length(&self) -> u32 {
        if self.open_ended { self.prompt_tokens + self.max_tokens.div_ceil(2) } else { self.longest_sequence() }
    }
}

impl<'a> Choice<'a> {
    fn context(&self) -> u32 {
        self.demand.prompt_tokens + self.history.replayed
    }

    fn assess(&self, worker: &'a Worker, pages: usize, holder: Option<Donor>, mean_intake: f64) -> Candidate<'a> {
        let (cost, profile, page_tokens) = (&worker.status().cost, &worker.profile, self.settings.page_tokens);
        let (context, held) = (self.context(), pages as u32 * page_tokens);
        let token_bytes = self.settings.page_bytes as f64 / f64::from(page_tokens);
        let transfer_byte = worker.status().transfer_byte.unwrap_or(UNTIMED_BYTE);
        let transfer = |to: u32| HANDSHAKE + f64::from(to.saturating_sub(held)) * token_bytes * transfer_byte;

        let handed_over = self
            .history
            .donor
            .map(|worker| Donor { worker, tokens: context.saturating_sub(1) / page_tokens * page_tokens });
        // The donor answers between two of its steps.
        let fetch = |donor: &Donor| cost.step + transfer(donor.tokens);
        let pays = |donor: &Donor| {
            self.settings.policy == Policy::PredictedTime && fetch(donor) < cost.prefill(held, donor.tokens)
        };
        let donor = handed_over
            .or(holder.filter(pays).filter(|donor| !self.links.is_cut((donor.worker, worker.id))))
            .filter(|donor| donor.tokens > held);
        let cached = donor.map_or(held, |donor| donor.tokens);
        let (fetch, compute) = (donor.as_ref().map_or(0.0, fetch), cost.prefill(cached, context));
        // New pages should go where the fewest went lately, so that all caches age alike and act as one.
        let slack = profile.kv_tokens as f64 / 4.0;
        let share = (worker.intake as f64 + slack) / (mean_intake + slack);
        let burden = fetch + WORK_WEIGHT * share * (compute + COPY_WEIGHT * cost.prefill(held, cached));

        let sequences = worker.sequences().saturating_add(self.demand.choices);
        let tokens = worker.tokens() + u64::from(context);
        let tenant = self.demand.tenant;
        let crowding = f64::max(
            (worker.sequences_for(tenant) as f64 + f64::from(self.demand.choices)) / f64::from(profile.max_running),
            (worker.tokens_for(tenant, context) as f64 + f64::from(context)) / profile.kv_tokens as f64,
        );
        let step = cost.decode_step(sequences.min(profile.max_running), tokens.min(profile.kv_tokens));
        let answer = self.demand.max_tokens.saturating_sub(self.history.replayed).min(TYPICAL_ANSWER);
        // Past its slots or its pages, a worker serves its sequences in turns.
        let decode = f64::from(answer) * step * crowding.max(1.0);
        let (wait, backlog) = (worker.backlog_for(tenant, cost.step), worker.backlog_for(tenant, compute));
        let full = worker.is_full_for(tenant);
        Candidate {
            worker,
            cached,
            donor,
            wait,
            backlog,
            full,
            fetch,
            compute,
            burden,
            import: transfer(context),
            step,
            decode,
        }
    }

    /// The worker that gives the tokens, and the one that computes the prompt if that is another.
    fn choose(&self) -> Option<(&Candidate<'a>, Option<&Candidate<'a>>)> {
        let pin = self.demand.pin;
        if !self.demand.decodes() {
            let pinned = |candidate: &Candidate| pin.prefill.or(pin.decode) == Some(candidate.worker.id);
            let chosen = self.candidates.iter().find(|candidate| pinned(candidate));
            return Some((
                chosen
                    .or_else(|| self.best_exporter(None, |candidate| !self.too_small(candidate)))
                    .or_else(|| self.best_local(|_| true))?,
                None,
            ));
        }
        let may_split = self.settings.disaggregate != Disaggregate::Never
            && self.context() > 1
            && !self.history.never_split
            && self.history.donor.is_none();
        let Some((importer, exporter)) = may_split.then(|| self.best_pair()).flatten() else {
            let pinned = self.candidates.iter().find(|c| pin.decode.is_none() && pin.prefill == Some(c.worker.id));
            return Some((pinned.or_else(|| self.best_local(|_| true))?, None));
        };
        if self.settings.disaggregate == Disaggregate::Auto && pin.prefill.is_none() {
            let local = if self.settings.policy == Policy::PredictedTime {
                let split =
                    exporter.prompt_ready() + exporter.worker.status().cost.step + importer.import + importer.decode;
                self.best_local(|candidate| candidate.role() == Role::Both || self.keeps_gap(candidate))
                    .filter(|local| self.rank(local, Side::Local) <= self.rank(importer, Side::Decode))
                    .filter(|local| local.prompt_ready() + local.decode <= split || self.refuses_prompt(exporter))
            } else {
                Some(importer).filter(|importer| self.keeps_gap(importer) && !self.is_late(importer))
            };
            if let Some(local) = local {
                return Some((local, None));
            }
        }
        Some((importer, Some(exporter)))
    }

    /// Two workers that are each in their own role, or pinned to it.
    fn best_pair(&self) -> Option<(&Candidate<'a>, &Candidate<'a>)> {
        let fit = |candidate: &Candidate, side| {
            let rank = self.rank(candidate, side);
            self.pin(side) == Some(candidate.worker.id) || !rank.other_role && rank.presence == Presence::Present
        };
        let importer_beside = |other: Option<WorkerId>| {
            let time = |candidate: &Candidate| candidate.import + candidate.decode;
            let rank = |candidate: &Candidate| Rank {
                // A worker with no equal to pair with is still better than a wait for a slot.
                mixed: !self.exported.is_empty()
                    && (!self.exported.contains(&candidate.worker.profile.arithmetic)
                        || !candidate.worker.has_room(self.context())),
                ..self.rank(candidate, Side::Decode)
            };
            self.best(rank, |candidate| Some(candidate.worker.id) != other, time).filter(|c| fit(c, Side::Decode))
        };
        let exporter_for = |importer: &Candidate| {
            // Between two workers that both do everything, splitting only adds a transfer.
            let any = self.settings.disaggregate == Disaggregate::Always
                || self.demand.pin.prefill.is_some()
                || importer.role() == Role::Decode;
            self.best_exporter(Some(importer), |candidate| {
                candidate.worker.id != importer.worker.id
                    && (any || candidate.role() == Role::Prefill)
                    && fit(candidate, Side::Prefill)
                    && !self.links.is_cut((candidate.worker.id, importer.worker.id))
            })
        };
        let first = importer_beside(self.demand.pin.prefill)?;
        if let Some(exporter) = exporter_for(first) {
            return Some((first, exporter));
        }
        // The best importer may be the only worker that can export.
        let needed = self.settings.disaggregate == Disaggregate::Always && self.demand.pin.decode.is_none();
        let second = importer_beside(Some(first.worker.id)).filter(|_| needed)?;
        Some((second, exporter_for(second)?))
    }

    fn best_exporter(
        &self,
        importer: Option<&Candidate>,
        allowed: impl Fn(&Candidate) -> bool,
    ) -> Option<&Candidate<'a>> {
        let wanted = importer.filter(|_| !self.exported.is_empty()).map(|it| it.worker.profile.arithmetic);
        let rank = |candidate: &Candidate| Rank {
            // An equal that would miss the first-token target loses its advantage, so that the others do not idle.
            mixed: wanted.is_some_and(|wanted| {
                candidate.worker.profile.arithmetic != wanted
                    || candidate.wait > self.settings.first_token_target.as_secs_f64()
            }),
            ..self.rank(candidate, Side::Prefill)
        };
        self.best(rank, allowed, |candidate| candidate.backlog + candidate.burden)
    }

    fn best_local(&self, allowed: impl Fn(&Candidate) -> bool) -> Option<&Candidate<'a>> {
        let time = |candidate: &Candidate| candidate.backlog + candidate.burden + candidate.decode;
        self.best(|candidate| self.rank(candidate, Side::Local), allowed, time)
    }

    fn best(
        &self,
        rank: impl Fn(&Candidate) -> Rank,
        allowed: impl Fn(&Candidate) -> bool,
        predicted: impl Fn(&Candidate) -> f64,
    ) -> Option<&Candidate<'a>> {
        let key = |candidate: &&Candidate| {
            let score = match self.settings.policy {
                // Times are never negative, so their bits sort as they do.
                Policy::PredictedTime => predicted(candidate).to_bits(),
                Policy::RoundRobin => 0,
                Policy::ShortestQueue => candidate.worker.sequences_for(self.demand.tenant),
                Policy::FewestTokens => candidate.worker.tokens_for(self.demand.tenant, self.context()),
            };
            (rank(candidate), score, candidate.worker.last_turn)
        };
        self.candidates.iter().filter(|candidate| allowed(candidate)).min_by_key(key)
    }

    fn rank(&self, candidate: &Candidate, side: Side) -> Rank {
        let worker = candidate.worker;
        Rank {
            not_pinned: self.pin(side).is_some_and(|id| id != worker.id),
            too_small: side != Side::Prefill && self.too_small(candidate),
            presence: worker.presence,
            other_arithmetic: self.history.arithmetic.is_some_and(|ours| ours != worker.profile.arithmetic),
            other_role: candidate.role() == if side == Side::Prefill { Role::Decode } else { Role::Prefill },
            refuses: if side == Side::Decode { candidate.full } else { self.refuses_prompt(candidate) },
            avoided: self.history.avoid.contains(&worker.id),
            mixed: false,
        }
    }

    fn refuses_prompt(&self, candidate: &Candidate) -> bool {
        candidate.full || self.is_late(candidate)
    }

    /// Whether the prefill that goes before the job would outlast the job's patience.
    fn is_late(&self, candidate: &Candidate) -> bool {
        candidate.wait > self.demand.patience.as_secs_f64()
    }

    fn pin(&self, side: Side) -> Option<WorkerId> {
        if side == Side::Prefill { self.demand.pin.prefill } else { self.demand.pin.decode }
    }

    fn too_small(&self, candidate: &Candidate) -> bool {
        let needed = if self.history.admitted { self.demand.longest_sequence() } else { self.demand.needed_length() };
        candidate.worker.profile.max_length < needed
    }

    /// Whether a step that also computes this prompt, and those already booked, is within the token-gap target.
    fn keeps_gap(&self, candidate: &Candidate) -> bool {
        candidate.step + candidate.worker.backlog() + candidate.compute <= self.settings.token_gap_target.as_secs_f64()
    }
}
