//! The work that a worker hands to its engine.

use baton_kv::PageId;
use serde::{Deserialize, Serialize};

use crate::output::OutputSpec;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// Pages written into the arena from outside since the last step.
    pub arrived: Vec<PageId>,
    /// Pages to copy (from, to) before any chunk runs.
    pub copies: Vec<(PageId, PageId)>,
    /// May be empty.
    pub chunks: Vec<Chunk>,
}

/// Consecutive tokens of one sequence. A chunk writes only its own positions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Chunk {
    /// Equal for the chunks of one sequence, so that a group sends its ranks only what has changed. It affects no result.
    pub sequence: (u64, u32),
    pub tokens: Vec<u32>,
    /// The position of the first token.
    pub start: usize,
    /// The sequence's page table from position 0, at least through the last token.
    pub pages: Vec<PageId>,
    pub adapter: Option<AdapterId>,
    pub images: Vec<ImageRows>,
    pub outputs: Vec<OutputSpec>,
}

/// Embeddings from the vision encoder, which take the place of some consecutive tokens' own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageRows {
    /// The first, within its chunk.
    pub row: usize,
    pub values: Vec<f32>,
}

/// The vision encoder's work on a tile comes in slices of half a layer, so that steps can run between them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum TileSlice {
    /// Begins a tile with its patches, and abandons one that is unfinished.
    First(Vec<f32>),
    Next,
}

/// Counts an engine's loaded adapters, so ranks that load the same adapters in the same order agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AdapterId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdapterInfo {
    pub id: AdapterId,
    /// Of the adapter's configuration and tensors.
    pub digest: [u8; 32],
}
