//! One model's way to turn images into tiles and into tokens.

use std::ops::Range;

use image::{RgbImage, imageops};
use serde_json::Value;

use crate::audio::AudioLayout;
use crate::decode::{decode, measure};
use crate::layouts::{self, Preprocessing};
use crate::patches::{PatchFormat, Tile};
use crate::settings::{CONFIG_FILES, ConfigFile};
use crate::{Error, MediaKind, Result};

/// The most images in one prompt.
pub const MAX_IMAGES: usize = 32;

#[derive(Clone, Debug)]
pub struct Processor(Preprocessing);

/// A prompt with each placeholder replaced by the tokens of its image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Expanded {
    pub tokens: Vec<u32>,
    /// For each image, where in `tokens` it stands.
    pub spans: Vec<Range<usize>>,
    /// For each image, its columns and rows of tokens, unless all of the model's tiles are alike.
    /// LLaVA-NeXT has its columns and rows of tiles here.
    pub grids: Vec<Option<(u32, u32)>>,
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
    /// Tells whether checkpoints of this type can take images.
    pub fn knows(model_type: &str) -> bool {
        layouts::find(model_type).is_some()
    }

    /// Returns `None` for a model that takes no images. `file` gives the contents of those [`CONFIG_FILES`] that exist.
    pub fn from_files<'a>(file: impl Fn(&str) -> Option<&'a [u8]>) -> Result<Option<Self>> {
        let [model, older, newer] = CONFIG_FILES.map(|name| ConfigFile::parse(name, file(name)));
        let model = model?;
        if let Some(names) = model.vision_tower_files() {
            let [tower, images] = names.map(|name| ConfigFile::parse(&name, file(&name)));
            return Ok(Some(Self(layouts::yi::read(&model, &tower?, &images?)?)));
        }
        let Some(read) = model.value("model_type").as_str().and_then(layouts::find) else { return Ok(None) };
        let newer = newer?;
        let hears = model.value("model_type") == "qwen3_asr";
        let images = match newer.value(if hears { "feature_extractor" } else { "image_processor" }) {
            Value::Null => older?,
            section => newer.part(section),
        };
        Ok(read(&model, &images)?.map(Self))
    }

    /// Whether a model takes video is for [`VideoProcessor`](crate::VideoProcessor) to say.
    pub fn takes(&self, kind: MediaKind) -> bool {
        kind == if self.audio().is_some() { MediaKind::Audio } else { MediaKind::Image }
    }

    /// Returns `None` for a model that takes no audio. One that does takes no images.
    pub fn audio(&self) -> Option<&AudioLayout> {
        self.0.layout.audio()
    }

    pub fn patches(&self) -> PatchFormat {
        self.0.patches
    }

    /// This token stands for a whole image, until the prompt is expanded.
    pub fn placeholder(&self) -> u32 {
        self.0.placeholder
    }

    /// The encoder's embeddings take the place of this token's.
    pub fn image_token(&self) -> u32 {
        self.0.image_token
    }

    /// No tile has more tokens than this.
    pub fn most_tokens(&self) -> usize {
        self.0.layout.most_tokens()
    }

    /// Returns the most tokens that each of the encoder's lanes takes, in rising order. A lane works on one tile at a
    /// time, so where tiles vary, small ones have lanes of their own and need not wait for a large one.
    pub fn lanes(&self) -> Vec<usize> {
        let shares: &[usize] = if self.0.layout.varies() { &[16, 4, 1] } else { &[1] };
        shares.iter().map(|share| self.most_tokens() / share).collect()
    }

    /// Returns the first lane with room for a tile. A tile that is too large for all of them gets the last.
    pub fn lane(&self, tile: &Tile) -> usize {
        let (tokens, lanes) = (self.tokens(tile), self.lanes());
        lanes.partition_point(|&room| room < tokens).min(lanes.len() - 1)
    }

    /// Returns the columns and rows of the tokens that the encoder computes for a tile, unless it is malformed.
    pub fn tile_grid(&self, tile: &Tile) -> Option<[usize; 2]> {
        match self.audio() {
            Some(audio) => Some([audio.tokens_in(tile)?, 1]),
            None => self.0.patches.grid(tile),
        }
    }

    /// Returns how many embeddings the encoder gives for a tile. That may be more than it computes: zeros fill up a
    /// clip's last tile, and LLaVA-NeXT's newline follows each of its tiles.
    pub fn tokens(&self, tile: &Tile) -> usize {
        if self.0.layout.varies() { self.0.patches.tokens(tile) } else { self.tile_tokens(None) }
    }

    /// Returns the [tokens](Self::tokens) of each tile of an image, given the image's [grid](Expanded::grids).
    pub fn tile_tokens(&self, grid: Option<(u32, u32)>) -> usize {
        self.0.layout.tile_tokens(grid)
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
        let Preprocessing { ref layout, placeholder, image_token, .. } = self.0;
        let (given, places) = (sizes.len(), prompt.iter().filter(|token| **token == placeholder).count());
        if given > MAX_IMAGES {
            return Err(Error::Input(format!("the request has {given} images; the most is {MAX_IMAGES}")));
        }
        if places != given {
            return Err(Error::Input(format!("the prompt has {places} image placeholders for {given} images")));
        }
        let mut texts = Vec::from_iter(prompt.split(|token| *token == placeholder).map(<[u32]>::to_vec));
        layout.set_apart(&mut texts, &encode);
        let mut texts = texts.into_iter();
        let (mut tokens, mut spans) = (texts.next().unwrap_or_default(), Vec::new());
        let grids: Vec<_> = sizes.iter().map(|&size| layout.grid(size)).collect();
        for ((&size, &grid), text) in sizes.iter().zip(&grids).zip(texts) {
            let start = tokens.len();
            for (tiles_before, marker) in layout.markers(size, &encode).into_iter().enumerate() {
                if tiles_before > 0 {
                    tokens.extend(std::iter::repeat_n(image_token, self.tile_tokens(grid)));
                }
                tokens.extend(marker);
            }
            spans.push(start..tokens.len());
            tokens.extend(text);
        }
        Ok(Expanded { tokens, spans, grids })
    }

    /// Returns the [grid](Expanded::grids) of an image of this size.
    pub fn grid(&self, size: (u32, u32)) -> Option<(u32, u32)> {
        self.0.layout.grid(size)
    }

    /// Where a media item's tiles go, given its span of an expanded prompt and its grid.
    pub fn runs(&self, kind: MediaKind, prompt: &[u32], span: Range<usize>, grid: Option<(u32, u32)>) -> Vec<TileRun> {
        let per_tile = self.tile_tokens(grid);
        let is_replaced = |position: &usize| kind == MediaKind::Video || prompt[*position] == self.0.image_token;
        let places: Vec<_> = span.filter(is_replaced).collect();
        let in_turn = || (0..places.len()).map(|token| [token / per_tile, token % per_tile]).collect();
        let order = self.0.layout.order(grid, places.len()).unwrap_or_else(in_turn);
        let places: Vec<_> = places.into_iter().zip(order).collect();
        let runs =
            places.chunk_by(|&(position, [tile, token]), next| (position + 1, [tile, token + 1]) == *next).map(|run| {
                let (position, [tile, first_token]) = run[0];
                TileRun { positions: position..position + run.len(), tile, first_token }
            });
        runs.collect()
    }

    /// Decodes a media item and cuts its tiles, in the order of their tokens. It fails unless the item has this grid.
    /// `is_wanted` is asked before each scaling, and can end the work.
    pub fn tiles(
        &self,
        kind: MediaKind,
        data: &[u8],
        grid: Option<(u32, u32)>,
        is_wanted: impl Fn() -> bool,
    ) -> Result<Vec<Tile>> {
        match kind {
            MediaKind::Image => self.cut(data, grid, is_wanted),
            MediaKind::Video => Ok(vec![self.frames(data, grid)?]),
            MediaKind::Audio => match self.audio() {
                Some(audio) if grid.is_none() => audio.tiles(data, is_wanted),
                _ => Err(Error::Input("this model takes no such audio".into())),
            },
        }
    }

    /// The router has scaled a video's frames already.
    fn frames(&self, file: &[u8], grid: Option<(u32, u32)>) -> Result<Tile> {
        let tile = Tile { frames: self.0.patches.frames, ..decode(file)?.into() };
        let shape = self.0.patches.grid(&tile).map(|[columns, rows]| (columns as u32, rows as u32));
        if self.0.patches.tokens(&tile) != self.tile_tokens(grid) || grid.is_some() && grid != shape {
            return Err(Error::Input("the frames' shape is not the one that their tokens were made for".into()));
        }
        Ok(tile)
    }

    fn cut(&self, file: &[u8], grid: Option<(u32, u32)>, is_wanted: impl Fn() -> bool) -> Result<Vec<Tile>> {
        let image = decode(file)?;
        if self.grid(image.dimensions()) != grid {
            return Err(Error::Input("the image's shape is not the one that its tokens were made for".into()));
        }
        let resize = |image: &RgbImage, (width, height): (u32, u32)| {
            if !is_wanted() {
                return Err(Error::Input("the image is no longer wanted".into()));
            }
            Ok(imageops::resize(image, width, height, self.0.patches.filter))
        };
        Ok(self.0.layout.cut(image, &resize)?.into_iter().map(Tile::from).collect())
    }
}
