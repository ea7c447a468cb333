//! One model's way to turn images into square tiles and into tokens.

use std::fmt::Write;
use std::ops::Range;

use image::RgbImage;
use image::imageops::{self, FilterType};
use serde_json::Value;

use crate::decode::{decode, measure};
use crate::settings::{CONFIG_FILES, ConfigFile};
use crate::{Error, Result};

/// The most images in one prompt.
pub const MAX_IMAGES: usize = 32;

#[derive(Clone, Debug)]
pub struct Processor {
    layout: TileLayout,
    placeholder: u32,
    /// The sides of a tile and of a patch, in pixels.
    tile: u32,
    patch: u32,
    merged: u32,
    filter: FilterType,
    rescale: f32,
    mean: [f32; 3],
    deviation: [f32; 3],
}

#[derive(Clone, Copy, Debug)]
enum TileLayout {
    /// The image is scaled until its short side is `shortest`, and its middle is the one tile.
    Crop { shortest: u32 },
    /// With its long side at `longest`, the image is stretched to whole tiles and cut up. One more tile shows all of it.
    Grid { longest: u32, split: bool },
}

/// The square of pixels that the vision encoder takes at once.
pub struct Tile(RgbImage);

impl Tile {
    pub fn bytes(&self) -> usize {
        self.0.len()
    }
}

/// A prompt with each placeholder replaced by the tokens of its image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Expanded {
    pub tokens: Vec<u32>,
    /// For each image, where in `tokens` it stands.
    pub spans: Vec<Range<usize>>,
}

/// Consecutive positions of a prompt that take their embeddings from one tile.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TileRun {
    pub positions: Range<usize>,
    pub tile: usize,
    /// The tile's token that goes to the first position.
    pub first_token: usize,
}

