//! Loads and runs the routed experts of a layer. Every rank holds its share of each expert's outputs.

use baton_kernels::{Activation, MatrixId, View};

use super::ForwardPass;
use super::mlp::{activate, projections};
use crate::Result;
use crate::config::MoeConfig;
use crate::loader::WeightLoader;
use crate::scratch::{ScratchBuffer, ScratchSlot};

/// Each expert's matrix for one projection, and their biases end to end, if they have any.
type LoadedProjection = (Vec<MatrixId>, Vec<f32>);

struct ExpertProjection {
    matrices: Vec<MatrixId>,
    /// This has a row for each expert.
    bias: Option<View>,
}

impl ExpertProjection {
    fn new(loader: &mut WeightLoader, (matrices, biases): LoadedProjection) -> Result<Self> {
        let bias = if biases.is_empty() { None } else { Some(loader.constant(&biases)?) };
        Ok(Self { bias: bias.map(|bias| bias.reshape(matrices.len(), biases.len() / matrices.len())), matrices })
    }
}

pub struct RoutedExperts {
    first: ExpertProjection,
    activation: Activation,
    last: ExpertProjection,
    top_k: usize,
    /// These three hold a row's choices side by side.
    projected: ScratchBuffer,
    activated: ScratchBuffer,
    outputs: ScratchBuffer,
}

impl RoutedExperts {
    /// `width` is that of an expert's input and output.
    pub fn load(loader: &mut WeightLoader, name: &str, width: usize, config: &MoeConfig) -> Result<Self> {
        let [first, last] = match load_stacked(loader, name, width, config)? {
            Some(loaded) => loaded,
            None => load_numbered(loader, name, width, config)?,
        };
        let (expert, top_k) = (config.expert, config.routing.top_k);
        let (own_width, own_middle) = (loader.shard.share(width).len(), loader.shard.share(expert.intermediate).len());
        Ok(Self {
            first: ExpertProjection::new(loader, first)?,
            activation: expert.activation,
            last: ExpertProjection::new(loader, last)?,
            top_k,
            projected: loader.buffer(ScratchSlot::Projected, top_k * expert.projections.sides() * own_middle).bf16(),
            activated: loader.buffer(ScratchSlot::Activated, top_k * expert.intermediate).bf16(),
            outputs: loader.buffer(ScratchSlot::Wide, top_k * own_width),
        })
    }

    /// Computes this rank's share of the weighted sum of the experts that the back end has chosen.
    pub fn run(&self, pass: &mut ForwardPass, input: View, own_output: View) -> Result<()> {
        let (rows, top_k) = (input.rows, self.top_k);
        let [projected, activated, outputs] = [self.projected, self.activated, self.outputs]
            .map(|buffer| pass.view(buffer, rows).reshape(rows * top_k, buffer.columns / top_k));
        let own = pass.own(activated);
        if projected.columns > own.columns && self.first.bias.is_none() {
            pass.backend.gated_expert_matmul(input, &self.first.matrices, self.activation, projected, own)?;
            pass.gather_shares(activated)?;
        } else {
            pass.backend.expert_matmul(input, &self.first.matrices, self.first.bias, projected)?;
            activate(pass, projected, self.activation, activated)?;
        }
        pass.backend.expert_matmul(activated, &self.last.matrices, self.last.bias, outputs)?;
        Ok(pass.backend.mix_experts(outputs, own_output)?)
    }
}

/// Returns `None` if the checkpoint does not stack its experts. Most families are published both ways.
fn load_stacked(
    loader: &mut WeightLoader,
    name: &str,
    width: usize,
    config: &MoeConfig,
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
    Ok(Some([loader.unstack(first, &takes, expert.bias)?, loader.unstack(last, &[own_outputs], expert.bias)?]))
}

fn load_numbered(
    loader: &mut WeightLoader,
    name: &str,
    width: usize,
    config: &MoeConfig,
) -> Result<[LoadedProjection; 2]> {
    let (expert, mut loaded) = (&config.expert, <[LoadedProjection; 2]>::default());
    // The matrices come in the order of stacked ones, so that either kind of checkpoint can replace the other.
    for (is_last, (matrices, biases)) in [false, true].into_iter().zip(&mut loaded) {
        for number in 0..config.count {
            let (first, last) = projections(loader, &format!("{name}.{number}"), expert)?;
            let (parts, inputs) =
                if is_last { (vec![loader.share(last, width)?], expert.intermediate) } else { (first, width) };
            matrices.push(loader.matrix(&parts, inputs, loader.storage)?);
            if expert.bias {
                biases.extend(loader.biases(&parts)?);
            }
        }
    }
    Ok(loaded)
}
