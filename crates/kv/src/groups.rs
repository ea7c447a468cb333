//! A model's cache groups: which pages a sequence needs at a position, and the keys under which those are cached.
//!
//! All groups draw equal pages from one pool. Workers, routers and both ends of a transfer share these functions, so they
//! agree without telling each other.

use std::fmt;
use std::iter::repeat_n;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::PageName;

/// Spreads the short names of one position's pages. Stored entries are found by key, so it must never change.
const PART_STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;
/// A sequence has a state of its own, the snapshot that it starts from, and the one that it hands over.
const STATES_OF_A_SEQUENCE: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CacheKind {
    /// It keeps the KV of every token.
    Full,
    /// A query sees this many keys, its own included, so older pages are let go.
    Window(usize),
    /// It keeps a recurrent state, which takes this many pages however long the sequence is.
    State { pages: usize },
}

/// One of the pages that a sequence needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PagePlace {
    /// The attention groups are numbered first, and then the pages of a snapshot.
    pub part: usize,
    /// The page's number in the sequence. A snapshot has that of the page at whose end it was taken.
    pub number: usize,
}

/// The full groups are numbered first and then the windows, which are all equally wide. A `State` group may follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheGroups {
    page_tokens: usize,
    full: usize,
    windows: usize,
    window_keys: usize,
    state_pages: usize,
}

impl Default for CacheGroups {
    fn default() -> Self {
        Self::full(16)
    }
}

impl fmt::Display for CacheGroups {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |kind: CacheKind| match kind {
            CacheKind::Full => "full".to_owned(),
            CacheKind::Window(keys) => format!("window({keys})"),
            CacheKind::State { pages } => format!("state({pages})"),
        };
        formatter.write_str(&Vec::from_iter(self.kinds().into_iter().map(describe)).join("+"))
    }
}

impl CacheGroups {
    /// Gives `None` unless there is an attention group, no group is empty, and they are as described above.
    pub fn new(kinds: &[CacheKind], page_tokens: usize) -> Option<Self> {
        let mut groups = Self { full: 0, ..Self::full(page_tokens) };
        for kind in kinds {
            match *kind {
                CacheKind::Full => groups.full += 1,
                CacheKind::Window(keys) => (groups.windows, groups.window_keys) = (groups.windows + 1, keys.max(1)),
                CacheKind::State { pages } => groups.state_pages = pages,
            }
        }
        (groups.kinds() == kinds && groups.attention() > 0 && page_tokens > 0).then_some(groups)
    }

    /// The one group of a model that has only full attention.
    pub const fn full(page_tokens: usize) -> Self {
        Self { page_tokens, full: 1, windows: 0, window_keys: 0, state_pages: 0 }
    }

    pub fn kinds(&self) -> Vec<CacheKind> {
        let state = (self.state_pages > 0).then_some(CacheKind::State { pages: self.state_pages });
        let windows = repeat_n(CacheKind::Window(self.window_keys), self.windows);
        repeat_n(CacheKind::Full, self.full).chain(windows).chain(state).collect()
    }

    pub fn page_tokens(&self) -> usize {
        self.page_tokens
    }

    /// How many groups have a block table.
    pub fn attention(&self) -> usize {
        self.full + self.windows
    }

    /// The numbers of the groups that have a window.
    pub fn windows(&self) -> Range<usize> {
        self.full..self.attention()
    }

    /// The pages of one recurrent state, or 0 for a model that has none.
    pub fn state_pages(&self) -> usize {
        self.state_pages
    }

    /// The parts that make up a snapshot.
    pub fn state_parts(&self) -> Range<usize> {
        self.attention()..self.attention() + self.state_pages
    }

    pub fn has_full(&self) -> bool {
        self.full > 0
    }

    pub fn is_all_full(&self) -> bool {
        self.windows + self.state_pages == 0
    }

    /// The first page that an attention group needs to go on from the start of page `number`, or from anywhere in it.
    pub fn first_needed(&self, group: usize, number: usize) -> usize {
        if group < self.full { 0 } else { number.saturating_sub(self.window_pages()) }
    }

