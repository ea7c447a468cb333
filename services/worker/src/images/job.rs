//! One job's images: where their tiles go, and what it holds of them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use baton_engine::TileEmbeddings;
use baton_media::{Processor, Tile, TileRun};
use baton_protocol::{ImageRows, Media};
use baton_sched::{JobSpec, WorkerJobId};

use super::key::{BatchKey, ImageKey, TileKey, batch_of};
use super::remote::RemoteTiles;
use crate::background::RequestKey;
use crate::encoders::TileOrder;

/// Encoders are asked for the tiles of this many tokens beyond the coming chunk, so that they work while it runs.
const TOKENS_AHEAD: usize = 4096;

pub struct JobImages {
    pub request: RequestKey,
    spec: Arc<JobSpec>,
    /// The key of each of the job's media.
    keys: Vec<ImageKey>,
    /// Where each tile's tokens lie in the prompt, in order.
    runs: Vec<(ImageKey, TileRun)>,
    /// Which of those runs the coming chunk may reach.
    window: Range<usize>,
    /// The runs whose tiles it gathers. With encoders, they go on past the window.
    reach: Range<usize>,
    /// It is another worker's call on this encoder, so it wants all its runs at once.
    is_call: bool,
    /// Only a job that has one of the encoder's permits may hold pixels, and embeddings unless it is a call.
    pub has_permit: bool,
    /// When the encoder last began a tile for it, counted in tiles.
    pub last_turn: u64,
    embeddings: BTreeMap<TileKey, Arc<TileEmbeddings>>,
    pub remote: RemoteTiles,
    request_key: u64,
    /// The decoded tiles of the image that it wants a tile of.
    pub pixels: Option<(ImageKey, Arc<[Tile]>)>,
    /// The core has yet to hear of a change in `embeddings`.
    pub has_changed: bool,
}

fn tile_of((image, run): &(ImageKey, TileRun)) -> TileKey {
    (*image, run.tile)
}

impl JobImages {
    pub fn new(id: WorkerJobId, spec: &Arc<JobSpec>, processor: &Processor) -> Self {
        let (mut keys, mut runs) = (Vec::new(), Vec::new());
        for (span, image) in spec.media.iter().zip(&spec.job().media) {
            let key = ImageKey { root: spec.root, digest: span.digest };
            keys.push(key);
            let own = processor.runs(image.kind, &spec.job().prompt, span.start..span.start + span.length, image.grid);
            runs.extend(own.into_iter().map(|run| (key, run)));
        }
        Self {
            request: RequestKey::of(id, spec),
            spec: spec.clone(),
            remote: RemoteTiles::new(keys.iter().copied().zip(spec.assignment.encoders.iter().cloned())),
            request_key: if spec.assignment.request_key == 0 { rand::random() } else { spec.assignment.request_key },
            keys,
            runs,
            window: 0..0,
            reach: 0..0,
            is_call: false,
            has_permit: false,
            last_turn: 0,
            embeddings: BTreeMap::new(),
            pixels: None,
            has_changed: false,
        }
    }

    /// Makes it a call for these tiles of its one item, and returns whether the item has them all.
    pub fn answer_call(&mut self, tiles: &[usize]) -> bool {
        self.runs.retain(|(_, run)| tiles.contains(&run.tile));
        (self.is_call, self.remote) = (true, RemoteTiles::new([]));
        tiles.iter().all(|&tile| self.runs.iter().any(|(_, run)| run.tile == tile))
    }

    /// Gives a call's tiles in rising order, once it has them all.
    pub fn all_tiles(&self) -> Option<Vec<Arc<TileEmbeddings>>> {
        let is_whole = self.runs.iter().all(|run| self.embeddings.contains_key(&tile_of(run)));
        is_whole.then(|| self.embeddings.values().cloned().collect())
    }

    pub fn file(&self, image: ImageKey) -> Option<&Media> {
        Some(&self.spec.job().media[self.item(image)?])
    }

    fn item(&self, image: ImageKey) -> Option<usize> {
        self.keys.iter().position(|key| *key == image)
    }

