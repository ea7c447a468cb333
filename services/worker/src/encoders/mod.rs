//! The calls in which an encoder gives another worker the embeddings of some tiles.

mod client;
mod desk;
mod pieces;

pub use client::{EncoderClient, FetchedTiles, TileOrder};
pub use desk::{EncodeCall, EncoderDesk};
pub use pieces::cut_pieces;

/// One call asks for at most this many tiles, all of one item of media.
pub const TILES_PER_CALL: usize = 8;
