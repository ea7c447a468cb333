//! Says where a layer's recurrent state lies in pages, and checks the states that a step names.

use std::ops::Range;

use baton_kv::PageLayout;

use baton_protocol::StateWork;

use crate::{Result, require};

/// Where a layer's state lies. A KV head's cells in one slot of a state's pages count as one run of floats.
#[derive(Clone, Copy, Debug)]
pub struct StatePlace {
    pub slot: usize,
    /// The layer's floats start here in each head's run.
    pub offset: usize,
}

impl StatePlace {
    /// Cuts a head's `floats` at the ends of cells. Each piece has the index of its page in the state, the byte at which
    /// it starts in its cell, and its range of the floats.
    pub fn pieces(self, layout: &PageLayout, floats: usize) -> impl Iterator<Item = (usize, usize, Range<usize>)> {
        let (cell, end) = (layout.head_bytes() / size_of::<f32>(), self.offset + floats);
        (self.offset / cell..end.div_ceil(cell)).map(move |page| {
            let (first, last) = (self.offset.max(page * cell), end.min((page + 1) * cell));
            (page, first % cell * size_of::<f32>(), first - self.offset..last - self.offset)
        })
    }
}

/// Checks the states of a step's chunks, each with its first position and its count of tokens. It returns how many pages
/// the shortest state has, which is 0 if a sequence goes on without one.
///
/// Sequences may start from the same state, but a page that one saves to is for it alone.
pub(crate) fn check_states<'a>(chunks: impl Iterator<Item = (usize, usize, &'a StateWork)> + Clone) -> Result<usize> {
    let (mut fewest, mut saved) = (usize::MAX, Vec::new());
    for (index, (start, tokens, state)) in chunks.clone().enumerate() {
        if start > 0 || !state.from.is_empty() {
            fewest = fewest.min(state.from.len());
        }
        for save in &state.saves {
            require!((1..=tokens).contains(&save.tokens), "a state is saved after {} of {tokens} tokens", save.tokens);
            fewest = fewest.min(save.pages.len());
            saved.extend(save.pages.iter().map(|&page| (page, index)));
        }
    }
    saved.sort_unstable();
    require!(saved.windows(2).all(|pair| pair[0].0 != pair[1].0), "a step saves two states to the same page");
    for (index, (.., state)) in chunks.enumerate() {
        let is_in_place = state.saves.iter().any(|save| save.pages == state.from);
        for page in &state.from {
            let saver = saved.binary_search_by_key(page, |&(page, _)| page).ok().map(|found| saved[found].1);
            let is_safe = saver.is_none_or(|saver| saver == index && is_in_place);
            require!(is_safe, "a step saves a state to page {}, which another state starts from", page.0);
        }
    }
    Ok(fewest)
}
