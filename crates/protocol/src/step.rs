//! The work that a worker hands to its engine.

use std::sync::Arc;

use baton_kv::{BlockTable, PageId};
use serde::{Deserialize, Serialize};

use crate::output::OutputSpec;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// The pages to copy before any chunk runs, each as (from, to).
    pub copies: Vec<(PageId, PageId)>,
    pub chunks: Vec<Chunk>,
}

/// Consecutive tokens of one sequence. A chunk writes only its own positions, and those of the draft that it asks for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Chunk {
    /// The worker's job and its choice. This affects no result, but lets a group send its ranks only what has changed.
    pub sequence: (u64, u32),
    pub tokens: Vec<u32>,
    /// If set, the chunk's one token is a placeholder for what the step just before samples in its chunk of this index.
    pub follows: Option<usize>,
    /// The position of the first token.
    pub start: usize,
    /// An encoder's tokens have type 1 from this position on.
    pub second_segment: Option<u32>,
    /// The sequence's block table in each attention group, at least through the last token.
    pub tables: Vec<BlockTable>,
    pub state: StateWork,
    pub adapter: Option<AdapterId>,
    pub images: Vec<ImageRows>,
    /// The grids of the sequence's images, in order. Under M-RoPE they decide every later token's position.
    pub grids: Vec<ImageGrid>,
    pub outputs: Vec<OutputSpec>,
    pub draft: DraftWanted,
}

/// What a chunk that samples asks of the engine's drafter, if there is one.
///
/// The draft follows the first sample that is not the chunk's next token, and comes back in that sample's output. Its KV
/// is written from that sample's position on, so the draft is cut short where a block table ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DraftWanted {
    pub tokens: usize,
    /// Each draft token's output lists this many of the drafter's likeliest tokens.
    pub top_logprobs: u32,
}

/// What a chunk does with its sequence's recurrent state. It is empty for a model that has none.
///
/// A state is float32. A layer's state for one KV head lies in that head's cells of the layer's slot, from page to page.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StateWork {
    /// The pages of the state before the chunk. There are none at position 0, where the state is zero.
    pub from: Vec<PageId>,
    /// These are in rising order of their tokens.
    pub saves: Vec<StateSave>,
}

/// Asks for the state after some of a chunk's tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StateSave {
    /// This is at least 1.
    pub tokens: usize,
    /// These may be the pages that the chunk starts from.
    pub pages: Vec<PageId>,
}

impl StateWork {
    /// Every page that it reads or writes.
    pub fn pages(&self) -> impl Iterator<Item = &PageId> {
        self.from.iter().chain(self.saves.iter().flat_map(|save| &save.pages))
    }
}

/// Embeddings from the vision encoder, which take the place of some consecutive tokens' own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageRows {
    /// The first row that they replace, counted from the start of the chunk.
    pub row: usize,
    pub values: Vec<f32>,
    /// Each of these is shaped like `values`, and is added to the rows after one of the decoder's first layers.
    pub added: Vec<Vec<f32>>,
}

/// An image whose tokens lie in reading order from position `start` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageGrid {
    pub start: u32,
    pub columns: u32,
    pub rows: u32,
    /// This is set for a tile that goes on with the video of the grid before it. It then shares the rows and columns of
    /// the video's first tile, and is this many positions later in time.
    pub time: Option<u32>,
}

/// The vision encoder works on a tile in slices, each for some patches and part of a layer, so that steps can run
/// between them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum TileSlice {
    /// Begins a tile with its pixels, and abandons an unfinished one in the lane that its size gives it.
    First {
        width: usize,
        /// The pixels are this many frames of a video, one after the other. An image is one.
        frames: usize,
        rgb: Arc<[u8]>,
    },
    Next {
        lane: usize,
    },
}

/// What a slice has made of a tile's next tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TileRows {
    /// These are features for this entry of [`ImageRows::added`], or else the embeddings themselves.
    pub added: Option<usize>,
    pub values: Vec<f32>,
    /// This ends the tile.
    pub is_last: bool,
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
