//! Tests decode steps that a GPU replays as graphs, and what such a step moves between host and device.

use baton_cuda_stand_in::Counters;
use baton_engine::{EngineOptions, KvCapacity, SelfTest};
use baton_fixtures::generated::GeneratedLlama;
use baton_fixtures::{Driver, Fixture, Sequence};
use baton_kv::{BlockTable, PageId};
use baton_protocol::{Chunk, Step};
use tempfile::TempDir;

use crate::cuda::options;
use crate::following::{chunk, generate};

/// Returns what `work` adds to one of the stand-in's counters. On a GPU it only does the work.
pub fn count<const N: usize>(of: impl Fn(Counters) -> [u64; N], work: impl FnOnce()) -> Option<[u64; N]> {
    let read = || baton_cuda_stand_in::load().map(|stand_in| of(stand_in.counters()));
    let before = read();
    work();
    before.zip(read()).map(|(before, after)| std::array::from_fn(|index| after[index] - before[index]))
}

#[test]
fn replayed_steps_have_the_bits_of_eager_ones_on_one_rank_and_on_two() {
    // These have cuBLASLt's products, a window, and experts with MLA.
    for (name, self_test) in
        [("llama3", SelfTest::InProcess), ("gemma2", SelfTest::Skip), ("deepseek_v3_fp8", SelfTest::Skip)]
    {
        let (folder, options) = (Fixture::named(name).folder, EngineOptions { self_test, ..options() });
        let graphs = |counters: Counters| [counters.captures, counters.graph_launches];
        let mut eager = Driver::load(&folder, &EngineOptions { cuda_graphs: false, ..options.clone() }).unwrap();
        let mut generated = Default::default();
        assert!(count(graphs, || generated = generate(&mut eager, 5)).is_none_or(|counts| counts == [0, 0]));
        let (expected, steps) = generated;

        let mut driver = Driver::load(&folder, &options).unwrap();
        let counts = count(graphs, || assert!(generate(&mut driver, 5).0 == expected, "{name}"));
        assert!(counts.is_none_or(|counts| counts == [1, 4]), "{name}: {counts:?} captures and replays");
        assert!(driver.overlap(&steps).unwrap() == expected, "{name}, with steps in flight");
        if baton_cuda::probe().unwrap().gpus.len() >= 2 {
            let found = Driver::group(&folder, &options, 2, 1).unwrap().overlap(&steps).unwrap();
            assert!(found == expected, "{name} at tp 2");
        }
    }
}

#[test]
fn a_replayed_step_finds_each_recurrent_state_and_chooses_keys_anew() {
    let options = options();
    let sequence =
        |first: u32| Sequence { tokens: (first..first + 26).collect(), prompt_length: 20, ..Default::default() };
    let sequences = [0, 30, 60].map(sequence);
    let eager = EngineOptions { cuda_graphs: false, ..options.clone() };
    for Fixture { folder, .. } in ["lfm2", "qwen3_next", "minimax_m3", "qwen4_exp", "deepseek_v4"].map(Fixture::named) {
        let expected = Driver::load(&folder, &eager).unwrap().score(&sequences, 20).unwrap();
        let mut driver = Driver::load(&folder, &options).unwrap();
        let counts =
            count(|it| [it.captures, it.graph_launches], || assert!(driver.score(&sequences, 20).unwrap() == expected));
        assert!(
            counts.is_none_or(|[captures, replays]| captures <= 2 && replays >= 3),
            "{counts:?} captures and replays"
        );
    }
}

#[test]
fn stand_in_steps_go_on_eagerly_if_the_driver_refuses_a_graph() {
    let (options, stand_in) = (options(), baton_cuda_stand_in::load().expect("this needs the stand-in"));
    let run = || generate(&mut Driver::load(&Fixture::named("llama3").folder, &options).unwrap(), 4).0;
    let expected = run();
    stand_in.refuse_graphs(true);
    assert_eq!(count(|it| [it.captures, it.graph_launches], || assert!(run() == expected)), Some([1, 0]));
}

#[test]
fn stand_in_a_decode_step_moves_no_kv_to_the_host_and_no_table_to_the_gpu() {
    let folder = TempDir::new().unwrap();
    GeneratedLlama::tiny(1).write(folder.path()).unwrap();
    let options = EngineOptions { kv: KvCapacity::Tokens(1 << 16), ..options() };
    let mut driver = Driver::load(folder.path(), &options).unwrap();
    let info = driver.info().clone();
    let mut moved = |stream: u32, table_pages: u32| {
        let mut decode = |start: usize, pages: u32| {
            let tables = vec![BlockTable::from_iter((0..pages).map(PageId))];
            let step =
                Step { chunks: vec![Chunk { tables, ..chunk(&info, stream, start, vec![1]) }], ..Step::default() };
            let counts = |it: Counters| [it.bytes_to_host, it.bytes_to_device, it.graph_launches];
            count(counts, || drop(driver.step(&step).unwrap())).expect("this needs the stand-in")
        };
        decode(0, table_pages);
        [decode(1, table_pages), decode(2, table_pages + 1)]
    };
    let (short, long) = (moved(0, 2), moved(1, 4000));
    let [[to_host, to_device, replays], grown] = long;
    // A result is four words, and a new entry of a table is two.
    assert_eq!((to_host, replays, grown), (16, 1, [16, to_device + 8, 1]));
    assert!(short == long && to_device < 1024, "{short:?} and {long:?}");
}
