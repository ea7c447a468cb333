//! Tests engines whose keys and values are stored in FP8.

use baton_engine::{Checkpoint, Device, EngineOptions, KvCapacity, Shard};
use baton_fixtures::{Driver, Fixture, Outcome};
use baton_kv::KvType;
use baton_protocol::RowOutput;

use crate::{outputs, smollm};

/// FP8 rounds 16 times more coarsely than bfloat16, but only keys and values.
const TIMES_BF16_ERROR: f32 = 8.0;
/// These choose about eight keys. Rounded index keys change some choices, each of which replaces an eighth of them or more.
const CHOOSE_FEW_KEYS: [&str; 3] = ["deepseek_v32", "glm_moe_dsa", "qwen4_exp"];

fn options() -> EngineOptions {
    EngineOptions { kv_type: KvType::Fp8, ..crate::options() }
}

/// Only the mean is bounded, since in a random model the rounding may send a token to another expert.
fn assert_accurate(fixture: &Fixture, outputs: &[Vec<RowOutput>]) {
    let outcomes = Outcome::of(fixture, outputs);
    let pairs = fixture.cases.iter().zip(&outcomes).flat_map(|(case, ours)| case.logprobs.iter().zip(&ours.logprobs));
    let errors: Vec<f32> = pairs.map(|(exact, ours)| (exact - ours).abs()).collect();
    let times = errors.iter().sum::<f32>() / errors.len() as f32 / fixture.bfloat16.mean;
    let bound = TIMES_BF16_ERROR * if CHOOSE_FEW_KEYS.contains(&fixture.name.as_str()) { 1.5 } else { 1.0 };
    assert!(times <= bound, "{} has {times} times the error of bfloat16", fixture.name);
}

#[test]
fn every_family_is_accurate_and_has_the_same_bits_however_it_is_run() {
    for fixture in Fixture::all() {
        let mut driver = Driver::load(&fixture.folder, &options()).unwrap();
        let expected = fixture.run(&mut driver, 512).unwrap();
        assert_accurate(&fixture, &expected);
        assert!(outputs(&fixture, &crate::options()).unwrap() != expected, "{} is not rounded", fixture.name);
        for chunk_tokens in [1, 7] {
            assert!(fixture.run(&mut driver, chunk_tokens).unwrap() == expected, "{} by {chunk_tokens}", fixture.name);
        }
        let threaded = outputs(&fixture, &EngineOptions { threads: 3, ..options() }).unwrap();
        assert!(threaded == expected, "{} on three threads", fixture.name);
        let mut group = Driver::group(&fixture.folder, &options(), 2, 1).unwrap();
        assert!(fixture.run(&mut group, 40).unwrap() == expected, "{} on two ranks", fixture.name);
    }
}

#[test]
fn a_gpu_is_accurate_and_has_the_same_bits_in_other_chunks_and_on_two_ranks() {
    baton_cuda_stand_in::load();
    let options = EngineOptions { device: Device::Cuda, ..options() };
    let ranks = baton_cuda::probe().unwrap().gpus.len().min(2);
    // These have norms of heads, a window with a soft cap, and MLA.
    for fixture in ["qwen3", "gemma2", "deepseek_v3"].map(Fixture::named) {
        let expected = outputs(&fixture, &options).unwrap();
        assert_accurate(&fixture, &expected);
        let mut group = Driver::group(&fixture.folder, &options, ranks, 1).unwrap();
        assert!(fixture.run(&mut group, 150).unwrap() == expected, "{}", fixture.name);
    }
}

#[test]
fn a_page_of_any_family_takes_at_most_56_percent_of_the_bytes() {
    for folder in Fixture::all().into_iter().map(|fixture| fixture.folder).chain([smollm()]) {
        let checkpoint = Checkpoint::open(&folder).unwrap();
        let [fp8, bf16] =
            [KvType::Fp8, KvType::Bf16].map(|it| checkpoint.slice(Shard::WHOLE, it).unwrap().layout.page_bytes());
        assert!(100 * fp8 <= 56 * bf16, "{}: {fp8} of {bf16} bytes", folder.display());
    }
}

#[test]
fn a_pool_that_is_sized_in_bytes_holds_as_many_pages_as_fit() {
    let options = EngineOptions { kv: KvCapacity::Bytes(1 << 20), ..options() };
    let driver = Driver::load(&Fixture::named("llama3").folder, &options).unwrap();
    let (info, layout) = (driver.info(), driver.info().layout);
    assert_eq!(info.pages, (1 << 20) / (layout.layers * layout.kv_heads * 16 * 2 * (layout.key_dim + 1)));
}
