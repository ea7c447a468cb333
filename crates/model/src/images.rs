//! Finds the embeddings for a step's image tokens, encoding each tile only when a chunk first needs it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use baton_media::{Processor, Tile};

use crate::blocks::{Pass, VisionTower};
use crate::{Chunk, Error, Image, Result};

/// The bound on cached pixels, and the same again on cached embeddings.
const CACHE_BYTES: usize = 64 << 20;

/// Rows of a step that take their embeddings from one tile.
pub struct ImageRows {
    pub rows: Range<usize>,
    tile: Arc<[f32]>,
    first_token: usize,
}

impl ImageRows {
    pub fn values(&self, hidden: usize) -> &[f32] {
        &self.tile[self.first_token * hidden..][..self.rows.len() * hidden]
    }
}

pub struct ImageEncoder {
    processor: Processor,
    tower: VisionTower,
    tiles: Recent<[u8; 32], Tile>,
    embeddings: Recent<([u8; 32], usize), f32>,
}

impl ImageEncoder {
    pub fn new(processor: Processor, tower: VisionTower) -> Self {
        Self { processor, tower, tiles: Recent::default(), embeddings: Recent::default() }
    }

    /// Adds the rows of a chunk that begins at `first_row` of its step.
    pub fn find(&mut self, pass: &mut Pass, chunk: &Chunk, first_row: usize, found: &mut Vec<ImageRows>) -> Result<()> {
        let (placeholder, per_tile) = (self.processor.placeholder(), self.processor.tokens_per_tile());
        let inside = chunk.start..chunk.start + chunk.tokens.len();
        for image in &chunk.images {
            let positions = (image.start..).zip(&image.tokens).filter(|(_, token)| **token == placeholder);
            let needed = positions.map(|(position, _)| position).enumerate().filter(|(_, at)| inside.contains(at));
            let needed: Vec<(usize, usize)> = needed.collect();
            for run in needed.chunk_by(|a, b| a.0 / per_tile == b.0 / per_tile && a.1 + 1 == b.1) {
                let (index, position) = run[0];
                let row = first_row + position - chunk.start;
                let tile = self.tile(pass, image, index / per_tile)?;
                found.push(ImageRows { rows: row..row + run.len(), tile, first_token: index % per_tile });
            }
        }
        Ok(())
    }

    fn tile(&mut self, pass: &mut Pass, image: &Image, index: usize) -> Result<Arc<[f32]>> {
        let cut = || self.processor.tiles(&image.data).map_err(|error| Error::BadStep(error.to_string()));
        let encode = || {
            let tiles = self.tiles.get_or_make(image.digest, Tile::bytes, cut)?;
            let tile = tiles.get(index).ok_or_else(|| Error::BadStep("an image has too many placeholders".into()))?;
            self.tower.encode(pass, &self.processor.patches(tile))
        };
        self.embeddings.get_or_make((image.digest, index), |_| size_of::<f32>(), encode)
    }
}

/// Keeps the newest entry, and the most recently used others that fit in [`CACHE_BYTES`].
///
/// Its contents depend only on the order of calls, so all ranks of a stage encode together.
struct Recent<K, T>(VecDeque<(K, Arc<[T]>, usize)>);

impl<K, T> Default for Recent<K, T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<K: PartialEq, T> Recent<K, T> {
    fn get_or_make(
        &mut self,
        key: K,
        item_bytes: impl Fn(&T) -> usize,
        make: impl FnOnce() -> Result<Vec<T>>,
    ) -> Result<Arc<[T]>> {
        let cached = self.0.iter().position(|entry| entry.0 == key).and_then(|index| self.0.remove(index));
        let (items, bytes) = match cached {
            Some((_, items, bytes)) => (items, bytes),
            None => make().map(|items| {
                let bytes = items.iter().map(item_bytes).sum();
                (items.into(), bytes)
            })?,
        };
        let mut total = bytes;
        self.0.retain(|entry| {
            total += entry.2;
            total <= CACHE_BYTES
        });
        self.0.push_front((key, items.clone(), bytes));
        Ok(items)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_entry_leaves_a_full_cache() {
        let mut cache = Recent::default();
        let mut made = Vec::new();
        for key in [1, 2, 1, 3, 1, 2] {
            let make = || {
                made.push(key);
                Ok(vec![key])
            };
            assert_eq!(*cache.get_or_make(key, |_| CACHE_BYTES / 2, make).unwrap(), [key]);
        }
        assert_eq!(made, [1, 2, 3, 2]);
    }
}
