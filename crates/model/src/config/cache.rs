//! Sorts a model's layers into cache groups whose pages are all equally large.
//!
//! The layers are cut into periods, and the layers of period `j` each take slot `j` of a different group's pages. A
//! pipeline stage holds whole periods, so it has the same slots of every page. Stored pages depend on this assignment, so
//! it must not change for a model that has been released.

use std::ops::Range;

use baton_kernels::tile::PAGE_TOKENS;
use baton_kv::{CacheGroups, CacheKind};

/// Layers share one group if groups would leave more than one slot empty for this many layers.
const LAYERS_PER_EMPTY_SLOT: usize = 4;

/// What one layer keeps of a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayerCache {
    /// With a window, a query sees at most that many keys.
    Attention {
        window: Option<usize>,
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
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CachePlan {
    pub groups: CacheGroups,
    /// The layers that use each slot.
    pub periods: Vec<Range<usize>>,
    pub places: Vec<LayerPlace>,
}

impl CachePlan {
    /// `cell_bytes` is the size of one head in one slot of a page. Gives `None` for a model without attention.
    pub fn new(layers: &[LayerCache], cell_bytes: usize) -> Option<Self> {
        let window = |layer: &LayerCache| if let LayerCache::Attention { window } = *layer { window } else { None };
        let widest = layers.iter().filter_map(window).max();
        let kind = |layer: &LayerCache| match *layer {
            LayerCache::Attention { window } => Some(window.and(widest).map_or(CacheKind::Full, CacheKind::Window)),
            LayerCache::State { .. } | LayerCache::Nothing => None,
        };
        let kinds: Vec<Option<CacheKind>> = layers.iter().map(kind).collect();
        let mut attention: Vec<CacheKind> = kinds.iter().flatten().copied().collect();
        attention.sort_unstable();
        let runs: Vec<&[CacheKind]> = attention.chunk_by(|a, b| a == b).collect();
        let rarest = runs.iter().map(|run| run.len()).min()?;
        let groups = runs.iter().flat_map(|run| &run[..(run.len() + rarest / 2) / rarest]).copied().collect();

        let plan = Self::assign(layers, &kinds, groups, cell_bytes)?;
        let empty_slots = plan.periods.len() * plan.groups.attention() - attention.len();
        if runs.len() == 1 || plan.periods.len() > 1 && empty_slots * LAYERS_PER_EMPTY_SLOT <= attention.len() {
            return Some(plan);
        }
        // The kinds do not alternate, so the windows keep all their pages, in one group with the other layers.
        let kinds: Vec<_> = kinds.iter().map(|kind| kind.and(Some(CacheKind::Full))).collect();
        Self::assign(layers, &kinds, vec![CacheKind::Full], cell_bytes)
    }

    /// Gives each attention layer the first group of its kind that the period has not used yet.
    fn assign(
        layers: &[LayerCache],
        kinds: &[Option<CacheKind>],
        mut groups: Vec<CacheKind>,
        cell_bytes: usize,
    ) -> Option<Self> {
        let last_attention = kinds.iter().rposition(Option::is_some)?;
        let (mut periods, mut places) = (Vec::new(), Vec::new());
        let (mut start, mut unused, mut floats, mut most_floats) = (0, Vec::from_iter(0..groups.len()), 0, 0);
        for (index, (layer, kind)) in layers.iter().zip(kinds).enumerate() {
            let find = |unused: &[usize]| unused.iter().position(|&group| Some(groups[group]) == *kind);
            let ends_period = match kind {
                Some(_) => find(&unused).is_none(),
                None => unused.is_empty() && index < last_attention,
            };
            if ends_period {
                periods.push(start..index);
                (start, unused, floats) = (index, Vec::from_iter(0..groups.len()), 0);
            }
            let slot = periods.len();
            places.push(match kind {
                Some(_) => LayerPlace { group: unused.remove(find(&unused)?), slot, state_offset: 0 },
                None => LayerPlace { group: groups.len(), slot, state_offset: floats },
            });
            if let LayerCache::State { head_floats } = *layer {
                floats += head_floats;
                most_floats = most_floats.max(floats);
            }
        }
        periods.push(start..layers.len());
        if most_floats > 0 {
            groups.push(CacheKind::State { pages: most_floats.div_ceil(cell_bytes / size_of::<f32>()) });
        }
        Some(Self { groups: CacheGroups::new(&groups, PAGE_TOKENS)?, periods, places })
    }
}

#[cfg(test)]
mod tests {
    use CacheKind::{Full, State, Window};

    use super::*;

    fn plan(pattern: &str) -> CachePlan {
        let layer = |letter: char| match letter {
            'f' => LayerCache::Attention { window: None },
            'w' => LayerCache::Attention { window: Some(40) },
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
        assert_eq!(gemma2.places[4], LayerPlace { group: 1, slot: 2, state_offset: 0 });
        let gemma3 = plan(&("wwwwwf".repeat(10) + "ww"));
        assert_eq!((gemma3.groups.kinds().len(), gemma3.periods.len(), &gemma3.periods[10]), (6, 11, &(60..62)));
    }

    #[test]
    fn the_states_of_a_period_lie_end_to_end() {
        let lfm2 = plan("ssfssfssfsfsfsfs");
        assert_eq!(lfm2.groups.kinds(), [Full, State { pages: 2 }]);
        assert_eq!(lfm2.periods, [0..3, 3..6, 6..9, 9..11, 11..13, 13..16]);
        assert_eq!(lfm2.places[15], LayerPlace { group: 1, slot: 5, state_offset: 300 });
        assert_eq!(CachePlan::new(&[LayerCache::State { head_floats: 1 }], 2048), None);
    }
}
