//! Tests sampling and logprobs against a sorted vocabulary.

use std::sync::Arc;

use baton_protocol::{LogprobsMode, LogprobsWanted, OutputSpec, Pick, RowOutput, Sample, SamplingParams};
use rand::RngExt;

use crate::rig::{Rig, random, seeded, widened};

fn read(rig: &mut Rig, logits: &[f32], specs: &[OutputSpec]) -> Vec<RowOutput> {
    let logits = rig.put(logits, logits.len());
    rig.compute_outputs(Some(logits), logits, &specs.iter().map(|read| (0, read)).collect::<Vec<_>>()).unwrap();
    rig.submit().unwrap();
    rig.complete().unwrap()
}

fn tokens(rig: &mut Rig, logits: &[f32], samples: &[Sample]) -> Vec<u32> {
    let specs: Vec<_> = samples
        .iter()
        .map(|sample| OutputSpec { pick: Pick::Sample(sample.clone()), ..OutputSpec::default() })
        .collect();
    read(rig, logits, &specs).iter().map(|output| output.token).collect()
}

fn sample_with(params: SamplingParams) -> Sample {
    Sample { params: Arc::new(params), ..Sample::default() }
}

/// Returns each token's chance, by sorting.
fn chances(logits: &[f32], params: &SamplingParams) -> Vec<f64> {
    let weights: Vec<f64> = widened(logits).iter().map(|logit| (logit / f64::from(params.temperature)).exp()).collect();
    let mut sorted = weights.clone();
    sorted.sort_by(|a, b| b.total_cmp(a));
    if let Some(&last) = sorted.get((params.top_k as usize).wrapping_sub(1)) {
        sorted.retain(|&weight| weight >= last);
    }
    let mut missing = sorted.iter().sum::<f64>() * f64::from(params.top_p);
    let last = sorted.iter().find(|&weight| {
        missing -= weight;
        missing <= 0.0 && params.top_p < 1.0
    });
    let floor = last.unwrap_or(&sorted[sorted.len() - 1]).max(sorted[0] * f64::from(params.min_p));
    let total: f64 = weights.iter().filter(|&&weight| weight >= floor).sum();
    weights.iter().map(|&weight| if weight >= floor { weight / total } else { 0.0 }).collect()
}

#[test]
fn a_draw_lands_where_sorting_puts_it() {
    let mut rng = seeded(1);
    for round in 0..60 {
        let vocabulary = rng.random_range(1..3000);
        let logits = random(&mut rng, vocabulary, 8.0);
        let params = SamplingParams {
            temperature: [0.3, 1.0, 4.0][round % 3],
            top_k: [0, 1, 40, 900][round % 4],
            top_p: [1.0, 0.9, 0.3, 0.995, 1e-9][round % 5],
            min_p: [0.0, 0.0, 0.05][rng.random_range(0..3)],
            seed: rng.random(),
            ..SamplingParams::default()
        };
        let chances = chances(&logits, &params);
        let samples: Vec<_> = (0..50).map(|position| Sample { position, ..sample_with(params.clone()) }).collect();
        for mut rig in Rig::all(2) {
            for (sample, token) in samples.iter().zip(tokens(&mut rig, &logits, &samples)) {
                let (before, chance) = (chances[..token as usize].iter().sum::<f64>(), chances[token as usize]);
                let right = chance > 0.0 && (before - 1e-5..before + chance + 1e-5).contains(&sample.uniform());
                assert!(right, "{}: token {token} for {sample:?}", rig.device());
            }
        }
    }
}

#[test]
fn randomness_is_even_along_seed_choice_and_position() {
    let along: [fn(u32) -> Sample; 3] = [
        |seed| sample_with(SamplingParams { seed: seed.into(), ..SamplingParams::default() }),
        |choice| Sample { choice, ..Sample::default() },
        |position| Sample { position: position as usize, ..Sample::default() },
    ];
    for sample in along {
        let mut tenths = [0; 10];
        (0..10_000).for_each(|index| tenths[(sample(index).uniform() * 10.0) as usize] += 1);
        assert!(tenths.iter().all(|count| (880..1120).contains(count)), "{tenths:?}");
    }
}

