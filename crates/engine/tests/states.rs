//! Tests recurrent states: saving them within a chunk, and going on from a save.

use baton_engine::{Checkpoint, EngineOptions, Isa};
use baton_fixtures::generated::GeneratedLlama;
use baton_fixtures::{Driver, Fixture, Sequence};
use baton_kv::PageId;
use baton_protocol::{Chunk, OutputSpec, RowOutput, StateSave, StateWork, Step};
use serde_json::json;
use tempfile::TempDir;

use crate::{Altered, assert_refused, options, outputs};

/// Runs parts of one sequence, whose KV is always in the first pages.
struct StateRig {
    driver: Driver,
    tokens: Vec<u32>,
}

impl StateRig {
    fn new(driver: Driver) -> Self {
        Self { driver, tokens: (0..48).map(|index| index * index % 89).collect() }
    }

    /// Returns the pages of a numbered state.
    fn state(&self, number: u32) -> Vec<PageId> {
        (0..self.driver.info().groups.state_pages() as u32).map(|page| PageId(250 - 8 * page - number)).collect()
    }

    /// `saves` has counts of tokens, each with the number of the state that it goes to.
    fn chunk(&self, [start, end]: [usize; 2], from: Option<u32>, saves: &[(usize, u32)]) -> Chunk {
        let saves = saves.iter().map(|&(tokens, to)| StateSave { tokens, pages: self.state(to) }).collect();
        Chunk {
            tokens: self.tokens[start..end].to_vec(),
            start,
            tables: vec![(0..3).map(PageId).collect()],
            state: StateWork { from: from.map_or(Vec::new(), |from| self.state(from)), saves },
            outputs: (0..end - start).map(|row| OutputSpec { row, hidden: true, ..OutputSpec::default() }).collect(),
            ..Chunk::default()
        }
    }

    fn step(&mut self, chunks: Vec<Chunk>) -> baton_engine::Result<Vec<Vec<RowOutput>>> {
        self.driver.step(&Step { chunks, ..Step::default() })
    }

    fn run(&mut self, positions: [usize; 2], from: Option<u32>, saves: &[(usize, u32)]) -> Vec<RowOutput> {
        self.step(vec![self.chunk(positions, from, saves)]).unwrap().remove(0)
    }
}

pub fn assert_saves_resume(options: &EngineOptions, groups: &[(usize, usize)]) {
    for fixture in
        ["lfm2", "lfm2_long_bias", "qwen3_next", "granite4", "nemotron_h", "qwen4_exp", "glm5_next"].map(Fixture::named)
    {
        for &(ranks, stages) in groups {
            let case = format!("{} at tp {ranks}, pp {stages}", fixture.name);
            let mut rig = StateRig::new(Driver::group(&fixture.folder, options, ranks, stages).unwrap());
            let saves = [(1, 0), (2, 1), (16, 2), (33, 3)];
            let expected = rig.run([0, 36], None, &saves);
            for (position, state) in saves {
                assert!(rig.run([position, 36], Some(state), &[]) == expected[position..], "{case}, from {position}");
            }
            assert!(rig.run([16, 20], Some(3), &[]) != expected[16..20], "{case}: a wrong state goes unnoticed");

            // The save in place comes first, and the later ones still hold some of the state that it replaces.
            assert!(rig.run([16, 30], Some(2), &[(1, 2), (2, 4), (14, 5)]) == expected[16..30], "{case}");
            for (position, state) in [(17, 2), (18, 4), (30, 5)] {
                assert!(rig.run([position, 36], Some(state), &[]) == expected[position..], "{case}, from {position}");
            }

            // A chunk that gives no output stops early in the last layer, but not before that layer's state is saved.
            rig.step(vec![Chunk { outputs: Vec::new(), ..rig.chunk([0, 32], None, &[(32, 6)]) }]).unwrap();
            let other_choice = Chunk {
                sequence: (0, 1),
                tables: vec![[0, 1, 3].map(PageId).into_iter().collect()],
                ..rig.chunk([32, 36], Some(6), &[(4, 1)])
            };
            let choices = rig.step(vec![rig.chunk([32, 36], Some(6), &[(4, 0)]), other_choice]).unwrap();
            assert!(choices == [&expected[32..]; 2], "{case}: two sequences from one state");
        }
    }
}

#[test]
fn a_sequence_goes_on_from_any_save_with_the_same_bits() {
    assert_saves_resume(&options(), &[(1, 1), (2, 2), (3, 1)]);
}

