//! Places a tile's embeddings in a chunk.

use std::ops::Range;

use baton_media::TileRun;
use baton_protocol::ImageRows;

/// Returns the part of `run` that lies in a chunk at `positions`. `tile` has rows of `hidden` values.
pub fn image_rows(run: &TileRun, tile: &[f32], hidden: usize, positions: &Range<usize>) -> Option<ImageRows> {
    let shared = run.positions.start.max(positions.start)..run.positions.end.min(positions.end);
    if shared.is_empty() {
        return None;
    }
    let first = run.first_token + shared.start - run.positions.start;
    let values = tile[first * hidden..][..shared.len() * hidden].to_vec();
    Some(ImageRows { row: shared.start - positions.start, values })
}
