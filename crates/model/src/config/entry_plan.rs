//! Lays out what DeepSeek-V4's attention keeps in equal pages.
//!
//! A layer keeps three things: its window's keys, the tails from which its entries are made, and the entries. Only the
//! entries grow with the sequence, so they alone fill the one `Full` group, and window groups take the rest. Stored
//! pages depend on this layout, so it must not change.

use std::iter::{once, repeat_n};
use std::ops::Range;

use baton_kernels::TailPlace;
use baton_kernels::tile::PAGE_TOKENS;
use baton_kv::{CacheGroups, CacheKind, KvType, PageLayout};

use super::{AttentionConfig, CachePlan, DecoderConfig, EntryPlace, EntryShape, LayerPlace};

/// Ends a period once its entries take as many bytes as a page of one window's keys, which a cell must hold too.
fn periods(shapes: &[Vec<EntryShape>], tile_bytes: usize) -> Vec<Range<usize>> {
    let (mut periods, mut start, mut bytes) = (Vec::new(), 0, 0);
    for (layer, own) in shapes.iter().enumerate() {
        if bytes >= tile_bytes && !own.is_empty() {
            periods.push(start..layer);
            (start, bytes) = (layer, 0);
        }
        bytes += own.iter().map(|shape| shape.cell_bytes(KvType::Bf16)).sum::<usize>();
    }
    periods.push(start..shapes.len());
    periods
}

/// Returns the layout of a page with one cell, and the layers' places. A model without entries gives `None`.
pub fn plan_entries(model: &DecoderConfig, kv_type: KvType) -> Option<(PageLayout, CachePlan)> {
    let shapes = Vec::from_iter(model.attentions().map(AttentionConfig::entry_shapes));
    let reach = shapes.iter().flatten().map(|shape| shape.halves * shape.ratio).max()?;
    let window = model.attentions().filter_map(|attention| attention.window).fold(reach, usize::max);
    let tile = model.first_attention().heads_of_cell(1, kv_type);
    // The periods are the same for each KV type, and so are the pipeline's stages.
    let periods = periods(&shapes, PageLayout { kv_type: KvType::Bf16, ..tile }.head_bytes());

    let most = |size: &dyn Fn(&EntryShape) -> usize| {
        periods.iter().map(|layers| shapes[layers.clone()].iter().flatten().map(size).sum::<usize>()).max()
    };
    let missing = most(&|shape| shape.cell_bytes(kv_type))?.saturating_sub(tile.head_bytes());
    let cell = PageLayout { key_dim: tile.key_dim + 2 * missing.div_ceil(2 * PAGE_TOKENS * kv_type.bytes()), ..tile };
    let tiles = cell.head_bytes() / tile.head_bytes();
    let tail_group = 1 + periods.iter().map(Range::len).max()?.div_ceil(tiles);
    let tail_groups = most(&|shape| shape.tail_columns())?.div_ceil(TailPlace::cell_columns(cell.head_bytes()));

    let (mut places, mut entries) = (Vec::new(), Vec::new());
    for (slot, layers) in periods.iter().enumerate() {
        let mut next = EntryPlace { offset: 0, tail_group, tail_column: 0 };
        for (number, own) in shapes[layers.clone()].iter().enumerate() {
            let kv_offset = number % tiles * tile.head_bytes();
            places.push(LayerPlace { group: 1 + number / tiles, slot, state_offset: 0, kv_offset });
            entries.push(Vec::from_iter(own.iter().map(|shape| {
                let place = next;
                next.offset += shape.cell_bytes(kv_type);
                next.tail_column += shape.tail_columns();
                place
            })));
        }
    }
    let windows = repeat_n(CacheKind::Window(window), tail_group - 1 + tail_groups);
    let groups = CacheGroups::new(&Vec::from_iter(once(CacheKind::Full).chain(windows)), PAGE_TOKENS)?;
    Some((cell, CachePlan { groups, periods, places, entries }))
}
