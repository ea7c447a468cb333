//! The work that a worker hands to its engine.

use std::sync::Arc;

use baton_kernels::Read;
use baton_kv::PageId;
use serde::{Deserialize, Serialize};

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
    pub tokens: Vec<u32>,
    /// The position of the first token.
    pub start: usize,
    /// The sequence's page table from position 0, at least through the last token.
    pub pages: Vec<PageId>,
    pub adapter: Option<AdapterId>,
    /// Images outside the chunk's positions are ignored.
    pub images: Vec<Arc<Image>>,
    pub reads: Vec<Read>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Image {
    /// The encoded file.
    pub data: Vec<u8>,
    /// The position of the first of `tokens`.
    pub start: usize,
    /// The span of the prompt that stands for the image: its placeholders, and any markers between them.
    pub tokens: Vec<u32>,
    /// A hash of `data`, under which the encoder caches its work.
    pub digest: [u8; 32],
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
