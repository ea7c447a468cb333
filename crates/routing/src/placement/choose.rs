//! Chooses an attempt's workers: first by their fitness for the job, and among the fittest by the policy's score.

use std::time::Duration;

use baton_protocol::Role;

use super::demand::{AttemptHistory, Demand, Placement, Unplaced};
use super::estimate::{Estimate, estimate_all};
use super::fleet::Fleet;
use super::worker::Presence;
use crate::ids::WorkerId;
use crate::settings::{Disaggregate, Policy};

/// Chooses workers for one attempt at a job. It reserves nothing.
pub fn place(fleet: &Fleet, demand: &Demand, history: &AttemptHistory) -> Result<Placement, Unplaced> {
    // `None` is the least, so this is `Some` only if every worker would ignore something.
    let of_version = fleet.workers().iter().filter(|worker| worker.is_of_version(demand));
    let ignored = of_version.map(|worker| worker.would_ignore(demand)).min().flatten();
    if let Some(parts) = ignored.filter(|_| !history.admitted) {
        return Err(Unplaced::Outdated(parts));
    }
    let able = fleet.workers().iter().filter(|worker| worker.can_run(demand));
    let longest = able.map(|worker| worker.profile().max_length).max().ok_or(Unplaced::NoWorker)?;
    if !history.admitted && longest < demand.longest_sequence() {
        return Err(Unplaced::TooLong { longest });
    }
    let estimates = estimate_all(fleet, demand, history);
    let chooser = Chooser { fleet, demand, history, estimates, export_arithmetics: export_arithmetics(fleet, demand) };
    let (main, exporter) = chooser.choose().ok_or(Unplaced::NoWorker)?;
    let (prefiller, max_length) = (exporter.unwrap_or(main), main.worker.profile().max_length);
    if !history.admitted {
        if demand.pins.workers().any(|id| chooser.find(id).is_none()) {
            return Err(Unplaced::NoWorker);
        }
        if !demand.open_ended && max_length < demand.longest_sequence() {
            return Err(Unplaced::TooLong { longest: max_length });
        }
        if demand.priority >= 0 && (main.is_full || chooser.refuses_prompt(prefiller)) {
            return Err(Unplaced::Overloaded { wait: Duration::from_secs_f64(prefiller.wait) });
        }
    }
    let has_space = |estimate: &Estimate| estimate.worker.has_space(demand.context_tokens());
    Ok(Placement {
        main: main.worker.id(),
        exporter: exporter.map(|exporter| exporter.worker.id()),
        prefix_source: prefiller.prefix_source,
        cached_tokens: prefiller.cached_tokens,
        max_tokens: demand.max_tokens.min(max_length - demand.prompt_tokens),
        starts_at_once: prefiller.worker.backlog() == 0.0 && has_space(main) && has_space(prefiller),
    })
}

/// Lists the arithmetics of the workers that may export, but none while all workers have the same.
fn export_arithmetics(fleet: &Fleet, demand: &Demand) -> Vec<usize> {
    if fleet.workers().windows(2).all(|pair| pair[0].profile().arithmetic == pair[1].profile().arithmetic) {
        return Vec::new();
    }
    let of_version = fleet.workers().iter().filter(|worker| worker.is_of_version(demand));
    let exporters = of_version.filter(|worker| worker.role() != Role::Decode && worker.is_ready());
    let mut arithmetics: Vec<_> = exporters.map(|worker| worker.profile().arithmetic).collect();
    arithmetics.sort_unstable();
    arithmetics.dedup();
    arithmetics
}

fn runs_whole_jobs(estimate: &Estimate) -> bool {
    estimate.worker.profile().capabilities.whole_jobs
}

/// The part of an attempt for which a worker is considered.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Duty {
    Prefill,
    Decode,
    /// The worker decodes a prompt that it has computed itself.
    Local,
}

/// The reasons against a worker, gravest first. They are compared in that order, and lower is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Drawbacks {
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

struct Chooser<'a> {
    fleet: &'a Fleet,
    demand: &'a Demand,
    history: &'a AttemptHistory,
    estimates: Vec<Estimate<'a>>,
    export_arithmetics: Vec<usize>,
}

impl<'a> Chooser<'a> {
    /// Gives the worker that generates the tokens, and the one that computes the prompt if that is another.
    fn choose(&self) -> Option<(&Estimate<'a>, Option<&Estimate<'a>>)> {
        let chosen = self.choose_freely().filter(|(main, exporter)| exporter.is_some() || runs_whole_jobs(main));
        chosen.or_else(|| self.forced_pair())
    }

