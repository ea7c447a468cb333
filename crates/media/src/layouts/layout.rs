//! Defines what each family's image processor must say.

use std::fmt::Debug;
use std::sync::Arc;

use image::{RgbImage, imageops};

use crate::Result;
use crate::audio::AudioLayout;
use crate::patches::PatchFormat;
use crate::settings::ConfigFile;

/// Scales an image to a width and a height. It fails if the image is no longer wanted.
pub type Resize<'a> = &'a dyn Fn(&RgbImage, (u32, u32)) -> Result<RgbImage>;

/// How an image becomes tiles. Either all tiles are alike, or an image is one tile whose shape follows its own.
pub trait TileLayout: Debug + Send + Sync {
    /// No tile has more tokens than this. Tiles that are alike have exactly as many.
    fn most_tokens(&self) -> usize;

    /// Returns the columns and rows of tokens for an image of this size, unless all tiles are alike.
    /// LLaVA-NeXT gives its columns and rows of tiles instead.
    fn grid(&self, _size: (u32, u32)) -> Option<(u32, u32)> {
        None
    }

    /// Tells whether tiles differ in shape.
    fn varies(&self) -> bool {
        self.grid((1, 1)).is_some()
    }

    /// Returns how many embeddings the encoder gives for each tile of an image with this grid.
    fn tile_tokens(&self, grid: Option<(u32, u32)>) -> usize {
        grid.map_or(self.most_tokens(), |(columns, rows)| (columns as usize * rows as usize).max(1))
    }

    /// Returns a tile, and a token of it, for each of an image's `tokens`, unless the tiles simply follow each other.
    fn order(&self, _grid: Option<(u32, u32)>, _tokens: usize) -> Option<Vec<[usize; 2]>> {
        None
    }

    fn audio(&self) -> Option<&AudioLayout> {
        None
    }

    /// Returns the tokens before, between and after an image's tiles. `encode` tokenizes text.
    fn markers(&self, _size: (u32, u32), _encode: &dyn Fn(&str) -> Vec<u32>) -> Vec<Vec<u32>> {
        vec![Vec::new(); 2]
    }

    /// Changes the texts before, between and after a prompt's images, where they meet one.
    fn set_apart(&self, _texts: &mut [Vec<u32>], _encode: &dyn Fn(&str) -> Vec<u32>) {}

    /// Returns an image's tiles, in the order of their tokens.
    fn cut(&self, image: RgbImage, resize: Resize) -> Result<Vec<RgbImage>>;
}

#[derive(Clone, Debug)]
pub struct Preprocessing {
    pub layout: Arc<dyn TileLayout>,
    pub patches: PatchFormat,
    /// This token stands for a whole image, until the prompt is expanded.
    pub placeholder: u32,
    /// The encoder's embeddings take the place of this token's.
    pub image_token: u32,
}

impl Preprocessing {
    /// Describes a model whose placeholder is also its image token.
    pub fn new(model: &ConfigFile, layout: impl TileLayout + 'static, patches: PatchFormat) -> Result<Self> {
        let image_token = Self::image_token(model)?;
        Ok(Self { layout: Arc::new(layout), patches, placeholder: image_token, image_token })
    }

    pub fn image_token(model: &ConfigFile) -> Result<u32> {
        model.get("image_token_id", model.get("image_token_index", None).ok())
    }
}

/// The tile of an encoder that takes squares of one size.
#[derive(Clone, Copy, Debug)]
pub struct SquareTile {
    /// The side is in pixels.
    pub side: u32,
    pub tokens: usize,
}

impl SquareTile {
    /// `merged` is the side, in patches, of the square that makes one token.
    pub fn read(model: &ConfigFile, images: &ConfigFile, merged: u32) -> Result<(Self, PatchFormat)> {
        Self::read_section(model, "vision_config.", images, merged)
    }

    /// The keys of the encoder's settings begin with `section`.
    pub fn read_section(
        model: &ConfigFile,
        section: &str,
        images: &ConfigFile,
        merged: u32,
    ) -> Result<(Self, PatchFormat)> {
        let [side_key, patch_key] = ["image_size", "patch_size"].map(|key| format!("{section}{key}"));
        let (side, patch) = (model.side(&side_key, Some(224))?, model.side(&patch_key, Some(32))?);
        if !side.is_multiple_of(patch * merged) {
            return Err(model.refuse(&patch_key));
        }
        let tokens = ((side / patch / merged) as usize).pow(2);
        Ok((Self { side, tokens }, PatchFormat::read(images, patch, merged)?))
    }

    /// Refuses an image processor that would scale or crop a tile once more.
    pub fn check_unchanged(self, images: &ConfigFile) -> Result<()> {
        for (key, member) in [("size", "shortest_edge"), ("crop_size", "width"), ("crop_size", "height")] {
            if images.edge(key, member)? != self.side {
                return Err(images.refuse(key));
            }
        }
        Ok(())
    }

    pub fn at(self, image: &RgbImage, x: u32, y: u32) -> RgbImage {
        imageops::crop_imm(image, x, y, self.side, self.side).to_image()
    }
}
