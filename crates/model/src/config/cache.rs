//! Sorts a model's layers into cache groups whose pages are all equally large.
//!
//! The layers are cut into periods, and the layers of period `j` each take slot `j` of a different group's pages. A
//! pipeline stage holds whole periods, so it has the same slots of every page. Layers that take at most half of a cell
//! share a slot. Stored pages depend on this assignment, so it must not change for a model that has been released.

use std::iter::repeat_n;
use std::ops::Range;

use baton_kernels::tile::PAGE_TOKENS;
use baton_kv::{CacheGroups, CacheKind};

use super::EntryPlace;

/// Layers share one group if groups would leave more than one slot empty for this many layers.
const LAYERS_PER_EMPTY_SLOT: usize = 4;

/// What one layer keeps of a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayerCache {
    /// With a window, a query sees at most that many keys. The layer takes `bytes` of each cell.
    Attention {
        window: Option<usize>,
        bytes: usize,
    },
    /// The layer attends to the KV of an earlier one.
    Shared {
        source: usize,
    },
    /// A recurrent state of this many float32 values for each KV head.
    State {
        head_floats: usize,
    },
    Nothing,
}

/// Where a layer's share of the cache lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerPlace {
    pub group: usize,
    pub slot: usize,
    /// A state starts this many floats into its head's cells, after those of the period's earlier layers.
    pub state_offset: usize,
    /// Its KV starts at this byte of each cell, after that of the layers that it shares the slot with.
    pub kv_offset: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CachePlan {
    pub groups: CacheGroups,
    /// The layers that use each slot.
    pub periods: Vec<Range<usize>>,
    pub places: Vec<LayerPlace>,
    /// Under compressed attention, each layer has a place here for each kind of its entries.
    pub entries: Vec<Vec<EntryPlace>>,
}

/// The layers of one kind.
#[derive(Clone, Copy)]
struct KindShare {
    kind: CacheKind,
    layers: usize,
    /// The largest of them takes this much of a cell.
    bytes: usize,
    per_slot: usize,
}

impl KindShare {
    fn slots(&self) -> usize {
        self.layers.div_ceil(self.per_slot)
    }
}

impl CachePlan {
    /// `cell_bytes` is the size of one head in one slot of a page. Gives `None` for a model without attention.
    pub fn new(layers: &[LayerCache], cell_bytes: usize) -> Option<Self> {
        let window = |layer: &LayerCache| if let LayerCache::Attention { window, .. } = *layer { window } else { None };
        let widest = layers.iter().filter_map(window).max();
        let kind = |layer: &LayerCache| match *layer {
            LayerCache::Attention { window, .. } => Some(window.and(widest).map_or(CacheKind::Full, CacheKind::Window)),
            LayerCache::Shared { .. } | LayerCache::State { .. } | LayerCache::Nothing => None,
        };
        let kinds: Vec<Option<CacheKind>> = layers.iter().map(kind).collect();
        let sized = layers.iter().zip(&kinds).filter_map(|(layer, &kind)| match *layer {
            LayerCache::Attention { bytes, .. } => kind.zip(Some(bytes)),
            _ => None,
        });
        let mut attention: Vec<(CacheKind, usize)> = sized.collect();
        attention.sort_unstable();
        let apart = attention.chunk_by(|a, b| a.0 == b.0).map(|run| {
            let (kind, bytes) = run[run.len() - 1];
            KindShare { kind, layers: run.len(), bytes, per_slot: 1 }
        });
        let apart: Vec<KindShare> = apart.collect();
        let packed = Vec::from_iter(apart.iter().map(|it| KindShare { per_slot: cell_bytes / it.bytes, ..*it }));
        let can_pack = packed.iter().any(|share| share.per_slot > 1);

        for (shares, is_packed) in [(&packed, true), (&apart, false)].into_iter().skip(usize::from(!can_pack)) {
            let rarest = shares.iter().map(KindShare::slots).min()?;
            // Packing leaves few periods, so one more of them would cost more than one more group.
            let rounding = if is_packed { rarest - 1 } else { rarest / 2 };
            let groups = shares.iter().flat_map(|&share| repeat_n(share, (share.slots() + rounding) / rarest));
            let plan = Self::assign(layers, &kinds, &Vec::from_iter(groups), cell_bytes)?;
            let used_slots: usize = shares.iter().map(KindShare::slots).sum();
            let empty_slots = plan.periods.len() * plan.groups.attention() - used_slots;
            if shares.len() == 1 || plan.periods.len() > 1 && empty_slots * LAYERS_PER_EMPTY_SLOT <= attention.len() {
                return Some(plan);
            }
        }
        // The kinds do not alternate, so the windows keep all their pages, in one group with the other layers.
        let kinds: Vec<_> = kinds.iter().map(|kind| kind.and(Some(CacheKind::Full))).collect();
        let all = KindShare { kind: CacheKind::Full, layers: attention.len(), bytes: cell_bytes, per_slot: 1 };
        Self::assign(layers, &kinds, &[all], cell_bytes)
    }

