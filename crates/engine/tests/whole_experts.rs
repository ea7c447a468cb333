//! Shows that ranks which hold whole experts, and copies of the hot ones, give the bits of one engine.

use std::path::Path;

use baton_engine::{Checkpoint, EngineOptions, ExpertWork, GroupShape, MemoryParts, Quantize, Result, Spread};
use baton_fixtures::generated::{GeneratedExperts, GeneratedLlama};
use baton_fixtures::{Driver, Fixture, Sequence};
use baton_kv::PageId;
use baton_protocol::{Chunk, OutputSpec, RowOutput, Step};
use tempfile::TempDir;

use crate::experts::dictated;
use crate::updates::{behaviour, fresh, lead, successor, update};
use crate::{assert_refused, options};

pub fn both_spreads(spares: usize) -> [Spread; 2] {
    [Spread::Experts { spares }, Spread::Sequences { spares }]
}

fn group(folder: &Path, options: &EngineOptions, ranks: usize, stages: usize, spread: Spread) -> Result<Driver> {
    Driver::spread(&Checkpoint::open(folder)?, options, GroupShape { ranks, stages, spread })
}

fn work(driver: &mut Driver) -> Vec<ExpertWork> {
    driver.on_each(|engine| Ok(engine.expert_meter().read())).unwrap().concat()
}

/// Runs 4 steps, most of them of 16 rows.
fn score(driver: &mut Driver) -> Vec<Vec<RowOutput>> {
    let tokens = (0..49).map(|index| index * 7 % 50).collect();
    let sequence = Sequence { tokens, prompt_length: 48, routed_experts: true, ..Sequence::default() };
    driver.score(&[sequence], 16).unwrap()
}

/// Runs until every rank has this many copies, and once more with them. All along the bits must be the expected ones.
fn run_into_copies(driver: &mut Driver, expected: &[Vec<RowOutput>], copies: u64, name: &str) {
    for _ in 0..100 {
        let has_copies = work(driver).iter().all(|rank| rank.copies >= copies);
        assert!(score(driver) == expected, "{name}");
        if has_copies {
            return;
        }
    }
    panic!("{name} got no copies: {:?}", work(driver));
}

#[test]
fn every_family_has_the_bits_and_the_routed_experts_of_one_engine() {
    for fixture in Fixture::all() {
        let Some(shape) = Checkpoint::open(&fixture.folder).unwrap().config().decoder.expert_shape() else { continue };
        let expected = score(&mut Driver::load(&fixture.folder, &options()).unwrap());
        // Three ranks get unequal numbers of experts and of columns.
        let [shared_rows, own_rows] = both_spreads(0);
        for (ranks, stages, spread) in [(3.min(shape.count as usize), 1, shared_rows), (2, 2, own_rows)] {
            let mut driver = group(&fixture.folder, &options(), ranks, stages, spread).unwrap();
            assert!(score(&mut driver) == expected, "{} with {spread:?}", fixture.name);
            assert!(work(&mut driver).iter().filter(|rank| rank.slots > 0).count() > 1, "{}", fixture.name);
        }
    }
}

#[test]
fn copies_have_the_bits_of_their_originals_in_every_format() {
    // Among them are biases, reordered inputs, FP4, FP8, and experts without a gate in a narrower space.
    let stored = ["gpt_oss", "gptq_act_order", "compressed_tensors", "nemotron_h"].map(|name| (name, None));
    let models = stored.into_iter().chain([("qwen3_moe", Some(Quantize::Int8))]);
    for ((name, quantize), spread) in models.zip(both_spreads(2).into_iter().cycle()) {
        let (folder, options) = (Fixture::named(name).folder, EngineOptions { quantize, ..options() });
        let expected = score(&mut Driver::load(&folder, &options).unwrap());
        run_into_copies(&mut group(&folder, &options, 2, 1, spread).unwrap(), &expected, 2, name);
    }
}

