//! Finds the one cell that holds any of a model's layers, whose heads may differ in number and width.

use baton_kv::{KvType, PageLayout};

use super::{AttentionConfig, DecoderConfig, LayerCache, LayerConfig, MixerConfig};
use crate::{Result, ensure};

/// Returns how much of a cell the layer takes. Its index keys follow its heads.
fn cell_bytes(attention: &AttentionConfig, cells: usize, kv_type: KvType) -> usize {
    let heads = attention.heads_of_cell(cells, kv_type);
    let (kv_heads, key_dim) = attention.index.map_or((0, 0), |index| index.stored_heads());
    heads.page_bytes() + PageLayout { kv_heads, key_dim, value_dim: 0, ..heads }.page_bytes()
}

/// Returns the layout of a page with one cell. Where all layers are alike, that is one of their heads.
pub fn cell_layout(model: &DecoderConfig, kv_type: KvType) -> PageLayout {
    let cells = model.cells();
    let size = |attention: &AttentionConfig| cell_bytes(attention, cells, KvType::Bf16);
    let largest = model.attentions().max_by_key(|attention| size(attention)).unwrap_or(model.first_attention());
    // Layers whose elements fit in a cell together get room for their FP8 scales too.
    let needs = model.attentions().map(|it| size(largest) / size(it) * cell_bytes(it, cells, kv_type));
    let heads = largest.heads_of_cell(cells, kv_type);
    let (key_dim, value_dim) = (heads.kv_heads * heads.key_dim, heads.kv_heads * heads.value_dim);
    let cell = PageLayout { kv_heads: 1, key_dim, value_dim, ..heads };
    let missing = needs.max().unwrap_or(0).saturating_sub(cell.head_bytes());
    PageLayout { key_dim: key_dim + 2 * missing.div_ceil(2 * cell.page_tokens * kv_type.bytes()), ..cell }
}

/// Returns what each layer keeps of a sequence.
pub fn layer_caches(model: &DecoderConfig, kv_type: KvType) -> Result<Vec<LayerCache>> {
    let cells = model.cells();
    let cache = |(index, layer): (usize, &LayerConfig)| match &layer.mixer {
        Some(MixerConfig::Attention(attention)) => {
            let Some(source) = attention.kv_from else {
                // A window that no sequence can leave is as good as none.
                let window = attention.window.filter(|&keys| keys < model.max_length);
                return Ok(LayerCache::Attention { window, bytes: cell_bytes(attention, cells, kv_type) });
            };
            let kept = |it: &AttentionConfig| (it.kv_heads, it.cached_dims(), it.window);
            let theirs = model.layers[..index].get(source).and_then(LayerConfig::attention);
            let fits = theirs.is_some_and(|theirs| theirs.kv_from.is_none() && kept(theirs) == kept(attention));
            ensure!(fits, Unsupported, "layer {index} cannot attend to the KV of layer {source}");
            Ok(LayerCache::Shared { source })
        }
        Some(MixerConfig::Recurrence(recurrence)) => {
            let of_ngrams = model.ngrams_of(index).map_or(0, |it| it.head_floats(model.residual_width() / cells));
            Ok(LayerCache::State { head_floats: recurrence.head_floats(model.hidden, cells) + of_ngrams })
        }
        None => Ok(LayerCache::Nothing),
    };
    model.layers.iter().enumerate().map(cache).collect()
}
