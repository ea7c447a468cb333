//! Gives the blocks what they work with during one forward pass.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use baton_kernels::{Backend, Epilogue, Norm, RowToken, View};

use super::ShardLinks;
use crate::Result;
use crate::loader::Linear;
use crate::lora::LoraWeights;
use crate::scratch::{ModelScratch, ScratchBuffer};
use crate::shard::share;
use crate::spread::HeldExperts;

/// What a block does with the values already in its output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WriteMode {
    Replace,
    /// The block's result is multiplied by this, and added.
    Add(f32),
}

/// What all of a model's passes work with.
pub struct PassParts {
    pub links: ShardLinks,
    pub experts: HeldExperts,
    pub scratch: ModelScratch,
    pub progress: Arc<AtomicU64>,
    pub low_rank: ScratchBuffer,
}

impl PassParts {
    pub fn pass<'a>(&'a mut self, backend: &'a mut dyn Backend) -> ForwardPass<'a> {
        let Self { links, experts, scratch, progress, low_rank } = self;
        let (low_rank, adapted, tokens) = (*low_rank, Vec::new(), Vec::new());
        ForwardPass { backend, links, experts, scratch, progress, low_rank, adapted, tokens }
    }
}

pub struct ForwardPass<'a> {
    pub backend: &'a mut dyn Backend,
    pub links: &'a mut ShardLinks,
    pub experts: &'a mut HeldExperts,
    pub scratch: &'a ModelScratch,
    pub progress: &'a AtomicU64,
    /// Holds the output of an adapter's first factor.
    pub low_rank: ScratchBuffer,
    /// This lists the runs of rows that have an adapter.
    pub adapted: Vec<(Range<usize>, &'a LoraWeights)>,
    /// A decoder's layers find their rows' tokens here.
    pub tokens: Vec<RowToken>,
}

impl ForwardPass<'_> {
    pub fn view(&self, buffer: ScratchBuffer, rows: usize) -> View {
        self.scratch.view(buffer, rows)
    }

    pub fn note_progress(&self) {
        self.progress.fetch_add(1, Ordering::Relaxed);
    }

    /// Returns this rank's share of a view's columns.
    pub fn own(&self, view: View) -> View {
        view.columns(self.links.shard.share(view.columns))
    }

    /// Completes a view of which each rank has computed its [own](Self::own) share.
    pub fn gather_shares(&mut self, view: View) -> Result<()> {
        let ranks = self.links.shard.ranks;
        let columns: Vec<_> = (0..ranks).map(|rank| share(view.columns, rank, ranks)).collect();
        self.links.all_gather(self.backend, view, &columns)
    }

    pub fn norm(&mut self, input: View, norm: &Norm, buffer: ScratchBuffer) -> Result<View> {
        let output = self.view(buffer, input.rows);
        self.backend.norm(input, norm, output)?;
        Ok(output)
    }

    /// Applies a projection, and each row's adapter to it.
    pub fn project(&mut self, input: View, linear: &Linear, mode: WriteMode, output: View) -> Result<()> {
        let epilogue = match mode {
            WriteMode::Replace => Epilogue { bias: linear.bias, ..Epilogue::STORE },
            WriteMode::Add(scale) => Epilogue { bias: linear.bias, scale, ..Epilogue::ADD },
        };
        self.backend.matmul(input, linear.matrix, epilogue, output)?;
        for (rows, adapter) in &self.adapted {
            for update in adapter.updates(linear.matrix) {
                let low = self.scratch.view(self.low_rank, rows.len()).reshape(rows.len(), update.rank);
                let target = output.rows(rows.clone()).columns(update.columns.clone());
                self.backend.matmul(input.rows(rows.clone()), update.down, Epilogue::STORE, low)?;
                let scaled = Epilogue { scale: update.scale * epilogue.scale, ..Epilogue::ADD };
                self.backend.matmul(low, update.up, scaled, target)?;
            }
        }
        Ok(())
    }

    pub fn project_into(&mut self, input: View, linear: &Linear, buffer: ScratchBuffer) -> Result<View> {
        let output = self.view(buffer, input.rows);
        self.project(input, linear, WriteMode::Replace, output)?;
        Ok(output)
    }

    /// Applies a projection whose outputs are shared out among the ranks, and gives every rank all of them.
    pub fn project_shared(&mut self, input: View, linear: &Linear, mode: WriteMode, output: View) -> Result<()> {
        self.project(input, linear, mode, self.own(output))?;
        self.gather_shares(output)
    }
}
