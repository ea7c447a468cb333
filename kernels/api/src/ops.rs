//! The settings of the operations in [`Backend`](crate::Backend).

use crate::View;

/// How a product reaches its output: `output = (product + bias) * scale`, plus the old output if `accumulate`.
#[derive(Clone, Copy, Debug)]
pub struct Epilogue {
    /// One row, as wide as the output.
    pub bias: Option<View>,
    pub scale: f32,
    pub accumulate: bool,
}

impl Epilogue {
    pub const STORE: Self = Self { bias: None, scale: 1.0, accumulate: false };
    pub const ADD: Self = Self { accumulate: true, ..Self::STORE };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    /// Subtracts the mean first.
    Layer,
}

/// Normalizes each run of `width` columns: a whole row, or one head.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub kind: NormKind,
    pub width: usize,
    pub epsilon: f32,
    /// One row: `width` columns that all runs share, or as many columns as the input.
    pub weight: View,
    /// Shaped like `weight`.
    pub bias: Option<View>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    /// The exact form, with `erf`.
    Gelu,
    GeluTanh,
    /// `x * sigmoid(1.702 x)`.
    QuickGelu,
    Sigmoid,
    /// `cap * tanh(x / cap)`.
    SoftCap(f32),
}

/// Rotates dimensions `start..start + table.columns` of every head.
#[derive(Clone, Copy, Debug)]
pub struct Rotary {
    /// A row for each row of the step: the cosine of each pair's angle, then the sine of each.
    pub table: View,
    pub start: usize,
    /// Pairs are neighbours. Otherwise pair `i` is dimension `i` of each half of the rotated range.
    pub interleaved: bool,
}

/// Causal attention over a layer's pages. Query head `h` reads KV head `h / group`.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub layer: usize,
    /// Query heads for each KV head.
    pub group: usize,
    pub scale: f32,
    /// How many keys a query sees, its own included.
    pub window: Option<usize>,
    /// Applied to scaled scores.
    pub soft_cap: Option<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertScoring {
    Softmax,
    Sigmoid,
}

/// How router logits become a choice of experts. Ties go to the lowest index.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub scoring: ExpertScoring,
    pub top_k: usize,
    /// One row, added to the scores for choosing but not for weighting.
    pub bias: Option<View>,
    /// Experts form this many equal groups (1 for no limit) and come only from the best `top_groups`.
    pub groups: usize,
    pub top_groups: usize,
    /// A group's score is the sum of its best this many: 1 in DeepSeek-V2, 2 in V3.
    pub group_score_experts: usize,
    /// Divide the chosen weights by their sum, before `scale`.
    pub normalize: bool,
    pub scale: f32,
}

/// The sizes that decide which attention kernel can serve a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct HeadShape {
    pub key_dim: usize,
    /// 0 for latent attention.
    pub value_dim: usize,
    pub output_dim: usize,
    /// Query heads for each KV head.
    pub group: usize,
}

/// What a model will ask of its back end, besides products with the matrices that it has loaded.
#[derive(Clone, Debug, Default)]
pub struct ModelShapes {
    /// The most rows in a step.
    pub step_rows: usize,
    pub attention: Vec<HeadShape>,
}