    /// Gives two workers that run nothing without a handoff, for a job that would not be split otherwise.
    fn forced_pair(&self) -> Option<(&Estimate<'a>, Option<&Estimate<'a>>)> {
        let is_only = |role| move |estimate: &Estimate| !runs_whole_jobs(estimate) && estimate.worker.role() == role;
        let drawbacks = |estimate: &Estimate| self.drawbacks(estimate, Duty::Decode);
        let importer = self.best(drawbacks, is_only(Role::Decode), |estimate| estimate.import + estimate.decode)?;
        Some((importer, Some(self.best_exporter(Some(importer), is_only(Role::Prefill))?)))
    }

    fn choose_freely(&self) -> Option<(&Estimate<'a>, Option<&Estimate<'a>>)> {
        let (pins, disaggregate) = (self.demand.pins, self.fleet.settings().disaggregate);
        if !self.demand.decodes() {
            let pinned = pins.prefill.or(pins.decode).and_then(|id| self.find(id));
            let is_able = |estimate: &Estimate| runs_whole_jobs(estimate) && !self.is_too_small(estimate);
            let prefiller = pinned.or_else(|| self.best_exporter(None, is_able));
            return Some((prefiller.or_else(|| self.best_local(|_| true))?, None));
        }
        let may_split = disaggregate != Disaggregate::Never
            && self.demand.context_tokens() > 1
            && !self.history.never_split
            && self.history.prefix_source.is_none();
        if may_split && let Some((importer, exporter)) = self.best_pair() {
            if disaggregate == Disaggregate::Auto
                && pins.prefill.is_none()
                && let Some(local) = self.better_than_pair(importer, exporter)
            {
                return Some((local, None));
            }
            return Some((importer, Some(exporter)));
        }
        if let (Some(id), None) = (pins.prefill, pins.decode)
            && let Some(pinned) = self.find(id)
        {
            return Some((pinned, None));
        }
        Some((self.best_local(|_| true)?, None))
    }

    /// Gives an importer and an exporter that are each in their own role, or pinned to it.
    fn best_pair(&self) -> Option<(&Estimate<'a>, &Estimate<'a>)> {
        let first = self.best_importer(self.demand.pins.prefill)?;
        if let Some(exporter) = self.exporter_for(first) {
            return Some((first, exporter));
        }
        if self.fleet.settings().disaggregate != Disaggregate::Always || self.demand.pins.decode.is_some() {
            return None;
        }
        // The best importer may be the only worker that can export.
        let second = self.best_importer(Some(first.worker.id()))?;
        Some((second, self.exporter_for(second)?))
    }

