//! Compares pictures' tokens with transformers' processors, and runs a real vision model.

use std::fs;
use std::path::{Path, PathBuf};

use baton_engine::{Checkpoint, EngineOptions, KvCapacity};
use baton_fixtures::{Driver, Fixture, Outcome};
use baton_kv::PageId;
use baton_media::{CONFIG_FILES, Processor};
use baton_protocol::{Chunk, ImageRows, Step, TileSlice};
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::{Altered, assert_refused, options, outputs, verdict};

fn assert_expands_as_transformers_does(model: &Path, fixture: &Fixture) {
    let files = CONFIG_FILES.map(|name| (name, fs::read(model.join(name)).ok()));
    let processor = Processor::from_files(|name| files.iter().find(|file| file.0 == name)?.1.as_deref());
    let (processor, tokenizer) =
        (processor.unwrap().unwrap(), Tokenizer::from_file(model.join("tokenizer.json")).unwrap());
    let encode = |text: &str| tokenizer.encode(text, false).unwrap().get_ids().to_vec();
    for case in &fixture.cases {
        let image = case.image.as_ref().unwrap();
        let file = fs::read(fixture.folder.join(&image.file)).unwrap();
        let expanded = processor.expand(&encode(&image.text), &[file], encode).unwrap();
        assert_eq!(expanded.tokens, case.tokens[..case.prompt_length]);
        assert_eq!(expanded.spans.first(), Some(&(image.start..image.end)));
    }
}

#[test]
fn placeholders_expand_as_in_transformers() {
    for fixture in ["llava", "llava_next", "idefics3", "qwen2_5_vl", "qwen3_vl_moe"].map(Fixture::named) {
        assert_expands_as_transformers_does(&fixture.folder, &fixture);
    }
}

#[test]
fn llava_loads_as_it_is_published() {
    let newer: Value =
        serde_json::from_slice(&fs::read(Fixture::named("llava").folder.join("processor_config.json")).unwrap())
            .unwrap();
    let older = Altered::fixture("llava")
        .set("preprocessor_config.json", newer["image_processor"].clone())
        .set("processor_config.json", json!({"image_processor": null}))
        .tensors("model.safetensors", |all| {
            let nest =
                |(name, tensor): (String, _)| (name.replace("vision_tower.", "vision_tower.vision_model."), tensor);
            *all = std::mem::take(all).into_iter().map(nest).collect();
        });
    verdict(&Fixture::at(older.path()), &options()).unwrap();
}

#[test]
fn the_size_of_the_encoders_slices_changes_no_bit() {
    for fixture in ["llava", "llava_next", "qwen3_asr", "idefics3", "qwen2_5_vl", "qwen3_vl_moe"].map(Fixture::named) {
        let expected = outputs(&fixture, &options()).unwrap();
        for tokens in [1, 27] {
            let found = outputs(&fixture, &EngineOptions { max_prefill_tokens: Some(tokens), ..options() }).unwrap();
            assert!(found == expected, "{} by {tokens}", fixture.name);
        }
    }
}

#[test]
fn a_slice_makes_no_more_tokens_than_a_step_takes_and_a_bad_tile_fails_alone() {
    let checkpoint = Checkpoint::open(&Fixture::named("qwen2_5_vl").folder).unwrap();
    let options = EngineOptions { max_prefill_tokens: Some(16), ..options() };
    let mut engine = baton_engine::load(&checkpoint, &options).unwrap();
    let tile =
        |width: usize, height: usize| TileSlice::First { width, frames: 1, rgb: vec![9; 3 * width * height].into() };
    for (width, height) in [(0, 8), (8, 0), (12, 8), (8, 12), (800, 800)] {
        assert_refused(engine.encode(tile(width, height)), "do not fit the encoder");
    }
    for lane in [0, 3] {
        assert_refused(engine.encode(TileSlice::Next { lane }), "no tile");
    }

    // The tile has 10 tokens, of 4 patches each.
    let mut made = vec![engine.encode(tile(40, 16)).unwrap()];
    while !made[made.len() - 1].as_ref().is_some_and(|rows| rows.is_last) {
        made.push(engine.encode(TileSlice::Next { lane: 1 }).unwrap());
    }
    let tokens: Vec<_> = made.iter().flatten().map(|rows| rows.values.len() / engine.info().hidden_size).collect();
    assert_eq!((made.len(), tokens), (3 * (1 + 2 * 2 + 1), vec![4, 4, 2]));
}

