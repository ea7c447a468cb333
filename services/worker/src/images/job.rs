//! One job's images: where their tiles go, and what it holds of them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use baton_engine::TileEmbeddings;
use baton_kv::PageName;
use baton_media::{Processor, Tile, TileRun};
use baton_protocol::{ImageRows, Media};
use baton_sched::{JobSpec, WorkerJobId};

use crate::background::RequestKey;

/// The root of a job's page names covers its cache salt, so a hit tells nobody what another salt has sent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ImageKey {
    root: PageName,
    digest: [u8; 32],
}

/// An image, and one of its tiles.
pub type TileKey = (ImageKey, usize);

pub struct JobImages {
    pub request: RequestKey,
    pub files: Vec<(ImageKey, Media)>,
    /// Where each tile's tokens lie in the prompt, in order.
    runs: Vec<(ImageKey, TileRun)>,
    /// Which of those runs the coming chunk may reach.
    window: Range<usize>,
    /// Only a job that has one of the encoder's permits may hold embeddings or pixels.
    pub has_permit: bool,
    /// When the encoder last began a tile for it, counted in tiles.
    pub last_turn: u64,
    embeddings: BTreeMap<TileKey, Arc<TileEmbeddings>>,
    /// The decoded tiles of the image that it wants a tile of.
    pub pixels: Option<(ImageKey, Arc<[Tile]>)>,
    /// The core has yet to hear of a change in `embeddings`.
    pub has_changed: bool,
}

impl JobImages {
    pub fn new(id: WorkerJobId, spec: &JobSpec, processor: &Processor) -> Self {
        let (mut files, mut runs) = (Vec::new(), Vec::new());
        for (span, image) in spec.media.iter().zip(&spec.job().media) {
            let key = ImageKey { root: spec.root, digest: span.digest };
            files.push((key, image.clone()));
            let own = processor.runs(image.kind, &spec.job().prompt, span.start..span.start + span.length, image.grid);
            runs.extend(own.into_iter().map(|run| (key, run)));
        }
        let embeddings = BTreeMap::new();
        Self {
            request: RequestKey::of(id, spec),
            files,
            runs,
            window: 0..0,
            has_permit: false,
            last_turn: 0,
            embeddings,
            pixels: None,
            has_changed: false,
        }
    }

    /// Lets go of all that a chunk at `positions` would not need.
    pub fn move_window(&mut self, positions: Range<usize>) {
        self.window = self.runs_at(&positions);
        self.has_permit &= self.needs_permit();
        let (runs, before) = (&self.runs[self.window.clone()], self.embeddings.len());
        self.embeddings.retain(|held, _| runs.iter().any(|(image, run)| (*image, run.tile) == *held));
        self.pixels.take_if(|(held, _)| runs.iter().all(|(image, _)| image != held));
        self.has_changed |= self.embeddings.len() < before;
    }

    fn runs_at(&self, positions: &Range<usize>) -> Range<usize> {
        let first = self.runs.partition_point(|(_, run)| run.positions.end <= positions.start);
        first..first + self.runs[first..].partition_point(|(_, run)| run.positions.start < positions.end)
    }

    pub fn needs_permit(&self) -> bool {
        !self.window.is_empty()
    }

    /// The first tile that it lacks for the coming chunk.
    pub fn wanted(&self) -> Option<TileKey> {
        let mut tiles = self.runs[self.window.clone()].iter().map(|(image, run)| (*image, run.tile));
        tiles.find(|tile| !self.embeddings.contains_key(tile)).filter(|_| self.has_permit)
    }

    pub fn wants_image(&self, image: ImageKey) -> bool {
        self.wanted().is_some_and(|tile| tile.0 == image)
    }

    pub fn keep(&mut self, tile: TileKey, embeddings: Arc<TileEmbeddings>) {
        self.embeddings.insert(tile, embeddings);
        self.has_changed = true;
    }

    /// The positions that it has no embeddings for.
    pub fn unready(&self) -> Vec<Range<usize>> {
        let lacking = self.runs.iter().filter(|(image, run)| !self.embeddings.contains_key(&(*image, run.tile)));
        lacking.map(|(_, run)| run.positions.clone()).collect()
    }

    pub fn rows(&self, positions: &Range<usize>) -> Vec<ImageRows> {
        let rows = self.runs[self.runs_at(positions)]
            .iter()
            .filter_map(|(image, run)| self.embeddings.get(&(*image, run.tile))?.rows(run, positions));
        rows.collect()
    }
}
