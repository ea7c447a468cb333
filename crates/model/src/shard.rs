//! Says which part of a model each rank of a group holds, and what the ranks need of each other.

use std::ops::Range;

use baton_kernels::tile::PAGE_TOKENS;
use baton_kv::{CacheKind, KvType, PageLayout};
use serde::{Deserialize, Serialize};

use crate::config::{AttentionConfig, CachePlan, DecoderConfig, LayerPlace};
use crate::{Error, Result, ensure};

/// One member of a group of `stages` pipeline stages with `ranks` tensor-parallel ranks each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shard {
    pub rank: usize,
    pub ranks: usize,
    pub stage: usize,
    pub stages: usize,
}

impl Shard {
    pub const WHOLE: Self = Self { rank: 0, ranks: 1, stage: 0, stages: 1 };

    pub fn is_first_stage(&self) -> bool {
        self.stage == 0
    }

    pub fn is_last_stage(&self) -> bool {
        self.stage + 1 == self.stages
    }

    /// Returns this rank's share of `count` outputs.
    pub(crate) fn share(&self, count: usize) -> Range<usize> {
        share(count, self.rank, self.ranks)
    }
}

/// Cuts `count` items into `parts` runs whose lengths differ by at most one, and returns run `index`.
pub(crate) fn share(count: usize, index: usize, parts: usize) -> Range<usize> {
    count * index / parts..count * (index + 1) / parts
}

/// Returns the index of the [`share`] that holds an item.
fn owner(count: usize, item: usize, parts: usize) -> usize {
    ((item + 1) * parts - 1) / count
}

/// What a shard holds, in the whole model's numbering.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    pub layers: Range<usize>,
    /// The slots of each page that those layers use. On the last stage, a drafter has one more.
    pub slots: Range<usize>,
    pub heads: Range<usize>,
    /// With more ranks than KV heads, several ranks hold the same head and write the same bytes.
    pub kv_heads: Range<usize>,
    /// This is the layout of the shard's own pages, which hold just these slots and KV heads.
    pub layout: PageLayout,
    pub cache: CachePlan,
}

impl Slice {
    pub(crate) fn new(model: &DecoderConfig, shard: Shard, kv_type: KvType) -> Result<Self> {
        let Shard { rank, ranks, stage, stages } = shard;
        ensure!(rank < ranks && stage < stages, Unsupported, "a group has no member {shard:?}");
        let (layers, attention) = (model.layers.len(), model.first_attention());
        let AttentionConfig { heads, kv_heads, .. } = *attention;
        ensure!(stages <= layers, Unsupported, "--pp {stages} is more than the model's {layers} layers");
        ensure!(ranks <= heads, Unsupported, "--tp {ranks} is more than the model's {heads} attention heads");

        let group = heads / kv_heads;
        let (heads, kv_heads) = if ranks <= kv_heads {
            let mine = shard.share(kv_heads);
            (mine.start * group..mine.end * group, mine)
        } else {
            // Each KV head gets a team of ranks, which share out its query heads.
            let kv_head = owner(ranks, rank, kv_heads);
            let team = share(ranks, kv_head, kv_heads);
            let mine = share(group, rank - team.start, team.len());
            (kv_head * group + mine.start..kv_head * group + mine.end, kv_head..kv_head + 1)
        };
        let (key_dim, value_dim) = attention.cached_dims();
        let layout =
            PageLayout { page_tokens: PAGE_TOKENS, layers: 1, kv_heads: kv_heads.len(), key_dim, value_dim, kv_type };
        let cache = CachePlan::new(&model.layer_caches(), layout.head_bytes())
            .ok_or_else(|| Error::Unsupported("the model has no attention layer".into()))?;
        let periods = cache.periods.len();
        ensure!(stages <= periods, Unsupported, "--pp {stages} is more than the model's {periods} periods of layers");
        let slots = share(periods, stage, stages);
        let layers = cache.periods[slots.start].start..cache.periods[slots.end - 1].end;
        Ok(Self { layers, heads, kv_heads, layout: PageLayout { layers: slots.len(), ..layout }, slots, cache })
    }

    /// Adds the drafter's slot after those of the model's layers.
    pub(crate) fn with_drafter_slot(mut self) -> Self {
        self.slots.end += 1;
        self.layout.layers += 1;
        self
    }

    /// Returns the slice of a drafter's one layer, which has the last slot of this slice's first cache group, and that
    /// layer with the group's window.
    pub(crate) fn of_drafter(&self, layer: &DecoderConfig, shard: Shard) -> Result<(DecoderConfig, Self)> {
        let heads = Self::new(layer, Shard { stage: 0, stages: 1, ..shard }, self.layout.kv_type)?.heads;
        let mut slice = Self { layers: 0..1, heads, ..self.clone() };
        slice.cache.places = vec![LayerPlace { group: 0, slot: self.slots.end - 1, state_offset: 0 }];
        let mut layer = layer.clone();
        if let CacheKind::Window(keys) = self.cache.groups.kinds()[0] {
            layer.each_attention(|_, attention| attention.window = Some(attention.window.unwrap_or(keys).min(keys)));
        }
        Ok((layer, slice))
    }

    /// Returns where one of the shard's layers lies in the shard's own pages.
    pub(crate) fn place(&self, layer: usize) -> LayerPlace {
        let place = self.cache.places[layer];
        LayerPlace { slot: place.slot - self.slots.start, ..place }
    }

    /// Returns the number by which the back end knows one of the shard's attention layers.
    pub(crate) fn attention_layer(&self, layer: usize) -> usize {
        let LayerPlace { group, slot, .. } = self.place(layer);
        group * self.slots.len() + slot
    }
}

/// A shard's links to the rest of its group. Calls block, and fail with [`Error::Peer`](crate::Error::Peer).
///
/// Every member is given every step, in the same order, so calls match up without tags.
pub trait Collective: Send {
    /// Gathers among the ranks of this stage. Rank `r` comes with `bytes[parts[r]]`, and every rank leaves with all
    /// parts.
    fn all_gather(&mut self, bytes: &mut [u8], parts: &[Range<usize>]) -> Result<()>;

    /// Sends to the same rank of the next stage.
    fn send(&mut self, bytes: &[u8]) -> Result<()>;

    /// Fills `bytes` from one `send` of the same rank of the previous stage.
    fn receive(&mut self, bytes: &mut [u8]) -> Result<()>;
}
