//! Feeds whole sequences to an engine, or to a group of them.

use std::ops::Range;
use std::path::Path;
use std::thread;

use baton_engine::{Checkpoint, Engine, EngineInfo, EngineOptions, GroupShape, Result, Spread, TileEmbeddings};
use baton_kv::{BlockTable, PageId};
use baton_media::{Processor, TileRun};
use baton_protocol::{
    AdapterId, AdapterInfo, Chunk, ImageGrid, LogprobsWanted, MediaKind, OutputSpec, Pick, RowOutput, StateSave,
    StateWork, Step, TileSlice,
};

/// Tokens that are all known beforehand.
#[derive(Clone, Debug, Default)]
pub struct Sequence {
    pub tokens: Vec<u32>,
    /// Later tokens run one at a time, as in decoding.
    pub prompt_length: usize,
    /// Every position from this one on gives an output: its hidden state, and its score for the token that follows.
    pub first_output: usize,
    /// Each output also has the position's routed experts.
    pub routed_experts: bool,
    /// This many tokens are not run, because the same sequences were scored just before and left their KV.
    pub cached: usize,
    pub adapter: Option<AdapterId>,
    /// Each run comes with the embeddings of its tile.
    pub images: Vec<(TileRun, TileEmbeddings)>,
    pub grids: Vec<ImageGrid>,
}

pub struct Driver {
    engines: Vec<Box<dyn Engine>>,
    processor: Option<Processor>,
    sees_images_whole: bool,
    /// If ranks have sequences of their own, this is their number in a stage.
    own_row_ranks: Option<usize>,
}

impl Driver {
    pub fn load(folder: &Path, options: &EngineOptions) -> Result<Self> {
        Self::group(folder, options, 1, 1)
    }

    pub fn group(folder: &Path, options: &EngineOptions, ranks: usize, stages: usize) -> Result<Self> {
        Self::of(&Checkpoint::open(folder)?, options, ranks, stages)
    }

    pub fn of(checkpoint: &Checkpoint, options: &EngineOptions, ranks: usize, stages: usize) -> Result<Self> {
        Self::spread(checkpoint, options, GroupShape { ranks, stages, spread: Spread::Slices })
    }

    pub fn spread(checkpoint: &Checkpoint, options: &EngineOptions, shape: GroupShape) -> Result<Self> {
        let GroupShape { ranks, stages, .. } = shape;
        if ranks * stages == 1 {
            return Ok(Self::over(baton_engine::load(checkpoint, options)?, checkpoint));
        }
        let (processor, sees_images_whole) = (checkpoint.image_processor(), checkpoint.sees_images_whole());
        let members = crate::threads::connect(shape);
        let load = |links: crate::threads::Channels| {
            let colocated_index = links.shard.stage * ranks + links.shard.peer().0;
            let options = EngineOptions { colocated: ranks * stages, colocated_index, ..options.clone() };
            baton_engine::load_shard(checkpoint, &options, links.shard, Box::new(links))
        };
        let own_row_ranks = shape.shard(0).has_own_rows().then_some(ranks);
        Ok(Self { engines: on_threads(members, load)?, processor, sees_images_whole, own_row_ranks })
    }

    /// Drives an engine that has loaded the checkpoint, such as the leader of a group.
    pub fn over(engine: Box<dyn Engine>, checkpoint: &Checkpoint) -> Self {
        let (processor, sees_images_whole) = (checkpoint.image_processor(), checkpoint.sees_images_whole());
        Self { engines: vec![engine], processor, sees_images_whole, own_row_ranks: None }
    }

    pub fn info(&self) -> &EngineInfo {
        self.engines[0].info()
    }

    pub fn load_adapter(&mut self, folder: &Path) -> Result<AdapterInfo> {
        Ok(on_threads(&mut self.engines, |engine| engine.load_adapter(folder))?[0])
    }

    pub fn unload_adapter(&mut self, id: AdapterId) {
        self.engines.iter_mut().for_each(|engine| engine.unload_adapter(id));
    }

    /// Does the same on every engine, each on a thread of its own.
    pub fn on_each<R: Send>(&mut self, work: impl Fn(&mut dyn Engine) -> Result<R> + Sync) -> Result<Vec<R>> {
        on_threads(&mut self.engines, |engine| work(engine.as_mut()))
    }

