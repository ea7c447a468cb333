//! Implements a layer of Gemma 4's encoder, which has its decoder's norms, and may clip what each projection reads and gives.

use baton_kernels::{Activation, Norm, Rotary, View};

use super::parts::{EncoderLayer, PatchRows};
use crate::blocks::mlp::activate;
use crate::blocks::{ForwardPass, WriteMode};
use crate::config::VisionConfig;
use crate::loader::{Linear, ProjectionPart, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::{Result, ensure};

pub struct Gemma4Layer {
    before_attention: Norm,
    /// Each of the projections of queries, keys and values is followed by a norm of its heads.
    qkv: [(ClippedLinear, Norm); 3],
    output: ClippedLinear,
    after_attention: Norm,
    before_mlp: Norm,
    gate_up: [ClippedLinear; 2],
    activation: Activation,
    down: ClippedLinear,
    after_mlp: Norm,
    normed: ScratchBuffer,
    angles: ScratchBuffer,
    projected: ScratchBuffer,
    activated: ScratchBuffer,
    delta: ScratchBuffer,
}

struct ClippedLinear {
    linear: Linear,
    /// These clamp its input, into the buffer, and its output.
    clips: Option<(Activation, ScratchBuffer, Activation)>,
}

impl ClippedLinear {
    fn load(loader: &mut WeightLoader, part: ProjectionPart, inputs: usize, clipped: bool) -> Result<Self> {
        let mut clips = None;
        if clipped {
            let buffer = loader.buffer(ScratchSlot::Mixed, inputs).bf16();
            let mut clamp = |side: &str| {
                let name = format!("{}.{side}", part.name);
                let [least, most] = ["min", "max"].map(|end| loader.values(&format!("{name}_{end}"), &[]));
                let (least, most) = (least?[0], most?[0]);
                ensure!(least <= most, Malformed, "tensor {name}_min is not below {name}_max");
                Ok(Activation::Clamp { least, most })
            };
            clips = Some((clamp("input")?, buffer, clamp("output")?));
        }
        let part = ProjectionPart { name: format!("{}.linear", part.name), ..part };
        Ok(Self { linear: loader.linear(&[part], inputs, false)?, clips })
    }

    /// Computes this rank's outputs.
    fn run(&self, pass: &mut ForwardPass, input: View, output: View) -> Result<()> {
        let Some((before, buffer, after)) = self.clips else {
            return pass.project(input, &self.linear, WriteMode::Replace, output);
        };
        let clipped = pass.view(buffer, input.rows);
        pass.backend.activate(input, before, None, clipped)?;
        pass.project(clipped, &self.linear, WriteMode::Replace, output)?;
        Ok(pass.backend.activate(output, after, None, output)?)
    }
}

impl Gemma4Layer {
    pub fn load(loader: &mut WeightLoader, layer: &str, vision: &VisionConfig, clipped: bool) -> Result<Self> {
        let VisionConfig { hidden, intermediate, heads, norm: style, activation, .. } = *vision;
        let (name, head_dim) = (|part: &str| format!("{layer}.{part}"), vision.head_dim());
        let [queries, keys, values] = ["q", "k", "v"].map(|kind| -> Result<_> {
            let name = name(&format!("self_attn.{kind}"));
            let part = ProjectionPart::heads(format!("{name}_proj"), heads, &loader.shard.share(heads), head_dim);
            let norm = match kind {
                "v" => loader.unweighted_norm(head_dim, style)?,
                _ => loader.norm(&format!("{name}_norm"), head_dim, style)?,
            };
            Ok((ClippedLinear::load(loader, part, hidden, clipped)?, norm))
        });
        let mut shared = |part: &str, inputs: usize, outputs: usize| {
            let part = loader.share(name(part), outputs)?;
            ClippedLinear::load(loader, part, inputs, clipped)
        };
        let gate_up = [shared("mlp.gate_proj", hidden, intermediate)?, shared("mlp.up_proj", hidden, intermediate)?];
        let (output, down) =
            (shared("self_attn.o_proj", hidden, hidden)?, shared("mlp.down_proj", intermediate, hidden)?);
        Ok(Self {
            before_attention: loader.norm(&name("input_layernorm"), hidden, style)?,
            qkv: [queries?, keys?, values?],
            output,
            after_attention: loader.norm(&name("post_attention_layernorm"), hidden, style)?,
            before_mlp: loader.norm(&name("pre_feedforward_layernorm"), hidden, style)?,
            activation,
            down,
            after_mlp: loader.norm(&name("post_feedforward_layernorm"), hidden, style)?,
            normed: loader.buffer(ScratchSlot::Normed, hidden).bf16(),
            angles: loader.buffer(ScratchSlot::Small, head_dim / 2),
            projected: loader.buffer(ScratchSlot::Projected, 2 * gate_up[0].linear.outputs).bf16(),
            activated: loader.buffer(ScratchSlot::Activated, intermediate).bf16(),
            delta: loader.buffer(ScratchSlot::Delta, hidden),
            gate_up,
        })
    }

    /// The first half of a head turns with its patch's column and the second with its row, each as a head of its own.
    /// `table` has the cosines for rows and for columns, and then the sines for both.
    fn rotate(&self, pass: &mut ForwardPass, heads: View, table: View) -> Result<()> {
        let (head_dim, angles) = (table.columns, pass.view(self.angles, table.rows));
        let pairs = head_dim / 4;
        for (start, axis) in [(0, 1), (head_dim / 2, 0)] {
            for part in 0..2 {
                pass.backend.copy(table.head(2 * part + axis, 4, pairs), 1.0, angles.head(part, 2, pairs))?;
            }
            pass.backend.rotate(heads, head_dim, Rotary { table: angles, start, interleaved: false })?;
        }
        Ok(())
    }

    fn project(&self, pass: &mut ForwardPass, input: View, linear: &ClippedLinear) -> Result<View> {
        let delta = pass.view(self.delta, input.rows);
        linear.run(pass, input, pass.own(delta))?;
        pass.gather_shares(delta).map(|()| delta)
    }
}

impl EncoderLayer for Gemma4Layer {
    fn heads(&self, pass: &mut ForwardPass, patches: &PatchRows, residual: View, qkv: View) -> Result<()> {
        let (normed, width) = (pass.norm(residual, &self.before_attention, self.normed)?, qkv.columns / 3);
        for (index, (linear, norm)) in self.qkv.iter().enumerate() {
            let heads = qkv.head(index, 3, width);
            linear.run(pass, normed, heads)?;
            pass.backend.norm(heads, norm, heads)?;
        }
        patches.rotary.map_or(Ok(()), |rotary| self.rotate(pass, qkv.columns(0..2 * width), rotary.table))
    }

    fn finish(&self, pass: &mut ForwardPass, attended: View, residual: View) -> Result<()> {
        let [normed, projected, activated] =
            [self.normed, self.projected, self.activated].map(|buffer| pass.view(buffer, residual.rows));
        let delta = self.project(pass, attended, &self.output)?;
        pass.backend.add_normalized(delta, &self.after_attention, residual, Some((&self.before_mlp, normed)))?;
        for (index, linear) in self.gate_up.iter().enumerate() {
            linear.run(pass, normed, projected.head(index, 2, projected.columns / 2))?;
        }
        activate(pass, projected, self.activation, activated)?;
        let delta = self.project(pass, activated, &self.down)?;
        Ok(pass.backend.add_normalized(delta, &self.after_mlp, residual, None)?)
    }
}