#[test]
fn masks_bias_and_penalties_move_the_greedy_choice() {
    let mut logits = vec![-4.0; 70];
    (logits[3], logits[40], logits[69], logits[20]) = (2.0, 2.0, 1.5, -1.0);
    let greedy = SamplingParams::default;
    let after = |generated: &[u32], params| Sample { generated: generated.to_vec(), ..sample_with(params) };
    let repeating = |prompt: &[u32]| Sample {
        prompt: prompt.into(),
        ..sample_with(SamplingParams { repetition_penalty: 5.0, ..greedy() })
    };
    let cases = [
        (sample_with(greedy()), 3),
        (Sample { banned: vec![3, 1000], ..sample_with(greedy()) }, 40),
        (Sample { allowed: Some(vec![1 << 20, 1]), ..sample_with(greedy()) }, 20),
        (Sample { allowed: Some(vec![0, 1]), banned: vec![32], ..sample_with(greedy()) }, 32),
        (sample_with(SamplingParams { logit_bias: vec![(69, 0.6)], ..greedy() }), 69),
        (after(&[3, 3, 40], SamplingParams { frequency_penalty: 0.3, ..greedy() }), 40),
        (after(&[3, 3, 40], SamplingParams { presence_penalty: 0.3, ..greedy() }), 3),
        (after(&[3, 40], SamplingParams { presence_penalty: 0.6, ..greedy() }), 69),
        (Sample { prompt: [3].into(), ..sample_with(SamplingParams { presence_penalty: 1.0, ..greedy() }) }, 3),
        (repeating(&[3, 40]), 69),
        (Sample { allowed: Some(vec![1 << 20, 1]), ..repeating(&[20]) }, 32),
        (Sample { banned: vec![40], ..sample_with(SamplingParams { temperature: 1e-44, ..greedy() }) }, 3),
        (after(&[69], SamplingParams { temperature: 1.0, repetition_penalty: 1e-44, ..greedy() }), 69),
    ];
    let (samples, expected): (Vec<_>, Vec<u32>) = cases.into_iter().unzip();
    for mut rig in Rig::all(1) {
        assert_eq!(tokens(&mut rig, &logits, &samples), expected, "{}", rig.device());
    }
}

#[test]
fn logprobs_rank_and_entropy_come_from_the_raw_logits() {
    let logits = random(&mut seeded(2), 1237, 9.0);
    let total: f64 = widened(&logits).iter().map(|logit| logit.exp()).sum();
    let logprob = |id: u32| f64::from(logits[id as usize]) - total.ln();
    let mut order: Vec<u32> = (0..1237).collect();
    order.sort_by(|&a, &b| logprob(b).total_cmp(&logprob(a)));
    let biased =
        sample_with(SamplingParams { logit_bias: vec![(700, 100.0)], temperature: 0.5, ..SamplingParams::default() });
    let specs = [(Pick::Sample(biased), 20), (Pick::Given(700), 2000)].map(|(pick, top)| OutputSpec {
        pick,
        logprobs: Some(LogprobsWanted { top, ids: vec![1236] }),
        entropy: true,
        hidden: true,
        ..OutputSpec::default()
    });
    for mut rig in Rig::all(1) {
        for (output, top) in read(&mut rig, &logits, &specs).into_iter().zip([20, 1237]) {
            let near =
                |found: f32, expected: f64| assert!((f64::from(found) - expected).abs() < 1e-5, "{found} {expected}");
            let found = output.logprobs.unwrap();
            assert_eq!((output.token, output.hidden.as_ref()), (700, Some(&logits)));
            near(found.logprob, logprob(700));
            near(found.ids[0], logprob(1236));
            near(output.entropy.unwrap(), -order.iter().map(|&id| logprob(id).exp() * logprob(id)).sum::<f64>());
            assert_eq!(found.rank as usize, 1 + logits.iter().filter(|&&logit| logit > logits[700]).count());
            assert_eq!(found.top.iter().map(|top| top.0).collect::<Vec<_>>(), order[..top]);
            found.top.iter().for_each(|&(id, value)| near(value, logprob(id)));
        }
    }
}