#[test]
fn an_expert_too_large_for_one_piece_arrives_over_several_steps() {
    // Its gate and up projections take 4.5 MiB.
    let experts = Some(GeneratedExperts { count: 2, top_k: 1 });
    let shape = GeneratedLlama { hidden: 512, intermediate: 2304, layers: 1, experts, ..GeneratedLlama::tiny(1) };
    let folder = TempDir::new().unwrap();
    shape.write(folder.path()).unwrap();
    let expected = score(&mut Driver::load(folder.path(), &options()).unwrap());
    let mut driver = group(folder.path(), &options(), 2, 1, Spread::Experts { spares: 1 }).unwrap();
    run_into_copies(&mut driver, &expected, 1, "the large experts");
}

/// Every token goes to the same three of eight experts, two of which have one home.
#[test]
fn copies_level_a_skewed_load() {
    let model = dictated();
    let expected = score(&mut model.load().unwrap());
    for spread in both_spreads(2) {
        let mut driver = group(model.path(), &options(), 4, 1, spread).unwrap();
        let busiest_over_mean = |driver: &mut Driver| {
            let (before, _, after) = (work(driver), score(driver), work(driver));
            let slots: u64 = after.iter().zip(&before).map(|(after, before)| after.slots - before.slots).sum();
            assert_eq!(slots, 49 * 3);
            (4 * (after[0].busiest_slots - before[0].busiest_slots)) as f64 / slots as f64
        };
        assert_eq!(busiest_over_mean(&mut driver), 8.0 / 3.0);
        run_into_copies(&mut driver, &expected, 1, "the skewed model");
        assert!(score(&mut driver) == expected);
        let ratio = busiest_over_mean(&mut driver);
        assert!(ratio <= 1.2, "{ratio} with {spread:?}");
    }
}

fn prompt(tokens: impl Iterator<Item = u32>, has_output: bool) -> Step {
    let output = OutputSpec { row: 1, hidden: true, ..OutputSpec::default() };
    let chunk = Chunk {
        tokens: tokens.collect(),
        tables: vec![[PageId(0)][..].into()],
        outputs: Vec::from_iter(has_output.then_some(output)),
        ..Chunk::default()
    };
    Step { chunks: vec![chunk], ..Step::default() }
}

fn assert_ranks_run_their_own_steps(options: &EngineOptions, ranks: usize) {
    let (model, limit) = (dictated(), Some(8));
    let options = EngineOptions { max_running: limit, max_prefill_tokens: limit, ..options.clone() };
    let mut alone = Driver::load(model.path(), &options).unwrap();
    let mut driver = group(model.path(), &options, ranks, 1, Spread::Sequences { spares: 0 }).unwrap();
    // Full steps on all ranks are more than the busiest can take in one round.
    let full = |first: u32| {
        let mut step = prompt(first..first + 16, true);
        step.chunks[0].outputs = (0..16).map(|row| OutputSpec { row, hidden: true, ..OutputSpec::default() }).collect();
        step
    };
    // The last three are idle, leave before the last layer's experts, and are refused.
    let kinds =
        [full(0), full(20), full(40), prompt(3..9, true), Step::default(), prompt(3..9, false), prompt(90..99, true)];
    let text = |answer: Result<Vec<Vec<RowOutput>>>| answer.map_err(|error| error.to_string());
    let expected = kinds.each_ref().map(|step| text(alone.step(step)));
    assert!(expected.iter().map(|it| it.is_ok()).eq([true, true, true, true, true, true, false]));
    for first in 0..kinds.len() {
        let chosen = || (first..first + ranks).map(|kind| kind % kinds.len());
        let answers = driver.step_each(&Vec::from_iter(chosen().map(|kind| kinds[kind].clone())));
        assert!(answers.into_iter().map(text).eq(chosen().map(|kind| expected[kind].clone())), "from step {first}");
    }
}