    /// Gives a worker that should rather do the whole job than have it disaggregated over these two.
    fn better_than_pair<'e>(&'e self, importer: &'e Estimate<'a>, exporter: &Estimate) -> Option<&'e Estimate<'a>> {
        if self.fleet.settings().policy != Policy::PredictedTime {
            return (self.keeps_itl(importer) && !self.is_late(importer)).then_some(importer);
        }
        let local = self.best_local(|estimate| estimate.worker.role() == Role::Both || self.keeps_itl(estimate))?;
        let split_time = exporter.prompt_ready() + exporter.worker.load().cost.step + importer.import + importer.decode;
        let is_as_fit = self.drawbacks(local, Duty::Local) <= self.drawbacks(importer, Duty::Decode);
        let is_sooner = local.prompt_ready() + local.decode <= split_time || self.refuses_prompt(exporter);
        (is_as_fit && is_sooner).then_some(local)
    }

    fn best_importer(&self, except: Option<WorkerId>) -> Option<&Estimate<'a>> {
        let drawbacks = |estimate: &Estimate| Drawbacks {
            // A full worker loses the advantage of a matching exporter, since mixing is better than waiting for a slot.
            mixed: !self.export_arithmetics.is_empty()
                && (!self.export_arithmetics.contains(&estimate.worker.profile().arithmetic)
                    || !estimate.worker.has_space(self.demand.context_tokens())),
            ..self.drawbacks(estimate, Duty::Decode)
        };
        let time = |estimate: &Estimate| estimate.import + estimate.decode;
        let best = self.best(drawbacks, |estimate| Some(estimate.worker.id()) != except, time)?;
        self.suits_handoff(best, Duty::Decode).then_some(best)
    }

    fn exporter_for(&self, importer: &Estimate) -> Option<&Estimate<'a>> {
        // Between two workers that both do everything, a handoff only adds a transfer.
        let any_role_will_do = self.fleet.settings().disaggregate == Disaggregate::Always
            || self.demand.pins.prefill.is_some()
            || importer.worker.role() == Role::Decode;
        self.best_exporter(Some(importer), |estimate| {
            estimate.worker.id() != importer.worker.id()
                && estimate.worker.profile().capabilities.kind == importer.worker.profile().capabilities.kind
                && (any_role_will_do || estimate.worker.role() == Role::Prefill)
                && self.suits_handoff(estimate, Duty::Prefill)
                && !self.fleet.unreachable_pairs.contains(estimate.worker.id(), importer.worker.id())
        })
    }

    fn best_exporter(&self, importer: Option<&Estimate>, allowed: impl Fn(&Estimate) -> bool) -> Option<&Estimate<'a>> {
        let drawbacks = |estimate: &Estimate| Drawbacks {
            // A matching worker that would miss the TTFT target loses its advantage, so that the others do not idle.
            mixed: !self.export_arithmetics.is_empty()
                && importer.is_some_and(|importer| {
                    estimate.worker.profile().arithmetic != importer.worker.profile().arithmetic
                        || estimate.wait > self.fleet.settings().first_token_target.as_secs_f64()
                }),
            ..self.drawbacks(estimate, Duty::Prefill)
        };
        self.best(drawbacks, allowed, |estimate| estimate.backlog + estimate.burden)
    }

    fn best_local(&self, allowed: impl Fn(&Estimate) -> bool) -> Option<&Estimate<'a>> {
        let time = |estimate: &Estimate| estimate.backlog + estimate.burden + estimate.decode;
        let allowed = |estimate: &Estimate| runs_whole_jobs(estimate) && allowed(estimate);
        self.best(|estimate| self.drawbacks(estimate, Duty::Local), allowed, time)
    }

    fn best(
        &self,
        drawbacks: impl Fn(&Estimate) -> Drawbacks,
        allowed: impl Fn(&Estimate) -> bool,
        predicted_time: impl Fn(&Estimate) -> f64,
    ) -> Option<&Estimate<'a>> {
        let key = |estimate: &&Estimate| {
            let score = match self.fleet.settings().policy {
                // Times are never negative, so their bits sort as they do.
                Policy::PredictedTime => predicted_time(estimate).to_bits(),
                Policy::RoundRobin => 0,
                Policy::ShortestQueue => estimate.worker.sequences_for(self.demand.tenant),
                Policy::FewestTokens => estimate.worker.tokens_for(self.demand.tenant, self.demand.context_tokens()),
            };
            (drawbacks(estimate), score, estimate.worker.last_turn())
        };
        self.estimates.iter().filter(|estimate| allowed(estimate)).min_by_key(key)
    }

    fn drawbacks(&self, estimate: &Estimate, duty: Duty) -> Drawbacks {
        let worker = estimate.worker;
        Drawbacks {
            not_pinned: self.pin(duty).is_some_and(|id| id != worker.id()),
            too_small: duty != Duty::Prefill && self.is_too_small(estimate),
            presence: worker.presence(),
            other_arithmetic: self.history.arithmetic.is_some_and(|ours| ours != worker.profile().arithmetic),
            other_role: worker.role() == if duty == Duty::Prefill { Role::Decode } else { Role::Prefill },
            refuses: if duty == Duty::Decode { estimate.is_full } else { self.refuses_prompt(estimate) },
            avoided: self.history.avoid.contains(&worker.id()),
            mixed: false,
        }
    }

    fn suits_handoff(&self, estimate: &Estimate, duty: Duty) -> bool {
        let drawbacks = self.drawbacks(estimate, duty);
        let is_in_role = !drawbacks.other_role && drawbacks.presence == Presence::Present;
        estimate.worker.profile().capabilities.transfers && (is_in_role || self.pin(duty) == Some(estimate.worker.id()))
    }

    fn find(&self, id: WorkerId) -> Option<&Estimate<'a>> {
        self.estimates.iter().find(|estimate| estimate.worker.id() == id)
    }

    fn pin(&self, duty: Duty) -> Option<WorkerId> {
        if duty == Duty::Prefill { self.demand.pins.prefill } else { self.demand.pins.decode }
    }

    fn refuses_prompt(&self, estimate: &Estimate) -> bool {
        estimate.is_full || self.is_late(estimate)
    }

    /// Whether the prefill that goes before the job would outlast the job's queue timeout.
    fn is_late(&self, estimate: &Estimate) -> bool {
        estimate.wait > self.demand.queue_timeout.as_secs_f64()
    }

    fn is_too_small(&self, estimate: &Estimate) -> bool {
        let needed = if self.history.admitted { self.demand.longest_sequence() } else { self.demand.needed_length() };
        estimate.worker.profile().max_length < needed
    }

    /// Whether a step that also computes this prompt, and those already reserved, stays within the ITL target.
    fn keeps_itl(&self, estimate: &Estimate) -> bool {
        let step = estimate.step + estimate.worker.backlog() + estimate.compute;
        step <= self.fleet.settings().token_gap_target.as_secs_f64()
    }
}