    /// Gives a sequence the image or the clip that stands at `span`. A step runs after each slice of the encoder, as on
    /// a busy worker, and overwrites the first page.
    pub fn add_image(&mut self, sequence: &mut Sequence, file: &[u8], span: Range<usize>) -> Result<()> {
        let processor = self.processor.clone().expect("the model takes no images");
        let (kind, data, grid) = match processor.audio() {
            Some(_) => (MediaKind::Audio, samples(file), None),
            None => (MediaKind::Image, file.to_vec(), processor.grid(baton_media::measure(file).unwrap())),
        };
        let start = span.start as u32;
        sequence.grids.extend(grid.map(|(columns, rows)| ImageGrid { start, columns, rows, time: None }));
        let tables = (0..self.info().groups.attention() as u32).map(|page| [PageId(page)][..].into()).collect();
        let other = Chunk { tokens: vec![1, 2], tables, ..Chunk::default() };
        let (between, mut encoded) = (Step { chunks: vec![other], ..Step::default() }, Vec::new());
        for tile in processor.tiles(kind, &data, grid, || true).unwrap() {
            let mut embeddings = TileEmbeddings::new(processor.tile_tokens(grid), self.info().hidden_size);
            let mut slice = TileSlice::First { width: tile.width, frames: tile.frames, rgb: tile.rgb.clone() };
            while !embeddings
                .extend(on_threads(&mut self.engines, |engine| engine.encode(slice.clone()))?.swap_remove(0))
            {
                slice = TileSlice::Next { lane: processor.lane(&tile) };
                self.step(&between)?;
            }
            encoded.push(embeddings);
        }
        for run in processor.runs(kind, &sequence.tokens, span, grid) {
            let embeddings = encoded[run.tile].clone();
            sequence.images.push((run, embeddings));
        }
        Ok(())
    }

    /// Gives each rank of every stage a step of its own, and returns what those of the last stage answer.
    pub fn step_each(&mut self, steps: &[Step]) -> Vec<Result<Vec<Vec<RowOutput>>>> {
        let run = |(engine, step): (&mut Box<dyn Engine>, &Step)| {
            Ok(engine.submit(step.clone()).and_then(|()| engine.complete()))
        };
        let mut answers = on_threads(self.engines.iter_mut().zip(steps.iter().cycle()), run).unwrap();
        answers.split_off(answers.len() - steps.len())
    }

    /// If ranks have sequences of their own, the last one gets the step and the others are idle.
    pub fn step(&mut self, step: &Step) -> Result<Vec<Vec<RowOutput>>> {
        if let Some(ranks) = self.own_row_ranks {
            let steps = [vec![Step::default(); ranks - 1], vec![step.clone()]].concat();
            return self.step_each(&steps).into_iter().try_fold(Vec::new(), |_, answer| answer);
        }
        let run = |engine: &mut Box<dyn Engine>| engine.submit(step.clone()).and_then(|()| engine.complete());
        if let [engine] = &mut self.engines[..] {
            return run(engine);
        }
        Ok(on_threads(&mut self.engines, run)?.pop().unwrap_or_default())
    }

    /// Runs the steps with as many in flight as the engines take. Every rank of a stage must give the same outputs.
    pub fn overlap(&mut self, steps: &[Step]) -> Result<Vec<Vec<Vec<RowOutput>>>> {
        let mut of_ranks = on_threads(&mut self.engines, |engine| {
            let (depth, mut outputs) = (engine.info().depth, Vec::new());
            for (number, step) in steps.iter().enumerate() {
                if number >= depth {
                    outputs.push(engine.complete()?);
                }
                engine.submit(step.clone())?;
            }
            (outputs.len()..steps.len()).try_for_each(|_| engine.complete().map(|step| outputs.push(step)))?;
            Ok(outputs)
        })?;
        let last = of_ranks.pop().unwrap_or_default();
        assert!(of_ranks.iter().all(|rank| *rank == last || rank.concat().concat().is_empty()), "the ranks differ");
        Ok(last)
    }

