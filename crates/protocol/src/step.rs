//! The work that a worker hands to its engine.

use baton_kv::PageId;
use serde::{Deserialize, Serialize};

use crate::output::OutputSpec;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// The pages that a peer or storage has written since the last step.
    pub arrived: Vec<PageId>,
    /// The pages to copy before any chunk runs, each as (from, to).
    pub copies: Vec<(PageId, PageId)>,
    pub chunks: Vec<Chunk>,
}

/// Consecutive tokens of one sequence. A chunk writes only its own positions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Chunk {
    /// The worker's job and its choice. This affects no result, but lets a group send its ranks only what has changed.
    pub sequence: (u64, u32),
    pub tokens: Vec<u32>,
    /// The position of the first token.
    pub start: usize,
    /// The sequence's block table from position 0, at least through the last token.
    pub pages: Vec<PageId>,
    pub adapter: Option<AdapterId>,
    pub images: Vec<ImageRows>,
    pub outputs: Vec<OutputSpec>,
}

/// Embeddings from the vision encoder, which take the place of some consecutive tokens' own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageRows {
    /// The first row that they replace, counted from the start of the chunk.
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AdapterId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdapterInfo {
    pub id: AdapterId,
    /// The hash of the adapter's configuration and tensors.
    pub digest: [u8; 32],
}
