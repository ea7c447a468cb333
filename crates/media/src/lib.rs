//! Prepares images, video and audio for a model: cuts them into tiles, and makes the tokens that stand for them.
//!
//! Nothing here needs weights, so a router and a worker reach the same token counts from the same files.

mod audio;
mod container;
mod decode;
mod layouts;
mod patches;
mod processor;
mod settings;
mod video;

pub use audio::AudioLayout;
pub use baton_kv::MediaKind;
pub use decode::{MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, measure};
pub use patches::{PatchFormat, Tile};
pub use processor::{Expanded, MAX_IMAGES, Processor, TileRun};
pub use settings::CONFIG_FILES;
pub use video::{
    FrameSampling, MAX_FRAMES, MAX_VIDEO_SECONDS, PromptPiece, TileWriter, VideoFrame, VideoProcessor, VideoText,
    VideoTimeline,
};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The model's own files are at fault.
    #[error("{0}")]
    Config(String),
    /// The request is at fault.
    #[error("{0}")]
    Input(String),
}
