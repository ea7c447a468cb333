//! Collects a tile's embeddings from the encoder's slices, and places them in chunks.

use std::ops::Range;

use baton_media::TileRun;
use baton_protocol::{ImageRows, TileRows};

#[derive(Clone, Debug)]
pub struct TileEmbeddings {
    tokens: usize,
    hidden: usize,
    values: Vec<f32>,
    added: Vec<Vec<f32>>,
}

impl TileEmbeddings {
    pub fn new(tokens: usize, hidden: usize) -> Self {
        Self { tokens, hidden, values: Vec::new(), added: Vec::new() }
    }

    /// Takes what a slice gave, and tells whether the tile is now whole.
    pub fn extend(&mut self, rows: Option<TileRows>) -> bool {
        let Some(TileRows { added, values, is_last }) = rows else { return false };
        let kept = match added {
            Some(index) => {
                self.added.resize(self.added.len().max(index + 1), Vec::new());
                &mut self.added[index]
            }
            None => &mut self.values,
        };
        kept.reserve_exact(self.tokens * self.hidden - kept.len());
        kept.extend(values);
        is_last
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.values.as_slice()) * (1 + self.added.len())
    }

    /// Gives the embeddings, and then each layer's features. They are all equally long.
    pub fn parts(&self) -> impl Iterator<Item = &[f32]> {
        [&self.values].into_iter().chain(&self.added).map(Vec::as_slice)
    }

    /// Returns the part of `run` that lies in a chunk at `positions`.
    pub fn rows(&self, run: &TileRun, positions: &Range<usize>) -> Option<ImageRows> {
        let shared = run.positions.start.max(positions.start)..run.positions.end.min(positions.end);
        if shared.is_empty() {
            return None;
        }
        let first = run.first_token + shared.start - run.positions.start;
        let cut = |all: &Vec<f32>| all[first * self.hidden..][..shared.len() * self.hidden].to_vec();
        let added = self.added.iter().map(cut).collect();
        Some(ImageRows { row: shared.start - positions.start, values: cut(&self.values), added })
    }
}