#[test]
fn tiles_that_are_under_way_together_have_the_bits_that_each_has_alone() {
    let checkpoint = Checkpoint::open(&Fixture::named("qwen3_vl_moe").folder).unwrap();
    let mut engine = baton_engine::load(&checkpoint, &options()).unwrap();
    // Each tile fills its lane.
    let tiles = checkpoint.image_processor().unwrap().lanes().into_iter().map(|tokens| TileSlice::First {
        frames: 1,
        width: 8 * tokens,
        rgb: (0..3 * 64 * tokens).map(|index| (index * index / tokens) as u8).collect(),
    });
    // After the first come two slices for each of two layers, and three that project.
    let slices = |(lane, first)| [vec![first], vec![TileSlice::Next { lane }; 7]].concat();
    let lanes: Vec<_> = tiles.enumerate().map(slices).collect();
    let alone: Vec<_> = lanes.concat().into_iter().map(|slice| engine.encode(slice).unwrap()).collect();
    assert_eq!(alone.iter().flatten().filter(|rows| rows.is_last).count(), 3);
    for number in 0..8 {
        for (lane, slices) in lanes.iter().enumerate() {
            assert!(engine.encode(slices[number].clone()).unwrap() == alone[8 * lane + number], "lane {lane}");
        }
    }
}

#[test]
fn embeddings_that_do_not_fit_fail_their_step_and_not_the_engine() {
    let fixture = Fixture::named("llava");
    let mut driver = Driver::load(&fixture.folder, &options()).unwrap();
    let images = vec![ImageRows { row: 1, values: vec![0.0; 2 * driver.info().hidden_size], added: Vec::new() }];
    let chunk = Chunk { tokens: vec![1, 2], tables: vec![[PageId(0)][..].into()], images, ..Chunk::default() };
    let result = driver.step(&Step { chunks: vec![chunk], ..Step::default() });
    assert!(!result.as_ref().unwrap_err().is_fatal());
    assert_refused(result, "do not fit");
    fixture.judge(&Outcome::of(&fixture, &fixture.run(&mut driver, 512).unwrap())).unwrap();
}

/// `BATON_TEST_PICTURES` may name a folder that `smolvlm.py` wrote for other pictures.
#[test]
fn smolvlm_answers_as_transformers_does() {
    let folder = std::env::var_os("BATON_TEST_PICTURES").map_or(baton_fixtures::path("smolvlm"), PathBuf::from);
    let recorded: Value = serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap();
    let model = baton_fixtures::downloaded("HuggingFaceTB/SmolVLM-256M-Instruct", "BATON_TEST_VISION_MODEL");
    let size = json!({"size": {"longest_edge": recorded["longest_edge"]}});
    let (model, fixture) = (Altered::of(&model).set("preprocessor_config.json", size), Fixture::at(&folder));
    assert_expands_as_transformers_does(model.path(), &fixture);

    let options = EngineOptions { kv: KvCapacity::Tokens(2048 * fixture.cases.len()), ..options() };
    let outputs = fixture.run(&mut Driver::load(model.path(), &options).unwrap(), 100).unwrap();
    println!("{}", fixture.judge(&Outcome::of(&fixture, &outputs)).unwrap());
    let scores: Vec<_> = outputs.iter().flatten().filter_map(|output| output.logprobs.as_ref()).collect();
    println!("{} of {} greedy tokens agree", scores.iter().filter(|score| score.rank == 1).count(), scores.len());
    assert!(scores.iter().all(|score| score.top[0].1 - score.logprob <= 0.15));
}
