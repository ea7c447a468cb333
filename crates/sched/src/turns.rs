//! How tenants share a step that cannot take everything: which sequences decode, and whose prompts get tokens.

use std::cmp::Reverse;

use baton_protocol::TenantId;

use crate::ids::WorkerJobId;
use crate::sequence::ChoiceSequence;
use crate::shares::{ByTenant, FairShares};
use crate::table::JobTable;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SequenceKey {
    pub job: WorkerJobId,
    pub index: usize,
}

impl SequenceKey {
    fn of(self, jobs: &JobTable) -> &ChoiceSequence {
        &jobs[self.job].sequences[self.index]
    }
}

/// One tenant's part of a step's prompt tokens.
pub struct PromptPortion {
    /// The most urgent comes first.
    pub jobs: Vec<WorkerJobId>,
    pub tokens: usize,
}

/// How many positions these sequences attend to in all when they decode.
pub fn positions(jobs: &JobTable, sequences: &[SequenceKey]) -> usize {
    sequences.iter().map(|key| key.of(jobs).tokens.len()).sum()
}

/// Removes and returns long sequences in turn, if together they would make the step so long that short ones suffer.
pub fn leave_out_long(jobs: &JobTable, sequences: &mut Vec<SequenceKey>, most_positions: usize) -> Vec<SequenceKey> {
    if positions(jobs, sequences) <= most_positions {
        return Vec::new();
    }
    let equal_part = most_positions / sequences.len();
    let (short, mut long): (Vec<SequenceKey>, Vec<_>) =
        sequences.iter().partition(|key| key.of(jobs).tokens.len() <= equal_part);
    long.sort_by_key(|key| Reverse(key.of(jobs).steps_missed));
    // Each tenant's first comes before any second, and its later ones come sooner the more weight it has.
    let (mut counts, mut turns) = (ByTenant::<usize>::new(), Vec::new());
    for key in long {
        let tenant = jobs[key.job].tenant();
        let earlier = counts.entry(tenant).or_default();
        turns.push((*earlier as f64 / jobs.shares().weight(tenant), key));
        *earlier += 1;
    }
    turns.sort_by(|a, b| a.0.total_cmp(&b.0));

    let (mut total, mut left_out) = (positions(jobs, &short), Vec::new());
    for (place, (_, key)) in turns.into_iter().enumerate() {
        total += key.of(jobs).tokens.len();
        // The first always runs, or a very long sequence never would.
        if place > 0 && total > most_positions {
            left_out.push(key);
        }
    }
    left_out.sort_unstable();
    sequences.retain(|key| left_out.binary_search(key).is_err());
    left_out
}

/// Sorts sequences so that each tenant has its share of the first `size`, within which its own take turns.
pub fn sort_by_turn(jobs: &JobTable, sequences: &mut [SequenceKey], size: usize) {
    let mut wants = ByTenant::<usize>::new();
    for key in &*sequences {
        *wants.entry(jobs[key.job].tenant()).or_default() += 1;
    }
    let mut shares_left = jobs.shares().divide(size, &wants);
    let is_ordinary = |key: &SequenceKey| !jobs.express().contains(key.job);
    sequences.sort_by_cached_key(|key| {
        (is_ordinary(key), jobs[key.job].urgency().priority, Reverse(key.of(jobs).steps_missed))
    });
    let mut turns = Vec::new();
    for key in &*sequences {
        let tenant = jobs[key.job].tenant();
        let left = shares_left.entry(tenant).or_default();
        *left -= 1.0;
        // Where shares end in a fraction of a sequence, those sequences go to the tenants that are furthest behind.
        let beyond_share = (-*left).ceil() as usize;
        turns.push(((is_ordinary(key), beyond_share, jobs.shares().lead(tenant).to_bits()), *key));
    }
    turns.sort_by_key(|&(turn, _)| turn);
    for (sequence, (_, key)) in sequences.iter_mut().zip(turns) {
        *sequence = key;
    }
}

/// Divides a step's prompt tokens, starting with the tenant that is furthest behind. The parts add up to about `budget`, or
/// to as much as `limit` for a tenant that streams crowd out. `decodes` counts each tenant's sequences in the step, and
/// `full_step` is the most prompt tokens of any step.
pub fn share_prompts(
    jobs: &JobTable,
    running: &[WorkerJobId],
    decodes: &ByTenant<usize>,
    budget: usize,
    limit: usize,
    full_step: usize,
) -> Vec<PromptPortion> {
    let (mut wants, mut prompts) = (ByTenant::<usize>::new(), ByTenant::<Vec<WorkerJobId>>::new());
    for job in running.iter().map(|&id| &jobs[id]) {
        let prefilling = (0..job.sequences.len()).filter(|&index| !job.sequences[index].is_decoding());
        let tokens: usize = prefilling.map(|index| job.runnable(index)).sum();
        if tokens > 0 {
            *wants.entry(job.tenant()).or_default() += tokens;
            prompts.entry(job.tenant()).or_default().push(job.id);
        }
    }
    let (shares, mut prompts) = (jobs.shares(), Vec::from_iter(prompts));
    prompts.sort_by(|(a, _), (b, _)| shares.lead(*a).total_cmp(&shares.lead(*b)));
    let Some(&(first, _)) = prompts.first() else { return Vec::new() };
    let budget = to_keep_up(shares, first, decodes, full_step).clamp(budget, limit);
    let parts = shares.even_out(budget, &wants);
    // Rounding down leaves a few tokens, which the first tenant gets.
    let mut spare = budget.saturating_sub(parts.values().map(|&part| part as usize).sum());
    let portion = |(tenant, jobs)| PromptPortion { jobs, tokens: parts[&tenant] as usize + std::mem::take(&mut spare) };
    prompts.into_iter().map(portion).collect()
}

/// The prompt tokens that keep `tenant` from falling further behind the streams of those that are far ahead of it.
fn to_keep_up(shares: &FairShares, tenant: TenantId, decodes: &ByTenant<usize>, full_step: usize) -> usize {
    let is_far_ahead =
        |other: TenantId| (shares.lead(other) - shares.lead(tenant)) * shares.weight(other) > full_step as f64;
    let ahead = decodes.iter().filter(|(other, _)| is_far_ahead(**other));
    let pace = ahead.map(|(&other, &count)| count as f64 / shares.weight(other)).fold(0.0, f64::max);
    (pace * shares.weight(tenant)).ceil() as usize
}
