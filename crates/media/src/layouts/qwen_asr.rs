//! Qwen3-ASR takes audio in place of images. Its tiles are alike, but for a clip's last, which has fewer tokens.

use std::sync::Arc;

use image::RgbImage;

use super::layout::{Preprocessing, Resize, TileLayout};
use crate::audio::AudioLayout;
use crate::patches::PatchFormat;
use crate::settings::ConfigFile;
use crate::{Error, Result};

pub fn read(model: &ConfigFile, features: &ConfigFile) -> Result<Option<Preprocessing>> {
    let audio = AudioLayout::read(model, features)?;
    let (layout, token) = (Arc::new(audio), audio.placeholder());
    Ok(Some(Preprocessing { layout, patches: PatchFormat::PLAIN, placeholder: token, image_token: token }))
}

impl TileLayout for AudioLayout {
    fn most_tokens(&self) -> usize {
        self.tokens_of_whole_tile()
    }

    fn audio(&self) -> Option<&AudioLayout> {
        Some(self)
    }

    fn cut(&self, _: RgbImage, _: Resize) -> Result<Vec<RgbImage>> {
        Err(Error::Input("this model takes no images".into()))
    }
}
