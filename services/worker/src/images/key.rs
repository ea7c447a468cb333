//! The names under which media and their tiles are cached.

use baton_kv::PageName;

use crate::encoders::TILES_PER_CALL;

/// The root of a job's page names covers its cache salt, so a hit tells nobody what another salt has sent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ImageKey {
    pub root: PageName,
    pub digest: [u8; 32],
}

/// An image, and one of its tiles.
pub type TileKey = (ImageKey, usize);

/// An image, and a group of its tiles that go in one call to an encoder. Each call carries the image's file.
pub type BatchKey = (ImageKey, usize);

pub fn batch_of((image, tile): TileKey) -> BatchKey {
    (image, tile / TILES_PER_CALL)
}
