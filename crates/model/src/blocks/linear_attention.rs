//! Implements gated DeltaNet, KDA and Mamba2: a convolution, a matrix for each head, and a gated norm.
//!
//! Heads are cut as the KV heads are, so that a rank's state lies in its own cells of a page. Ranks that share a KV head
//! all compute its heads, since each must hold its whole state.

use std::ops::Range;

use baton_kernels::{
    Activation, Convolution, ConvolutionInputs, MatrixRecurrence, Norm, RecurrentHeads, StatePlace, UpdateRule, View,
};

use super::convolution::{load_taps, taps_of};
use super::{ForwardPass, WriteMode};
use crate::config::{DecoderConfig, LinearAttentionConfig, LinearKind, NormStyle};
use crate::loader::{Linear, ProjectionPart, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::{Result, Slice};

pub struct LinearAttention {
    /// This projection has the convolution's inputs, and then the gate, or under KDA the inputs of `expansions`.
    input: Linear,
    /// The controls have a projection of their own, because a GPU should not round them to 16 bits.
    control: Linear,
    /// Under KDA these give the steps and the gate, and `control` has only the strengths.
    expansions: Option<[Linear; 2]>,
    gate: Activation,
    convolution: Convolution,
    recurrence: MatrixRecurrence,
    /// DeltaNet and KDA normalize each head before the gate, and Mamba2 each group after it.
    norm: Norm,
    columns: Range<usize>,
    projected: ScratchBuffer,
    controls: ScratchBuffer,
    convolved: ScratchBuffer,
    ungated: ScratchBuffer,
}

/// What the input projections compute. There are queries and keys for each group, and the others for each head.
#[derive(Clone, Copy)]
enum Projected {
    Queries,
    Keys,
    Values,
    Gate,
    Steps,
    Strengths,
}

impl LinearAttention {
    pub fn load(
        loader: &mut WeightLoader,
        name: &str,
        model: &DecoderConfig,
        config: &LinearAttentionConfig,
        slice: &Slice,
        state: StatePlace,
    ) -> Result<Self> {
        let (all, kv_heads) = (config.heads, model.first_attention().kv_heads);
        let heads = config.of_kv_head(kv_heads);
        let own = slice.kv_heads.start * heads.count..slice.kv_heads.end * heads.count;
        let columns = own.start * all.value_dim..own.end * all.value_dim;
        let (rule, controls): (_, &[Projected]) = match config.kind {
            LinearKind::Mamba2 => (UpdateRule::Selective, &[Projected::Steps]),
            LinearKind::Kda { floor } => (UpdateRule::ChannelDelta { floor }, &[Projected::Strengths]),
            _ => (UpdateRule::Delta, &[Projected::Steps, Projected::Strengths]),
        };
        let is_kda = matches!(config.kind, LinearKind::Kda { .. });

        let of_kv_head = |kv_head: usize| {
            let (group, head) = (kv_head * all.groups / kv_heads, kv_head * heads.count);
            let groups = group..group + heads.groups;
            [
                (Projected::Queries, groups.clone()),
                (Projected::Keys, groups),
                (Projected::Values, head..head + heads.count),
            ]
        };
        let convolved = Vec::from_iter(slice.kv_heads.clone().flat_map(of_kv_head));
        let mut inputs = stored_parts(name, config, &convolved);
        inputs.extend(match is_kda {
            true => {
                ["f_a_proj", "g_a_proj"].map(|it| ProjectionPart::whole(format!("{name}.{it}"), all.key_dim)).to_vec()
            }
            false => stored_parts(name, config, &[(Projected::Gate, own.clone())]),
        });
        let input = loader.linear(&inputs, model.hidden, config.projection_bias)?;
        let controls = stored_parts(name, config, &Vec::from_iter(controls.iter().map(|&it| (it, own.clone()))));
        let control = loader.linear(&controls, model.hidden, config.projection_bias)?;
        let expansions = is_kda.then(|| load_expansions(loader, name, all, columns.clone())).transpose()?;

        let channels = Vec::from_iter(convolved.into_iter().flat_map(|(what, units)| channels(config, what, units)));
        let (shape, place) = ([all.inputs(), config.taps], state.after(heads.state_floats()));
        let convolution = if is_kda {
            let shape = [all.outputs(), 1, config.taps];
            let stored =
                ["q", "k", "v"].into_iter().map(|it| loader.values(&format!("{name}.{it}_conv1d.weight"), &shape));
            let stored = stored.collect::<Result<Vec<_>>>()?.concat();
            taps_of(loader, &stored, config.taps, &channels, place)?
        } else {
            load_taps(loader, &format!("{name}.conv1d"), shape, &channels, config.convolution_bias, place)?
        };

        let mut by_head = |tensor: &str| -> Result<Vec<f32>> {
            Ok(loader.values(&format!("{name}.{tensor}"), &[all.count])?[own.clone()].to_vec())
        };
        let rates = by_head("A_log")?.into_iter().map(|log| f64::from(log).exp() as f32).collect();
        let skips = if rule == UpdateRule::Selective { by_head("D")? } else { vec![0.0; own.len()] };
        let biases = if is_kda { vec![0.0; own.len()] } else { by_head("dt_bias")? };
        let parameters = [rates, biases, skips].concat();
        let parameters = loader.constant(&parameters)?.reshape(MatrixRecurrence::PARAMETERS, own.len());

        let (weights, width) = match rule {
            UpdateRule::Delta | UpdateRule::ChannelDelta { .. } => (all.value_dim, all.value_dim),
            UpdateRule::Selective => (all.outputs(), all.outputs() / all.groups),
        };
        let weight = loader.values(&format!("{name}.{}.weight", if is_kda { "o_norm" } else { "norm" }), &[weights])?;
        Ok(Self {
            input,
            control,
            expansions,
            gate: config.gate,
            convolution,
            recurrence: MatrixRecurrence { state, rule, heads, parameters },
            norm: loader.norm_of(weight, width, NormStyle::rms(model.norm.epsilon))?,
            projected: loader.buffer(ScratchSlot::Projected, input.outputs).bf16(),
            controls: loader.buffer(ScratchSlot::Small, rule.controls(all.key_dim) * own.len()),
            convolved: loader.buffer(ScratchSlot::Wide, channels.len()).bf16(),
            ungated: loader.buffer(ScratchSlot::Mixed, columns.len()).bf16(),
            columns,
        })
    }

    /// Computes this rank's heads of `output`, and saves the states that the step asks for.
    pub fn run(&self, pass: &mut ForwardPass, input: View, output: View) -> Result<()> {
        let projected = pass.project_into(input, &self.input, self.projected)?;
        let [controls, convolved, ungated] =
            [self.controls, self.convolved, self.ungated].map(|it| pass.view(it, input.rows));
        let (mut gate, steps) =
            (projected.columns(convolved.columns..projected.columns), controls.columns - self.control.outputs);
        pass.project(input, &self.control, WriteMode::Replace, controls.columns(steps..controls.columns))?;
        if let Some([to_steps, _]) = &self.expansions {
            pass.project(gate.head(0, 2, gate.columns / 2), to_steps, WriteMode::Replace, controls.columns(0..steps))?;
        }
        let inputs = ConvolutionInputs::Activated(projected.columns(0..convolved.columns));
        pass.backend.convolve(inputs, &self.convolution, convolved)?;
        pass.backend.recur(convolved, controls, &self.recurrence, ungated)?;
        if self.recurrence.rule != UpdateRule::Selective {
            pass.backend.norm(ungated, &self.norm, ungated)?;
        }
        if let Some([_, to_gate]) = &self.expansions {
            let expanded = convolved.reshape(input.rows, ungated.columns);
            pass.project(gate.head(1, 2, gate.columns / 2), to_gate, WriteMode::Replace, expanded)?;
            gate = expanded;
        }
        Ok(pass.backend.activate(gate, self.gate, Some(ungated), output.columns(self.columns.clone()))?)
    }

    /// Completes all ranks' outputs. Mamba2's norm waits for them, because a group may span ranks.
    pub fn finish(&self, pass: &mut ForwardPass, gathered: View) -> Result<()> {
        if self.recurrence.rule == UpdateRule::Selective {
            pass.backend.norm(gathered, &self.norm, gathered)?;
        }
        Ok(())
    }
}

/// Loads some outputs of KDA's second projections for the steps and for the gate.
fn load_expansions(
    loader: &mut WeightLoader,
    name: &str,
    all: RecurrentHeads,
    take: Range<usize>,
) -> Result<[Linear; 2]> {
    let [steps, gate] = ["f_b_proj", "g_b_proj"].map(|projection| {
        let part = ProjectionPart { name: format!("{name}.{projection}"), outputs: all.outputs(), take: take.clone() };
        loader.linear(&[part], all.key_dim, false)
    });
    let bias = loader.values(&format!("{name}.dt_bias"), &[all.outputs()])?;
    Ok([Linear { bias: Some(loader.constant(&bias[take])?), ..steps? }, gate?])
}

/// Returns the convolution's channels for some groups' queries or keys, or for some heads' values.
fn channels(config: &LinearAttentionConfig, what: Projected, units: Range<usize>) -> Range<usize> {
    let heads = config.heads;
    let (keys, values) = (heads.groups * heads.key_dim, heads.outputs());
    let starts = if config.kind == LinearKind::Mamba2 { [values + keys, values, 0] } else { [0, keys, 2 * keys] };
    let (start, width) = match what {
        Projected::Queries => (starts[0], heads.key_dim),
        Projected::Keys => (starts[1], heads.key_dim),
        _ => (starts[2], heads.value_dim),
    };
    start + units.start * width..start + units.end * width
}

/// Returns where the checkpoint keeps the wanted outputs, in as few parts as it can.
fn stored_parts(
    name: &str,
    config: &LinearAttentionConfig,
    wanted: &[(Projected, Range<usize>)],
) -> Vec<ProjectionPart> {
    let mut parts: Vec<ProjectionPart> = Vec::new();
    for (what, unit) in wanted.iter().flat_map(|(what, units)| units.clone().map(move |unit| (*what, unit))) {
        let (tensor, outputs, start) = locate(config, what, unit);
        let width = match what {
            Projected::Queries | Projected::Keys => config.heads.key_dim,
            Projected::Values | Projected::Gate => config.heads.value_dim,
            Projected::Steps | Projected::Strengths => 1,
        };
        let name = format!("{name}.{tensor}");
        match parts.last_mut() {
            Some(last) if last.name == name && last.take.end == start => last.take.end += width,
            _ => parts.push(ProjectionPart { name, outputs, take: start..start + width }),
        }
    }
    parts
}

/// Returns the projection that has one group's or head's outputs, its width, and the first of those outputs.
fn locate(config: &LinearAttentionConfig, what: Projected, unit: usize) -> (&'static str, usize, usize) {
    let heads @ RecurrentHeads { count, groups, key_dim, value_dim } = config.heads;
    let (gate, convolved, channel) = (heads.outputs(), heads.inputs(), || channels(config, what, unit..unit + 1).start);
    match config.kind {
        LinearKind::DeltaNet => match what {
            Projected::Gate => ("in_proj_z", gate, unit * value_dim),
            Projected::Steps => ("in_proj_a", count, unit),
            Projected::Strengths => ("in_proj_b", count, unit),
            _ => ("in_proj_qkv", convolved, channel()),
        },
        LinearKind::GroupedDeltaNet => {
            let (members, width) = (count / groups, (convolved + gate) / groups);
            let (group, member) = (unit / members, unit % members);
            let wide = |group: usize, offset: usize| ("in_proj_qkvz", convolved + gate, group * width + offset);
            match what {
                Projected::Queries => wide(unit, 0),
                Projected::Keys => wide(unit, key_dim),
                Projected::Values => wide(group, 2 * key_dim + member * value_dim),
                Projected::Gate => wide(group, 2 * key_dim + (members + member) * value_dim),
                Projected::Strengths => ("in_proj_ba", 2 * count, 2 * group * members + member),
                Projected::Steps => ("in_proj_ba", 2 * count, (2 * group + 1) * members + member),
            }
        }
        LinearKind::Kda { .. } => match what {
            Projected::Queries => ("q_proj", gate, unit * key_dim),
            Projected::Keys => ("k_proj", gate, unit * key_dim),
            Projected::Values => ("v_proj", gate, unit * value_dim),
            _ => ("b_proj", count, unit),
        },
        LinearKind::Mamba2 => {
            let start = match what {
                Projected::Gate => unit * value_dim,
                Projected::Steps | Projected::Strengths => gate + convolved + unit,
                _ => gate + channel(),
            };
            ("in_proj", gate + convolved + count, start)
        }
    }
}
