//! Defines tables that are looked up by a hash of a token and the few before it.

use baton_kv::PageLayout;

use crate::{MatrixId, Result, StatePlace, View, require};

/// An n-gram's hash is the exclusive or of its tokens, each times a multiplier. A head looks up the row whose number is
/// the remainder of that by its table's rows.
#[derive(Clone, Copy, Debug)]
pub struct NgramTables<'a> {
    /// The state has the latest tokens, the newest first, each as its id plus 1. Every KV head keeps a copy.
    pub state: StatePlace,
    /// The first is for a row's own token, and the others for those before it.
    pub multipliers: &'a [u64],
    /// This token stands for all that precede it, and for those before the start of a sequence.
    pub boundary: u32,
    pub heads: &'a [NgramHead],
    pub scale: f32,
}

#[derive(Clone, Copy, Debug)]
pub struct NgramHead {
    pub table: MatrixId,
    /// The head's n-grams have this many tokens.
    pub tokens: usize,
}

impl NgramTables<'_> {
    pub const MOST_TOKENS: usize = 8;
    /// A state keeps ids as floats, which are exact up to this.
    pub const MOST_IDS: usize = (1 << 24) - 1;

    /// Checks the output against a step of `rows` rows, whose states have at least `state_pages` pages. It returns the
    /// width of a head.
    pub fn check(&self, layout: &PageLayout, rows: usize, state_pages: usize, output: View) -> Result<usize> {
        let (longest, heads) = (self.multipliers.len(), self.heads.len());
        let has_multipliers = self.heads.iter().all(|head| (1..=longest).contains(&head.tokens));
        require!((2..=Self::MOST_TOKENS).contains(&longest) && has_multipliers, "{self:?} has the wrong multipliers");
        let fits = output.rows == rows && heads > 0 && output.columns.is_multiple_of(heads);
        require!(fits, "{output:?} for {rows} rows of {heads} heads");
        self.state.check(layout, state_pages, longest - 1).map(|()| output.columns / heads)
    }
}
