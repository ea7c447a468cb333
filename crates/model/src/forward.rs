//! One step through a shard's layers.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use baton_kernels::{Backend, Norm, PageWork, Rotary, Sequence, View};
use baton_protocol::{OutputSpec, RowOutput};

use crate::blocks::{Buffer, Embedding, Head, Layer, Pass, Peers, RotaryTable, Scratch, Slot, VisionTower};
use crate::config::Config;
use crate::loader::Loader;
use crate::lora::{Adapter, Adapters, LARGEST_RANK};
use crate::sizing::Batch;
use crate::{AdapterId, Chunk, Result, Slice, Step, TileSlice};

/// Logits are computed for this many rows at a time, which bounds their memory.
const LOGIT_ROWS: usize = 64;

pub struct Model {
    stack: Stack,
    /// On the first stage of a model that takes images.
    tower: Option<VisionTower>,
    scratch: Scratch,
    low_rank: Buffer,
    progress: Arc<AtomicU64>,
}

/// The decoder's blocks that this stage holds.
struct Stack {
    /// On the first stage.
    embedding: Option<Embedding>,
    layers: Vec<Layer>,
    /// On the last stage.
    final_norm: Option<Norm>,
    head: Option<Head>,
    logit_rows: usize,
    rotary_table: RotaryTable,
    rotary: Buffer,
    residual: Buffer,
    narrowed: Buffer,
}

impl Model {
    pub fn load(loader: &mut Loader, config: &Config, slice: &Slice, batch: Batch) -> Result<Self> {
        let (model, shard) = (&config.decoder, loader.shard);
        loader.rows = batch.tokens();
        // On a GPU, reading the head's weights costs more than 64 rows' products, so a decode step does it once.
        let is_gpu = loader.backend.free_memory()?.is_some();
        let logit_rows = LOGIT_ROWS.max(if is_gpu { batch.running } else { 0 }).min(batch.tokens());
        // The largest tensors go first, while little else is in memory.
        let embedding = shard.is_first_stage().then(|| Embedding::load(loader, model)).transpose()?;
        let has_head = shard.is_last_stage() && model.has_head;
        let head = has_head.then(|| Head::load(loader, model, embedding.as_ref(), logit_rows)).transpose()?;
        let norm_name = format!("{}norm", loader.prefix);
        let stack = Stack {
            embedding,
            layers: slice
                .layers
                .clone()
                .map(|index| Layer::load(loader, model, slice, index))
                .collect::<Result<_>>()?,
            final_norm: shard.is_last_stage().then(|| loader.norm(&norm_name, model.hidden, model.norm)).transpose()?,
            head,
            logit_rows,
            rotary_table: RotaryTable::new(model.rope.clone()),
            rotary: loader.buffer(Slot::Rotary, model.rope.dims()),
            residual: loader.buffer(Slot::Residual, model.hidden),
            narrowed: loader.buffer(Slot::Narrowed, model.hidden),
        };
        let low_rank = loader.buffer(Slot::LowRank, LARGEST_RANK).bf16();
        let vision = config.vision.as_ref().filter(|_| shard.is_first_stage());
        let tower = vision.map(|vision| VisionTower::load(loader, vision, model.hidden)).transpose()?;
        loader.prepare(batch.tokens())?;
        Ok(Self { stack, tower, scratch: loader.scratch()?, low_rank, progress: loader.backend.progress() })
    }

    pub fn progress(&self) -> Arc<AtomicU64> {
        self.progress.clone()
    }

    pub fn encode(
        &mut self,
        backend: &mut dyn Backend,
        peers: &mut Peers,
        slice: &TileSlice,
    ) -> Result<Option<Vec<f32>>> {
        let Self { tower: Some(tower), scratch, low_rank, progress, .. } = self else { return Ok(None) };
        tower.encode(&mut Pass { backend, peers, scratch, progress, low_rank: *low_rank, adapted: Vec::new() }, slice)
    }

    /// Submits a checked step to the back end.
    pub fn run(
        &mut self,
        backend: &mut dyn Backend,
        peers: &mut Peers,
        adapters: &Adapters,
        step: &Step,
    ) -> Result<ReadOrder> {
        let Self { scratch, low_rank, progress, .. } = self;
        let mut pass = Pass { backend, peers, scratch, progress, low_rank: *low_rank, adapted: Vec::new() };
        let sequences = step.chunks.iter().map(|chunk| Sequence {
            start: chunk.start,
            tokens: chunk.tokens.len(),
            pages: &chunk.pages,
        });
        let sequences: Vec<_> = sequences.collect();
        pass.backend.begin(PageWork { arrived: &step.arrived, copies: &step.copies, sequences: &sequences })?;
        let reads = Reads::new(step, pass.peers.shard.is_last_stage());
        if !step.chunks.is_empty() {
            self.stack.run(&mut pass, step, adapters, &reads)?;
        }
        pass.backend.submit()?;
        Ok(ReadOrder { chunks: step.chunks.len(), places: reads.by_row.iter().map(|asked| asked.place).collect() })
    }
}

impl Stack {
    fn run<'a>(&self, pass: &mut Pass<'a>, step: &Step, adapters: &'a Adapters, reads: &Reads) -> Result<()> {
        let tokens: Vec<u32> = step.chunks.iter().flat_map(|chunk| &chunk.tokens).copied().collect();
        let row_adapters = step.chunks.iter().flat_map(|chunk| chunk.tokens.iter().map(|_| chunk.adapter));
        let row_adapters: Vec<_> = row_adapters.collect();
        pass.adapted = adapted_runs(&row_adapters, adapters);

