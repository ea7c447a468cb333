//! Describes the mixers that keep a state of a fixed size, where attention keeps every token's KV.

use baton_kernels::{Activation, RecurrentHeads};

use super::ConfigFields;
use crate::Result;

/// Published models have 3 or 4. The bound keeps a convolution's state to a few pages.
const MOST_TAPS: usize = 64;
/// This is far above any real model, and keeps products of the sizes from overflowing.
const MOST_HEADS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recurrence {
    /// A gated causal convolution of each channel over this many tokens.
    Convolution {
        taps: usize,
        bias: bool,
    },
    Linear(LinearAttentionConfig),
}

/// Gated DeltaNet, KDA or Mamba2. All convolve their queries, keys and values, and then keep a matrix for each head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinearAttentionConfig {
    pub name: &'static str,
    pub kind: LinearKind,
    pub heads: RecurrentHeads,
    pub taps: usize,
    /// This is applied to the gate of the heads' outputs.
    pub gate: Activation,
    pub convolution_bias: bool,
    pub projection_bias: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LinearKind {
    /// The projections are `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`.
    DeltaNet,
    /// They are `in_proj_qkvz` and `in_proj_ba`, each stored group by group.
    GroupedDeltaNet,
    /// They are `q_proj`, `k_proj`, `v_proj` and `b_proj`. The steps and the gate each pass through two, with one head's
    /// width between them. A decay's logarithm is above the floor.
    Kda {
        floor: f32,
    },
    Mamba2,
}

/// What a family calls the sizes of its linear attention.
pub struct LinearKeys<'a> {
    pub heads: &'a str,
    pub groups: &'a str,
    pub key_dim: &'a str,
    pub value_dim: &'a str,
    pub taps: &'a str,
}

impl Recurrence {
    /// Returns how many floats of a layer's state go with each KV head.
    pub fn head_floats(self, hidden: usize, kv_heads: usize) -> usize {
        match self {
            Self::Convolution { taps, .. } => (taps - 1) * (hidden / kv_heads),
            Self::Linear(linear) => {
                let heads = linear.of_kv_head(kv_heads);
                // The next layer's matrices follow.
                (heads.state_floats() + (linear.taps - 1) * heads.inputs()).next_multiple_of(RecurrentHeads::ALIGNMENT)
            }
        }
    }

    pub(super) fn read_taps(fields: &ConfigFields, key: &str) -> Result<usize> {
        Some(fields.size(key)?).filter(|taps| (2..=MOST_TAPS).contains(taps)).ok_or_else(|| fields.unsupported(key))
    }
}

impl LinearAttentionConfig {
    /// Reads a block without biases, for a model whose attention has `kv_heads`.
    pub(super) fn read(
        fields: &ConfigFields,
        name: &'static str,
        kind: LinearKind,
        keys: &LinearKeys,
        kv_heads: usize,
    ) -> Result<Self> {
        let side = |key: &str, most: usize| match fields.size(key)? {
            dim if dim <= most && dim.is_multiple_of(RecurrentHeads::STRIP) => Ok(dim),
            _ => Err(fields.unsupported(key)),
        };
        let (count, groups) = (fields.size(keys.heads)?, fields.size(keys.groups)?);
        if count > MOST_HEADS {
            return Err(fields.unsupported(keys.heads));
        }
        if !count.is_multiple_of(groups) || !count.is_multiple_of(kv_heads) {
            let problem = format!("must be a multiple of {} and of num_key_value_heads", keys.groups);
            return Err(fields.invalid(keys.heads, &problem));
        }
        if !groups.is_multiple_of(kv_heads) && !kv_heads.is_multiple_of(groups) {
            return Err(fields.invalid(keys.groups, "must divide num_key_value_heads, or be a multiple of it"));
        }
        let key_dim = side(keys.key_dim, RecurrentHeads::MOST_KEY_DIM)?;
        let value_dim = side(keys.value_dim, RecurrentHeads::MOST_VALUE_DIM)?;
        let (heads, taps) =
            (RecurrentHeads { count, groups, key_dim, value_dim }, Recurrence::read_taps(fields, keys.taps)?);
        Ok(Self { name, kind, heads, taps, gate: Activation::Silu, convolution_bias: false, projection_bias: false })
    }

    /// Returns the heads whose state lies in one KV head's cells. KV heads that share a group each have a copy of it.
    pub fn of_kv_head(&self, kv_heads: usize) -> RecurrentHeads {
        RecurrentHeads {
            count: self.heads.count / kv_heads,
            groups: self.heads.groups.div_ceil(kv_heads),
            ..self.heads
        }
    }
}
