//! Engines on the CUDA back end: through the stand-in driver, or on a GPU with `BATON_TEST_GPU=1`.

use baton_fixtures::{Driver, Fixture, Outcome};
use baton_model::{Device, EngineOptions};

use crate::reference::assert_within_bounds;

fn options() -> EngineOptions {
    baton_cuda_stand_in::load();
    EngineOptions { device: Device::Cuda, ..crate::options() }
}

#[test]
fn every_fixture_matches_transformers_and_has_the_same_bits_on_two_ranks() {
    let options = options();
    let has_two_gpus = baton_cuda::probe().unwrap().gpus.len() >= 2;
    for fixture in Fixture::all() {
        let readings = crate::readings(&fixture, &options).unwrap();
        println!("{}", fixture.judge(&Outcome::of(&fixture, &readings)).unwrap());
        if has_two_gpus {
            let mut group = Driver::group(&fixture.folder, &options, 2, 1).unwrap();
            assert!(fixture.run(&mut group, 150).unwrap() == readings, "{} at tp 2", fixture.name);
        }
    }
}

#[test]
fn a_step_allocates_nothing_and_synchronizes_once() {
    let (options, Some(stand_in)) = (options(), baton_cuda_stand_in::load()) else { return };
    for fixture in ["llama3", "deepseek_v3_fp8", "gptq_act_order"].map(Fixture::named) {
        let mut driver = Driver::load(&fixture.folder, &options).unwrap();
        let mut sequences = fixture.sequences(&mut driver).unwrap();
        for sequence in &mut sequences {
            sequence.tokens.truncate(22);
            (sequence.prompt_length, sequence.first_read) = (20, 0);
        }
        let before = stand_in.counters();
        // Two chunks of the prompt, then two tokens.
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
