//! Tests engines on the CUDA back end, through the stand-in driver or on a GPU with `BATON_TEST_GPU=1`.

use baton_engine::{Device, EngineOptions, SelfTest};
use baton_fixtures::generated::GeneratedLlama;
use baton_fixtures::{Driver, Fixture, Outcome};
use baton_kv::PageId;
use baton_protocol::{Chunk, OutputSpec, Pick, Sample, Step};
use serde_json::json;
use tempfile::TempDir;

use crate::Altered;
use crate::reference::assert_within_bounds;

pub fn options() -> EngineOptions {
    baton_cuda_stand_in::load();
    EngineOptions { device: Device::Cuda, ..crate::options() }
}

#[test]
fn every_fixture_matches_transformers_and_has_the_same_bits_on_two_ranks() {
    let options = options();
    let has_two_gpus = baton_cuda::probe().unwrap().gpus.len() >= 2;
    for fixture in Fixture::all() {
        let outputs = crate::outputs(&fixture, &options).unwrap();
        println!("{}", fixture.judge(&Outcome::of(&fixture, &outputs)).unwrap());
        if has_two_gpus {
            let mut group = Driver::group(&fixture.folder, &options, 2, 1).unwrap();
            assert!(fixture.run(&mut group, 150).unwrap() == outputs, "{} at tp 2", fixture.name);
        }
    }
}

#[test]
fn routed_experts_are_the_routers_choice_on_the_gpu() {
    let altered = crate::experts::dictated();
    let mut driver = Driver::load(altered.path(), &options()).unwrap();
    let mut fixture = Fixture::at(altered.path());
    fixture.cases.truncate(1);
    let mut experts = crate::experts::routed_experts(&fixture, &mut driver, 150);
    experts.dedup();
    assert_eq!(experts, [[0, 0, 0, 6, 2, 7]]);
}

#[test]
fn a_chunk_that_follows_takes_its_token_on_the_gpu() {
    crate::following::assert_following_changes_nothing(&options());
    crate::streams::assert_n_grams_take_tokens_that_the_host_does_not_know(&options());
}

#[test]
fn a_sequence_goes_on_from_any_saved_state_on_the_gpu() {
    crate::states::assert_saves_resume(&options(), &[(1, 1)]);
}

/// Makes a step with one token for each of `sequences` sequences.
fn decode_step(sequences: u32) -> Step {
    let read = OutputSpec { pick: Pick::Sample(Sample::default()), ..OutputSpec::default() };
    let chunk = |index| Chunk {
        tokens: vec![1],
        tables: vec![[PageId(index)][..].into()],
        outputs: vec![read.clone()],
        ..Chunk::default()
    };
    Step { chunks: (0..sequences).map(chunk).collect(), ..Step::default() }
}

/// Makes a fixture that repeats its first layer `layers` times.
fn with_layers(name: &str, layers: usize) -> Altered {
    let config = json!({"num_hidden_layers": layers, "layer_types": null});
    Altered::fixture(name).set("config.json", config).tensors("model.safetensors", |tensors| {
        let first: Vec<_> = tensors
            .iter()
            .filter(|(name, _)| name.contains("layers.0."))
            .map(|(a, b)| (a.clone(), b.clone()))
            .collect();
        tensors.retain(|name, _| !name.contains("layers."));
        for layer in 0..layers {
            tensors.extend(
                first
                    .iter()
                    .map(|(name, tensor)| (name.replace("layers.0.", &format!("layers.{layer}.")), tensor.clone())),
            );
        }
    })
}

#[test]
fn a_dense_layer_takes_at_most_nine_launches() {
    // These have biases, norms of heads, norms on both sides of a block, and 4-bit weights.
    for name in ["llama3", "qwen2", "qwen3", "gemma2", "awq"] {
        for self_test in [SelfTest::Skip, SelfTest::InProcess] {
            let launches = |layers| {
                let options = EngineOptions { self_test: self_test.clone(), ..options() };
                let mut driver = Driver::load(with_layers(name, layers).path(), &options).unwrap();
                let (_, kernels) = baton_cuda::profile(|| driver.step(&decode_step(3)).unwrap()).unwrap();
                (kernels.iter().map(|kernel| kernel.launches).sum::<usize>(), kernels)
            };
            let ((few, _), (more, kernels)) = (launches(1), launches(2));
            println!("{name}, {self_test:?}: {} launches a layer", more - few);
            assert!((8..=9).contains(&(more - few)), "{name}: {} launches a layer, in {kernels:#?}", more - few);
        }
    }
}

#[test]
fn stand_in_a_decode_step_reads_each_weight_once() {
    let (options, stand_in) = (options(), baton_cuda_stand_in::load().expect("this needs the stand-in"));
    // These matrices fill whole tiles, and no buffer of activations has the size of one.
    let shape = GeneratedLlama { vocab: 384, hidden: 128, intermediate: 704, ..GeneratedLlama::tiny(1) };
    let GeneratedLlama { hidden, layers, head_dim, .. } = shape;
    let folder = TempDir::new().unwrap();
    shape.write(folder.path()).unwrap();
    // Each size of allocation, and how many matrices have it. The table of embeddings is as large as the head.
    let (queries, keys) = (shape.heads * head_dim, shape.kv_heads * head_dim);
    let of_layers =
        [queries + 2 * keys, queries, 2 * shape.intermediate, shape.intermediate].map(|size| (size, layers));
    let matrices: Vec<_> =
        of_layers.into_iter().chain([(shape.vocab, 1)]).map(|(size, count)| (2 * size * hidden, count)).collect();

    let mut driver = Driver::load(folder.path(), &options).unwrap();
    for sequences in [1, 20, 128] {
        let read = || matrices.iter().map(|&(bytes, _)| stand_in.streamed_bytes(bytes)).collect::<Vec<_>>();
        let before = read();
        driver.step(&decode_step(sequences)).unwrap();
        let found = read().into_iter().zip(before).map(|(after, before)| after - before);
        let expected = matrices.iter().map(|(bytes, count)| bytes * count);
        assert_eq!(found.collect::<Vec<_>>(), expected.collect::<Vec<_>>(), "{sequences} sequences");
    }
}

#[test]
fn stand_in_a_step_allocates_nothing_and_synchronizes_once() {
    let (options, stand_in) = (options(), baton_cuda_stand_in::load().expect("this needs the stand-in"));
    for fixture in ["llama3", "deepseek_v3_fp8", "gptq_act_order", "lfm2"].map(Fixture::named) {
        let mut driver = Driver::load(&fixture.folder, &options).unwrap();
        let mut sequences = fixture.sequences(&mut driver).unwrap();
        for sequence in &mut sequences {
            sequence.tokens.truncate(22);
            (sequence.prompt_length, sequence.first_output) = (20, 0);
        }
        let before = stand_in.counters();
        // This runs two chunks of the prompt, and then two tokens.
        driver.score(&sequences, 10).unwrap();
        let after = stand_in.counters();
        let counts = (after.allocations - before.allocations, after.synchronizations - before.synchronizations);
        assert_eq!(counts, (0, 4), "{}", fixture.name);
    }
}

#[test]
#[ignore = "takes minutes through the stand-in; scripts/test-gpu runs it"]
fn a_real_model_is_within_the_accuracy_bounds() {
    assert_within_bounds("cuda", if baton_cuda_stand_in::real_gpu() { usize::MAX } else { 40 }, &options());
}