impl Processor {
    /// Returns `None` for a model that takes no images. `file` gives the contents of those [`CONFIG_FILES`] that exist.
    pub fn from_files<'a>(file: impl Fn(&str) -> Option<&'a [u8]>) -> Result<Option<Self>> {
        let [model, older, newer] = CONFIG_FILES.map(|name| ConfigFile::parse(name, file(name)));
        let model = model?;
        let read_layout = match model.value("model_type").as_str() {
            Some("idefics3") => read_grid,
            Some("llava") => read_crop,
            _ => return Ok(None),
        };
        let newer = newer?;
        let images = match newer.value("image_processor") {
            Value::Null => older?,
            section => newer.part(section),
        };
        for switch in ["do_resize", "do_rescale", "do_normalize"] {
            images.expect(switch, true)?;
        }
        let tile = model.side("vision_config.image_size", Some(224))?;
        let patch = model.side("vision_config.patch_size", Some(32))?;
        let (layout, merged) = read_layout(&model, &images, tile)?;
        if !tile.is_multiple_of(patch * merged) {
            return Err(model.refuse("vision_config.patch_size"));
        }
        let placeholder = model.get("image_token_id", model.get("image_token_index", None).ok())?;
        let filter = match images.get("resample", None)? {
            1 => FilterType::Lanczos3,
            2 => FilterType::Triangle,
            3 => FilterType::CatmullRom,
            _ => return Err(images.refuse("resample")),
        };
        let rescale = images.get("rescale_factor", Some(1.0 / 255.0))?;
        let (mean, deviation) = (images.get("image_mean", None)?, images.get("image_std", None)?);
        Ok(Some(Self { layout, placeholder, tile, patch, merged, filter, rescale, mean, deviation }))
    }

    /// The token whose embedding an image replaces.
    pub fn placeholder(&self) -> u32 {
        self.placeholder
    }

    pub fn patches_per_side(&self) -> usize {
        (self.tile / self.patch) as usize
    }

    /// The side, in patches, of the square that makes one token.
    pub fn merged_per_side(&self) -> usize {
        self.merged as usize
    }

    pub fn tokens_per_tile(&self) -> usize {
        (self.patches_per_side() / self.merged_per_side()).pow(2)
    }

    pub fn patch_values(&self) -> usize {
        3 * (self.patch as usize).pow(2)
    }

    /// Expands a prompt that has one placeholder for each image. `encode` tokenizes text, adding no special tokens.
    ///
    /// Every image is decoded in full, so that a damaged one is refused before it joins a batch. That takes time: call
    /// this where blocking is allowed.
    pub fn expand(
        &self,
        prompt: &[u32],
        images: &[impl AsRef<[u8]>],
        encode: impl Fn(&str) -> Vec<u32>,
    ) -> Result<Expanded> {
        let size = |(index, file): (usize, &_)| {
            measure(AsRef::as_ref(file)).map_err(|error| Error::Input(format!("image {index}: {error}")))
        };
        self.expand_measured(prompt, &images.iter().enumerate().map(size).collect::<Result<Vec<_>>>()?, encode)
    }

    /// The same for images whose sizes [`measure`] has given.
    pub fn expand_measured(
        &self,
        prompt: &[u32],
        sizes: &[(u32, u32)],
        encode: impl Fn(&str) -> Vec<u32>,
    ) -> Result<Expanded> {
        let (given, places) = (sizes.len(), prompt.iter().filter(|token| **token == self.placeholder).count());
        if given > MAX_IMAGES {
            return Err(Error::Input(format!("the request has {given} images; the most is {MAX_IMAGES}")));
        }
        if places != given {
            return Err(Error::Input(format!("the prompt has {places} image placeholders for {given} images")));
        }
        let mut texts = prompt.split(|token| *token == self.placeholder);
        let mut expanded = Expanded { tokens: texts.next().unwrap_or_default().to_vec(), spans: Vec::new() };
        for (&size, text) in sizes.iter().zip(texts) {
            let start = expanded.tokens.len();
            for (tiles_before, marker) in self.markers(size).iter().enumerate() {
                if tiles_before > 0 {
                    expanded.tokens.extend(std::iter::repeat_n(self.placeholder, self.tokens_per_tile()));
                }
                expanded.tokens.extend(encode(marker));
            }
            expanded.spans.push(start..expanded.tokens.len());
            expanded.tokens.extend(text);
        }
        Ok(expanded)
    }

    /// The text before, between and after an image's tiles.
    fn markers(&self, size: (u32, u32)) -> Vec<String> {
        const BORDER: &str = "<fake_token_around_image>";
        let TileLayout::Grid { longest, split } = self.layout else { return vec![String::new(); 2] };
        let (columns, rows) = self.grid(fit_longest(size, longest), split).unwrap_or_default();
        let mut markers = Vec::new();
        let mut text = String::new();
        for row in 1..=rows {
            for column in 1..=columns {
                let _ = write!(text, "{BORDER}<row_{row}_col_{column}>");
                markers.push(std::mem::take(&mut text));
            }
            text.push_str(if row < rows { "\n" } else { "\n\n" });
        }
        markers.extend([format!("{text}{BORDER}<global-img>"), BORDER.to_owned()]);
        markers
    }

    /// The columns and rows of tiles that cover a scaled image, unless it is not cut up.
    fn grid(&self, (width, height): (u32, u32), split: bool) -> Option<(u32, u32)> {
        let ratio = f64::from(width) / f64::from(height);
        let tiles = |pixels: f64| (pixels as u32).div_ceil(self.tile).max(1);
        let long = tiles(width.max(height).into());
        let stretched = f64::from(long * self.tile);
        let grid = if width >= height { (long, tiles(stretched / ratio)) } else { (tiles(stretched * ratio), long) };
        (split && long > 1).then_some(grid)
    }

    /// Where an image's tiles go, given its span of an expanded prompt.
    pub fn runs(&self, prompt: &[u32], span: Range<usize>) -> Vec<TileRun> {
        let per_tile = self.tokens_per_tile();
        let places: Vec<_> = span.filter(|&position| prompt[position] == self.placeholder).enumerate().collect();
        let runs = places.chunk_by(|a, b| a.0 / per_tile == b.0 / per_tile && a.1 + 1 == b.1).map(|run| {
            let (token, position) = run[0];
            TileRun { positions: position..position + run.len(), tile: token / per_tile, first_token: token % per_tile }
        });
        runs.collect()
    }

    /// Decodes an image and cuts its tiles, in the order of their tokens. `is_wanted` is asked before each scaling, and
    /// can end the work.
    pub fn tiles(&self, file: &[u8], is_wanted: impl Fn() -> bool) -> Result<Vec<Tile>> {
        let image = decode(file)?;
        let side = self.tile;
        let resize = |image: &RgbImage, (width, height)| {
            if !is_wanted() {
                return Err(Error::Input("the image is no longer wanted".into()));
            }
            Ok(imageops::resize(image, width, height, self.filter))
        };
        let cut = |image: &RgbImage, x, y| Tile(imageops::crop_imm(image, x, y, side, side).to_image());
        match self.layout {
            TileLayout::Crop { shortest } => {
                let short = u64::from(image.width().min(image.height()));
                let scaled = |pixels: u32| (u64::from(pixels) * u64::from(shortest) / short) as u32;
                let image = resize(&image, (scaled(image.width()), scaled(image.height())))?;
                Ok(vec![cut(&image, (image.width() - side) / 2, (image.height() - side) / 2)])
            }
            TileLayout::Grid { longest, split } => {
                let mut image = resize(&image, fit_longest(image.dimensions(), longest))?;
                let mut tiles = Vec::new();
                if let Some((columns, rows)) = self.grid(image.dimensions(), split) {
                    image = resize(&image, (columns * side, rows * side))?;
                    tiles.extend((0..rows * columns).map(|at| cut(&image, at % columns * side, at / columns * side)));
                }
                tiles.push(Tile(resize(&image, (side, side))?));
                Ok(tiles)
            }
        }
    }

    /// A tile's normalized pixels as `[patch][channel][y][x]`, with patches in reading order.
    pub fn patches(&self, tile: &Tile) -> Vec<f32> {
        let (patch, per_side) = (self.patch as usize, self.patches_per_side());
        let mut values = vec![0.0; tile.bytes()];
        for (x, y, pixel) in tile.0.enumerate_pixels() {
            let (x, y) = (x as usize, y as usize);
            let first = (y / patch * per_side + x / patch) * self.patch_values() + y % patch * patch + x % patch;
            for (channel, level) in pixel.0.into_iter().enumerate() {
                let value = (f32::from(level) * self.rescale - self.mean[channel]) / self.deviation[channel];
                values[first + channel * patch * patch] = value;
            }
        }
        values
    }
}

