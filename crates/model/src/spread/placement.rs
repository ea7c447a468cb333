//! Says which ranks hold each expert of a layer, shares an expert's slots among them, and chooses the experts to copy.

use std::cmp::Reverse;
use std::ops::Range;

use crate::shard::share;

/// Levelling one expert can unsettle another that shares a rank with it, so all are levelled up to this many times.
const MOST_PASSES: usize = 8;
/// Copies are replaced only if the busiest rank would do this many percent less, so that noise moves no weights.
const LEAST_GAIN_PERCENT: u64 = 3;

/// Every expert stays on its home rank, and may have copies in the spares of others.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExpertPlacement {
    experts: usize,
    /// The expert in each spare of each rank.
    spares: Vec<Vec<Option<usize>>>,
}

/// One of a rank's spares is to take this expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertCopy {
    pub rank: usize,
    pub spare: usize,
    pub expert: usize,
}

/// A rank computes this many of an expert's slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertPortion {
    pub expert: usize,
    pub rank: usize,
    pub slots: u64,
}

pub struct SlotSplit {
    /// These are sorted by expert.
    pub portions: Vec<ExpertPortion>,
    /// The slots of each rank.
    pub totals: Vec<u64>,
}

impl SlotSplit {
    pub fn busiest(&self) -> u64 {
        self.totals.iter().copied().max().unwrap_or(0)
    }
}

impl ExpertPlacement {
    pub fn new(experts: usize, ranks: usize, spares: usize) -> Self {
        Self { experts, spares: vec![vec![None; spares]; ranks] }
    }

    pub fn home(&self, rank: usize) -> Range<usize> {
        share(self.experts, rank, self.spares.len())
    }

    /// Returns where a rank has an expert. Its own experts come first, and then its spares.
    pub fn position(&self, rank: usize, expert: usize) -> Option<usize> {
        let home = self.home(rank);
        if home.contains(&expert) {
            return Some(expert - home.start);
        }
        self.spares[rank].iter().position(|held| *held == Some(expert)).map(|spare| home.len() + spare)
    }

    pub fn copies_on(&self, rank: usize) -> usize {
        self.spares[rank].iter().flatten().count()
    }

    /// Stops using the spare that a copy is about to overwrite.
    pub fn vacate(&mut self, copy: ExpertCopy) {
        self.spares[copy.rank][copy.spare] = None;
    }

    pub fn fill(&mut self, copy: ExpertCopy) {
        self.spares[copy.rank][copy.spare] = Some(copy.expert);
    }

    /// Shares each expert's slots among its holders, so that the ranks' totals are as level as those can make them.
    pub fn split(&self, slots: &[u64]) -> SlotSplit {
        let (mut portions, mut totals) = (Vec::new(), Vec::new());
        for (rank, spares) in self.spares.iter().enumerate() {
            portions.extend(self.home(rank).map(|expert| ExpertPortion { expert, rank, slots: slots[expert] }));
            portions.extend(spares.iter().flatten().map(|&expert| ExpertPortion { expert, rank, slots: 0 }));
            totals.push(slots[self.home(rank)].iter().sum());
        }
        portions.sort_by_key(|portion| portion.expert);
        for _ in 0..MOST_PASSES {
            let before = totals.clone();
            for holders in portions.chunk_by_mut(|a, b| a.expert == b.expert).filter(|holders| holders.len() > 1) {
                level(holders, &mut totals);
            }
            if totals == before {
                break;
            }
        }
        portions.retain(|portion| portion.slots > 0);
        SlotSplit { portions, totals }
    }

    /// Lists the copies that suit a measured load, unless the present ones do nearly as well. It leaves out those that
    /// are in place already.
    pub fn better_copies(&self, load: &[u64]) -> Vec<ExpertCopy> {
        let best = self.best_for(load);
        let has_copies = self.spares.iter().flatten().any(Option::is_some);
        if has_copies && 100 * best.split(load).busiest() >= (100 - LEAST_GAIN_PERCENT) * self.split(load).busiest() {
            return Vec::new();
        }
        let mut copies = Vec::new();
        for (rank, (present, wanted)) in self.spares.iter().zip(&best.spares).enumerate() {
            let free =
                (0..present.len()).filter(|&spare| present[spare].is_none() || !wanted.contains(&present[spare]));
            let missing = wanted.iter().filter(|expert| !present.contains(expert)).flatten();
            copies.extend(free.zip(missing).map(|(spare, &expert)| ExpertCopy { rank, spare, expert }));
        }
        copies
    }