        let mut residual = pass.view(self.residual, tokens.len());
        match &self.embedding {
            Some(embedding) => embedding.run(pass, &tokens, residual)?,
            None => pass.peers.receive(pass.backend, residual)?,
        }
        for (chunk, first_row) in with_rows(step).filter(|_| self.embedding.is_some()) {
            for image in &chunk.images {
                let first = first_row + image.row;
                pass.backend
                    .write(&image.values, residual.rows(first..first + image.values.len() / residual.columns))?;
            }
        }
        let positions = step.chunks.iter().flat_map(|chunk| chunk.start..chunk.start + chunk.tokens.len());
        let table = pass.view(self.rotary, tokens.len());
        pass.backend.write(&self.rotary_table.rows(positions), table)?;
        let rotary = Rotary { table, start: 0, interleaved: self.rotary_table.rope.interleaved };

        let mut normed = self.layers[0].normalize(pass, residual)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let queries = layer.store(pass, normed, rotary)?;
            // Once the model's last keys and values are stored, only the rows that are read matter.
            let is_last = self.final_norm.is_some() && index + 1 == self.layers.len();
            let only = (is_last && reads.rows.len() < residual.rows).then_some(reads.rows.as_slice());
            if let Some(rows) = only {
                if rows.is_empty() {
                    return Ok(());
                }
                let narrowed = pass.view(self.narrowed, rows.len());
                pass.backend.gather(residual, rows, narrowed)?;
                residual = narrowed;
                let kept: Vec<_> = rows.iter().map(|row| row_adapters[*row as usize]).collect();
                pass.adapted = adapted_runs(&kept, adapters);
            }
            let attended = layer.attend(pass, queries, only)?;
            normed = layer.finish(pass, attended, residual, self.layers.get(index + 1))?;
        }

        let Some(final_norm) = &self.final_norm else { return pass.peers.send(pass.backend, residual) };
        pass.backend.norm(residual, final_norm, residual)?;
        self.read(pass, residual, reads)
    }

    /// `hidden` has a row for each of `reads.rows`.
    fn read(&self, pass: &mut Pass, hidden: View, reads: &Reads) -> Result<()> {
        for batch in reads.by_row.chunk_by(|a, b| a.row / self.logit_rows == b.row / self.logit_rows) {
            pass.note_progress();
            let first = batch[0].row;
            let hidden = hidden.rows(first..batch[batch.len() - 1].row + 1);
            let head = self.head.as_ref().filter(|_| batch.iter().any(|asked| asked.read.needs_logits()));
            let logits = head.map(|head| head.run(pass, hidden)).transpose()?;
            let batch: Vec<_> = batch.iter().map(|asked| (asked.row - first, asked.read)).collect();
            pass.backend.read(logits, hidden, &batch)?;
        }
        Ok(())
    }
}

/// Each chunk with its first row in the step.
fn with_rows(step: &Step) -> impl Iterator<Item = (&Chunk, usize)> {
    step.chunks.iter().scan(0, |next, chunk| Some((chunk, std::mem::replace(next, *next + chunk.tokens.len()))))
}

fn adapted_runs<'a>(rows: &[Option<AdapterId>], adapters: &'a Adapters) -> Vec<(Range<usize>, &'a Adapter)> {
    let mut end = 0;
    let runs = rows.chunk_by(|a, b| a == b).filter_map(|run| {
        end += run.len();
        Some((end - run.len()..end, adapters.get(run[0]?)?))
    });
    runs.collect()
}

/// A step's reads, in the order of their rows.
struct Reads<'a> {
    /// The distinct rows of the step that are read.
    rows: Vec<u32>,
    by_row: Vec<Asked<'a>>,
}

struct Asked<'a> {
    /// An index into [`Reads::rows`].
    row: usize,
    read: &'a OutputSpec,
    /// Which chunk's, and which of its reads.
    place: (usize, usize),
}

impl<'a> Reads<'a> {
    fn new(step: &'a Step, is_last_stage: bool) -> Self {
        let mut by_row = Vec::new();
        for (index, (chunk, first_row)) in with_rows(step).enumerate().filter(|_| is_last_stage) {
            let reads = chunk.outputs.iter().enumerate();
            by_row.extend(reads.map(|(place, read)| Asked { row: first_row + read.row, read, place: (index, place) }));
        }
        by_row.sort_by_key(|asked| asked.row);
        let mut rows = Vec::new();
        for asked in &mut by_row {
            if rows.last() != Some(&(asked.row as u32)) {
                rows.push(asked.row as u32);
            }
            asked.row = rows.len() - 1;
        }
        Self { rows, by_row }
    }
}

/// Where each of the back end's readings belongs.
pub struct ReadOrder {
    chunks: usize,
    places: Vec<(usize, usize)>,
}

impl ReadOrder {
    pub fn arrange(self, readings: Vec<RowOutput>) -> Vec<Vec<RowOutput>> {
        let mut placed: Vec<_> = self.places.into_iter().zip(readings).collect();
        placed.sort_by_key(|(place, _)| *place);
        let mut chunks = vec![Vec::new(); self.chunks];
        for ((chunk, _), reading) in placed {
            chunks[chunk].push(reading);
        }
        chunks
    }
}