/// Scales the long side to `longest`, and rounds the short one up to an even number.
fn fit_longest((width, height): (u32, u32), longest: u32) -> (u32, u32) {
    let ratio = f64::from(width) / f64::from(height);
    let even = |pixels: f64| (pixels as u32).next_multiple_of(2).max(1);
    if width >= height {
        (longest, even(f64::from(longest) / ratio))
    } else {
        (even(f64::from(longest) * ratio), longest)
    }
}

/// Reads SmolVLM's layout, and the side in patches of the square that makes one token.
fn read_grid(model: &ConfigFile, images: &ConfigFile, tile: u32) -> Result<(TileLayout, u32)> {
    if images.edge("max_image_size", "longest_edge")? != tile {
        return Err(images.refuse("max_image_size"));
    }
    let (longest, split) = (images.edge("size", "longest_edge")?, images.get("do_image_splitting", Some(true))?);
    Ok((TileLayout::Grid { longest, split }, model.side("scale_factor", Some(2))?))
}

/// Reads LLaVA's layout, in which each patch is a token.
fn read_crop(_: &ConfigFile, images: &ConfigFile, tile: u32) -> Result<(TileLayout, u32)> {
    images.expect("do_center_crop", true)?;
    images.expect("do_pad", false)?;
    if (images.edge("crop_size", "width")?, images.edge("crop_size", "height")?) != (tile, tile) {
        return Err(images.refuse("crop_size"));
    }
    let shortest = images.edge("size", "shortest_edge")?;
    if shortest < tile { Err(images.refuse("size")) } else { Ok((TileLayout::Crop { shortest }, 1)) }
}
