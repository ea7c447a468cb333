//! One model's way to turn a video into tiles, and into the text that stands for it.
//!
//! A router does all of this. A worker gets each tile as a picture that is scaled already, so it needs no codec, and
//! every worker sees the same pixels.

mod layout;
mod qwen;
mod smolvlm;

use image::RgbImage;
use image::codecs::png::PngEncoder;
use image::imageops::{self, FilterType};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::layout::VideoLayout;
pub use self::layout::{FrameSampling, MAX_FRAMES, PromptPiece, VideoTimeline};
use crate::decode::{check_shape, decode};
use crate::patches::PatchFormat;
use crate::settings::{CONFIG_FILES, ConfigFile};
use crate::{Error, Processor, Result};

pub const MAX_VIDEO_SECONDS: f64 = 7200.0;
const VIDEO_FILE: &str = "video_preprocessor_config.json";

pub struct VideoProcessor {
    layout: Box<dyn VideoLayout>,
    images: Processor,
    filter: FilterType,
}

/// All that a prompt needs of a video, but for its tiles' pixels.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VideoText {
    /// This takes the place of the video's marker. It has one [placeholder](VideoProcessor::placeholder) for each tile.
    pub pieces: Vec<PromptPiece>,
    /// The columns and rows of each tile's tokens, unless all of the model's tiles are alike.
    pub grid: Option<(u32, u32)>,
    pub tile_tokens: usize,
    /// For each tile that shares its rows and columns with the first, how many positions later in time it is.
    pub times: Vec<Option<u32>>,
}

/// A decoded frame.
pub struct VideoFrame(RgbImage);

impl VideoFrame {
    /// `read` fills in three levels for each pixel, row by row.
    pub fn read(size: (u32, u32), read: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Self> {
        check_shape("frame", size)?;
        let mut pixels = RgbImage::new(size.0, size.1);
        read(&mut pixels).map(|()| Self(pixels))
    }

    /// Takes any file that an image may be.
    pub fn decode(file: &[u8]) -> Result<Self> {
        decode(file).map(Self)
    }
}

impl VideoProcessor {
    /// Returns `None` for a model that takes no video. `file` gives the contents of those of its files that exist.
    pub fn from_files<'a>(file: impl Fn(&str) -> Option<&'a [u8]>) -> Result<Option<Self>> {
        let Some(images) = Processor::from_files(&file)? else { return Ok(None) };
        let [model, oldest, newest] = CONFIG_FILES.map(|name| ConfigFile::parse(name, file(name)));
        let (model, newest, own) = (model?, newest?, ConfigFile::parse(VIDEO_FILE, file(VIDEO_FILE))?);
        let read = match model.value("model_type").as_str() {
            Some("smolvlm") => smolvlm::read,
            Some("qwen2_vl" | "qwen2_5_vl") => qwen::read_second,
            Some("qwen3_vl" | "qwen3_vl_moe" | "qwen3_5" | "qwen3_5_moe") => qwen::read_third,
            Some("qwen4" | "qwen4_exp" | "qwen4_moe") => qwen::read_third,
            _ => return Ok(None),
        };
        let videos = match newest.value("video_processor") {
            Value::Null if own.is_absent() => oldest?,
            Value::Null => own,
            section => newest.part(section),
        };
        let filter = images.patches().agreed_filter(&videos)?;
        Ok(Some(Self { layout: read(&model, &videos, &images)?, images, filter }))
    }

    /// Each of these stands for a whole video in a prompt. Where two begin at one place, the first counts.
    pub fn markers(&self) -> Vec<Vec<PromptPiece>> {
        self.layout.markers()
    }

    /// Returns the token that is a marker by itself, unless the model marks videos by a text.
    pub fn marker_token(&self) -> Option<u32> {
        Some(self.placeholder()).filter(|token| self.markers().contains(&vec![PromptPiece::Token(*token)]))
    }

    /// This token stands for a tile, until the prompt is expanded. It may be the one that stands for an image.
    pub fn placeholder(&self) -> u32 {
        self.layout.placeholder()
    }

    /// Picks the frames that the model sees of a file. They are in order, and none comes twice.
    pub fn sample(&self, timeline: VideoTimeline, sampling: FrameSampling) -> Vec<usize> {
        let mut picked = self.layout.sample(timeline, sampling);
        picked.dedup();
        picked
    }

    /// Begins the tiles of a video of which the model sees the frames with these numbers. `first` is the first of them.
    pub fn begin(
        &self,
        timeline: VideoTimeline,
        picked: &[usize],
        first: &VideoFrame,
    ) -> Result<(VideoText, TileWriter)> {
        let (format, size) = (self.images.patches(), first.0.dimensions());
        let (scalings, grid) = self.layout.scalings(size, picked.len());
        let tile_tokens = self.images.tile_tokens(grid);
        if tile_tokens > self.images.most_tokens() {
            let most = self.images.most_tokens();
            return Err(Error::Input(format!("a frame takes {tile_tokens} tokens; this model's encoder takes {most}")));
        }
        let (pieces, tiles) = (self.layout.describe(timeline, picked), picked.len().div_ceil(format.frames));
        let time = |tile| self.layout.time(timeline, picked.len(), tile).filter(|_| tile > 0);
        let text = VideoText { pieces, grid, tile_tokens, times: (0..tiles).map(time).collect() };
        Ok((text, TileWriter { scalings, filter: self.filter, format, left: picked.len(), held: Vec::new() }))
    }
}

/// Scales frames as they are decoded, so that only one is ever held in its full size.
pub struct TileWriter {
    scalings: Vec<(u32, u32)>,
    filter: FilterType,
    format: PatchFormat,
    /// How many frames are still to come.
    left: usize,
    /// The scaled frames of the tile that is not complete yet.
    held: Vec<u8>,
}

impl TileWriter {
    /// Returns the file of the tile that this frame completes, if any. The last frame is repeated to fill its tile.
    pub fn push(&mut self, frame: VideoFrame) -> Result<Option<Vec<u8>>> {
        let scale =
            |pixels: RgbImage, &(width, height): &(u32, u32)| imageops::resize(&pixels, width, height, self.filter);
        let scaled: RgbImage = self.scalings.iter().fold(frame.0, scale);
        let tile_bytes = scaled.len() * self.format.frames;
        self.left = self.left.saturating_sub(1);
        self.held.extend_from_slice(&scaled);
        while self.left == 0 && self.held.len() < tile_bytes {
            self.held.extend_from_slice(&scaled);
        }
        let height = scaled.height() * self.format.frames as u32;
        if self.held.len() < tile_bytes {
            return Ok(None);
        }
        let tile = RgbImage::from_raw(scaled.width(), height, std::mem::take(&mut self.held));
        let (tile, mut file) = (tile.expect("every frame is scaled to one size"), Vec::new());
        // A worker decodes the tile as it does an image.
        check_shape("scaled frame", tile.dimensions())?;
        tile.write_with_encoder(PngEncoder::new(&mut file)).map_err(|error| Error::Input(error.to_string()))?;
        Ok(Some(file))
    }
}