    /// Runs the sequences side by side, with prompts cut into chunks, and returns each one's outputs.
    pub fn score(&mut self, sequences: &[Sequence], chunk_tokens: usize) -> Result<Vec<Vec<RowOutput>>> {
        // Tables run backwards through the pool, so that code which assumes neighbouring pages fails.
        let needs: Vec<_> =
            sequences.iter().map(|sequence| self.info().layout.pages_for(sequence.tokens.len())).collect();
        let groups = self.info().groups.attention();
        let state_pages = self.info().groups.state_pages();
        let pages = groups * needs.iter().sum::<usize>() + 2 * state_pages * sequences.len();
        let mut free = (0..pages as u32).rev().map(PageId);
        let tables = needs.into_iter().map(|count| (0..groups).map(|_| free.by_ref().take(count).collect()).collect());
        let tables: Vec<Vec<BlockTable>> = tables.collect();
        let mut states: Vec<[Vec<PageId>; 2]> =
            sequences.iter().map(|_| [(); 2].map(|()| free.by_ref().take(state_pages).collect())).collect();
        let mut done = Vec::from_iter(sequences.iter().map(|sequence| sequence.cached));
        let mut outputs = vec![Vec::new(); sequences.len()];
        loop {
            let (mut step, mut owners, mut budget) = (Step::default(), Vec::new(), self.info().max_step_tokens);
            for (index, sequence) in sequences.iter().enumerate() {
                let start = done[index];
                let wanted = sequence.prompt_length.saturating_sub(start).clamp(1, chunk_tokens);
                let mut count = wanted.min(budget).min(sequence.tokens.len() - start);
                if self.sees_images_whole && count > 0 {
                    let cut = sequence.images.iter().find(|(run, _)| run.positions.contains(&(start + count - 1)));
                    count = cut.map_or(count, |(run, _)| run.positions.end - start);
                }
                if (1..=budget).contains(&count) {
                    let state = advance_state(&mut states[index], start, count);
                    step.chunks.push(Chunk { state, ..self.chunk(sequence, start, count, &tables[index]) });
                    owners.push(index);
                    (done[index], budget) = (start + count, budget - count);
                }
            }
            if owners.is_empty() {
                return Ok(outputs);
            }
            for (owner, read) in owners.into_iter().zip(self.step(&step)?) {
                outputs[owner].extend(read);
            }
        }
    }

    fn chunk(&self, sequence: &Sequence, start: usize, count: usize, tables: &[BlockTable]) -> Chunk {
        let read = |position: usize| {
            let next = sequence.tokens.get(position + 1).filter(|_| self.info().has_head());
            OutputSpec {
                row: position - start,
                pick: next.map_or(Pick::None, |token| Pick::Given(*token)),
                logprobs: next.map(|_| LogprobsWanted { top: 1, ids: Vec::new() }),
                entropy: false,
                hidden: true,
                routed_experts: sequence.routed_experts,
            }
        };
        let rows = |(run, tile): &(TileRun, TileEmbeddings)| tile.rows(run, &(start..start + count));
        // Pages that have left a window are taken away, as the scheduler does.
        let trim = |(group, table): (usize, &BlockTable)| {
            let first = self.info().groups.first_needed(group, start / self.info().layout.page_tokens);
            BlockTable { first, pages: table.pages[first..].into() }
        };
        Chunk {
            tokens: sequence.tokens[start..start + count].to_vec(),
            start,
            tables: tables.iter().enumerate().map(trim).collect(),
            adapter: sequence.adapter,
            images: sequence.images.iter().filter_map(rows).collect(),
            grids: sequence.grids.clone(),
            outputs: (start.max(sequence.first_output)..start + count).map(read).collect(),
            ..Chunk::default()
        }
    }
}

/// Plans the save at a chunk's end. The state is in the first of a sequence's two places, and changes places now and then.
fn advance_state(places: &mut [Vec<PageId>; 2], start: usize, tokens: usize) -> StateWork {
    if places[0].is_empty() {
        return StateWork::default();
    }
    let from = if start == 0 { Vec::new() } else { places[0].clone() };
    if start % 3 == 1 {
        places.swap(0, 1);
    }
    StateWork { from, saves: vec![StateSave { tokens, pages: places[0].clone() }] }
}

fn on_threads<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    thread::scope(|scope| {
        let running: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        running.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Turns a fixture's WAV file, which has the shortest header and 16-bit samples, into the floats that a worker is given.
fn samples(file: &[u8]) -> Vec<u8> {
    let samples = file[44..].as_chunks::<2>().0.iter().map(|&sample| f32::from(i16::from_le_bytes(sample)) / 32768.0);
    samples.flat_map(f32::to_le_bytes).collect()
}
