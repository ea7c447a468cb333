//! Loads and runs the routed experts of a layer. A rank holds a slice of each, or some of them whole.

use std::ops::Range;

use baton_kernels::{Activation, MatrixId, View};

use super::mlp::{activate, projections};
use super::{ForwardPass, dispatch};
use crate::config::MoeConfig;
use crate::loader::WeightLoader;
use crate::scratch::ScratchSlot;
use crate::shard::share;
use crate::spread::{ExpertBuffers, ExpertMatrices, WholeExperts};
use crate::{Result, Shard};

/// The held experts' matrices for one projection, and all experts' biases end to end, if they have any.
type LoadedProjection = (Vec<MatrixId>, Vec<f32>);

pub enum RoutedExperts {
    Sliced(Box<SlicedExperts>),
    /// This is the layer's number in the rank's table. The table has the experts, since other ranks' rows need them too.
    Whole(usize),
}

impl RoutedExperts {
    /// `width` is that of an expert's input and output.
    pub fn load(loader: &mut WeightLoader, name: &str, width: usize, config: &MoeConfig) -> Result<Self> {
        let (shard, MoeConfig { count, expert, .. }, top_k) = (loader.shard, config, config.routing.top_k);
        let (count, activation, capacity) = (*count, expert.activation, loader.rows.saturating_mul(top_k));
        let (held, spares) = shard.experts.map_or((0..count, 0), |it| (share(count, it.rank, it.ranks), it.spares));
        let cut = if shard.experts.is_some() { Shard { rank: 0, ranks: 1, ..shard } } else { shard };
        loader.shard = cut;
        let loaded = load_stacked(loader, name, width, config, &held).transpose();
        let loaded = loaded.unwrap_or_else(|| load_numbered(loader, name, width, config, &held));
        loader.shard = shard;
        let [first, last] = loaded?.map(|projection| with_bias(loader, projection, count, &held, spares));
        let projections = [first?, last?];

        let own_middle = cut.share(expert.intermediate).len();
        let mut buffer = |slot, columns| loader.buffer_of(slot, capacity, columns);
        let buffers = ExpertBuffers {
            projected: buffer(ScratchSlot::Projected, expert.projections.sides() * own_middle).bf16(),
            activated: buffer(ScratchSlot::Activated, expert.intermediate).bf16(),
            outputs: buffer(ScratchSlot::Wide, cut.share(width).len()),
        };
        if shard.experts.is_none() {
            return Ok(Self::Sliced(SlicedExperts { top_k, activation, projections, buffers }.into()));
        }
        let [dispatched, combined] = [ScratchSlot::Dispatched, ScratchSlot::Combined].map(|slot| buffer(slot, width));
        let whole = WholeExperts { count, top_k, activation, projections, capacity, buffers, dispatched, combined };
        Ok(Self::Whole(loader.holds(whole)))
    }

    /// Computes this rank's share of the weighted sum of the experts that the back end has chosen.
    pub fn run(&self, pass: &mut ForwardPass, input: View, own_output: View) -> Result<()> {
        match self {
            Self::Sliced(experts) => experts.run(pass, input, own_output),
            Self::Whole(layer) => dispatch::run(pass, *layer, input, own_output),
        }
    }
}

/// A rank's share of the outputs of every expert.
pub struct SlicedExperts {
    top_k: usize,
    activation: Activation,
    projections: [ExpertMatrices; 2],
    buffers: ExpertBuffers,
}

impl SlicedExperts {
    fn run(&self, pass: &mut ForwardPass, input: View, own_output: View) -> Result<()> {
        let ([first, last], ExpertBuffers { projected, activated, outputs }) = (&self.projections, self.buffers);
        let [projected, activated, outputs] =
            [projected, activated, outputs].map(|buffer| pass.view(buffer, input.rows * self.top_k));
        let own = pass.own(activated);
        if projected.columns > own.columns && first.bias.is_none() {
            pass.backend.gated_expert_matmul(input, &first.matrices, self.activation, projected, own)?;
            pass.gather_shares(activated)?;
        } else {
            pass.backend.expert_matmul(input, &first.matrices, first.bias, projected)?;
            activate(pass, projected, self.activation, activated)?;
        }
        pass.backend.expert_matmul(activated, &last.matrices, last.bias, outputs)?;
        Ok(pass.backend.mix_experts(outputs, own_output)?)
    }
}

/// Puts the biases of the `held` experts on the back end, with room for those of the spares.
fn with_bias(
    loader: &mut WeightLoader,
    (matrices, all_biases): LoadedProjection,
    count: usize,
    held: &Range<usize>,
    spares: usize,
) -> Result<ExpertMatrices> {
    let (rows, columns) = (held.len() + spares, all_biases.len() / count);
    let mut biases = all_biases[held.start * columns..held.end * columns].to_vec();
    biases.resize(rows * columns, 0.0);
    let bias = if biases.is_empty() { None } else { Some(loader.constant(&biases)?.reshape(rows, columns)) };
    Ok(ExpertMatrices { matrices, bias, all_biases })
}

/// Returns `None` if the checkpoint does not stack its experts. Most families are published both ways.
fn load_stacked(
    loader: &mut WeightLoader,
    name: &str,
    width: usize,
    config: &MoeConfig,
    held: &Range<usize>,
) -> Result<Option<[LoadedProjection; 2]>> {
    let MoeConfig { count, expert, interleaved, .. } = *config;
    let (middle, sides) = (expert.intermediate, expert.projections.sides());
    let [first_name, last_name] = expert.projections.stacked_names().map(|projection| format!("{name}.{projection}"));
    let mut first = loader.stack(&first_name, count, [sides * middle, width]);
    let mut last = loader.stack(&last_name, count, [width, middle]);
    if !first.exists() && !last.exists() {
        return Ok(None);
    }
    // With a gate, at most one of the two is square.
    let transposed = first.looks_transposed() || last.looks_transposed();
    (first.transposed, first.interleaved, last.transposed) = (transposed, interleaved, transposed);
    first.all.has_halves = sides == 2;
    let own = loader.share(first_name, middle)?;
    let takes: Vec<_> = (0..sides).map(|side| own.within(side * middle, sides * middle).take).collect();
    let own_outputs = loader.share(last_name, width)?.take;
    Ok(Some([
        loader.unstack(first, held, &takes, expert.bias)?,
        loader.unstack(last, held, &[own_outputs], expert.bias)?,
    ]))
}

fn load_numbered(
    loader: &mut WeightLoader,
    name: &str,
    width: usize,
    config: &MoeConfig,
    held: &Range<usize>,
) -> Result<[LoadedProjection; 2]> {
    let (expert, mut loaded) = (&config.expert, <[LoadedProjection; 2]>::default());
    // The matrices come in the order of stacked ones, so that either kind of checkpoint can replace the other.
    for (is_last, (matrices, biases)) in [false, true].into_iter().zip(&mut loaded) {
        for number in 0..config.count {
            let (first, last) = projections(loader, &format!("{name}.{number}"), expert)?;
            let (parts, inputs) =
                if is_last { (vec![loader.share(last, width)?], expert.intermediate) } else { (first, width) };
            if held.contains(&number) {
                matrices.push(loader.matrix(&parts, inputs, loader.storage)?);
            } else {
                // This checks another rank's expert, and keeps its tensors from being refused as unread.
                parts.iter().try_for_each(|part| loader.stored(part, inputs).map(drop))?;
            }
            if expert.bias {
                biases.extend(loader.biases(&parts)?);
            }
        }
    }
    Ok(loaded)
}
