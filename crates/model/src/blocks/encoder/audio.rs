//! Loads Qwen3-ASR's audio encoder. Three convolutions turn each second of a spectrogram into its tokens' rows.

use baton_kernels::{Activation, Norm, View};
use baton_media::AudioLayout;

use super::layer::PreNormLayer;
use super::parts::{EncoderEnds, EncoderParts, PatchRows};
use crate::Result;
use crate::blocks::mlp::Mlp;
use crate::blocks::{ForwardPass, WriteMode};
use crate::config::VisionConfig;
use crate::loader::{Linear, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};

/// transformers' checkpoints keep the encoder under the first prefix, and the maker's under the second.
const PREFIXES: [&str; 2] = ["model.audio_tower.", "thinker.audio_tower."];
/// A convolution reads this many places, in a square.
const TAPS: usize = 9;

struct AudioEnds {
    levels: ScratchBuffer,
    convolutions: Vec<Halving>,
    /// This reads all bands and channels that the convolutions leave of one time.
    embedding: Linear,
    bands: usize,
    positions: View,
    last_norm: Norm,
    projector: Mlp,
}

/// A convolution with a stride of 2, as a product with rows that are gathered for it. A map has a row of channels for
/// each band of each time, and then a row of zeros for the places beyond its edges.
struct Halving {
    /// These are the rows of the input map that each place of the output reads, `TAPS` at a time.
    taps: Vec<u32>,
    gathered: ScratchBuffer,
    kernel: Linear,
    output: ScratchBuffer,
}

pub fn load(
    loader: &mut WeightLoader,
    vision: &VisionConfig,
    text_hidden: usize,
    [mut bands, channels]: [usize; 2],
) -> Result<EncoderParts> {
    let VisionConfig { hidden, activation, .. } = *vision;
    let prefix = loader.prefix_of("conv_out.weight", &PREFIXES);
    let parts = ["self_attn_layer_norm", "final_layer_norm", "fc1", "fc2"];
    let layers = PreNormLayer::stack(loader, &format!("{prefix}layers"), parts, vision)?;

    let (mut times, mut inputs, mut convolutions) = (AudioLayout::SECOND_FRAMES, 1, Vec::new());
    let levels = loader.buffer_of(ScratchSlot::Activated, times * bands + 1, 1).bf16();
    for number in 1..=3 {
        let (name, taps) = (format!("{prefix}conv2d{number}"), taps(times, bands));
        (times, bands) = (times.div_ceil(2), bands.div_ceil(2));
        convolutions.push(Halving {
            gathered: loader.buffer_of(ScratchSlot::Projected, taps.len(), inputs).bf16(),
            taps,
            kernel: loader.channels_last(name, &[channels, inputs, 3, 3], inputs, true)?,
            output: loader.buffer_of(ScratchSlot::Activated, times * bands + 1, channels).bf16(),
        });
        inputs = channels;
    }

    let names = if prefix == PREFIXES[0] {
        [1, 2].map(|number| format!("model.multi_modal_projector.linear_{number}"))
    } else {
        [1, 2].map(|number| format!("{prefix}proj{number}"))
    };
    let ends = AudioEnds {
        levels,
        convolutions,
        embedding: loader.channels_last(format!("{prefix}conv_out"), &[hidden, channels * bands], channels, false)?,
        bands,
        positions: loader.constant(&sinusoids(times, hidden))?.reshape(times, hidden),
        last_norm: loader.norm(&format!("{prefix}ln_post"), hidden, vision.norm)?,
        projector: Mlp::plain(loader, names, [hidden, hidden, text_hidden], activation, true)?,
    };
    loader.refuse_unused(|name| name.starts_with(prefix))?;
    Ok(EncoderParts::new(ends, layers))
}

/// Lists what a convolution reads of a map of this shape. A checkpoint's kernels have the band as their outer axis.
fn taps(times: usize, bands: usize) -> Vec<u32> {
    let places = (0..times).step_by(2).flat_map(|time| (0..bands).step_by(2).map(move |band| (time, band)));
    let taps = places.flat_map(|(time, band)| {
        (0..TAPS).map(move |tap| {
            let (time, band) = ((time + tap % 3).wrapping_sub(1), (band + tap / 3).wrapping_sub(1));
            (if time < times && band < bands { time * bands + band } else { times * bands }) as u32
        })
    });
    taps.collect()
}

/// Returns Whisper's position embeddings, which have all sines before all cosines.
fn sinusoids(positions: usize, width: usize) -> Vec<f32> {
    let half = width / 2;
    let value = |index: usize| {
        let (position, column) = (index / width, index % width);
        let angle = position as f64 * libm::pow(10_000.0, -((column % half) as f64) / (half - 1) as f64);
        (if column < half { libm::sin(angle) } else { libm::cos(angle) }) as f32
    };
    (0..positions * width).map(value).collect()
}

impl Halving {
    /// Takes a map whose last row is yet to be zeroed, and returns another such.
    fn run(&self, pass: &mut ForwardPass, input: View) -> Result<View> {
        let (places, gathered) = (self.taps.len() / TAPS, pass.view(self.gathered, self.taps.len()));
        pass.backend.write(&vec![0.0; input.columns], input.rows(input.rows - 1..input.rows))?;
        pass.backend.gather(input, &self.taps, gathered)?;
        let map = pass.view(self.output, places + 1);
        let output = map.rows(0..places);
        let own = pass.own(output);
        pass.project(gathered.reshape(places, TAPS * input.columns), &self.kernel, WriteMode::Replace, own)?;
        pass.backend.activate(own, Activation::Gelu, None, own)?;
        pass.gather_shares(output)?;
        Ok(map)
    }
}

impl EncoderEnds for AudioEnds {
    /// `levels` has one second, frame after frame. The last of a clip may give fewer rows than the others.
    fn embed(&self, pass: &mut ForwardPass, _: &PatchRows, levels: View, residual: View) -> Result<()> {
        let mut map = pass.view(self.levels, levels.len() + 1);
        pass.backend.copy(levels, 1.0, map.reshape(levels.rows, levels.columns))?;
        for convolution in &self.convolutions {
            map = convolution.run(pass, map)?;
        }
        pass.backend.copy(self.positions.rows(0..residual.rows), 1.0, residual)?;
        let times = map.reshape(residual.rows, self.bands * map.columns);
        pass.project_shared(times, &self.embedding, WriteMode::Add(1.0), residual)
    }

    fn project(&self, pass: &mut ForwardPass, _: Option<usize>, states: View, output: View) -> Result<()> {
        pass.backend.norm(states, &self.last_norm, states)?;
        self.projector.run(pass, states, WriteMode::Replace, output)
    }
}