    /// How many pages a window reaches back from the start of a page.
    pub fn window_pages(&self) -> usize {
        self.window_keys.saturating_sub(1).div_ceil(self.page_tokens)
    }

    /// The fewest pages with which a sequence can reach `tokens` tokens, also by a handoff.
    pub fn least_pages(&self, tokens: usize) -> usize {
        let pages = tokens.div_ceil(self.page_tokens);
        let held = |group: usize| pages - self.first_needed(group, pages.saturating_sub(1));
        (0..self.attention()).map(held).sum::<usize>() + STATES_OF_A_SEQUENCE * self.state_pages
    }

    /// The longest sequence that a pool of this many pages can run.
    pub fn longest(&self, pages: usize) -> usize {
        let (tables, window) = (pages.saturating_sub(self.pool_pages(0)), self.window_pages() + 1);
        if self.windows == 0 || tables < self.attention() * window {
            return self.pool_tokens(pages);
        }
        (tables - self.windows * window).checked_div(self.full).map_or(usize::MAX, |pages| pages * self.page_tokens)
    }

    /// The size of a pool that holds this many tokens in every layer.
    pub fn pool_pages(&self, tokens: usize) -> usize {
        let tables = tokens.div_ceil(self.page_tokens).saturating_mul(self.attention());
        tables.saturating_add(STATES_OF_A_SEQUENCE * self.state_pages)
    }

    /// The reverse of [`pool_pages`](Self::pool_pages).
    pub fn pool_tokens(&self, pages: usize) -> usize {
        pages.saturating_sub(self.pool_pages(0)) / self.attention() * self.page_tokens
    }

    /// How much of a pool's [tokens](Self::pool_tokens) a sequence of `tokens` tokens takes.
    pub fn footprint(&self, tokens: usize) -> usize {
        if self.is_all_full() { tokens } else { self.tokens_in(self.least_pages(tokens)) }
    }

    /// How much of a pool's [tokens](Self::pool_tokens) this many pages are.
    pub fn tokens_in(&self, pages: usize) -> usize {
        pages * self.page_tokens / self.attention()
    }

    /// How many of `tokens` tokens a transfer can stand for. A state moves only as the snapshot at a page's end.
    pub fn transferable(&self, tokens: usize) -> usize {
        if self.state_pages > 0 { tokens / self.page_tokens * self.page_tokens } else { tokens }
    }

    /// Lists what a sequence that can resume at page `from` lacks to resume after `tokens` tokens, in the order in which
    /// it is computed and moved. `tokens` must be [transferable](Self::transferable).
    pub fn missing(&self, from: usize, tokens: usize) -> Vec<PagePlace> {
        let (full_pages, end) = (tokens / self.page_tokens, tokens.div_ceil(self.page_tokens));
        let firsts: Vec<usize> = (0..self.attention()).map(|group| self.first_needed(group, full_pages)).collect();
        let mut places = Vec::new();
        for number in from.max(firsts.iter().copied().min().unwrap_or(0))..end {
            places.extend(
                (0..firsts.len()).filter(|&part| firsts[part] <= number).map(|part| PagePlace { part, number }),
            );
        }
        if from < end {
            places.extend(self.state_parts().map(|part| PagePlace { part, number: end - 1 }));
        }
        places
    }

    /// How many pages of a sequence, from `from` to `most`, every full group has. Without such a group it is `most`.
    pub fn full_prefix(&self, from: usize, most: usize, has: impl Fn(PagePlace) -> bool) -> usize {
        if self.full == 0 {
            return most;
        }
        (from..most).find(|&number| !(0..self.full).all(|part| has(PagePlace { part, number }))).unwrap_or(most)
    }