    /// Fills empty spares one by one. The idlest rank that has one takes the largest portion of the busiest.
    fn best_for(&self, load: &[u64]) -> Self {
        let mut best = Self::new(self.experts, self.spares.len(), self.spares[0].len());
        loop {
            let SlotSplit { portions, totals } = best.split(load);
            let mut ranks = Vec::from_iter(0..totals.len());
            ranks.sort_by_key(|&rank| totals[rank]);
            let next = ranks.into_iter().find_map(|rank| {
                let spare = best.spares[rank].iter().position(Option::is_none)?;
                let lacking = portions.iter().filter(|portion| best.position(rank, portion.expert).is_none());
                let largest = lacking.max_by_key(|it| (totals[it.rank], it.slots, Reverse(it.expert)))?;
                Some(ExpertCopy { rank, spare, expert: largest.expert })
            });
            let Some(copy) = next else { return best };
            best.fill(copy);
        }
    }
}

/// Takes one expert's slots from its holders, and pours them back into the idlest until those are level.
fn level(holders: &mut [ExpertPortion], totals: &mut [u64]) {
    let mut sum = 0;
    for holder in holders.iter_mut() {
        totals[holder.rank] -= holder.slots;
        sum += std::mem::take(&mut holder.slots);
    }
    holders.sort_by_key(|holder| (totals[holder.rank], holder.rank));
    let mut reached = 0;
    for holder in holders.iter() {
        if totals[holder.rank] * reached > sum {
            break;
        }
        (sum, reached) = (sum + totals[holder.rank], reached + 1);
    }
    for (index, holder) in (0..reached).zip(holders) {
        let total = sum / reached + u64::from(index < sum % reached);
        holder.slots = total - std::mem::replace(&mut totals[holder.rank], total);
    }
}

#[cfg(test)]
pub mod tests {
    use rand::rngs::StdRng;
    use rand::seq::SliceRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn placed(mut placement: ExpertPlacement, load: &[u64]) -> ExpertPlacement {
        placement.better_copies(load).into_iter().for_each(|copy| placement.fill(copy));
        placement
    }

    /// Many experts get nothing, and a few get much.
    pub fn any_load(random: &mut StdRng, experts: usize) -> Vec<u64> {
        (0..experts).map(|_| random.random_range(0..200u64) >> random.random_range(0..10u32)).collect()
    }

    /// Returns a placement that has followed two loads, with its numbers of experts and ranks.
    pub fn any_placement(random: &mut StdRng) -> (ExpertPlacement, usize, usize) {
        let ranks = random.random_range(2..7);
        let experts = random.random_range(ranks..24);
        let empty = ExpertPlacement::new(experts, ranks, random.random_range(0..4));
        ((0..2).fold(empty, |placement, _| placed(placement, &any_load(random, experts))), experts, ranks)
    }

    #[test]
    fn every_slot_goes_to_a_holder_and_copies_never_make_the_busiest_rank_busier() {
        for seed in 0..300 {
            let random = &mut StdRng::seed_from_u64(seed);
            let (placement, experts, ranks) = any_placement(random);
            let load = any_load(random, experts);
            let (split, mut by_expert, mut by_rank) = (placement.split(&load), vec![0; experts], vec![0; ranks]);
            for &ExpertPortion { expert, rank, slots } in &split.portions {
                assert!(placement.position(rank, expert).is_some(), "seed {seed}");
                by_expert[expert] += slots;
                by_rank[rank] += slots;
            }
            assert_eq!((&by_expert, &by_rank), (&load, &split.totals), "seed {seed}");
            assert!(split.busiest() <= ExpertPlacement::new(experts, ranks, 0).split(&load).busiest(), "seed {seed}");
        }
    }

    #[test]
    fn no_rank_gets_an_expert_twice_and_a_steady_load_moves_nothing() {
        for seed in 0..300 {
            let random = &mut StdRng::seed_from_u64(seed);
            let (mut placement, experts, _) = any_placement(random);
            let load = any_load(random, experts);
            for copy in placement.better_copies(&load) {
                assert_eq!(placement.position(copy.rank, copy.expert), None, "seed {seed}");
                placement.fill(copy);
            }
            assert_eq!(placement.better_copies(&load), [], "seed {seed}");
        }
    }

    #[test]
    fn two_spares_keep_the_busiest_rank_near_the_mean_under_a_zipf_load() {
        for (experts, ranks) in [(16, 4), (64, 4), (256, 8), (256, 32)] {
            let mut placement = ExpertPlacement::new(experts, ranks, 2);
            for seed in 0..6 {
                let mut load = Vec::from_iter((1..=experts as u64).map(|place| 100_000 / place));
                load.shuffle(&mut StdRng::seed_from_u64(seed));
                placement = placed(placement, &load);
                let ratio = (placement.split(&load).busiest() * ranks as u64) as f64 / load.iter().sum::<u64>() as f64;
                assert!(ratio <= 1.2, "{ratio} with {experts} experts on {ranks} ranks, seed {seed}");
            }
        }
    }
}
