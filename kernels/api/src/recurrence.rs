//! Defines the operations that carry a recurrent state from token to token.

use baton_kv::PageLayout;

use crate::{Result, StatePlace, View, require};

/// A causal convolution of each channel with taps of its own. A head's state has a row of its channels for each tap but
/// the last: the inputs of the latest tokens, the oldest first.
#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    pub state: StatePlace,
    /// This has a row for each tap. The last is for a token's own input.
    pub weight: View,
    pub bias: Option<View>,
}

impl Convolution {
    pub fn taps(&self) -> usize {
        self.weight.rows
    }

    /// Checks the output against a step of `rows` rows, whose states have at least `state_pages` pages.
    pub fn check(&self, layout: &PageLayout, rows: usize, state_pages: usize, output: View) -> Result<()> {
        let heads = layout.kv_heads;
        let fits = output.rows == rows && output.columns > 0 && output.columns.is_multiple_of(heads);
        require!(fits, "{output:?} for {rows} rows of {heads} heads");
        require!(self.taps() > 1, "a convolution needs at least two taps");
        self.state.check(layout, state_pages, (self.taps() - 1).saturating_mul(output.columns / heads))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum ConvolutionInputs {
    /// The output is `output_gate * convolve(input_gate * values)`.
    Gated { input_gate: View, output_gate: View, values: View },
    /// The output is `silu(convolve(values))`.
    Activated(View),
}

impl ConvolutionInputs {
    /// Returns the input gate and the output gate, if there are any, and the values.
    pub fn parts(self) -> ([Option<View>; 2], View) {
        match self {
            Self::Gated { input_gate, output_gate, values } => ([Some(input_gate), Some(output_gate)], values),
            Self::Activated(values) => ([None; 2], values),
        }
    }
}

/// How a token changes a head's matrix `S`, which has a row for each key dimension, and what it reads from it. Unless
/// a rule says otherwise, `step = softplus(control + bias)`, `S` is first multiplied by `exp(-rate * step)`, and the output is
/// `Sᵀq + skip * v`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UpdateRule {
    /// Gated DeltaNet: `S += k ⊗ sigmoid(strength) * (v - Sᵀk)`. Keys are first scaled to a length of 1, and queries to
    /// `1 / sqrt(key_dim)`.
    Delta,
    /// Kimi delta attention (KDA): the delta rule with a control for each row of `S`, which is multiplied by
    /// `exp(floor * sigmoid(rate * control))`. The bias goes unused.
    ChannelDelta { floor: f32 },
    /// Mamba2, which calls the keys B and the queries C: `S += k ⊗ step * v`.
    Selective,
}

impl UpdateRule {
    /// This is added to the squared length of a query or a key.
    pub const LENGTH_EPSILON: f32 = 1e-6;

    /// Returns how many controls a token has for each head: its steps, and under the delta rules its strength.
    pub fn controls(self, key_dim: usize) -> usize {
        match self {
            Self::Delta => 2,
            Self::ChannelDelta { .. } => key_dim + 1,
            Self::Selective => 1,
        }
    }
}

/// Some heads of linear attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecurrentHeads {
    pub count: usize,
    /// The heads form this many equal groups, each of which shares one query and one key.
    pub groups: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

impl RecurrentHeads {
    /// A matrix is stored as strips of this many columns, each row after row. Both dimensions are multiples of it.
    pub const STRIP: usize = 16;
    /// A GPU keeps a matrix in the registers of one block, which bounds its sides.
    pub const MOST_KEY_DIM: usize = 256;
    pub const MOST_VALUE_DIM: usize = 128;
    /// The matrices start at a multiple of this many floats, which is two rows of a strip.
    pub const ALIGNMENT: usize = 2 * Self::STRIP;

    /// Returns the width of all the groups' queries, then their keys, then the heads' values.
    pub fn inputs(self) -> usize {
        2 * self.groups * self.key_dim + self.outputs()
    }

    pub fn outputs(self) -> usize {
        self.count * self.value_dim
    }

    pub fn state_floats(self) -> usize {
        self.key_dim * self.outputs()
    }
}

/// Linear attention, in which each head keeps one matrix in place of all earlier keys and values.
#[derive(Clone, Copy, Debug)]
pub struct MatrixRecurrence {
    pub state: StatePlace,
    pub rule: UpdateRule,
    /// These go with each KV head.
    pub heads: RecurrentHeads,
    /// This has a column for each head. Its rows are the rate, the step's bias and the skip.
    pub parameters: View,
}

impl MatrixRecurrence {
    pub const PARAMETERS: usize = 3;

    /// Checks the output against a step of `rows` rows, whose states have at least `state_pages` pages.
    pub fn check(&self, layout: &PageLayout, rows: usize, state_pages: usize, output: View) -> Result<()> {
        let heads @ RecurrentHeads { count, groups, key_dim, value_dim } = self.heads;
        let is_side = |dim: usize, most: usize| (1..=most).contains(&dim) && dim.is_multiple_of(RecurrentHeads::STRIP);
        let has_sides =
            is_side(key_dim, RecurrentHeads::MOST_KEY_DIM) && is_side(value_dim, RecurrentHeads::MOST_VALUE_DIM);
        require!(has_sides && (1..=output.columns).contains(&count) && count.is_multiple_of(groups), "{heads:?}");
        let fits = [output.rows, output.columns] == [rows, layout.kv_heads * heads.outputs()];
        require!(fits, "{output:?} for {rows} rows of {} times {heads:?}", layout.kv_heads);
        let offset = self.state.offset;
        require!(offset.is_multiple_of(RecurrentHeads::ALIGNMENT), "matrices cannot start at float {offset}");
        self.state.check(layout, state_pages, heads.state_floats())
    }
}
