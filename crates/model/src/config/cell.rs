//! Finds the one cell that holds any of a model's layers, whose heads may differ in number and width.

use baton_kv::{KvType, PageLayout};

use super::{AttentionConfig, DecoderConfig, LayerCache, LayerConfig, MixerConfig};
use crate::{Result, ensure};

impl AttentionConfig {
    /// Returns how much of a cell the layer takes.
    fn cell_bytes(&self, cells: usize, kv_type: KvType) -> usize {
        self.heads_of_cell(cells, kv_type).page_bytes()
    }
}

impl DecoderConfig {
    pub fn attentions(&self) -> impl Iterator<Item = &AttentionConfig> {
        self.layers.iter().filter_map(LayerConfig::attention)
    }

    /// Returns how many cells a slot has. That is the greatest number that divides every layer's KV heads.
    pub fn cells(&self) -> usize {
        self.attentions().fold(0, |mut cells, attention| {
            let mut heads = attention.kv_heads;
            while heads > 0 {
                (cells, heads) = (heads, cells % heads);
            }
            cells
        })
    }

    /// Returns the layout of a page with one cell. Where all layers are alike, that is one of their heads.
    pub fn cell(&self, kv_type: KvType) -> PageLayout {
        let cells = self.cells();
        let size = |attention: &AttentionConfig| attention.cell_bytes(cells, KvType::Bf16);
        let largest = self.attentions().max_by_key(|attention| size(attention)).unwrap_or(self.first_attention());
        // Layers whose elements fit in a cell together get room for their FP8 scales too.
        let needs = self.attentions().map(|it| size(largest) / size(it) * it.cell_bytes(cells, kv_type));
        let heads = largest.heads_of_cell(cells, kv_type);
        let (key_dim, value_dim) = (heads.kv_heads * heads.key_dim, heads.kv_heads * heads.value_dim);
        let cell = PageLayout { kv_heads: 1, key_dim, value_dim, ..heads };
        let missing = needs.max().unwrap_or(0).saturating_sub(cell.head_bytes());
        PageLayout { key_dim: key_dim + 2 * missing.div_ceil(2 * cell.page_tokens * kv_type.bytes()), ..cell }
    }

    /// Returns what each layer keeps of a sequence.
    pub fn layer_caches(&self, kv_type: KvType) -> Result<Vec<LayerCache>> {
        let cells = self.cells();
        let cache = |(index, layer): (usize, &LayerConfig)| match &layer.mixer {
            Some(MixerConfig::Attention(attention)) => {
                let Some(source) = attention.kv_from else {
                    // A window that no sequence can leave is as good as none.
                    let window = attention.window.filter(|&keys| keys < self.max_length);
                    return Ok(LayerCache::Attention { window, bytes: attention.cell_bytes(cells, kv_type) });
                };
                let kept = |it: &AttentionConfig| (it.kv_heads, it.cached_dims(), it.window);
                let theirs = self.layers[..index].get(source).and_then(LayerConfig::attention);
                let fits = theirs.is_some_and(|theirs| theirs.kv_from.is_none() && kept(theirs) == kept(attention));
                ensure!(fits, Unsupported, "layer {index} cannot attend to the KV of layer {source}");
                Ok(LayerCache::Shared { source })
            }
            Some(MixerConfig::Recurrence(recurrence)) => {
                Ok(LayerCache::State { head_floats: recurrence.head_floats(self.hidden, cells) })
            }
            None => Ok(LayerCache::Nothing),
        };
        self.layers.iter().enumerate().map(cache).collect()
    }
}
