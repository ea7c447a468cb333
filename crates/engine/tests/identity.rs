//! A token depends only on its prefix: not on chunks, batch mates, threads, ranks or stages.

use baton_engine::{Checkpoint, EngineOptions, Isa, Quantize, Shard, hold_weights};
use baton_fixtures::generated::GeneratedLlama;
use baton_fixtures::{Driver, Fixture, Sequence};
use baton_kv::KvType;
use baton_protocol::RowOutput;
use tempfile::TempDir;

use crate::{assert_refused, options, outputs, smollm};

fn one_at_a_time(driver: &mut Driver, sequences: &[Sequence], chunk_tokens: usize) -> Vec<Vec<RowOutput>> {
    sequences.chunks(1).flat_map(|alone| driver.score(alone, chunk_tokens).unwrap()).collect()
}

fn sequence(length: usize, vocab: u32) -> Sequence {
    let tokens = (0..length as u32).map(|index| (index * index * 31 + length as u32) % vocab).collect();
    Sequence { tokens, prompt_length: length - 3, ..Sequence::default() }
}

#[test]
fn chunks_batch_mates_and_threads_change_no_bit_in_any_family() {
    for fixture in Fixture::all() {
        let mut driver = Driver::load(&fixture.folder, &options()).unwrap();
        let sequences = fixture.sequences(&mut driver).unwrap();
        let expected = one_at_a_time(&mut driver, &sequences, 512);
        for chunk_tokens in [1, 7, 33] {
            assert!(driver.score(&sequences, chunk_tokens).unwrap() == expected, "{} by {chunk_tokens}", fixture.name);
        }
        let threaded = outputs(&fixture, &EngineOptions { threads: 3, ..options() }).unwrap();
        assert!(threaded == expected, "{} on three threads", fixture.name);
    }
}

#[test]
fn weights_that_another_engine_packed_change_no_bit_and_no_fingerprint() {
    let sharing = EngineOptions { share_weights: true, ..options() };
    for fixture in Fixture::all() {
        let packer = Driver::load(&fixture.folder, &sharing).unwrap();
        let checkpoint = Checkpoint::open(&fixture.folder).unwrap();
        assert!(hold_weights(&checkpoint, Shard::WHOLE, None, None).unwrap().is_some(), "{}", fixture.name);
        assert_eq!(packer.info().weights, checkpoint.fingerprint());
        assert_eq!(Driver::load(&fixture.folder, &sharing).unwrap().info().weights, checkpoint.fingerprint());
        assert!(outputs(&fixture, &sharing).unwrap() == outputs(&fixture, &options()).unwrap(), "{}", fixture.name);
    }
}

#[test]
fn rows_that_are_not_read_change_no_bit() {
    for fixture in ["llama3", "cohere", "deepseek_v3", "lfm2", "granite4_moe", "nemotron_h", "qwen4_exp", "glm5_next"]
        .map(Fixture::named)
    {
        let mut driver = Driver::group(&fixture.folder, &options(), 2, 1).unwrap();
        let mut sequences = fixture.sequences(&mut driver).unwrap();
        let mut expected = driver.score(&sequences, 20).unwrap();
        for (sequence, outputs) in sequences.iter_mut().zip(&mut expected) {
            sequence.first_output = sequence.prompt_length - 2;
            outputs.drain(..sequence.first_output);
        }
        assert!(driver.score(&sequences, 20).unwrap() == expected, "{}", fixture.name);
    }
}

#[test]
fn a_real_model_gives_the_same_bits_however_it_is_run() {
    let sequences = [sequence(45, 49_152), sequence(18, 49_152)];
    for quantize in [None, Some(Quantize::Int8)] {
        let options = EngineOptions { quantize, ..options() };
        let expected = one_at_a_time(&mut Driver::load(&smollm(), &options).unwrap(), &sequences, 512);
        let mut threaded = Driver::load(&smollm(), &EngineOptions { threads: 2, ..options.clone() }).unwrap();
        assert!(threaded.score(&sequences, 13).unwrap() == expected, "{quantize:?}");
        let mut group = Driver::group(&smollm(), &options, 2, 2).unwrap();
        assert!(group.score(&sequences, 32).unwrap() == expected, "{quantize:?} in a group");
    }
}

#[test]
fn ranks_and_stages_change_no_bit_in_any_family() {
    for fixture in Fixture::all() {
        let expected = outputs(&fixture, &options()).unwrap();
        let has_tower = fixture.cases[0].image.is_some();
        for (ranks, stages) in [(2, 1), (3, 1), (4, 2), (1, 2)].into_iter().filter(|group| !has_tower || group.0 <= 2) {
            let mut group = Driver::group(&fixture.folder, &options(), ranks, stages).unwrap();
            assert!(fixture.run(&mut group, 40).unwrap() == expected, "{} at tp {ranks}, pp {stages}", fixture.name);
        }
    }
}

fn ragged_model() -> TempDir {
    let folder = TempDir::new().unwrap();
    let shape =
        GeneratedLlama { heads: 9, kv_heads: 3, hidden: 96, intermediate: 160, layers: 3, ..GeneratedLlama::tiny(1) };
    shape.write(folder.path()).unwrap();
    folder
}

#[test]
fn every_rank_count_gives_the_same_bits_on_every_instruction_set() {
    let (folder, sequences) = (ragged_model(), [sequence(70, 259), sequence(17, 259)]);
    for isa in Isa::available() {
        for quantize in [None, Some(Quantize::Int8)] {
            let options = EngineOptions { isa: Some(isa), quantize, ..options() };
            let expected = one_at_a_time(&mut Driver::load(folder.path(), &options).unwrap(), &sequences, 512);
            for ranks in 1..=9 {
                let mut group = Driver::group(folder.path(), &options, ranks, ranks % 3 + 1).unwrap();
                assert!(group.score(&sequences, 37).unwrap() == expected, "{isa}, {quantize:?}, tp {ranks}");
            }
        }
    }
}

#[test]
fn slices_cover_every_head_once_and_hold_the_keys_that_they_read() {
    let folder = ragged_model();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    for ranks in 1..=9 {
        let slices =
            (0..ranks).map(|rank| checkpoint.slice(Shard { rank, ranks, ..Shard::WHOLE }, KvType::Bf16).unwrap());
        let heads = slices.flat_map(|slice| {
            assert_eq!(slice.kv_heads, slice.heads.start / 3..slice.heads.end.div_ceil(3));
            slice.heads
        });
        assert!(heads.eq(0..9));
    }
}

#[test]
fn a_group_that_cannot_work_is_refused_with_the_reason() {
    let folder = ragged_model();
    assert_refused(
        Driver::group(folder.path(), &options(), 10, 1),
        "--tp 10 is more than the model's 9 attention heads",
    );
    assert_refused(Driver::group(folder.path(), &options(), 1, 4), "--pp 4 is more than the model's 3 layers");
    assert_refused(
        Driver::group(&Fixture::named("llava").folder, &options(), 3, 1),
        "vision encoder's 2 attention heads",
    );
}