#[test]
fn a_bad_state_is_refused_and_the_engine_goes_on() {
    let mut rig = StateRig::new(Driver::load(&Fixture::named("lfm2").folder, &options()).unwrap());
    let expected = rig.run([0, 20], None, &[(16, 0)]);
    let elsewhere = |chunk| Chunk { tables: vec![(4..7).map(PageId).collect()], ..chunk };
    let refusals = [
        (vec![rig.chunk([16, 20], None, &[])], "state"),
        (vec![rig.chunk([16, 20], Some(0), &[(5, 1)])], "state"),
        (vec![rig.chunk([16, 20], Some(0), &[(0, 1)])], "state"),
        (vec![rig.chunk([16, 20], Some(0), &[(1, 1), (2, 1)])], "two states to the same page"),
        (
            vec![rig.chunk([16, 20], Some(0), &[]), elsewhere(rig.chunk([16, 20], Some(0), &[(4, 0)]))],
            "another state starts from",
        ),
    ];
    for (chunks, naming) in refusals {
        assert_refused(rig.step(chunks), naming);
        assert!(rig.run([16, 20], Some(0), &[]) == expected[16..]);
    }
}

#[test]
fn ranks_that_share_a_head_or_cut_it_unevenly_give_the_same_bits() {
    let folder = TempDir::new().unwrap();
    GeneratedLlama { heads: 9, kv_heads: 3, hidden: 60, ..GeneratedLlama::recurrent(1) }.write(folder.path()).unwrap();
    let tokens = (0..40).map(|index| index * index % 259).collect();
    let sequences = [Sequence { tokens, prompt_length: 37, ..Sequence::default() }];
    for isa in Isa::available() {
        let options = EngineOptions { isa: Some(isa), ..options() };
        let expected = Driver::load(folder.path(), &options).unwrap().score(&sequences, 64).unwrap();
        for ranks in [2, 4, 7, 9] {
            let mut group = Driver::group(folder.path(), &options, ranks, ranks % 2 + 1).unwrap();
            assert!(group.score(&sequences, 20).unwrap() == expected, "{isa}, tp {ranks}");
        }
    }
    assert_refused(Driver::group(folder.path(), &options(), 1, 3), "--pp 3 is more than the model's 2 periods");
}

#[test]
fn the_published_spellings_of_lfm2_give_the_same_bits() {
    let expected = outputs(&Fixture::named("lfm2"), &options()).unwrap();
    let spellings = [
        // Where both spellings are present, transformers takes the older.
        json!({"block_ff_dim": 64, "intermediate_size": 48, "tie_embedding": true, "tie_word_embeddings": false}),
        json!({"block_auto_adjust_ff_dim": false, "intermediate_size": 48}),
        json!({"block_ffn_dim_multiplier": null, "intermediate_size": 73}),
        json!({"block_ffn_dim_multiplier": 0.5, "intermediate_size": 100, "block_use_swiglu": true}),
    ];
    for spelling in spellings {
        let altered = Altered::fixture("lfm2").set("config.json", spelling.clone());
        assert!(outputs(&Fixture::at(altered.path()), &options()).unwrap() == expected, "{spelling}");
    }
}

#[test]
fn an_lfm2_that_would_run_wrongly_is_refused() {
    let refusals = [
        (json!({"conv_L_cache": 1}), "conv_L_cache = 1"),
        (json!({"conv_L_cache": 4}), "conv.conv.weight"),
        (json!({"conv_bias": true}), "in_proj.bias"),
        (json!({"use_pos_enc": false}), "use_pos_enc"),
        (json!({"layer_types": ["conv", "full_attention"]}), "an entry for each layer"),
        (json!({"layer_types": vec!["sliding_attention"; 8]}), "layer_types"),
        (json!({"layer_types": vec!["conv"; 8]}), "no attention layer"),
    ];
    for (change, naming) in refusals {
        assert_refused(Altered::fixture("lfm2").set("config.json", change).load(), naming);
    }
    let llama = Altered::fixture("llama3").set("config.json", json!({"layer_types": ["conv", "full_attention"]}));
    assert_refused(Checkpoint::open(llama.path()), "layer_types");
}

#[test]
fn an_adapter_of_the_convolution_itself_is_refused() {
    let fixture = Fixture::named("lfm2");
    let adapter = Altered::of(&fixture.folder.join("adapters/everything"));
    let adapter = adapter.tensors("adapter_model.safetensors", |tensors| {
        let renamed = |(name, tensor): (String, _)| (name.replace("conv.out_proj", "conv.conv"), tensor);
        *tensors = std::mem::take(tensors).into_iter().map(renamed).collect();
    });
    assert_refused(Driver::load(&fixture.folder, &options()).unwrap().load_adapter(adapter.path()), "conv.conv.lora_A");
}
