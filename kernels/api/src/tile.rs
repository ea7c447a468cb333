//! Defines the order inside a KV tile, which every back end shares. Elements are bfloat16.
//!
//! Each product sums over adjacent elements, which is what `vdpbf16ps` and tensor cores both want: scores sum over
//! dimensions, so keys pair dimensions; outputs sum over tokens, so values pair tokens.

/// A page holds this many tokens. The kernels support no other size.
pub const PAGE_TOKENS: usize = 16;

/// A key tile is `[key_dim / 2][token][2]`, so `key_dim` is even. MLA has only this tile.
#[inline(always)]
pub const fn key_index(token: usize, dim: usize) -> usize {
    (dim / 2 * PAGE_TOKENS + token) * 2 + dim % 2
}

/// A value tile is `[token / 2][value_dim][2]`.
#[inline(always)]
pub const fn value_index(token: usize, dim: usize, value_dim: usize) -> usize {
    (token / 2 * value_dim + dim) * 2 + token % 2
}