    /// The last page, up to `most`, at which the windows and the state let a sequence resume. It can resume at `from`
    /// already, and `most` must be within the [`full_prefix`](Self::full_prefix).
    pub fn resume_point(&self, from: usize, most: usize, has: impl Fn(PagePlace) -> bool) -> usize {
        let mut point = most;
        while point > from {
            if !self.state_parts().all(|part| has(PagePlace { part, number: point - 1 })) {
                point -= 1;
                continue;
            }
            // A window is searched from its oldest page, because a gap there rules out the most positions at once.
            let gaps = self.windows().filter_map(|part| {
                (self.first_needed(part, point).max(from)..point).find(|&number| !has(PagePlace { part, number }))
            });
            match gaps.min() {
                Some(gap) => point = gap,
                None => return point,
            }
        }
        from
    }

    /// The key of one part of the position called `name`. For a model with one attention group, that group's key is the
    /// name itself. Applying it twice gives the name back.
    pub fn key(&self, name: &PageName, part: usize) -> PageName {
        let (mut key, groups) = (*name, self.attention());
        key.0[..8].copy_from_slice(&Self::short_key(name.short(), part).to_le_bytes());
        // A page that holds only some of the layers must never be taken for one that holds them all.
        for (byte, mask) in key.0[8..16].iter_mut().zip((groups as u64 - 1).to_le_bytes()) {
            *byte ^= mask;
        }
        key
    }

    /// The [short](PageName::short) form of a [`key`](Self::key), from that of the name.
    pub fn short_key(name: u64, part: usize) -> u64 {
        name ^ (part as u64).wrapping_mul(PART_STRIDE)
    }

    /// The keys of what a sequence that can resume at page `from` lacks to resume after the pages called `names`.
    pub fn keys(&self, names: &[PageName], from: usize) -> Vec<PageName> {
        self.missing(from, names.len() * self.page_tokens).into_iter().map(|place| self.key_at(names, place)).collect()
    }

    /// The key of a place in the sequence whose pages have these names.
    pub fn key_at(&self, names: &[PageName], place: PagePlace) -> PageName {
        self.key(&names[place.number], place.part)
    }
}

#[cfg(test)]
mod tests {
    use CacheKind::{Full, State, Window};

    use super::*;

    fn groups(kinds: &[CacheKind]) -> CacheGroups {
        CacheGroups::new(kinds, 16).unwrap()
    }

    #[test]
    fn keys_never_change() {
        let (name, hex) = (PageName([0; 32]), |key: PageName| key.to_string()[..32].to_owned());
        assert_eq!([Full, Window(40)].map(|kind| groups(&[kind]).key(&name, 0)), [name; 2]);
        assert_eq!(hex(groups(&[Full, Window(40)]).key(&name, 0)), "00000000000000000100000000000000");
        assert_eq!(hex(groups(&[Full, Window(40)]).key(&name, 1)), "157c4a7fb979379e0100000000000000");
        assert_eq!(hex(groups(&[Full, State { pages: 2 }]).key(&name, 2)), "2af894fe72f36e3c0000000000000000");
    }

    #[test]
    fn a_transfer_has_the_last_pages_of_a_window_and_one_snapshot() {
        let places = |kinds, from, tokens| {
            Vec::from_iter(groups(kinds).missing(from, tokens).into_iter().map(|place| (place.part, place.number)))
        };
        assert_eq!(places(&[Window(20)], 0, 100), [(0, 4), (0, 5), (0, 6)]);
        let hybrid = [Full, Window(17), State { pages: 2 }];
        assert_eq!(places(&hybrid, 1, 48), [(0, 1), (0, 2), (1, 2), (2, 2), (3, 2)]);
        assert_eq!(places(&hybrid, 3, 48), []);
    }

    #[test]
    fn the_longest_sequence_is_the_last_that_fits() {
        let (window, state) = (Window(40), State { pages: 2 });
        for groups in [&[Full][..], &[window], &[Full, window, window], &[Full, state], &[window, state]].map(groups) {
            for pages in groups.pool_pages(1)..60 {
                let longest = groups.longest(pages).min(1 << 30);
                assert!(groups.least_pages(longest) <= pages, "{groups} in {pages} pages");
                assert!(longest == 1 << 30 || groups.least_pages(longest + 1) > pages, "{groups} in {pages} pages");
            }
        }
    }
}
