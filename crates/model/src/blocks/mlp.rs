//! Implements the feed-forward block, which is two projections around an activation.

use baton_kernels::{Activation, View};

use super::{ForwardPass, WriteMode};
use crate::Result;
use crate::config::{MlpConfig, Projections};
use crate::loader::{Linear, ProjectionPart, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};

pub struct Mlp {
    /// This projection has the gate's outputs, followed by the up projection's if there is one.
    first: Linear,
    activation: Activation,
    last: Linear,
    projected: ScratchBuffer,
    activated: ScratchBuffer,
}

impl Mlp {
    /// Loads a decoder's block, which is usually gated, and whose name follows `parent`.
    pub fn gated(loader: &mut WeightLoader, parent: &str, hidden: usize, config: &MlpConfig) -> Result<Self> {
        let (parts, down) = projections(loader, &format!("{parent}.{}", config.name), config)?;
        let first = loader.linear(&parts, hidden, config.bias)?;
        let last = loader.shared_linear(down, config.intermediate, hidden, config.bias)?;
        Ok(Self::new(loader, first, config.activation, last, config.intermediate))
    }

    /// Loads a block with no gate. `widths` are those of its input, its middle and its output.
    pub fn plain(
        loader: &mut WeightLoader,
        [first, last]: [String; 2],
        widths: [usize; 3],
        activation: Activation,
        bias: bool,
    ) -> Result<Self> {
        let first = loader.shared_linear(first, widths[0], widths[1], bias)?;
        let last = loader.shared_linear(last, widths[1], widths[2], bias)?;
        Ok(Self::new(loader, first, activation, last, widths[1]))
    }

    fn new(
        loader: &mut WeightLoader,
        first: Linear,
        activation: Activation,
        last: Linear,
        intermediate: usize,
    ) -> Self {
        let projected = loader.buffer(ScratchSlot::Projected, first.outputs).bf16();
        Self {
            first,
            activation,
            last,
            projected,
            activated: loader.buffer(ScratchSlot::Activated, intermediate).bf16(),
        }
    }

    pub fn run(&self, pass: &mut ForwardPass, input: View, mode: WriteMode, output: View) -> Result<()> {
        self.run_own(pass, input, mode, pass.own(output))?;
        pass.gather_shares(output)
    }

    /// Computes only this rank's share of the output.
    pub fn run_own(&self, pass: &mut ForwardPass, input: View, mode: WriteMode, own_output: View) -> Result<()> {
        let (projected, activated) = (pass.view(self.projected, input.rows), pass.view(self.activated, input.rows));
        let own = pass.own(activated);
        if projected.columns > own.columns && self.first.bias.is_none() && pass.adapted.is_empty() {
            pass.backend.gated_matmul(input, self.first.matrix, self.activation, projected, own)?;
            pass.gather_shares(activated)?;
        } else {
            pass.project(input, &self.first, WriteMode::Replace, projected)?;
            activate(pass, projected, self.activation, activated)?;
        }
        pass.project(activated, &self.last, mode, own_output)
    }
}

/// Returns this rank's parts of a block's first projection, and the name of its last.
pub fn projections(loader: &WeightLoader, name: &str, config: &MlpConfig) -> Result<(Vec<ProjectionPart>, String)> {
    let share = |projection: &str| loader.share(format!("{name}.{projection}"), config.intermediate);
    let (parts, down) = match config.projections {
        Projections::Separate { gate, up, down } => (vec![share(gate)?, share(up)?], down),
        Projections::Fused { gate_up, down } => {
            let half = share(gate_up)?;
            ([0, half.outputs].map(|offset| half.within(offset, 2 * half.outputs)).into(), down)
        }
        Projections::Ungated { up, down } => (vec![share(up)?], down),
    };
    Ok((parts, format!("{name}.{down}")))
}

/// Activates this rank's share, gated if `projected` is twice as wide as that, and gathers all shares.
pub fn activate(pass: &mut ForwardPass, projected: View, activation: Activation, output: View) -> Result<()> {
    let own = pass.own(output);
    let up = (projected.columns > own.columns).then(|| projected.columns(own.columns..projected.columns));
    pass.backend.activate(projected.columns(0..own.columns), activation, up, own)?;
    pass.gather_shares(output)
}
