//! Tests steps whose tokens the host does not know yet.

use std::sync::Arc;

use baton_engine::{EngineInfo, EngineOptions};
use baton_fixtures::{Driver, Fixture};
use baton_kv::PageId;
use baton_protocol::{Chunk, LogprobsWanted, OutputSpec, Pick, RowOutput, Sample, SamplingParams, Step};

use crate::{assert_refused, options};

/// Each stream has this many pages in each group, and one state.
const PAGES: u32 = 4;

/// Makes a chunk of one stream that samples after its last token.
pub fn chunk(info: &EngineInfo, stream: u32, start: usize, tokens: Vec<u32>) -> Chunk {
    let (groups, state_pages) = (info.groups.attention() as u32, info.groups.state_pages() as u32);
    let mut pages = (stream * (groups * PAGES + state_pages)..).map(PageId);
    let params = Arc::new(SamplingParams { temperature: 1.5, seed: stream.into(), ..SamplingParams::default() });
    let sample = Sample { params, position: start + tokens.len(), ..Sample::default() };
    let logprobs = Some(LogprobsWanted::default());
    let mut chunk = Chunk {
        sequence: (stream.into(), 0),
        outputs: vec![OutputSpec { row: tokens.len() - 1, pick: Pick::Sample(sample), logprobs, ..Default::default() }],
        tables: (0..groups).map(|_| pages.by_ref().take(PAGES as usize).collect()).collect(),
        tokens,
        start,
        ..Chunk::default()
    };
    if state_pages > 0 {
        let pages: Vec<_> = pages.take(state_pages as usize).collect();
        chunk.state.from = if start > 0 { pages.clone() } else { Vec::new() };
        chunk.state.saves.push(baton_protocol::StateSave { tokens: chunk.tokens.len(), pages });
    }
    chunk
}

/// Runs three prompts and then `decodes` steps, which list the streams in changing order. Returns the outputs, and the
/// same steps with every token left to the device.
pub fn generate(driver: &mut Driver, decodes: usize) -> (Vec<Vec<Vec<RowOutput>>>, Vec<Step>) {
    let (info, mut order) = (driver.info().clone(), [0, 1, 2]);
    let mut prompts = order.map(|stream| chunk(&info, stream, 0, (stream + 1..2 * stream + 14).collect()));
    // An output that is no sample comes before the samples.
    prompts[0].outputs.insert(0, OutputSpec { pick: Pick::Given(1), ..OutputSpec::default() });
    let mut steps = vec![Step { chunks: prompts.into(), ..Step::default() }];
    let mut outputs = vec![driver.step(&steps[0]).unwrap()];
    for number in 0..decodes {
        order.rotate_left(1);
        let next = |(index, &stream): (usize, &u32)| {
            let (earlier, start) = ((index + 1) % order.len(), 13 + stream as usize + number);
            let known = chunk(&info, stream, start, vec![outputs[number][earlier].last().unwrap().token]);
            (known.clone(), Chunk { tokens: vec![0], follows: Some(earlier), ..known })
        };
        let (known, following) = order.iter().enumerate().map(next).unzip();
        outputs.push(driver.step(&Step { chunks: known, ..Step::default() }).unwrap());
        steps.push(Step { chunks: following, ..Step::default() });
    }
    (outputs, steps)
}

pub fn assert_following_changes_nothing(options: &EngineOptions) {
    let folder = Fixture::named("llama3").folder;
    let (expected, steps) = generate(&mut Driver::load(&folder, options).unwrap(), 4);
    let tokens: Vec<_> = expected.concat().concat().iter().map(|output| output.token).collect();
    let half = Driver::load(&folder, options).unwrap().info().vocab_size as u32 / 2;
    assert!(tokens[1..].iter().any(|&id| id < half) && tokens.iter().any(|&id| id >= half), "each rank has some");
    for ranks in [1, 2] {
        assert!(Driver::group(&folder, options, ranks, 1).unwrap().overlap(&steps).unwrap() == expected, "tp {ranks}");
    }
}

#[test]
fn a_chunk_that_follows_gives_what_its_token_would() {
    assert_following_changes_nothing(&options());
}

#[test]
fn a_chunk_that_cannot_follow_is_refused() {
    let folder = Fixture::named("llama3").folder;
    let mut driver = Driver::load(&folder, &options()).unwrap();
    let info = driver.info().clone();
    let alone = |chunk| Step { chunks: vec![chunk], ..Step::default() };
    let follower = |earlier| Chunk { follows: Some(earlier), ..chunk(&info, 0, 2, vec![0]) };
    let mut first =
        Step { chunks: (0..3).map(|stream| chunk(&info, stream, 0, vec![1, 2])).collect(), ..Step::default() };
    first.chunks[1].outputs.clear();
    first.chunks[2].outputs.extend_from_within(..);
    let mut penalized = follower(0);
    let params = Arc::new(SamplingParams { presence_penalty: 1.0, ..SamplingParams::default() });
    penalized.outputs[0].pick = Pick::Sample(Sample { params, ..Sample::default() });

    for (bad, naming) in [
        (follower(1), "chunk 1 of the step before"),
        (follower(2), "chunk 2 of the step before"),
        (follower(3), "chunk 3 of the step before"),
        (Chunk { tokens: vec![0, 0], ..follower(0) }, "has one token"),
        (penalized, "penalties"),
    ] {
        driver.step(&first).unwrap();
        assert_refused(driver.step(&alone(bad)), naming);
        // The refused step is now the one before, and it sampled nothing.
        assert_refused(driver.step(&alone(follower(0))), "chunk 0 of the step before");
    }
    let mut pipeline = Driver::group(&folder, &options(), 1, 2).unwrap();
    pipeline.step(&first).unwrap();
    assert_refused(pipeline.step(&alone(follower(0))), "pipeline");
}