#[test]
fn logprobs_follow_their_mode_and_scoring_gives_the_same_bits() {
    let mut rng = seeded(3);
    for round in 0..40 {
        let logits = random(&mut rng, 333, 8.0);
        let params = SamplingParams {
            temperature: [0.3, 1.0, 4.0, 0.0][round % 4],
            top_k: [0, 1, 40][round % 3],
            top_p: [1.0, 0.9, 0.3][rng.random_range(0..3)],
            min_p: [0.0, 0.05][rng.random_range(0..2)],
            logit_bias: vec![(7, 3.0)],
            logprobs_mode: [LogprobsMode::Scaled, LogprobsMode::Processed][round / 20],
            seed: rng.random(),
            ..SamplingParams::default()
        };
        let mut adjusted = logits.clone();
        (adjusted[7], adjusted[8]) = (logits[7] + 3.0, f32::NEG_INFINITY);
        let temperature = if params.temperature > 0.0 { params.temperature } else { 1.0 };
        let expected: Vec<f64> = match params.logprobs_mode {
            LogprobsMode::Processed if params.has_filters() => chances(&adjusted, &params),
            _ => {
                let weight = |&logit: &f32| (f64::from(logit) / f64::from(temperature)).exp();
                let total: f64 = adjusted.iter().map(weight).sum();
                adjusted.iter().map(|logit| weight(logit) / total).collect()
            }
        };
        let sample = Sample { banned: vec![8], ..sample_with(params) };
        let logprobs = Some(LogprobsWanted { top: 3, ids: (0..333).collect() });
        let spec = |pick| OutputSpec { pick, logprobs: logprobs.clone(), entropy: true, ..OutputSpec::default() };
        for mut rig in Rig::all(1) {
            let sampled = read(&mut rig, &logits, &[spec(Pick::Sample(sample.clone()))]).remove(0);
            let picks = [Pick::GivenUnder(sampled.token, sample.clone()), Pick::Given(0)];
            let scored = read(&mut rig, &logits, &picks.map(spec));
            assert_eq!((&sampled, sampled.entropy), (&scored[0], scored[1].entropy));

            let found = sampled.logprobs.unwrap();
            for (&found, chance) in found.ids.iter().zip(&expected) {
                let is_right = f64::from(found) == chance.ln() || (f64::from(found) - chance.ln()).abs() < 1e-4;
                assert!(is_right, "{found} for {} with {sample:?}", chance.ln());
            }
            assert_eq!(found.logprob, found.ids[sampled.token as usize]);
            assert_eq!(found.rank as usize, 1 + found.ids.iter().filter(|&&other| other > found.logprob).count());
            assert!(found.top.iter().all(|&(id, logprob)| logprob == found.ids[id as usize]));
        }
    }
}

#[test]
fn logits_that_are_not_numbers_still_give_a_token_of_the_vocabulary() {
    let params = SamplingParams { temperature: 1.0, top_k: 5, top_p: 0.5, ..SamplingParams::default() };
    let wanted = Some(LogprobsWanted { top: 3, ids: vec![] });
    let specs = [OutputSpec { pick: Pick::Sample(sample_with(params)), logprobs: wanted, ..OutputSpec::default() }];
    for mut rig in Rig::all(1) {
        for logit in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            assert!(read(&mut rig, &[logit; 40], &specs)[0].token < 40);
        }
    }
}
