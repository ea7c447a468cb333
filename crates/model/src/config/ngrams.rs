//! Describes Qwen4's n-gram tables, through which the last few tokens reach the residual streams directly.

use baton_kernels::RecurrentHeads;

/// The hashes' constants and the tables' sizes are tensors of the checkpoint, so no setting here decides them.
#[derive(Clone, Debug)]
pub struct NgramConfig {
    /// Each of these recurrent layers has tables of its own, and adds what it finds to its input.
    pub layers: Vec<usize>,
    /// The n-grams have from 2 to this many tokens. That is also the distance between the convolution's taps.
    pub longest: usize,
    pub heads_per_length: usize,
    /// This is the width of all heads together.
    pub width: usize,
    /// A head's table has about this many rows.
    pub rows: usize,
    pub taps: usize,
    /// No n-gram reaches back past this token.
    pub boundary: u32,
}

impl NgramConfig {
    pub fn heads(&self) -> usize {
        (self.longest - 1) * self.heads_per_length
    }

    /// Returns how many tokens the convolution spans.
    pub fn span(&self) -> usize {
        (self.taps - 1) * self.longest + 1
    }

    /// Returns the floats that a layer's state has for a KV head with this many channels of the streams: first the
    /// convolution's, and then the latest tokens.
    pub fn head_floats(&self, channels: usize) -> usize {
        // The next layer's matrices follow.
        ((self.span() - 1) * channels + self.longest - 1).next_multiple_of(RecurrentHeads::ALIGNMENT)
    }
}
