//! Gemma 3 stretches an image to one square tile, and sets it apart from the text by blank lines.

use std::sync::Arc;

use image::RgbImage;
use serde_json::json;

use super::layout::{Preprocessing, Resize, SquareTile, TileLayout};
use crate::Result;
use crate::settings::ConfigFile;

/// Gemma's vocabulary has a token for each run of up to this many line breaks, and they merge with nothing else.
const LONGEST_RUN: usize = 31;
/// At most this many tokens beside an image are tokenized again, which bounds the work.
const MOST_JOINED_TOKENS: usize = 16;

#[derive(Debug)]
struct Stretched {
    tile: SquareTile,
    markers: [u32; 2],
}

pub fn read(model: &ConfigFile, images: &ConfigFile) -> Result<Option<Preprocessing>> {
    // Checkpoints that were tuned on text keep the wrapper, but often come without one of these.
    if images.is_absent() || model.value("vision_config").is_null() {
        return Ok(None);
    }
    let images = images.with_defaults(json!({
        "resample": 2, "size": {"height": 224, "width": 224},
        "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5],
    }));
    images.expect("do_pan_and_scan", false)?;
    let patches = model.side("vision_config.image_size", None)? / model.side("vision_config.patch_size", None)?;
    let tokens: u32 = model.get("mm_tokens_per_image", Some(256))?;
    let merged = patches.checked_div(tokens.isqrt()).filter(|merged| *merged > 0);
    let (tile, patches) = SquareTile::read(model, &images, merged.ok_or_else(|| model.refuse("mm_tokens_per_image"))?)?;
    if tile.tokens != tokens as usize {
        return Err(model.refuse("mm_tokens_per_image"));
    }
    if (images.edge("size", "width")?, images.edge("size", "height")?) != (tile.side, tile.side) {
        return Err(images.refuse("size"));
    }
    let token = |name: &str, default: u32| {
        model.get(&format!("{name}_token_id"), Some(model.get(&format!("{name}_token_index"), Some(default))?))
    };
    let markers = [token("boi", 255_999)?, token("eoi", 256_000)?];
    let (layout, image_token) = (Arc::new(Stretched { tile, markers }), token("image", 262_144)?);
    Ok(Some(Preprocessing { layout, patches, placeholder: markers[0], image_token }))
}

impl TileLayout for Stretched {
    fn most_tokens(&self) -> usize {
        self.tile.tokens
    }

    fn markers(&self, _: (u32, u32), _: &dyn Fn(&str) -> Vec<u32>) -> Vec<Vec<u32>> {
        self.markers.map(|marker| vec![marker]).into()
    }

    /// transformers adds the blank lines before it tokenizes, so they merge with any line breaks beside them.
    fn set_apart(&self, texts: &mut [Vec<u32>], encode: &dyn Fn(&str) -> Vec<u32>) {
        let runs: Vec<_> = (1..=LONGEST_RUN).map(|breaks| (encode(&"\n".repeat(breaks)), breaks)).collect();
        let breaks_of = |token: &u32| runs.iter().find(|(run, _)| *run == [*token]).map(|(_, breaks)| *breaks);
        let join = |edge: &mut dyn Iterator<Item = &u32>| {
            let breaks: Vec<usize> = edge.take(MOST_JOINED_TOKENS).map_while(breaks_of).collect();
            (breaks.len(), encode(&"\n".repeat(2 + breaks.iter().sum::<usize>())))
        };
        for after in 1..texts.len() {
            let before = &mut texts[after - 1];
            let (replaced, tokens) = join(&mut before.iter().rev());
            before.splice(before.len() - replaced.., tokens);
            let (replaced, tokens) = join(&mut texts[after].iter());
            texts[after].splice(..replaced, tokens);
        }
    }

    fn cut(&self, image: RgbImage, resize: Resize) -> Result<Vec<RgbImage>> {
        Ok(vec![resize(&image, (self.tile.side, self.tile.side))?])
    }
}
