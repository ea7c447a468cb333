//! Tests the engine's contract with its worker.

use std::sync::atomic::Ordering;

use baton_engine::{Checkpoint, EngineOptions};
use baton_fixtures::generated::GeneratedLlama;
use baton_fixtures::{Driver, Fixture};
use baton_kv::PageId;
use baton_protocol::{AdapterId, Chunk, LogprobsWanted, OutputSpec, Pick, Step};
use tempfile::TempDir;

use crate::{assert_refused, options};

fn tiny() -> (TempDir, Driver) {
    let folder = TempDir::new().unwrap();
    GeneratedLlama::tiny(1).write(folder.path()).unwrap();
    let driver = Driver::load(folder.path(), &options()).unwrap();
    (folder, driver)
}

fn score(row: usize, token: u32) -> OutputSpec {
    OutputSpec { row, pick: Pick::Given(token), logprobs: Some(LogprobsWanted::default()), ..OutputSpec::default() }
}

fn step(tokens: &[u32], start: usize, pages: &[u32], outputs: Vec<OutputSpec>) -> Step {
    let tables = vec![pages.iter().copied().map(PageId).collect()];
    Step {
        chunks: vec![Chunk { tokens: tokens.to_vec(), start, tables, outputs, ..Chunk::default() }],
        ..Step::default()
    }
}

#[test]
fn readings_come_back_in_the_order_asked() {
    let (_folder, mut driver) = tiny();
    let (tokens, pages): (Vec<u32>, Vec<u32>) = ((0..200).collect(), (0..13).collect());
    let reads: Vec<_> = (0..400).map(|index| score(index * 77 % 200, index as u32 % 259)).collect();
    let together = driver.step(&step(&tokens, 0, &pages, reads.clone())).unwrap().remove(0);
    assert_eq!(together.len(), reads.len());
    for (read, output) in reads.into_iter().zip(together).step_by(37) {
        assert_eq!(driver.step(&step(&tokens, 0, &pages, vec![read])).unwrap(), [[output]]);
    }
}

#[test]
fn progress_shows_within_the_layers_of_a_long_step() {
    let folder = TempDir::new().unwrap();
    GeneratedLlama::tiny(1).write(folder.path()).unwrap();
    let options = EngineOptions { threads: 1, max_prefill_tokens: Some(2048), ..options() };
    let mut engine = baton_engine::load(&Checkpoint::open(folder.path()).unwrap(), &options).unwrap();
    let [short, long, longer] = [1, 1024, 2048].map(|tokens| {
        let before = engine.progress().load(Ordering::Relaxed);
        engine.submit(step(&vec![1; tokens], 0, &Vec::from_iter(0..128), Vec::new())).unwrap();
        engine.complete().unwrap();
        engine.progress().load(Ordering::Relaxed) - before
    });
    // Only attention counts more for the longer one, so the rest of the first gain is the matmuls'.
    let attention = longer - long;
    assert!(attention >= 10 && long - short >= attention + 10, "{short}, {long}, {longer}");
}

#[test]
fn a_copied_page_continues_the_sequence() {
    let (_folder, mut driver) = tiny();
    let expected = driver.step(&step(&[1, 2, 3, 4], 0, &[0], vec![score(3, 5)])).unwrap();
    assert!(driver.step(&Step { copies: vec![(PageId(0), PageId(7))], ..Step::default() }).unwrap().is_empty());
    assert_eq!(driver.step(&step(&[4], 3, &[7], vec![score(0, 5)])).unwrap(), expected);
    assert_ne!(driver.step(&step(&[4], 3, &[8], vec![score(0, 5)])).unwrap(), expected);
}

#[test]
fn a_bad_step_is_refused_and_the_engine_goes_on() {
    let (_folder, mut driver) = tiny();
    let good = step(&[1, 2], 0, &[0], vec![score(1, 3)]);
    let expected = driver.step(&good).unwrap();
    let mut adapted = good.clone();
    adapted.chunks[0].adapter = Some(AdapterId(4));
    let refusals = [
        (step(&[259], 0, &[0], vec![]), "token id 259"),
        (step(&[1], 0, &[0], vec![score(0, 300)]), "token id 300"),
        (step(&[1], 0, &[0], vec![score(1, 1)]), "row 1"),
        (step(&[1], 16, &[0], vec![]), "more pages"),
        (step(&[1], usize::MAX, &[0], vec![]), "limit of 8192"),
        (step(&[1], 0, &[256], vec![]), "page 256"),
        (step(&[], 0, &[0], vec![]), "no tokens"),
        (step(&[1; 641], 0, &[0; 41], vec![]), "limit of 640"),
        (adapted, "adapter 4"),
    ];
    for (bad, naming) in refusals {
        let result = driver.step(&bad);
        assert!(!result.as_ref().unwrap_err().is_fatal());
        assert_refused(result, naming);
        assert_eq!(driver.step(&good).unwrap(), expected);
    }
}

#[test]
fn unloading_an_adapter_leaves_the_others_alone() {
    let fixture = Fixture::named("llama3");
    let mut driver = Driver::load(&fixture.folder, &options()).unwrap();
    let sequences = fixture.sequences(&mut driver).unwrap();
    let expected = driver.score(&sequences, 64).unwrap();
    driver.unload_adapter(sequences[2].adapter.unwrap());
    assert_refused(driver.score(&sequences, 64), "is not loaded");
    assert_eq!(driver.score(&sequences[3..], 64).unwrap(), expected[3..]);
    assert_eq!(fixture.run(&mut driver, 64).unwrap(), expected);
}

#[test]
fn the_generated_tokenizer_spells_any_text_in_bytes() {
    let tokenizer = tokenizers::Tokenizer::from_file(tiny().0.path().join("tokenizer.json")).unwrap();
    let ids = tokenizer.encode("a é\n<|im_end|>", false).unwrap().get_ids().to_vec();
    assert_eq!(ids, [97, 32, 0xc3, 0xa9, 10, baton_fixtures::generated::EOS_ID]);
    assert_eq!(tokenizer.decode(&ids, true).unwrap(), "a é\n");
}
