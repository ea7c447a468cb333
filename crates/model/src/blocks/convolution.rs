//! Implements LFM2's gated short convolution, whose state is the inputs of the last few tokens.
//!
//! Channels are cut as the KV heads are, so that a rank's state lies in its own cells of a page.

use std::ops::Range;

use baton_kernels::{Convolution, ConvolutionInputs, StatePlace, View};

use super::ForwardPass;
use crate::config::DecoderConfig;
use crate::loader::{Linear, ProjectionPart, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::{Result, Slice};

pub struct ShortConvolution {
    /// This projection has the input gate's outputs, then the output gate's, then the values.
    input: Linear,
    convolution: Convolution,
    /// Ranks that share a KV head all compute its channels, since each must hold its whole state.
    channels: Range<usize>,
    projected: ScratchBuffer,
}

impl ShortConvolution {
    pub fn load(
        loader: &mut WeightLoader,
        name: &str,
        model: &DecoderConfig,
        slice: &Slice,
        taps: usize,
        has_bias: bool,
        state: StatePlace,
    ) -> Result<Self> {
        let (hidden, width) = (model.hidden, model.hidden / model.first_attention().kv_heads);
        let channels = slice.kv_heads.start * width..slice.kv_heads.end * width;
        let parts = [0, hidden, 2 * hidden].map(|offset| ProjectionPart {
            name: format!("{name}.in_proj"),
            outputs: 3 * hidden,
            take: offset + channels.start..offset + channels.end,
        });
        let input = loader.linear(&parts, hidden, has_bias)?;

        let own = Vec::from_iter(channels.clone());
        let convolution = load_taps(loader, &format!("{name}.conv"), [hidden, taps], &own, has_bias, state)?;
        let projected = loader.buffer(ScratchSlot::Projected, input.outputs).bf16();
        Ok(Self { input, convolution, channels, projected })
    }

    /// Computes this rank's channels of `output`, and saves the states that the step asks for.
    pub fn run(&self, pass: &mut ForwardPass, input: View, output: View) -> Result<()> {
        let projected = pass.project_into(input, &self.input, self.projected)?;
        let [input_gate, output_gate, values] = [0, 1, 2].map(|part| projected.head(part, 3, self.channels.len()));
        let inputs = ConvolutionInputs::Gated { input_gate, output_gate, values };
        Ok(pass.backend.convolve(inputs, &self.convolution, output.columns(self.channels.clone()))?)
    }
}

/// Loads some channels of a convolution that is stored with `all` channels of `taps` taps.
pub fn load_taps(
    loader: &mut WeightLoader,
    name: &str,
    [all, taps]: [usize; 2],
    channels: &[usize],
    has_bias: bool,
    state: StatePlace,
) -> Result<Convolution> {
    let stored = loader.values(&format!("{name}.weight"), &[all, 1, taps])?;
    let mut convolution = taps_of(loader, &stored, taps, channels, state)?;
    if has_bias {
        let bias = loader.values(&format!("{name}.bias"), &[all])?;
        convolution.bias = Some(loader.constant(&Vec::from_iter(channels.iter().map(|&channel| bias[channel])))?);
    }
    Ok(convolution)
}

/// Makes a convolution without a bias of some channels. `stored` has the taps of one channel after another.
pub fn taps_of(
    loader: &mut WeightLoader,
    stored: &[f32],
    taps: usize,
    channels: &[usize],
    state: StatePlace,
) -> Result<Convolution> {
    let by_tap = (0..taps).flat_map(|tap| channels.iter().map(move |channel| channel * taps + tap));
    let weight = loader.constant(&Vec::from_iter(by_tap.map(|index| stored[index])))?.reshape(taps, channels.len());
    Ok(Convolution { state, weight, bias: None })
}
