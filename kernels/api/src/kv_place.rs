//! Says where a layer's keys and values lie in pages.
//!
//! A page has a cell for each slot and each of its [KV heads](PageLayout::kv_heads). Transfers and slices know only
//! cells. Where a model's layers differ in their heads, a cell holds several of them, each with tiles of its own.

use baton_kv::PageLayout;

use crate::{Result, require};

/// Kernels copy tiles in pieces of this many bytes.
const TILE_ALIGNMENT: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvPlace {
    /// This [counts through](PageLayout::locate) the slots of the attention groups.
    pub layer: usize,
    /// Without this, one head fills each cell.
    pub heads: Option<CellHeads>,
}

/// Equal heads that lie end to end in each cell of a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CellHeads {
    /// The first one starts at this byte of the cell.
    pub offset: usize,
    pub count: usize,
    pub key_dim: usize,
    /// This is 0 for heads that have only keys.
    pub value_dim: usize,
}

/// A [`KvPlace`] that fits a layout. Its heads are numbered from cell to cell.
#[derive(Clone, Copy, Debug)]
pub struct KvHeads {
    pub group: usize,
    /// This is the layout of a page that would hold these heads and nothing else.
    pub layout: PageLayout,
    pub per_cell: usize,
    /// This many bytes lie between the last head of a cell and the first of the next.
    pub gap: usize,
    first: usize,
}

impl KvPlace {
    pub const fn whole(layer: usize) -> Self {
        Self { layer, heads: None }
    }

    pub fn within(self, pages: &PageLayout) -> Result<KvHeads> {
        self.sized(pages, PageLayout::head_bytes)
    }

    /// Does the same for heads that each take `head_bytes` of a cell.
    pub(crate) fn sized(self, pages: &PageLayout, head_bytes: impl Fn(&PageLayout) -> usize) -> Result<KvHeads> {
        let whole = CellHeads { offset: 0, count: 1, key_dim: pages.key_dim, value_dim: pages.value_dim };
        let CellHeads { offset, count, key_dim, value_dim } = self.heads.unwrap_or(whole);
        let cell = pages.head_bytes();
        let is_sane = count > 0 && key_dim > 0 && [offset, count, key_dim, value_dim].iter().all(|&it| it <= cell);
        let is_aligned = key_dim.is_multiple_of(2) && offset.is_multiple_of(TILE_ALIGNMENT);
        require!(is_sane && is_aligned, "{self:?} cannot lie in cells of {cell} bytes");
        let layout = PageLayout { layers: 1, kv_heads: pages.kv_heads * count, key_dim, value_dim, ..*pages };
        let bytes = count * head_bytes(&layout);
        require!(offset + bytes <= cell, "{self:?} does not fit in cells of {cell} bytes");
        let (group, slot) = pages.locate(self.layer);
        Ok(KvHeads { group, layout, per_cell: count, gap: cell - bytes, first: slot * pages.layer_bytes() + offset })
    }
}

impl KvHeads {
    /// Returns the byte of a page at which a head starts.
    #[inline(always)]
    pub fn start(&self, head: usize) -> usize {
        self.first + head * self.layout.head_bytes() + head / self.per_cell * self.gap
    }
}
