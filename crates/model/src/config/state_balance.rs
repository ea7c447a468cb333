//! Moves the ends of periods, so that they have nearly equal shares of a recurrent state.
//!
//! A state takes as many pages as its largest period needs. Where many recurrent layers follow the last attention layer,
//! as in Nemotron-H and Granite 4, up to half of a state's pages would otherwise be empty.

use std::ops::Range;

use baton_kernels::tile::PAGE_TOKENS;
use baton_kv::{CacheGroups, CacheKind};

use super::{CachePlan, LayerCache, LayerPlace};

/// Lets each period take over as many of the next one's leading layers as makes the largest state smallest. Attention
/// stays where it is. Stored pages depend on the result.
pub fn balance_states(plan: &mut CachePlan, layers: &[LayerCache], cell_bytes: usize) {
    let mut before = vec![0];
    for (index, layer) in layers.iter().enumerate() {
        before.push(before[index] + if let LayerCache::State { head_floats } = *layer { head_floats } else { 0 });
    }
    // A model's recurrent layers are equally large, unless one has n-grams, so these sums are the sizes worth trying.
    let fitting = before.iter().find_map(|&most| Some((cut_within(&plan.periods, layers, &before, most)?, most)));
    let Some((periods, most)) = fitting else { return };
    for (slot, period) in periods.iter().enumerate() {
        for layer in period.clone().filter(|&layer| matches!(layers[layer], LayerCache::State { .. })) {
            let state_offset = before[layer] - before[period.start];
            plan.places[layer] = LayerPlace { slot, state_offset, ..plan.places[layer] };
        }
    }
    let pages = most.div_ceil(cell_bytes / size_of::<f32>());
    let resize = |kind| if let CacheKind::State { .. } = kind { CacheKind::State { pages } } else { kind };
    let kinds = Vec::from_iter(plan.groups.kinds().into_iter().map(resize));
    plan.groups = CacheGroups::new(&kinds, PAGE_TOKENS).expect("only the state's size has changed");
    plan.periods = periods;
}

/// Ends each period as late as it can with `most` floats. `before` has the floats of all layers before each one.
fn cut_within(
    periods: &[Range<usize>],
    layers: &[LayerCache],
    before: &[usize],
    most: usize,
) -> Option<Vec<Range<usize>>> {
    let mut start = 0;
    let cut = |period: &Range<usize>| {
        let is_attention = |layer: &usize| matches!(layers[*layer], LayerCache::Attention { .. });
        let latest = (period.end..layers.len()).find(is_attention).unwrap_or(layers.len());
        let end = (period.end..=latest).rev().find(|&end| before[end] - before[start] <= most)?;
        Some(std::mem::replace(&mut start, end)..end)
    };
    periods.iter().map(cut).collect()
}
