//! Defines the parts in which encoders differ. Each works row by row, so it can be given any of a tile's patches.

use std::ops::Range;

use baton_kernels::{Rotary, View};

use crate::Result;
use crate::blocks::ForwardPass;

/// The rows of a tile that one slice works on.
pub struct PatchRows<'a> {
    pub rows: Range<usize>,
    /// Each row's patch has this column and row.
    pub places: &'a [[usize; 2]],
    /// The whole tile has this many columns and rows of patches.
    pub grid: [usize; 2],
    /// For [`EncoderLayer::heads`], this has the rows' rotary encoding if the encoder has one.
    pub rotary: Option<Rotary>,
}

/// The blocks before and after the layers.
pub trait EncoderEnds: Send {
    /// Starts the residual stream from normalized pixels, which are zero in the row of a class token.
    fn embed(&self, pass: &mut ForwardPass, patches: &PatchRows, pixels: View, residual: View) -> Result<()>;

    /// Makes tokens of their patches' states, which it may overwrite. A token's patches are consecutive rows. The
    /// states come from the last layer, or else from the tap with this index.
    fn project(&self, pass: &mut ForwardPass, tap: Option<usize>, patches: View, output: View) -> Result<()>;

    /// Returns the embedding of the tokens that a tile has beyond those that are computed. It is repeated as needed.
    fn filler(&self) -> &[f32] {
        &[0.0]
    }
}

/// The blocks before and after a layer's attention.
pub trait EncoderLayer: Send {
    /// Computes this rank's queries, keys and values, side by side.
    fn heads(&self, pass: &mut ForwardPass, patches: &PatchRows, residual: View, qkv: View) -> Result<()>;

    /// Takes the outputs of all heads, and runs the rest of the layer.
    fn finish(&self, pass: &mut ForwardPass, attended: View, residual: View) -> Result<()>;
}

pub struct EncoderParts {
    pub ends: Box<dyn EncoderEnds>,
    pub layers: Vec<Box<dyn EncoderLayer>>,
}

impl EncoderParts {
    pub fn new(ends: impl EncoderEnds + 'static, layers: Vec<impl EncoderLayer + 'static>) -> Self {
        let layers = layers.into_iter().map(|layer| Box::new(layer) as Box<dyn EncoderLayer>).collect();
        Self { ends: Box::new(ends), layers }
    }
}
