//! Compares sampling and logprobs with the CPU.

use std::sync::Arc;

use baton_protocol::{LogprobsMode, LogprobsWanted, OutputSpec, Pick, RowOutput, Sample, SamplingParams};
use rand::RngExt;

use crate::gpu::{assert_near, cpu, cramped_gpu, gpu};
use crate::rig::{Rig, random, seeded};

const MODES: [LogprobsMode; 3] = [LogprobsMode::Raw, LogprobsMode::Scaled, LogprobsMode::Processed];

fn outputs(mut rig: Rig, logits: &[f32], vocabulary: usize, reads: &[OutputSpec]) -> Vec<RowOutput> {
    let logits = rig.put(logits, vocabulary);
    rig.compute_outputs(Some(logits), logits, &reads.iter().map(|read| (read.row, read)).collect::<Vec<_>>()).unwrap();
    rig.submit().unwrap();
    rig.complete().unwrap()
}

/// Splits an output into what must be equal and what must be near.
fn split(output: &RowOutput, read: &OutputSpec) -> (Vec<u32>, Vec<f32>) {
    let (mut exact, mut near) = (vec![output.token], vec![1.0]);
    near.extend(output.entropy.iter().chain(output.hidden.iter().flatten()));
    if let Some(logprobs) = &output.logprobs {
        let mut listed = logprobs.top.clone();
        assert!(listed.is_sorted_by(|a, b| a.1 >= b.1), "{read:?}");
        // Penalties can bring two logits so close that they round to one logprob, and then either may be first.
        if read.scaled_by().is_some() {
            listed.sort_by_key(|top| top.0);
        }
        exact.extend(listed.iter().map(|top| top.0).chain([logprobs.rank]));
        near.extend(listed.iter().map(|top| top.1).chain([logprobs.logprob]).chain(logprobs.ids.clone()));
    }
    // A token that is ruled out must be so on both.
    exact.extend((0u32..).zip(&near).filter(|(_, value)| **value == f32::NEG_INFINITY).map(|(index, _)| index));
    near.retain(|&value| value != f32::NEG_INFINITY);
    (exact, near)
}

fn compare_readings(logits: &[f32], vocabulary: usize, reads: &[OutputSpec]) -> Vec<RowOutput> {
    let [found, expected] = [gpu(), cpu()].map(|rig| outputs(rig, logits, vocabulary, reads));
    assert_eq!(found.len(), reads.len());
    for ((found, expected), read) in found.iter().zip(&expected).zip(reads) {
        let (found, expected) = (split(found, read), split(expected, read));
        assert_eq!(found.0, expected.0, "{read:?}");
        assert_near(&found.1, &expected.1, 1e-5, read);
    }
    found
}

fn sample(params: SamplingParams, rest: Sample) -> OutputSpec {
    OutputSpec { pick: Pick::Sample(Sample { params: Arc::new(params), ..rest }), ..OutputSpec::default() }
}

#[test]
pub fn draws_and_logprobs_match_the_cpu() {
    let rng = &mut seeded(1);
    for vocabulary in [1237, 1, 33, 9001] {
        let logits = random(rng, 3 * vocabulary, 8.0);
        let read = |round: usize| {
            let mut ids = |count| (0..count).map(|_| rng.random_range(0..vocabulary as u32)).collect::<Vec<_>>();
            let (prompt, generated, banned, wanted) = (ids(90).into(), ids(round % 2 * 70), ids(round % 3), ids(3));
            let params = SamplingParams {
                temperature: [0.0, 0.3, 1.0, 4.0][rng.random_range(0..4)],
                top_k: [0, 0, 1, 40, 900][rng.random_range(0..5)],
                top_p: [1.0, 1.0, 0.9, 0.3, 1e-9][rng.random_range(0..5)],
                min_p: [0.0, 0.0, 0.05][rng.random_range(0..3)],
                frequency_penalty: 0.5,
                presence_penalty: -0.25,
                repetition_penalty: [1.0, 1.5][round % 2],
                seed: rng.random(),
                logit_bias: [(wanted[0], 9.0)].repeat(usize::from(round.is_multiple_of(5))),
                logprobs_mode: MODES[rng.random_range(0..3)],
            };
            let allowed = (round % 4 == 1).then(|| (0..vocabulary / 40 + 1).map(|_| rng.random::<u32>() | 1).collect());
            let sampled =
                sample(params, Sample { position: round, prompt, generated, allowed, banned, ..Sample::default() });
            let pick = [Pick::None, Pick::Given(wanted[1])].get(round % 13).cloned().unwrap_or(sampled.pick);
            let logprobs = (round % 3 != 2).then(|| LogprobsWanted { top: [0, 5, 700][round / 3 % 3], ids: wanted });
            let (entropy, hidden) = (round % 4 == 2, round.is_multiple_of(7));
            OutputSpec { row: round % 3, pick, logprobs, entropy, hidden, ..OutputSpec::default() }
        };
        let reads: Vec<_> = (0..40).map(read).collect();
        let found = compare_readings(&logits, vocabulary, &reads);
        assert!(found[..12] == outputs(cramped_gpu(), &logits, vocabulary, &reads[..12]));

        let given = |(read, found): (&OutputSpec, &RowOutput)| match &read.pick {
            Pick::Sample(sample) => OutputSpec { pick: Pick::GivenUnder(found.token, sample.clone()), ..read.clone() },
            _ => read.clone(),
        };
        let scored: Vec<_> = reads.iter().zip(&found).take(20).map(given).collect();
        assert!(found[..20] == outputs(gpu(), &logits, vocabulary, &scored), "scoring gives the bits of sampling");
    }
}

#[test]
fn extreme_settings_match_the_cpu() {
    let params =
        |temperature, repetition_penalty| SamplingParams { temperature, repetition_penalty, ..Default::default() };
    let reads = [
        sample(params(1.0, 1.0), Sample { allowed: Some(vec![0, 6]), banned: vec![33, 34], ..Sample::default() }),
        sample(params(1e-44, 1.0), Sample::default()),
        sample(params(1e38, 1.0), Sample { banned: (1..70).collect(), ..Sample::default() }),
        sample(params(1.0, 1e-44), Sample { prompt: (0..70).collect(), banned: vec![1], ..Sample::default() }),
    ];
    compare_readings(&random(&mut seeded(2), 70, 4.0), 70, &reads);
}

#[test]
fn logits_that_are_not_numbers_still_give_a_token_of_the_vocabulary() {
    let params = SamplingParams { temperature: 1.0, top_k: 5, top_p: 0.5, ..SamplingParams::default() };
    let reads =
        [OutputSpec { logprobs: Some(LogprobsWanted { top: 3, ids: vec![] }), ..sample(params, Sample::default()) }];
    for logit in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        for logits in [[logit; 40], std::array::from_fn(|id| if id % 3 == 0 { logit } else { 1.0 })] {
            assert!(outputs(gpu(), &logits, 40, &reads)[0].token < 40);
        }
    }
}
