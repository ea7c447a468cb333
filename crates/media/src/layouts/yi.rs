//! Yi-VL pads an image to a square of the mean colour, and scales that to its one tile. Each patch is a token.

use std::sync::Arc;

use image::{Rgb, RgbImage, imageops};
use serde_json::json;

use super::layout::{Preprocessing, Resize, SquareTile, TileLayout};
use crate::Result;
use crate::settings::ConfigFile;

/// The placeholder is not among the model's tokens, so the unknown token takes its place in an expanded prompt.
const IMAGE_TOKEN: u32 = 0;

#[derive(Debug)]
struct PaddedSquare {
    tile: SquareTile,
    ground: Rgb<u8>,
}

/// `tower` and `images` are the two files in the folder of the vision encoder.
pub fn read(model: &ConfigFile, tower: &ConfigFile, images: &ConfigFile) -> Result<Preprocessing> {
    if model.value("image_aspect_ratio") != "pad" {
        return Err(model.refuse("image_aspect_ratio"));
    }
    // The file may describe a whole CLIP, with its text encoder.
    let section = if tower.value("vision_config").is_null() { "" } else { "vision_config." };
    let images = images.with_defaults(json!({"resample": 3}));
    let (tile, patches) = SquareTile::read_section(tower, section, &images, 1)?;
    tile.check_unchanged(&images)?;
    let ground = Rgb(images.get::<[f64; 3]>("image_mean", None)?.map(|mean| (mean * 255.0) as u8));
    let placeholder = model.get("image_token_index", Some(IMAGE_TOKEN))?;
    Ok(Preprocessing {
        layout: Arc::new(PaddedSquare { tile, ground }),
        patches,
        placeholder,
        image_token: IMAGE_TOKEN,
    })
}

impl TileLayout for PaddedSquare {
    fn most_tokens(&self) -> usize {
        self.tile.tokens
    }

    /// The square around a thin image could take gigabytes, so the long side is scaled before the other is padded.
    fn cut(&self, image: RgbImage, resize: Resize) -> Result<Vec<RgbImage>> {
        let ((width, height), side) = (image.dimensions(), self.tile.side);
        let (scaled, padded) =
            if width > height { ((side, height), (side, width)) } else { ((width, side), (height, side)) };
        let mut canvas = RgbImage::from_pixel(padded.0, padded.1, self.ground);
        let (left, top) = ((padded.0 - scaled.0) / 2, (padded.1 - scaled.1) / 2);
        imageops::replace(&mut canvas, &resize(&image, scaled)?, left.into(), top.into());
        Ok(vec![resize(&canvas, (side, side))?])
    }
}
