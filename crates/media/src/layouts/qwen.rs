//! Qwen takes an image as one tile, with its sides rounded to whole tokens and its area kept within bounds.

use image::RgbImage;
use serde_json::json;

use super::layout::{Preprocessing, Resize, TileLayout};
use crate::Result;
use crate::decode::MAX_ASPECT_RATIO;
use crate::patches::PatchFormat;
use crate::settings::ConfigFile;

/// A larger image is scaled down to this many patches, whatever its checkpoint allows. The encoder reserves memory for
/// all of them, and its attention grows with their square.
const MOST_PATCHES: u64 = 1 << 14;

#[derive(Debug)]
struct OwnShape {
    /// The side of a token, in pixels.
    token: u32,
    least_pixels: f64,
    most_pixels: f64,
}

pub fn read(model: &ConfigFile, images: &ConfigFile) -> Result<Option<Preprocessing>> {
    // Checkpoints that were trained or stripped for text keep the wrapper, but come without one of these.
    if images.is_absent() || model.value("vision_config").is_null() {
        return Ok(None);
    }
    let images = images.with_defaults(json!({
        "resample": 3, "patch_size": 14, "merge_size": 2, "temporal_patch_size": 2,
        "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
        "image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711],
    }));
    let agreed = |key: &str, in_model: &str| {
        let side = images.side(key, None)?;
        let agrees = model.side(&format!("vision_config.{in_model}"), Some(side))? == side;
        if agrees { Ok(side) } else { Err(images.refuse(key)) }
    };
    let (side, merged) = (agreed("patch_size", "patch_size")?, agreed("merge_size", "spatial_merge_size")?);
    let frames = agreed("temporal_patch_size", "temporal_patch_size")? as usize;
    let pixels = |older: &str, newer: &str| {
        let key = if images.value(older).is_null() { newer } else { older };
        match images.get::<u64>(key, None)? {
            0 => Err(images.refuse(key)),
            pixels => Ok(pixels.min(MOST_PATCHES * u64::from(side).pow(2)) as f64),
        }
    };
    let layout = OwnShape {
        token: side * merged,
        least_pixels: pixels("min_pixels", "size.shortest_edge")?,
        most_pixels: pixels("max_pixels", "size.longest_edge")?,
    };
    let is_newer =
        model.value("model_type").as_str().is_some_and(|name| name.starts_with("qwen3_5") || name.starts_with("qwen4"));
    let model = model.with_defaults(json!({"image_token_id": if is_newer { 248056 } else { 151655 }}));
    Preprocessing::new(&model, layout, PatchFormat { frames, ..PatchFormat::read(&images, side, merged)? }).map(Some)
}

/// Returns the columns and rows of tokens with which so many `frames` together have between `least` and `most` pixels.
/// The operations are in transformers' order, so that they round alike.
pub fn fit_area(sides: [f64; 2], token: u32, frames: f64, [least, most]: [f64; 2]) -> (u32, u32) {
    let token = f64::from(token);
    let mut tokens = sides.map(|side| (side / token).round_ties_even());
    let (pixels, rounded_pixels) = (frames * sides[0] * sides[1], frames * tokens[0] * tokens[1] * token * token);
    if rounded_pixels > most {
        let shrink = (pixels / most).sqrt();
        tokens = sides.map(|side| (side / shrink / token).floor().max(1.0));
    } else if rounded_pixels < least {
        let grow = (least / pixels).sqrt();
        tokens = sides.map(|side| (side * grow / token).ceil());
    }
    (tokens[0] as u32, tokens[1] as u32)
}

impl OwnShape {
    fn fit(&self, (width, height): (u32, u32)) -> (u32, u32) {
        fit_area([width, height].map(f64::from), self.token, 1.0, [self.least_pixels, self.most_pixels])
    }
}

impl TileLayout for OwnShape {
    fn most_tokens(&self) -> usize {
        let [least, most] = [self.least_pixels, self.most_pixels].map(|area| area / f64::from(self.token).powi(2));
        let ratio = MAX_ASPECT_RATIO as f64;
        // A thin image keeps one row of tokens as it shrinks, and both sides of a small one are rounded up as it grows.
        let (thin, small) = ((most * ratio).sqrt(), ((least * ratio).sqrt() + 1.0) * ((least / ratio).sqrt() + 1.0));
        most.max(thin).max(small).ceil() as usize
    }

    fn grid(&self, size: (u32, u32)) -> Option<(u32, u32)> {
        Some(self.fit(size))
    }

    fn cut(&self, image: RgbImage, resize: Resize) -> Result<Vec<RgbImage>> {
        let (columns, rows) = self.fit(image.dimensions());
        Ok(vec![resize(&image, (columns * self.token, rows * self.token))?])
    }
}
