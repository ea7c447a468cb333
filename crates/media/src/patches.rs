//! Turns a tile's pixels into the numbers that an encoder reads.

use std::sync::Arc;

use image::RgbImage;
use image::imageops::FilterType;

use crate::Result;
use crate::settings::ConfigFile;

/// The pixels that the vision encoder takes at once.
#[derive(Clone, Debug)]
pub struct Tile {
    pub width: usize,
    /// The pixels are this many frames of a video, one after the other. An image is one.
    pub frames: usize,
    /// Each pixel has three levels, and the rows follow each other. A tile of audio has
    /// [other contents](crate::AudioLayout).
    pub rgb: Arc<[u8]>,
}

impl Tile {
    pub fn bytes(&self) -> usize {
        self.rgb.len()
    }
}

impl From<RgbImage> for Tile {
    fn from(image: RgbImage) -> Self {
        Self { width: image.width() as usize, frames: 1, rgb: image.into_raw().into() }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PatchFormat {
    /// The side of a patch, in pixels.
    pub side: usize,
    /// The side, in patches, of the square that makes one token.
    pub merged: usize,
    /// An encoder that was made for video takes this many frames at once, and sees a still image in each of them.
    pub(crate) frames: usize,
    /// A pixel's three levels lie together, where otherwise each channel has a plane.
    pub(crate) channels_last: bool,
    pub(crate) filter: FilterType,
    pub(crate) rescale: f32,
    pub(crate) mean: [f32; 3],
    pub(crate) deviation: [f32; 3],
}

impl PatchFormat {
    /// Each pixel is a token. An audio encoder has this format, since it too has one row for each token.
    pub(crate) const PLAIN: Self = Self {
        side: 1,
        merged: 1,
        frames: 1,
        channels_last: false,
        filter: FilterType::Nearest,
        rescale: 1.0,
        mean: [0.0; 3],
        deviation: [1.0; 3],
    };

    pub(crate) fn read(images: &ConfigFile, side: u32, merged: u32) -> Result<Self> {
        for switch in ["do_resize", "do_rescale", "do_normalize"] {
            images.expect(switch, true)?;
        }
        let filter = read_filter(images)?;
        Ok(Self {
            side: side as usize,
            merged: merged as usize,
            frames: 1,
            channels_last: false,
            filter,
            rescale: images.get("rescale_factor", Some(1.0 / 255.0))?,
            mean: images.get("image_mean", None)?,
            deviation: images.get("image_std", None)?,
        })
    }

    /// Returns the filter that scales a video's frames. A worker reads them as it does images, so any other setting
    /// that differs is refused.
    pub(crate) fn agreed_filter(&self, videos: &ConfigFile) -> Result<FilterType> {
        for switch in ["do_resize", "do_rescale", "do_normalize"] {
            videos.expect(switch, true)?;
        }
        videos.expect("rescale_factor", self.rescale)?;
        videos.expect("image_mean", self.mean)?;
        videos.expect("image_std", self.deviation)?;
        videos.expect("patch_size", self.side)?;
        videos.expect("merge_size", self.merged)?;
        videos.expect("temporal_patch_size", self.frames)?;
        if videos.value("resample").is_null() { Ok(self.filter) } else { read_filter(videos) }
    }

    /// Returns how many numbers a patch has.
    pub fn values(&self) -> usize {
        3 * self.frames * self.side.pow(2)
    }

    pub fn per_token(&self) -> usize {
        self.merged.pow(2)
    }

    /// Returns a tile's columns and rows of tokens, unless it is not made of whole tokens.
    pub fn grid(&self, tile: &Tile) -> Option<[usize; 2]> {
        let token = self.side * self.merged;
        let (columns, rows) = (tile.width / token, tile.bytes().checked_div(3 * tile.frames * tile.width)? / token);
        let is_whole = rows > 0 && 3 * tile.frames * columns * rows * token * token == tile.bytes();
        (is_whole && [1, self.frames].contains(&tile.frames)).then_some([columns, rows])
    }

    pub fn tokens(&self, tile: &Tile) -> usize {
        self.grid(tile).map_or(0, |[columns, rows]| columns * rows)
    }

    /// Appends the normalized pixels of the patch in this column and row, as `[channel][frame][y][x]` or `[y][x][channel]`.
    pub fn append(&self, tile: &Tile, [column, row]: [usize; 2], values: &mut Vec<f32>) {
        let line = |y: usize| tile.rgb[3 * (y * tile.width + column * self.side)..][..3 * self.side].chunks(3);
        let height = tile.bytes() / (3 * tile.frames * tile.width);
        let pixels = |frame: usize| (frame % tile.frames * height + row * self.side..).take(self.side).flat_map(line);
        let level = |pixel: &[u8], channel: usize| {
            (f32::from(pixel[channel]) * self.rescale - self.mean[channel]) / self.deviation[channel]
        };
        if self.channels_last {
            return values.extend(pixels(0).flat_map(|pixel| [0, 1, 2].map(|channel| level(pixel, channel))));
        }
        for channel in 0..3 {
            values.extend((0..self.frames).flat_map(pixels).map(|pixel| level(pixel, channel)));
        }
    }
}

fn read_filter(images: &ConfigFile) -> Result<FilterType> {
    match images.get("resample", None)? {
        1 => Ok(FilterType::Lanczos3),
        2 => Ok(FilterType::Triangle),
        3 => Ok(FilterType::CatmullRom),
        _ => Err(images.refuse("resample")),
    }
}