    /// Gives each attention layer the first room in a group of its kind that the period has not used yet.
    fn assign(
        layers: &[LayerCache],
        kinds: &[Option<CacheKind>],
        shares: &[KindShare],
        cell_bytes: usize,
    ) -> Option<Self> {
        let mut groups = Vec::from_iter(shares.iter().map(|share| share.kind));
        let rooms =
            shares.iter().enumerate().flat_map(|(group, it)| (0..it.per_slot).map(move |n| (group, n * it.bytes)));
        let rooms: Vec<(usize, usize)> = rooms.collect();
        let last_attention = kinds.iter().rposition(Option::is_some)?;
        let (mut periods, mut places) = (Vec::new(), Vec::new());
        let (mut start, mut unused, mut floats, mut most_floats) = (0, rooms.clone(), 0, 0);
        for (index, (layer, kind)) in layers.iter().zip(kinds).enumerate() {
            let find = |unused: &[(usize, usize)]| unused.iter().position(|&(group, _)| Some(groups[group]) == *kind);
            let ends_period = match kind {
                Some(_) => find(&unused).is_none(),
                None => unused.is_empty() && index < last_attention,
            };
            if ends_period {
                periods.push(start..index);
                (start, unused, floats) = (index, rooms.clone(), 0);
            }
            let slot = periods.len();
            let place = match *layer {
                LayerCache::Attention { .. } => {
                    let (group, kv_offset) = unused.remove(find(&unused)?);
                    LayerPlace { group, slot, state_offset: 0, kv_offset }
                }
                LayerCache::Shared { source } => *places.get(source)?,
                _ => LayerPlace { group: groups.len(), slot, state_offset: floats, kv_offset: 0 },
            };
            places.push(place);
            if let LayerCache::State { head_floats } = *layer {
                floats += head_floats;
                most_floats = most_floats.max(floats);
            }
        }
        periods.push(start..layers.len());
        if most_floats > 0 {
            groups.push(CacheKind::State { pages: most_floats.div_ceil(cell_bytes / size_of::<f32>()) });
        }
        Some(Self { groups: CacheGroups::new(&groups, PAGE_TOKENS)?, periods, places, entries: Vec::new() })
    }
}

#[cfg(test)]
mod tests {
    use CacheKind::{Full, State, Window};

    use super::*;

    /// A capital letter is a layer that takes half of a cell.
    fn plan(pattern: &str) -> CachePlan {
        let layer = |letter: char| match letter {
            'f' => LayerCache::Attention { window: None, bytes: 2048 },
            'F' => LayerCache::Attention { window: None, bytes: 1024 },
            'w' => LayerCache::Attention { window: Some(40), bytes: 2048 },
            'W' => LayerCache::Attention { window: Some(40), bytes: 1024 },
            '0'..='9' => LayerCache::Shared { source: letter as usize - '0' as usize },
            _ => LayerCache::State { head_floats: 300 },
        };
        CachePlan::new(&Vec::from_iter(pattern.chars().map(layer)), 2048).unwrap()
    }

    #[test]
    fn layers_of_one_kind_keep_their_order_in_one_group() {
        for (pattern, kind) in [("fff", Full), ("www", Window(40)), ("ffffffww", Full), ("wf", Full)] {
            let plan = plan(pattern);
            assert_eq!(plan.groups.kinds(), [kind], "{pattern}");
            assert!(plan.places.iter().map(|place| place.slot).eq(0..pattern.len()), "{pattern}");
        }
    }

    #[test]
    fn alternating_layers_get_a_group_each() {
        let gemma2 = plan(&"wf".repeat(13));
        assert_eq!((gemma2.groups.kinds(), gemma2.periods.len()), (vec![Full, Window(40)], 13));
        assert_eq!(gemma2.places[4], LayerPlace { group: 1, slot: 2, state_offset: 0, kv_offset: 0 });
        let gemma3 = plan(&("wwwwwf".repeat(10) + "ww"));
        assert_eq!((gemma3.groups.kinds().len(), gemma3.periods.len(), &gemma3.periods[10]), (6, 11, &(60..62)));
    }

    /// These are the patterns of Gemma 4's 31B, 26B, E4B and E2B, without the layers that store nothing.
    #[test]
    fn small_layers_share_a_slot() {
        let cases = [("wwwwwF", 10, 11, 5), ("wwwwwF", 5, 10, 3), ("WWWWWf", 4, 4, 4), ("WWWWf", 3, 3, 3)];
        for (pattern, times, groups, slots) in cases {
            let plan = plan(&pattern.repeat(times));
            assert_eq!((plan.groups.attention(), plan.periods.len()), (groups, slots), "{pattern} {times} times");
            assert_eq!(plan.groups.kinds()[..2], [Full, Window(40)]);
            let places = &plan.places;
            assert!((1..places.len()).all(|layer| !places[..layer].contains(&places[layer])));
        }
        let large = plan(&"wwwwwF".repeat(10));
        assert_eq!(large.places[11], LayerPlace { group: 0, slot: 0, state_offset: 0, kv_offset: 1024 });
    }

    #[test]
    fn a_layer_with_shared_kv_has_the_place_of_its_source() {
        let plan = plan("wfwf23");
        assert_eq!((&plan.periods[..], &plan.places[4..]), (&[0..2, 2..6][..], &plan.places[2..4]));
    }

    #[test]
    fn the_states_of_a_period_lie_end_to_end() {
        let lfm2 = plan("ssfssfssfsfsfsfs");
        assert_eq!(lfm2.groups.kinds(), [Full, State { pages: 2 }]);
        assert_eq!(lfm2.periods, [0..3, 3..6, 6..9, 9..11, 11..13, 13..16]);
        assert_eq!(lfm2.places[15], LayerPlace { group: 1, slot: 5, state_offset: 300, kv_offset: 0 });
        assert_eq!(CachePlan::new(&[LayerCache::State { head_floats: 1 }], 2048), None);
    }
}