    /// Lets go of all that it would not need for the next chunks. The positions that are `left` have yet to run.
    pub fn move_window(&mut self, left: Range<usize>, chunk_tokens: usize) {
        let next = |tokens: usize| self.runs_at(&(left.start..left.end.min(left.start + tokens)));
        let window = next(if self.is_call { left.len() } else { chunk_tokens });
        let mut reach =
            if self.remote.was_given_encoders() { next(chunk_tokens + TOKENS_AHEAD) } else { window.clone() };
        if let Some(last) = self.runs[reach.clone()].last().filter(|_| self.remote.was_given_encoders()) {
            let rest = self.runs[reach.end..].iter();
            reach.end += rest.take_while(|run| batch_of(tile_of(run)) == batch_of(tile_of(last))).count();
        }
        if (&window, &reach) == (&self.window, &self.reach) {
            return;
        }
        (self.window, self.reach) = (window, reach);
        self.has_permit &= self.needs_permit();
        let (tiles, before) =
            (BTreeSet::from_iter(self.runs[self.reach.clone()].iter().map(tile_of)), self.embeddings.len());
        self.embeddings.retain(|held, _| tiles.contains(held));
        self.remote.keep_only(|batch| tiles.iter().any(|&tile| batch_of(tile) == batch));
        let runs = &self.runs[self.window.clone()];
        self.pixels.take_if(|(held, _)| runs.iter().all(|(image, _)| image != held));
        self.has_changed |= self.embeddings.len() < before;
    }

    fn runs_at(&self, positions: &Range<usize>) -> Range<usize> {
        let first = self.runs.partition_point(|(_, run)| run.positions.end <= positions.start);
        first..first + self.runs[first..].partition_point(|(_, run)| run.positions.start < positions.end)
    }

    pub fn needs_permit(&self) -> bool {
        !self.reach.is_empty()
    }

    fn lacking(&self, runs: &Range<usize>) -> impl Iterator<Item = TileKey> {
        self.runs[runs.clone()].iter().map(tile_of).filter(|tile| !self.embeddings.contains_key(tile))
    }

    /// The tiles that it would now take from a cache.
    pub fn missing(&self) -> BTreeSet<TileKey> {
        if self.has_permit || self.is_call { self.lacking(&self.reach).collect() } else { BTreeSet::new() }
    }

    /// The first tile that it lacks for the coming chunk, and that this worker has to encode.
    pub fn wanted(&self) -> Option<TileKey> {
        self.lacking(&self.window).find(|&tile| !self.remote.expects(batch_of(tile))).filter(|_| self.has_permit)
    }

    pub fn wants_image(&self, image: ImageKey) -> bool {
        self.wanted().is_some_and(|tile| tile.0 == image)
    }

    /// The next call that it should make to an encoder.
    pub fn next_order(&self, processor: &Processor) -> Option<(BatchKey, TileOrder)> {
        let mut batches = self.lacking(&self.reach).map(batch_of);
        let batch = batches.find(|&batch| self.remote.may_ask_for(batch)).filter(|_| self.has_permit)?;
        let tiles = self.missing().into_iter().filter(|&tile| batch_of(tile) == batch);
        let item = self.item(batch.0)?;
        let order = TileOrder {
            encoder: self.remote.encoder_for(batch.0)?.clone(),
            spec: self.spec.clone(),
            item,
            tiles: tiles.map(|(_, tile)| tile).collect(),
            tile_tokens: processor.tile_tokens(self.spec.job().media[item].grid),
            request_key: self.request_key,
        };
        Some((batch, order))
    }

    pub fn request_id(&self) -> &str {
        &self.spec.job().request_id
    }

    pub fn keep(&mut self, tile: TileKey, embeddings: Arc<TileEmbeddings>) {
        self.embeddings.insert(tile, embeddings);
        self.has_changed = true;
    }

    /// The positions that it has no embeddings for.
    pub fn unready(&self) -> Vec<Range<usize>> {
        let lacking = self.runs.iter().filter(|run| !self.embeddings.contains_key(&tile_of(run)));
        lacking.map(|(_, run)| run.positions.clone()).collect()
    }

    pub fn rows(&self, positions: &Range<usize>) -> Vec<ImageRows> {
        let runs = self.runs[self.runs_at(positions)].iter();
        runs.filter_map(|run| self.embeddings.get(&tile_of(run))?.rows(&run.1, positions)).collect()
    }
}
