//! Times an engine's steps, with no scheduler or server around it.

use std::collections::HashMap;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use baton_engine::{Checkpoint, Engine, EngineOptions};
use baton_kernels::tile::PAGE_TOKENS;
use baton_kv::PageId;
use baton_protocol::{Chunk, OutputSpec, Pick, RowOutput, Sample, Step};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use crate::report;
use crate::setup::{Setup, Sizes};
use crate::timing::seconds_a_round;

/// An engine with a pool that holds every load.
struct Bench<'a> {
    engine: Box<dyn Engine>,
    sizes: &'a Sizes,
    random: StdRng,
}

/// Takes the kind of step, its number of streams and the step.
type Visit<'a> = &'a mut dyn FnMut(&mut dyn Engine, &str, usize, &Step) -> Result<()>;

/// At most the first of these runs eagerly, and the others are replayed.
const COMPARED_STEPS: usize = 5;

/// Times each load with graphs and then without, and compares the bits of the two.
pub fn time(setup: &Setup, model: &Path) -> Result<()> {
    let (start, mut replayed) = (Instant::now(), HashMap::new());
    let bench = Bench::load(setup, model, true)?;
    report::measured("model load", json!({"seconds": start.elapsed().as_secs_f64()}));
    bench.for_each_load(&mut |engine, check, streams, step| {
        require_finite(engine, step)?;
        if check == "decode step" {
            replayed.insert(streams, generate(engine, step)?);
            time_decoding(setup, engine, step, ["baton", "no overlap"])?;
        } else {
            let seconds = time_one_by_one(setup, engine, step)?;
            report::measured(check, json!({"by": "baton", "streams": streams, "seconds": seconds}));
        }
        let (ran, kernels) = baton_cuda::profile(|| run(engine, step))?;
        ran?;
        report::measured("kernel times", json!({"case": check, "streams": streams, "kernels": kernels}));
        Ok(())
    })?;
    Bench::load(setup, model, false)?.for_each_load(&mut |engine, check, streams, step| {
        require_finite(engine, step)?;
        if check != "decode step" {
            return Ok(());
        }
        let is_equal = replayed.get(&streams) == Some(&generate(engine, step)?);
        report::judged("graphs", is_equal, json!({"case": format!("{streams} streams")}));
        time_decoding(setup, engine, step, ["no graphs", "neither"])
    })
}

pub fn run_once(setup: &Setup, model: &Path) -> Result<()> {
    Bench::load(setup, model, false)?.for_each_load(&mut |engine, _, _, step| require_finite(engine, step))
}

fn time_one_by_one(setup: &Setup, engine: &mut dyn Engine, step: &Step) -> Result<f64> {
    seconds_a_round(&setup.sizes, |rounds| (0..rounds).try_for_each(|_| run(engine, step).map(drop)))
}

/// Reports under the first name with two steps in flight, and under the second with one.
fn time_decoding(setup: &Setup, engine: &mut dyn Engine, step: &Step, names: [&str; 2]) -> Result<()> {
    let overlapped = seconds_a_round(&setup.sizes, |rounds| overlap(engine, step, rounds).map(drop))?;
    for (by, seconds) in names.into_iter().zip([overlapped, time_one_by_one(setup, engine, step)?]) {
        report::measured("decode step", json!({"by": by, "streams": step.chunks.len(), "seconds": seconds}));
    }
    Ok(())
}

/// Runs a step `rounds` times. Each takes the tokens of the one before on the GPU, and is queued while that runs.
fn overlap(engine: &mut dyn Engine, first: &Step, rounds: usize) -> Result<Vec<Vec<RowOutput>>> {
    let (mut next, mut outputs) = (first.clone(), Vec::new());
    next.chunks.iter_mut().enumerate().for_each(|(index, chunk)| chunk.follows = Some(index));
    engine.submit(first.clone())?;
    for round in 1..=rounds {
        if round < rounds {
            engine.submit(next.clone())?;
        }
        outputs.extend(engine.complete()?);
    }
    Ok(outputs)
}

/// Returns the tokens and hidden states of a few steps. One stream is left out, so that there is padding.
fn generate(engine: &mut dyn Engine, step: &Step) -> Result<Vec<Vec<RowOutput>>> {
    let mut step = step.clone();
    step.chunks.truncate((step.chunks.len() - 1).max(1));
    step.chunks.iter_mut().for_each(|chunk| chunk.outputs[0].hidden = true);
    overlap(engine, &step, COMPARED_STEPS)
}

fn run(engine: &mut dyn Engine, step: &Step) -> Result<Vec<RowOutput>> {
    engine.submit(step.clone())?;
    Ok(engine.complete()?.concat())
}

fn require_finite(engine: &mut dyn Engine, step: &Step) -> Result<()> {
    let mut step = step.clone();
    step.chunks.iter_mut().for_each(|chunk| chunk.outputs[0].hidden = true);
    let states: Vec<_> = run(engine, &step)?.into_iter().filter_map(|output| output.hidden).collect();
    let finite = states.iter().filter(|state| state.iter().all(|value| value.is_finite())).count();
    ensure!(finite == step.chunks.len(), "only {finite} of {} streams have finite outputs", step.chunks.len());
    Ok(())
}

impl<'a> Bench<'a> {
    fn load(setup: &'a Setup, model: &Path, cuda_graphs: bool) -> Result<Self> {
        let sizes = &setup.sizes;
        let decoding = sizes.most_streams() * sizes.context.next_multiple_of(PAGE_TOKENS);
        let options = EngineOptions { cuda_graphs, ..setup.engine_options(decoding.max(sizes.prefill)) };
        let engine = baton_engine::load(&Checkpoint::open(model)?, &options)?;
        Ok(Self { engine, sizes, random: StdRng::seed_from_u64(0) })
    }

    /// Tokens up to `end` in the given stream's pages, of which the last is sampled greedily.
    fn chunk(&mut self, stream: usize, start: usize, end: usize) -> Chunk {
        let pages = end.div_ceil(PAGE_TOKENS);
        Chunk {
            sequence: (stream as u64, 0),
            tokens: (start..end).map(|_| self.random.random_range(0..self.sizes.model.vocab as u32)).collect(),
            start,
            tables: vec![(stream * pages..(stream + 1) * pages).map(|page| PageId(page as u32)).collect()],
            outputs: vec![OutputSpec {
                row: end - start - 1,
                pick: Pick::Sample(Sample::default()),
                ..OutputSpec::default()
            }],
            ..Chunk::default()
        }
    }

    fn for_each_load(mut self, visit: Visit) -> Result<()> {
        let sizes = self.sizes;
        let prompt = Step { chunks: vec![self.chunk(0, 0, sizes.prefill)], ..Step::default() };
        visit(self.engine.as_mut(), "prefill step", 1, &prompt)?;

        // Each stream gets its own copy of the prompt's first pages, which is much faster than a prefill for each.
        let mut filled = 1;
        for &streams in &sizes.streams {
            let chunks: Vec<_> =
                (0..streams).map(|stream| self.chunk(stream, sizes.context - 1, sizes.context)).collect();
            for chunk in chunks.iter().skip(filled) {
                let copies =
                    chunks[0].tables[0].pages.iter().copied().zip(chunk.tables[0].pages.iter().copied()).collect();
                run(self.engine.as_mut(), &Step { copies, ..Step::default() })?;
            }
            filled = filled.max(streams);
            visit(self.engine.as_mut(), "decode step", streams, &Step { chunks, ..Step::default() })?;
        }
        Ok(())
    }
}
