//! How tenants share a step: its places for decoding, and its prompt tokens.

use std::cmp::Reverse;

use super::job::{Job, Stage};
use super::shares::ByTenant;
use super::{JobId, Scheduler};
use baton_protocol::TenantId;

/// One tenant's part of a step's prompt tokens.
pub(super) struct Portion {
    /// Most urgent first.
    pub jobs: Vec<JobId>,
    pub tokens: usize,
}

impl Scheduler {
    /// Leaves out long sequences in turn, if together they would make the step so long that short ones suffer.
    pub(super) fn ration_long_sequences(&mut self, sequences: &mut Vec<(JobId, usize)>) {
        let sequence = |&(id, index): &(JobId, usize)| &self.jobs[&id].sequences[index];
        if sequences.iter().map(|it| sequence(it).tokens.len()).sum::<usize>() <= self.decode_positions {
            return;
        }
        let equal_part = self.decode_positions / sequences.len();
        let (short, mut long): (Vec<_>, Vec<_>) =
            sequences.iter().partition(|it| sequence(it).tokens.len() <= equal_part);
        long.sort_by_key(|it| Reverse(sequence(it).steps_missed));
        // Each tenant's first comes before any second, and later ones come sooner with more weight.
        let mut counts = ByTenant::<usize>::new();
        let turns = long.iter().map(|&it: &(JobId, usize)| {
            let tenant = self.jobs[&it.0].tenant;
            let earlier = *counts.entry(tenant).and_modify(|count| *count += 1).or_default();
            (earlier as f64 / self.shares.weight(tenant), it)
        });
        let mut turns = Vec::from_iter(turns);
        turns.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut long = Vec::from_iter(turns.into_iter().map(|(_, it)| it));
        let mut positions: usize = short.iter().map(|it| sequence(it).tokens.len()).sum();
        let fitting = long.iter().take_while(|it| {
            positions += sequence(it).tokens.len();
            positions <= self.decode_positions
        });
        let mut left_out = long.split_off(fitting.count().max(1));
        left_out.sort_unstable();
        sequences.retain(|it| left_out.binary_search(it).is_err());
        for (id, index) in left_out {
            self.jobs.entry(id).and_modify(|job| job.sequences[index].steps_missed += 1);
        }
    }

    /// Picks `places` of the sequences that could decode. Each tenant gets its share, in which its sequences take turns.
    pub(super) fn share_places(&mut self, sequences: &mut Vec<(JobId, usize)>, places: usize) {
        let mut wants = ByTenant::<usize>::new();
        sequences.iter().for_each(|(id, _)| *wants.entry(self.jobs[id].tenant).or_default() += 1);
        let mut left = self.shares.divide(places, &wants);
        sequences.sort_by_cached_key(|(id, index)| {
            let job = &self.jobs[id];
            (!self.express.contains(*id), job.rank.priority, Reverse(job.sequences[*index].steps_missed))
        });
        let mut ranked: Vec<_> = (sequences.iter())
            .map(|&(id, index)| {
                let tenant = self.jobs[&id].tenant;
                let left = left.entry(tenant).and_modify(|left| *left -= 1.0).or_default();
                // Where shares end in a fraction of a place, those places go to the tenants that are furthest behind.
                let beyond_share = (-*left).ceil() as usize;
                ((!self.express.contains(id), beyond_share, self.shares.lead(tenant).to_bits()), (id, index))
            })
            .collect();
        ranked.sort_by_key(|&(order, _)| order);
        *sequences = ranked.into_iter().map(|(_, sequence)| sequence).collect();
        for (id, index) in sequences.split_off(places) {
            self.jobs.entry(id).and_modify(|job| job.sequences[index].steps_missed += 1);
        }
    }

    /// Divides a step's prompt tokens, from the tenant that is furthest behind. `decodes` counts each tenant's sequences
    /// in the step. The parts add up to about `budget`, or to as much as `limit` for a tenant that streams crowd out.
    pub(super) fn share_prompts(
        &self,
        running: &[JobId],
        decodes: &ByTenant<usize>,
        budget: usize,
        limit: usize,
    ) -> Vec<Portion> {
        let (mut wants, mut jobs) = (ByTenant::<usize>::new(), ByTenant::<Vec<JobId>>::new());
        for job in running.iter().filter_map(|id| self.jobs.get(id)) {
            let prompts = (0..job.sequences.len()).filter(|&index| !job.sequences[index].is_decoding());
            let tokens: usize = prompts.map(|index| job.runnable(index)).sum();
            if tokens > 0 {
                *wants.entry(job.tenant).or_default() += tokens;
                jobs.entry(job.tenant).or_default().push(job.rank.id);
            }
        }
        let mut jobs = Vec::from_iter(jobs);
        jobs.sort_by(|(a, _), (b, _)| self.shares.lead(*a).total_cmp(&self.shares.lead(*b)));
        let Some(&(first, _)) = jobs.first() else { return Vec::new() };
        let budget = budget.max(self.to_keep_up(first, decodes)).min(limit);
        let parts = self.shares.even_out(budget, &wants);
        // Rounding down leaves a few tokens, which the first gets.
        let mut spare = budget.saturating_sub(parts.values().map(|&part| part as usize).sum());
        let portion = |(tenant, jobs)| Portion { jobs, tokens: parts[&tenant] as usize + std::mem::take(&mut spare) };
        jobs.into_iter().map(portion).collect()
    }

    /// The prompt tokens that keep `tenant` from falling further behind the streams of those that are far ahead of it.
    fn to_keep_up(&self, tenant: TenantId, decodes: &ByTenant<usize>) -> usize {
        let shares = &self.shares;
        let is_far_ahead = |other: TenantId| {
            (shares.lead(other) - shares.lead(tenant)) * shares.weight(other) > self.limits.prefill_tokens as f64
        };
        let ahead = decodes.iter().filter(|(other, _)| is_far_ahead(**other));
        let pace = ahead.map(|(&other, &count)| count as f64 / shares.weight(other)).fold(0.0, f64::max);
        (pace * shares.weight(tenant)).ceil() as usize
    }

    /// Tells the shares who is left waiting by the step just planned. A job that waits for another worker is not.
    pub(super) fn settle_shares(&mut self) {
        let is_waiting = |job: &&Job| {
            let has_work = job.can_run() && (0..job.sequences.len()).any(|index| job.runnable(index) > 0);
            has_work || job.stage == Stage::Running && job.next_to_resume().is_some()
        };
        let active = self.active.iter().map(|rank| &self.jobs[&rank.id]).filter(is_waiting).map(|job| job.tenant);
        self.shares.settle(active.chain(self.queue.iter().map(|&(tenant, _)| tenant)));
    }
}
