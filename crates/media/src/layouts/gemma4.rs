//! Gemma 4 scales an image, up or down, to the largest grid of about its shape that a budget of tokens allows.

use image::RgbImage;
use serde_json::json;

use super::layout::{Preprocessing, Resize, TileLayout};
use crate::Result;
use crate::patches::PatchFormat;
use crate::settings::ConfigFile;

/// The model was trained with these budgets, and transformers refuses others.
const BUDGETS: [u32; 5] = [70, 140, 280, 560, 1120];

#[derive(Debug)]
struct WithinBudget {
    /// The side of a token, in pixels.
    token: u32,
    budget: u32,
    markers: [u32; 2],
}

pub fn read(model: &ConfigFile, images: &ConfigFile) -> Result<Option<Preprocessing>> {
    // Checkpoints that were tuned on text keep the wrapper, but often come without one of these.
    if images.is_absent() || model.value("vision_config").is_null() {
        return Ok(None);
    }
    images.expect("do_normalize", false)?;
    let agreed = |key: &str, default: u32| {
        let side = images.side(key, Some(default))?;
        let agrees = model.side(&format!("vision_config.{key}"), Some(default))? == side;
        if agrees { Ok(side) } else { Err(images.refuse(key)) }
    };
    let (side, merged) = (agreed("patch_size", 16)?, agreed("pooling_kernel_size", 3)?);
    let budget = images.get("max_soft_tokens", Some(280))?;
    if !BUDGETS.contains(&budget) {
        return Err(images.refuse("max_soft_tokens"));
    }
    // In transformers it is the encoder that moves levels to between -1 and 1.
    let centred = images.part(&json!({
        "do_resize": images.value("do_resize"), "do_rescale": images.value("do_rescale"),
        "resample": images.get("resample", Some(3))?, "rescale_factor": images.value("rescale_factor"),
        "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5],
    }));
    let patches = PatchFormat { channels_last: true, ..PatchFormat::read(&centred, side, merged)? };
    let markers = [model.get("boi_token_id", Some(255_999))?, model.get("eoi_token_id", Some(258_882))?];
    let model = model.with_defaults(json!({"image_token_id": 258_880}));
    Preprocessing::new(&model, WithinBudget { token: side * merged, budget, markers }, patches).map(Some)
}

impl WithinBudget {
    /// Returns the columns and rows of tokens. The operations are in transformers' order, so that they round alike.
    fn fit(&self, (width, height): (u32, u32)) -> (u32, u32) {
        let (sides, token) = ([width, height].map(f64::from), f64::from(self.token));
        let factor = (f64::from(self.budget) * token * token / (sides[0] * sides[1])).sqrt();
        match sides.map(|side| (factor * side / token) as u32) {
            [_, 0] => ((width / height).min(self.budget), 1),
            [0, _] => (1, (height / width).min(self.budget)),
            [columns, rows] => (columns, rows),
        }
    }
}

impl TileLayout for WithinBudget {
    fn most_tokens(&self) -> usize {
        self.budget as usize
    }

    fn grid(&self, size: (u32, u32)) -> Option<(u32, u32)> {
        Some(self.fit(size))
    }

    fn markers(&self, _: (u32, u32), _: &dyn Fn(&str) -> Vec<u32>) -> Vec<Vec<u32>> {
        self.markers.map(|marker| vec![marker]).into()
    }

    fn cut(&self, image: RgbImage, resize: Resize) -> Result<Vec<RgbImage>> {
        let (columns, rows) = self.fit(image.dimensions());
        Ok(vec![resize(&image, (columns * self.token, rows * self.token))?])
    }
}
