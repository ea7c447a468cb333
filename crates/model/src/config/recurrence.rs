//! Describes the mixers that keep a state of a fixed size, where attention keeps every token's KV.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recurrence {
    /// A gated causal convolution of each channel over this many tokens.
    Convolution { taps: usize, bias: bool },
}

impl Recurrence {
    /// Returns how many floats of a layer's state go with each KV head.
    pub fn head_floats(self, hidden: usize, kv_heads: usize) -> usize {
        let Self::Convolution { taps, .. } = self;
        (taps - 1) * (hidden / kv_heads)
    }
}
