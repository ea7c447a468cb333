//! Describes a normalization, which several operations include.

use crate::View;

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
    /// The weight is one row. It has `width` columns that all runs share, or as many columns as the input.
    pub weight: View,
    /// The bias is shaped like `weight`.
    pub bias: Option<View>,
}
