//! SmolVLM stretches an image to whole tiles and cuts it up. One more tile shows all of it.

use std::fmt::Write;

use image::RgbImage;

use super::layout::{Preprocessing, Resize, SquareTile, TileLayout};
use crate::Result;
use crate::settings::ConfigFile;

pub const BORDER: &str = "<fake_token_around_image>";

#[derive(Debug)]
struct SplitTiles {
    tile: SquareTile,
    /// The image's long side is first scaled to this.
    longest: u32,
    split: bool,
}

pub fn read(model: &ConfigFile, images: &ConfigFile) -> Result<Option<Preprocessing>> {
    let (tile, patches) = SquareTile::read(model, images, model.side("scale_factor", Some(2))?)?;
    if images.edge("max_image_size", "longest_edge")? != tile.side {
        return Err(images.refuse("max_image_size"));
    }
    let (longest, split) = (images.edge("size", "longest_edge")?, images.get("do_image_splitting", Some(true))?);
    Preprocessing::new(model, SplitTiles { tile, longest, split }, patches).map(Some)
}

/// Scales the long side, and rounds the short one up to an even number.
pub fn fit_longest((width, height): (u32, u32), longest: u32) -> (u32, u32) {
    let ratio = f64::from(width) / f64::from(height);
    let even = |pixels: f64| (pixels as u32).next_multiple_of(2).max(1);
    if width >= height {
        (longest, even(f64::from(longest) / ratio))
    } else {
        (even(f64::from(longest) * ratio), longest)
    }
}

impl SplitTiles {
    /// Returns the columns and rows of tiles that cover a scaled image, unless it is not cut up.
    fn cover(&self, (width, height): (u32, u32)) -> Option<(u32, u32)> {
        let ratio = f64::from(width) / f64::from(height);
        let tiles = |pixels: f64| (pixels as u32).div_ceil(self.tile.side).max(1);
        let long = tiles(width.max(height).into());
        let stretched = f64::from(long * self.tile.side);
        let cover = if width >= height { (long, tiles(stretched / ratio)) } else { (tiles(stretched * ratio), long) };
        (self.split && long > 1).then_some(cover)
    }
}

impl TileLayout for SplitTiles {
    fn most_tokens(&self) -> usize {
        self.tile.tokens
    }

    fn markers(&self, size: (u32, u32), encode: &dyn Fn(&str) -> Vec<u32>) -> Vec<Vec<u32>> {
        let (columns, rows) = self.cover(fit_longest(size, self.longest)).unwrap_or_default();
        let (mut markers, mut text) = (Vec::new(), String::new());
        for row in 1..=rows {
            for column in 1..=columns {
                let _ = write!(text, "{BORDER}<row_{row}_col_{column}>");
                markers.push(encode(&std::mem::take(&mut text)));
            }
            text.push_str(if row < rows { "\n" } else { "\n\n" });
        }
        markers.extend([encode(&format!("{text}{BORDER}<global-img>")), encode(BORDER)]);
        markers
    }

    fn cut(&self, image: RgbImage, resize: Resize) -> Result<Vec<RgbImage>> {
        let (mut image, side) = (resize(&image, fit_longest(image.dimensions(), self.longest))?, self.tile.side);
        let mut tiles = Vec::new();
        if let Some((columns, rows)) = self.cover(image.dimensions()) {
            image = resize(&image, (columns * side, rows * side))?;
            tiles.extend((0..rows * columns).map(|at| self.tile.at(&image, at % columns * side, at / columns * side)));
        }
        tiles.push(resize(&image, (side, side))?);
        Ok(tiles)
    }
}