#[test]
fn ranks_run_steps_of_their_own_while_others_are_idle_leave_early_or_refuse_theirs() {
    assert_ranks_run_their_own_steps(&options(), 3);
}

#[test]
fn copies_follow_an_update_and_come_back_after_a_release() {
    // The ranks share their weights, whose memory is then read-only.
    let (folder, options) = (Fixture::named("gpt_oss").folder, EngineOptions { share_weights: true, ..options() });
    let next = successor(&folder);
    let [before, after] = [&*folder, next.path()].map(|it| score(&mut Driver::load(it, &crate::options()).unwrap()));
    let mut driver = group(&folder, &options, 2, 1, Spread::Experts { spares: 1 }).unwrap();
    run_into_copies(&mut driver, &before, 1, "the first weights");
    update(&mut driver, next.path()).unwrap();
    drop(next);
    run_into_copies(&mut driver, &after, 1, "the next weights");
    let weights = MemoryParts { weights: true, kv: false };
    driver.on_each(|engine| engine.release_memory(weights).and_then(|()| engine.resume_memory(weights))).unwrap();
    assert!(work(&mut driver).iter().all(|rank| rank.copies == 0));
    run_into_copies(&mut driver, &after, 1, "the resumed weights");
}

#[test]
fn a_group_trades_over_its_own_links_and_reports_each_rank_s_load() {
    let folder = Fixture::named("qwen3_moe").folder;
    let mut driver = lead(&folder, GroupShape { ranks: 2, stages: 2, spread: Spread::Experts { spares: 1 } });
    assert!(behaviour(&mut driver) == fresh(&folder, &options()));
    let expected = score(&mut Driver::load(&folder, &options()).unwrap());
    // The figures come with heartbeats, so this may take many steps.
    while work(&mut driver).iter().filter(|rank| rank.slots > 0 && rank.copies_loaded > 0).count() < 4 {
        assert!(score(&mut driver) == expected);
        assert!(work(&mut driver).iter().all(|rank| rank.slots < 10_000_000), "no copies were reported");
    }
    assert!(score(&mut driver) == expected);
}

#[test]
fn shapes_that_cannot_work_are_refused_by_their_flags() {
    let load = |name, ranks, spread| group(&Fixture::named(name).folder, &options(), ranks, 1, spread);
    assert_refused(load("llama3", 2, Spread::Experts { spares: 0 }), "no experts, which --expert-parallel");
    assert_refused(load("qwen3_moe", 5, Spread::Sequences { spares: 0 }), "--tp 5 is more than the model's 4 experts");
    assert_refused(load("qwen3_moe", 2, Spread::Experts { spares: 3 }), "--spare-experts 3 is more than the 2");
}

#[test]
fn cuda_copies_have_the_bits_of_one_gpu() {
    let (options, model) = (crate::cuda::options(), dictated());
    let expected = score(&mut Driver::load(model.path(), &options).unwrap());
    let mut driver = group(model.path(), &options, 2, 1, Spread::Sequences { spares: 1 }).unwrap();
    run_into_copies(&mut driver, &expected, 1, "the skewed model");
}

#[test]
fn cuda_ranks_run_steps_of_their_own() {
    assert_ranks_run_their_own_steps(&crate::cuda::options(), 2);
}

#[test]
fn cuda_ranks_trade_shared_rows_and_go_through_the_host_if_they_share_a_gpu() {
    let (options, model, step) = (crate::cuda::options(), dictated(), prompt(3..9, true));
    let gpus = baton_cuda::probe().unwrap().gpus.len();
    let expected = Driver::load(model.path(), &options).unwrap().step(&step).unwrap();
    for (ranks, spread) in [2, (gpus + 1).min(8)].into_iter().zip(both_spreads(0)) {
        let mut driver = group(model.path(), &options, ranks, 1, spread).unwrap();
        assert!(driver.step(&step).unwrap() == expected, "{spread:?}");
    }
}
