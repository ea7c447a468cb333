//! Counts a clip's tokens, and cuts its spectrogram into the stretches within which the encoder attends.

use super::spectrogram::{HOP, MelFilters, SAMPLE_RATE, WINDOW, normalized};
use crate::patches::Tile;
use crate::settings::ConfigFile;
use crate::{Error, Result};

/// A worker holds a clip's samples and its spectrogram at once, which is about 70 MB at this length.
const MOST_SECONDS: usize = 600;
/// The encoder's convolutions halve the frames three times.
const FRAMES_PER_TOKEN: usize = 8;
const FLOAT: usize = size_of::<f32>();

/// How a clip becomes tiles. A tile's width is its number of frames, and its bytes are their levels, as floats.
#[derive(Clone, Copy, Debug)]
pub struct AudioLayout {
    token: u32,
    /// A frame has this many levels.
    pub bands: usize,
    /// Every tile but a clip's last is this long.
    tile_seconds: usize,
    /// Silence is added to a shorter clip.
    least_samples: usize,
}

impl AudioLayout {
    /// The encoder convolves each second by itself. A second has this many frames, and gives this many tokens.
    pub const SECOND_FRAMES: usize = SAMPLE_RATE as usize / HOP;
    pub const SECOND_TOKENS: usize = Self::SECOND_FRAMES.div_ceil(FRAMES_PER_TOKEN);

    /// `features` are the settings of the feature extractor.
    pub(crate) fn read(model: &ConfigFile, features: &ConfigFile) -> Result<Self> {
        // The maker's own checkpoints keep the settings one level down.
        let section = if model.value("thinker_config").is_null() { "" } else { "thinker_config." };
        let key = |name: &str| format!("{section}audio_config.{name}");
        let bands = model.side(&key("num_mel_bins"), Some(128))? as usize;
        let fixed = [
            (model, key("n_window"), Self::SECOND_FRAMES / 2),
            (features, "n_window".into(), Self::SECOND_FRAMES / 2),
            (features, "feature_size".into(), bands),
            (features, "sampling_rate".into(), SAMPLE_RATE as usize),
            (features, "n_fft".into(), WINDOW),
            (features, "hop_length".into(), HOP),
            (features, "dither".into(), 0),
        ];
        for (file, key, implemented) in fixed {
            if file.get(&key, Some(implemented as f64))? != implemented as f64 {
                return Err(file.refuse(&key));
            }
        }
        let tile_seconds = model.side(&key("n_window_infer"), Some(800))? as usize / Self::SECOND_FRAMES;
        if tile_seconds == 0 {
            return Err(model.refuse(&key("n_window_infer")));
        }
        let least_samples = features.get("min_length", Some(8000))?;
        if least_samples > MOST_SECONDS * SAMPLE_RATE as usize {
            return Err(features.refuse("min_length"));
        }
        let token = model.get(&format!("{section}audio_token_id"), Some(151_676))?;
        Ok(Self { token, bands, tile_seconds, least_samples })
    }

    pub fn sample_rate(&self) -> u32 {
        SAMPLE_RATE
    }

    /// This token stands for a whole clip, until the prompt is expanded.
    pub fn placeholder(&self) -> u32 {
        self.token
    }

    pub fn most_samples(&self) -> usize {
        MOST_SECONDS * SAMPLE_RATE as usize
    }

    /// Returns the tokens that take the place of a clip's placeholder.
    pub fn tokens(&self, samples: usize) -> Result<Vec<u32>> {
        Ok(vec![self.token; tokens_of(self.padded(samples)? / HOP)])
    }

    pub(crate) fn tokens_of_whole_tile(&self) -> usize {
        self.tile_seconds * Self::SECOND_TOKENS
    }

    /// Returns how many tokens a tile has, unless it is not made of whole frames.
    pub(crate) fn tokens_in(&self, tile: &Tile) -> Option<usize> {
        let is_whole = tile.width > 0 && tile.width.checked_mul(self.bands * FLOAT) == Some(tile.bytes());
        is_whole.then(|| tokens_of(tile.width))
    }

    /// Returns the levels of one of a tile's seconds, frame after frame. Zeros fill up a clip's last.
    pub fn second(&self, tile: &Tile, second: usize) -> Vec<f32> {
        let length = Self::SECOND_FRAMES * self.bands;
        floats(&tile.rgb[second * length * FLOAT..]).chain(std::iter::repeat(0.0)).take(length).collect()
    }

    /// Makes the tiles of a clip of little-endian floats. `is_wanted` is asked before each, and can end the work.
    pub(crate) fn tiles(&self, samples: &[u8], is_wanted: impl Fn() -> bool) -> Result<Vec<Tile>> {
        let length = self.padded(samples.len() / FLOAT)?;
        let clip: Vec<f32> = floats(samples).chain(std::iter::repeat(0.0)).take(length).collect();
        let (filters, frames, step) =
            (MelFilters::new(self.bands), length / HOP, self.tile_seconds * Self::SECOND_FRAMES);
        // Files of floats may hold any number, and the power of a larger one could overflow.
        if !clip.iter().all(|sample| sample.abs() < 1e12) {
            return Err(Error::Input("the audio has samples that are not numbers, or are far out of range".into()));
        }
        let mut stretches = Vec::new();
        for first in (0..frames).step_by(step) {
            if !is_wanted() {
                return Err(Error::Input("the audio is no longer wanted".into()));
            }
            stretches.push(filters.levels(&clip, first..frames.min(first + step)));
        }
        let highest = stretches.iter().flatten().copied().fold(f32::MIN, f32::max);
        let tile = |levels: Vec<f32>| Tile {
            width: levels.len() / self.bands,
            frames: 1,
            rgb: levels.iter().flat_map(|&level| normalized(level, highest).to_le_bytes()).collect(),
        };
        Ok(stretches.into_iter().map(tile).collect())
    }

    /// Returns how many samples the spectrogram is made of, or refuses a clip of this length.
    fn padded(&self, samples: usize) -> Result<usize> {
        if samples > self.most_samples() {
            return Err(Error::Input(format!("the audio is longer than {MOST_SECONDS} seconds")));
        }
        match samples.max(self.least_samples) {
            padded if samples > 0 && padded >= WINDOW => Ok(padded),
            _ => Err(Error::Input(format!("the audio is too short, with {samples} samples"))),
        }
    }
}

fn tokens_of(frames: usize) -> usize {
    let (seconds, rest) = (frames / AudioLayout::SECOND_FRAMES, frames % AudioLayout::SECOND_FRAMES);
    seconds * AudioLayout::SECOND_TOKENS + rest.div_ceil(FRAMES_PER_TOKEN)
}

fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks::<FLOAT>().0.iter().map(|float| f32::from_le_bytes(*float))
}
