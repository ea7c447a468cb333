//! Works out how many slots each rank sends to each other for each expert, and in which round.

use super::placement::SlotSplit;

/// Some slots of one expert go from the rank that has their rows to one that holds the expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotRun {
    pub source: usize,
    pub target: usize,
    pub expert: usize,
    pub slots: usize,
}

/// `counts` has each source's slots for each expert, and `split` shares out their sums.
///
/// No rank gets more than `capacity` slots in a round, so its buffers need not hold the slots of all ranks. A round's
/// runs are sorted by target, and then by source.
pub fn rounds(counts: &[Vec<u64>], split: &SlotSplit, capacity: usize) -> Vec<Vec<SlotRun>> {
    let mut runs = Vec::new();
    for portions in split.portions.chunk_by(|a, b| a.expert == b.expert) {
        let expert = portions[0].expert;
        let (mut source, mut left) = (0, counts[0][expert]);
        for portion in portions {
            let mut wanted = portion.slots;
            while wanted > 0 {
                while left == 0 {
                    source += 1;
                    left = counts[source][expert];
                }
                let slots = wanted.min(left);
                runs.push(SlotRun { source, target: portion.rank, expert, slots: slots as usize });
                (wanted, left) = (wanted - slots, left - slots);
            }
        }
    }
    runs.sort_by_key(|run| (run.target, run.source));

    let mut rounds = vec![Vec::new(); (split.busiest() as usize).div_ceil(capacity)];
    let mut taken = vec![0; split.totals.len()];
    for mut run in runs {
        let taken = &mut taken[run.target];
        while run.slots > 0 {
            let slots = run.slots.min(capacity - *taken % capacity);
            rounds[*taken / capacity].push(SlotRun { slots, ..run });
            *taken += slots;
            run.slots -= slots;
        }
    }
    rounds
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::super::placement::tests::{any_load, any_placement};
    use super::*;

    #[test]
    fn every_slot_travels_once_and_no_round_overfills_a_rank() {
        for seed in 0..300 {
            let random = &mut StdRng::seed_from_u64(seed);
            let (placement, experts, ranks) = any_placement(random);
            let of_rank = |_| if random.random() { any_load(random, experts) } else { vec![0; experts] };
            let counts = Vec::from_iter((0..ranks).map(of_rank));
            let load = Vec::from_iter((0..experts).map(|expert| counts.iter().map(|own| own[expert]).sum::<u64>()));
            let (capacity, mut sent) = (random.random_range(1..300), vec![vec![0; experts]; ranks]);
            for round in rounds(&counts, &placement.split(&load), capacity) {
                assert!(!round.is_empty() && round.is_sorted_by_key(|run| (run.target, run.source)), "seed {seed}");
                for runs in round.chunk_by(|a, b| a.target == b.target) {
                    assert!(runs.iter().map(|run| run.slots).sum::<usize>() <= capacity, "seed {seed}");
                }
                for run in round {
                    assert!(placement.position(run.target, run.expert).is_some(), "seed {seed}");
                    sent[run.source][run.expert] += run.slots as u64;
                }
            }
            assert_eq!(sent, counts, "seed {seed}");
        }
    }
}
