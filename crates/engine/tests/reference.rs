//! Compares SmolLM2-135M-Instruct with transformers in float32.

use baton_engine::{EngineOptions, Isa, Quantize};
use baton_fixtures::{Driver, Sequence};
use baton_kv::KvType;
use baton_protocol::Logprobs;
use serde::Deserialize;

use crate::{options, smollm};

const MEAN_ERROR: f32 = 0.02;
const LARGEST_ERROR: f32 = 0.2;
const FP8_MEAN_ERROR: f32 = 0.08;
/// The greedy token may differ from the reference's only if the reference ranks it this close to its best.
const DEPARTURE: f32 = 0.15;

#[derive(Deserialize)]
struct Case {
    name: String,
    prompt_ids: Vec<u32>,
    output_ids: Vec<u32>,
    logprobs: Vec<f32>,
    top_logprobs: Vec<Vec<(u32, f32)>>,
    prompt_logprobs: Option<Vec<Option<f32>>>,
}

fn cases(longest_prompt: usize) -> Vec<Case> {
    let lines = std::fs::read_to_string(baton_fixtures::path("reference/smollm2-135m.jsonl")).unwrap();
    let cases = lines.lines().map(|line| serde_json::from_str::<Case>(line).unwrap());
    cases.filter(|case| case.prompt_ids.len() <= longest_prompt).collect()
}

/// Returns the scores of each case's reference output, and perhaps of its prompt before that.
fn score(cases: &[Case], options: &EngineOptions, with_prompts: bool) -> Vec<Vec<Logprobs>> {
    let sequence = |case: &Case| Sequence {
        tokens: [&case.prompt_ids[..], &case.output_ids].concat(),
        prompt_length: case.prompt_ids.len(),
        first_output: if with_prompts { 0 } else { case.prompt_ids.len() - 1 },
        ..Sequence::default()
    };
    let sequences: Vec<_> = cases.iter().map(sequence).collect();
    let outputs = Driver::load(&smollm(), options).unwrap().score(&sequences, 256).unwrap();
    outputs.into_iter().map(|case| case.into_iter().filter_map(|output| output.logprobs).collect()).collect()
}

pub fn assert_within_bounds(device: &str, longest_prompt: usize, options: &EngineOptions) {
    let cases = cases(longest_prompt);
    let mut errors = Vec::new();
    for (case, scores) in cases.iter().zip(score(&cases, options, false)) {
        assert_eq!(scores.len(), case.logprobs.len());
        for ((ours, exact), top) in scores.iter().zip(&case.logprobs).zip(&case.top_logprobs) {
            errors.push((ours.logprob - exact).abs());
            let is_close = top.iter().any(|(id, logprob)| *id == ours.top[0].0 && exact - logprob <= DEPARTURE);
            assert!(is_close, "{device}, {}: chose {:?} where the reference has {top:?}", case.name, ours.top);
        }
    }
    let mean = errors.iter().sum::<f32>() / errors.len() as f32;
    let largest = errors.iter().copied().fold(0.0, f32::max);
    println!("{device}: mean error {mean:.4} and largest {largest:.4} over {} tokens", errors.len());
    assert!(mean <= MEAN_ERROR && largest <= LARGEST_ERROR, "{device}: mean {mean}, largest {largest}");
}

#[test]
fn the_reference_outputs_are_within_bounds_on_every_instruction_set() {
    for isa in Isa::available() {
        // The cluster tests run the long prompts on the slower sets.
        let longest_prompt = if isa == Isa::best() { usize::MAX } else { 40 };
        assert_within_bounds(&isa.to_string(), longest_prompt, &EngineOptions { isa: Some(isa), ..options() });
    }
}

#[test]
fn fp8_pages_keep_the_mean_error_within_its_bound() {
    let cases = cases(usize::MAX);
    let scores = score(&cases, &EngineOptions { kv_type: KvType::Fp8, ..options() }, false).concat();
    let exact = cases.iter().flat_map(|case| &case.logprobs);
    let errors: Vec<f32> = exact.zip(&scores).map(|(exact, ours)| (ours.logprob - exact).abs()).collect();
    assert_eq!(errors.len(), scores.len());
    let (mean, largest) =
        (errors.iter().sum::<f32>() / errors.len() as f32, errors.iter().copied().fold(0.0, f32::max));
    println!("fp8 pages: mean error {mean:.4} and largest {largest:.4} over {} tokens", errors.len());
    assert!(mean < FP8_MEAN_ERROR, "{mean}");
}

#[test]
fn int8_keeps_perplexity_within_one_percent() {
    let cases = cases(199);
    let scores = score(&cases, &EngineOptions { quantize: Some(Quantize::Int8), ..options() }, true).concat();
    let exact = cases.iter().flat_map(|case| case.prompt_logprobs.iter().flatten().flatten().chain(&case.logprobs));
    let losses: Vec<f32> = exact.zip(&scores).map(|(exact, ours)| exact - ours.logprob).collect();
    assert_eq!(losses.len(), scores.len());
    let ratio = (losses.iter().sum::<f32>() / losses.len() as f32).exp();
    println!("perplexity is {ratio:.4} times float32's over {} tokens", losses.len());
    assert!((ratio - 1.0).abs() <= 0.01, "{ratio}");
}
