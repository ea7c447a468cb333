//! Defines compressed attention, in which each `ratio` tokens leave one key, called an entry, beside a window of tokens.
//!
//! Entries lie at absolute positions, each in the page of its last token, so a page depends only on its prefix. The
//! tokens' inputs to their entry, called tails, wait in window groups. A sequence thus needs no state of another kind.

use std::ops::Range;

use baton_kv::{KvType, PageLayout};

use crate::tile::PAGE_TOKENS;
use crate::{KvHeads, KvPlace, Result, View, require};

/// Where a layer's tails lie. They are bfloat16 whatever the KV type. One slot's cells, taken from group to group,
/// count as one row of columns for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TailPlace {
    /// This [names](PageLayout::locate) the slot, and the group at which the columns start.
    pub layer: usize,
    pub column: usize,
}

/// Some neighbouring columns of a tail, which lie in one cell.
pub struct TailPiece {
    pub group: usize,
    /// They start at this one of the cell's columns.
    pub first: usize,
    pub columns: Range<usize>,
}

impl TailPlace {
    /// Returns how many columns a cell has. Each token's lie together.
    pub fn cell_columns(cell_bytes: usize) -> usize {
        cell_bytes / (PAGE_TOKENS * size_of::<u16>())
    }

    /// Cuts some of a tail's columns at the ends of cells. The pieces count columns from the first of those.
    pub fn pieces(self, pages: &PageLayout, columns: Range<usize>) -> impl Iterator<Item = TailPiece> + use<> {
        let (group, width) = (pages.locate(self.layer).0, Self::cell_columns(pages.head_bytes()));
        let (start, end) = (self.column + columns.start, self.column + columns.end);
        (start / width..end.div_ceil(width)).map(move |cell| {
            let (first, last) = (start.max(cell * width), end.min((cell + 1) * width));
            TailPiece { group: group + cell, first: first % width, columns: first - start..last - start }
        })
    }
}

/// Says how tokens become entries. Each dimension of an entry is a mean of its tokens' values, weighted by the softmax of
/// their gates.
#[derive(Clone, Copy, Debug)]
pub struct Compression {
    pub tails: TailPlace,
    pub ratio: usize,
    /// If set, a token's values and gates have two halves. The first go to the entry after its own, and the second to that.
    pub overlaps: bool,
    /// This has a row for each of an entry's own tokens, which is added to its gates.
    pub position_bias: View,
}

impl Compression {
    /// Returns how many entries each token goes into.
    pub fn halves(&self) -> usize {
        1 + usize::from(self.overlaps)
    }

    /// Returns how many tokens an entry is made of.
    pub fn reach(&self) -> usize {
        self.halves() * self.ratio
    }

    /// Checks the operands against a step with `groups` attention groups, and returns the groups that hold the tails.
    pub fn check(&self, pages: &PageLayout, groups: usize, inputs: View, output: View) -> Result<Range<usize>> {
        let (width, bias) = (TailPlace::cell_columns(pages.head_bytes()), self.position_bias);
        require!(pages.kv_heads == 1 && width > 0, "tails cannot lie in pages of {pages:?}");
        let gates = self.halves() * output.columns;
        let fits = !bias.is_empty() && [bias.rows, bias.columns] == [self.ratio, gates] && inputs.columns == 2 * gates;
        require!(fits, "{inputs:?} and {output:?} do not fit {self:?}");
        let (first, column) = (pages.locate(self.tails.layer).0, self.tails.column);
        let end = first.saturating_add(column.saturating_add(inputs.columns).div_ceil(width));
        require!(end <= groups, "the step has no pages for {:?}", self.tails);
        Ok(first + column / width..end)
    }
}

/// The entries that a layer attends to, besides its window.
#[derive(Clone, Copy, Debug)]
pub struct Entries {
    pub place: KvPlace,
    pub ratio: usize,
    /// This has the numbers of each row's entries, as an [index](crate::KeyIndex) lists them. Without it a row sees all.
    pub chosen: Option<View>,
}

/// Entries whose place fits a layout. A page's lie end to end, each in the order of its dimensions. Under FP8 their
/// scales follow.
#[derive(Clone, Copy, Debug)]
pub struct EntryHeads {
    /// Its layout is that of a tile into which the entries may be copied.
    pub kv: KvHeads,
    pub ratio: usize,
}

impl EntryHeads {
    /// Returns how much of a cell a page's entries take.
    pub fn cell_bytes(ratio: usize, dim: usize, kv_type: KvType) -> usize {
        PAGE_TOKENS.div_ceil(ratio) * (dim * kv_type.bytes() + usize::from(kv_type == KvType::Fp8))
    }

    pub fn new(place: KvPlace, ratio: usize, pages: &PageLayout) -> Result<Self> {
        let heads = place.heads.filter(|heads| pages.kv_heads * heads.count == 1 && heads.value_dim == 0);
        let is_sane = heads.is_some() && (1..=u32::MAX as usize).contains(&ratio);
        require!(is_sane, "{place:?} cannot hold an entry for each {ratio} tokens");
        let kv = place.sized(pages, |head| Self::cell_bytes(ratio, head.key_dim, head.kv_type))?;
        Ok(Self { kv, ratio })
    }

    /// Returns the position of an entry's last token.
    pub fn position(&self, number: usize) -> usize {
        (number + 1) * self.ratio - 1
    }

    /// Returns the bytes of a page at which the elements and the FP8 scale start of the entry that ends at a position.
    pub fn starts(&self, position: usize) -> [usize; 2] {
        let (index, PageLayout { key_dim, kv_type, .. }) = (position % PAGE_TOKENS / self.ratio, self.kv.layout);
        let scales = PAGE_TOKENS.div_ceil(self.ratio) * key_dim;
        [index * key_dim * kv_type.bytes(), scales + index].map(|byte| self.kv.start(0) + byte)
    }
}

/// Counts a row's keys. It attends to its entries and then its window as if they were a whole sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryReach {
    pub ratio: usize,
    /// A row sees at most this many entries.
    pub top: usize,
    pub window: usize,
}

impl EntryReach {
    #[inline(always)]
    pub fn entries(self, position: usize) -> usize {
        ((position + 1) / self.ratio).min(self.top)
    }

    #[inline(always)]
    pub fn keys(self, position: usize) -> usize {
        self.entries(position) + self.window.min(position + 1)
    }
}
