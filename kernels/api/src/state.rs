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
    /// Returns the place that lies this many floats further on.
    pub fn after(self, floats: usize) -> Self {
        Self { offset: self.offset + floats, ..self }
    }

    /// Checks that states of `state_pages` pages have room here for a head's `floats`.
    pub(crate) fn check(self, layout: &PageLayout, state_pages: usize, floats: usize) -> Result<()> {
        require!(self.slot < layout.layers, "there is no slot {} among {}", self.slot, layout.layers);
        let end = self.offset.saturating_add(floats);
        let pages = end.div_ceil(layout.head_bytes() / size_of::<f32>());
        require!(pages <= state_pages, "a state of {state_pages} pages has no room for {end} floats a head");
        Ok(())
    }

    /// Cuts a head's `floats` at the ends of cells. Each piece has the index of its page in the state, the byte at which
    /// it starts in its cell, and its range of the floats.
    pub fn pieces(
        self,
        layout: &PageLayout,
        floats: usize,
    ) -> impl Iterator<Item = (usize, usize, Range<usize>)> + Clone {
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
    for (start, tokens, state) in chunks.clone() {
        if start > 0 || !state.from.is_empty() {
            fewest = fewest.min(state.from.len());
        }
        for save in &state.saves {
            require!((1..=tokens).contains(&save.tokens), "a state is saved after {} of {tokens} tokens", save.tokens);
            fewest = fewest.min(save.pages.len());
            saved.extend_from_slice(&save.pages);
        }
    }
    saved.sort_unstable();
    require!(saved.windows(2).all(|pair| pair[0] != pair[1]), "a step saves two states to the same page");
    // A state that is saved in place has just been shown to share no page with another save.
    for (.., state) in chunks.filter(|(.., state)| state.saves.iter().all(|save| save.pages != state.from)) {
        for page in &state.from {
            let is_safe = saved.binary_search(page).is_err();
            require!(is_safe, "a step saves a state to page {}, which another state starts from", page.0);
        }
    }
    Ok(fewest)
}
