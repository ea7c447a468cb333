//! Says which part of a model each rank of a group holds, and what the ranks need of each other.

use std::ops::Range;

use baton_kv::{CacheKind, KvType, PageLayout};
use serde::{Deserialize, Serialize};

use crate::config::{
    AttentionConfig, CachePlan, DecoderConfig, LayerPlace, balance_states, cell_layout, layer_caches, plan_entries,
};
use crate::{Error, Result, ensure};

/// A rank has at most this many spares in each layer, which bounds the time that placing a layer takes.
pub const MOST_SPARE_EXPERTS: usize = 64;

/// How the ranks of a stage divide its layers. Each has room for copies of `spares` more experts in each layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Spread {
    /// Each has a slice of every projection.
    #[default]
    Slices,
    /// Each has some of the routed experts whole, and a slice of all else.
    Experts { spares: usize },
    /// Each has some of the routed experts and all else whole, and runs sequences of its own.
    Sequences { spares: usize },
}

/// A rank's place among those that share out a stage's experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ExpertShare {
    pub rank: usize,
    pub ranks: usize,
    pub spares: usize,
}

/// One member of a group of `stages` pipeline stages with `ranks` tensor-parallel ranks each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shard {
    pub rank: usize,
    pub ranks: usize,
    pub stage: usize,
    pub stages: usize,
    /// This is set if it holds whole experts. A member with sequences of its own is then the only tensor-parallel rank.
    pub experts: Option<ExpertShare>,
}

impl Shard {
    pub const WHOLE: Self = Self { rank: 0, ranks: 1, stage: 0, stages: 1, experts: None };

    /// Members are numbered stage by stage.
    pub fn member(member: usize, ranks: usize, stages: usize, spread: Spread) -> Self {
        let sliced = Self { rank: member % ranks, ranks, stage: member / ranks, stages, experts: None };
        let experts = |spares| Some(ExpertShare { rank: sliced.rank, ranks, spares });
        match spread {
            Spread::Experts { spares } if ranks > 1 => Self { experts: experts(spares), ..sliced },
            Spread::Sequences { spares } if ranks > 1 => Self { rank: 0, ranks: 1, experts: experts(spares), ..sliced },
            _ => sliced,
        }
    }

    /// Returns its place among the members of its stage, and their number.
    pub fn peer(&self) -> (usize, usize) {
        self.experts.map_or((self.rank, self.ranks), |experts| (experts.rank, experts.ranks))
    }

    /// Tells whether the others of its stage are given other steps.
    pub fn has_own_rows(&self) -> bool {
        self.peer().1 > self.ranks
    }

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
pub(crate) fn owner(count: usize, item: usize, parts: usize) -> usize {
    ((item + 1) * parts - 1) / count
}

/// Shares `count` items out among ranks. If those are more, each item gets a team of them. Returns a rank's items, its
/// index in its team, and the team's size.
pub(crate) fn share_or_team(count: usize, rank: usize, ranks: usize) -> (Range<usize>, usize, usize) {
    if ranks <= count {
        return (share(count, rank, ranks), 0, 1);
    }
    let item = owner(ranks, rank, count);
    let team = share(ranks, item, count);
    (item..item + 1, rank - team.start, team.len())
}

/// What a rank holds of one layer's attention, in that layer's numbering.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct HeadSlice {
    pub heads: Range<usize>,
    /// The rank stores these, which are all the KV heads of its cells.
    pub kv_heads: Range<usize>,
    /// Its query heads read these.
    pub attended: Range<usize>,
}

impl HeadSlice {
    /// A slot of the whole model has `cells` cells.
    pub fn new(attention: &AttentionConfig, cells: usize, rank: usize, ranks: usize) -> Self {
        let (per_cell, group) = (attention.kv_heads / cells, attention.heads / attention.kv_heads);
        let after = |first: usize, range: Range<usize>| first + range.start..first + range.end;
        let (own_cells, rank, ranks) = share_or_team(cells, rank, ranks);
        let kv_heads = own_cells.start * per_cell..own_cells.end * per_cell;
        let (attended, rank, ranks) = share_or_team(kv_heads.len(), rank, ranks);
        let attended = after(kv_heads.start, attended);
        Self { heads: after(attended.start * group, share(attended.len() * group, rank, ranks)), kv_heads, attended }
    }
}

/// What a shard holds, in the whole model's numbering.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    pub layers: Range<usize>,
    /// The slots of each page that those layers use. On the last stage, a drafter has one more.
    pub slots: Range<usize>,
    /// These are query heads of the model's first attention layer.
    pub heads: Range<usize>,
    /// These are the cells of each slot, which are KV heads if all layers have equally many. With more ranks than
    /// cells, several ranks hold the same cell and write the same bytes.
    pub kv_heads: Range<usize>,
    /// A slot of the whole model has this many cells.
    pub cells: usize,
    /// This is the layout of the shard's own pages, which hold just these slots and KV heads.
    pub layout: PageLayout,
    pub cache: CachePlan,
}

impl Slice {
    pub(crate) fn new(model: &DecoderConfig, shard: Shard, kv_type: KvType) -> Result<Self> {
        let Shard { rank, ranks, stage, stages, experts } = shard;
        ensure!(rank < ranks && stage < stages, Unsupported, "a group has no member {shard:?}");
        let layers = model.layers.len();
        ensure!(stages <= layers, Unsupported, "--pp {stages} is more than the model's {layers} layers");
        check_ranks(model, ranks)?;
        experts.map_or(Ok(()), |share| check_experts(model, share))?;

        let cells = model.cells();
        let heads = HeadSlice::new(model.first_attention(), cells, rank, ranks).heads;
        let (kv_heads, ..) = share_or_team(cells, rank, ranks);
        let (cell, cache) = plan_entries(model, kv_type).map_or_else(|| plan_cache(model, kv_type), Ok)?;
        let cuts = cuts(model, &cache);
        let parts = cuts.len() - 1;
        ensure!(stages <= parts, Unsupported, "--pp {stages} is more than the model's {parts} periods of layers");
        let own = share(parts, stage, stages);
        let slots = cuts[own.start]..cuts[own.end];
        let layers = cache.periods[slots.start].start..cache.periods[slots.end - 1].end;
        let layout = PageLayout { layers: slots.len(), kv_heads: kv_heads.len(), ..cell };
        Ok(Self { layers, heads, kv_heads, cells, layout, slots, cache })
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
        check_ranks(layer, shard.ranks)?;
        let heads = HeadSlice::new(layer.first_attention(), self.cells, shard.rank, shard.ranks).heads;
        let mut slice = Self { layers: 0..1, heads, ..self.clone() };
        slice.cache.places = vec![LayerPlace { group: 0, slot: self.slots.end - 1, state_offset: 0, kv_offset: 0 }];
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
        self.layer_in(self.place(layer).group, layer)
    }

    /// Returns the number by which it knows that layer's slot in any group.
    pub(crate) fn layer_in(&self, group: usize, layer: usize) -> usize {
        group * self.slots.len() + self.place(layer).slot
    }
}

/// Returns the layout of a page with one cell, and the layers' places.
fn plan_cache(model: &DecoderConfig, kv_type: KvType) -> Result<(PageLayout, CachePlan)> {
    let (cell, caches) = (cell_layout(model, kv_type), layer_caches(model, kv_type)?);
    let mut cache = CachePlan::new(&caches, cell.head_bytes())
        .ok_or_else(|| Error::Unsupported("the model has no attention layer".into()))?;
    // LFM2's states are small, and its stored pages have them where they are.
    if model.has_linear_attention() {
        balance_states(&mut cache, &caches, cell.head_bytes());
    }
    Ok((cell, cache))
}

fn check_ranks(model: &DecoderConfig, ranks: usize) -> Result<()> {
    let heads = model.attentions().map(|attention| attention.heads).min().unwrap_or(0);
    ensure!(ranks <= heads, Unsupported, "--tp {ranks} is more than the model's {heads} attention heads");
    Ok(())
}

fn check_experts(model: &DecoderConfig, ExpertShare { ranks, spares, .. }: ExpertShare) -> Result<()> {
    let experts = model.layers.iter().filter_map(|layer| Some(layer.experts()?.count)).min().unwrap_or(0);
    ensure!(experts > 0, Unsupported, "the model has no experts, which --expert-parallel and --dp-attention need");
    ensure!(ranks <= experts, Unsupported, "--tp {ranks} is more than the model's {experts} experts");
    let most = MOST_SPARE_EXPERTS.min(experts - experts / ranks);
    ensure!(spares <= most, Unsupported, "--spare-experts {spares} is more than the {most} that a rank could use");
    Ok(())
}

/// Lists the periods at which a stage may begin, and then their number. A layer stays with the one that it reads from.
fn cuts(model: &DecoderConfig, cache: &CachePlan) -> Vec<usize> {
    let source = |layer: usize| model.layers[layer].attention()?.source_layer();
    let (mut cuts, mut earliest) = (vec![cache.periods.len()], usize::MAX);
    for (period, layers) in cache.periods.iter().enumerate().rev() {
        earliest = layers.clone().filter_map(source).fold(earliest, usize::min);
        if earliest >= layers.start {
            cuts.push(period);
        }
    }
    cuts.reverse();
    cuts
}

/// A shard's links to the rest of its group. Calls block, and fail with [`Error::Peer`](crate::Error::Peer).
///
/// Every member is given a step whenever the others are, so calls match up without tags.
pub trait Collective: Send {
    /// Gathers among the ranks of this stage. Rank `r` comes with `bytes[parts[r]]`, and every rank leaves with all
    /// parts.
    fn all_gather(&mut self, bytes: &mut [u8], parts: &[Range<usize>]) -> Result<()>;

    /// Trades among the ranks of this stage. Each other rank `r` gets `outgoing[r]`, and fills `incoming[r]`. Ranks that
    /// have nothing for each other need not wait for each other.
    fn all_to_all(&mut self, outgoing: &[&[u8]], incoming: &mut [&mut [u8]]) -> Result<()>;

    /// Sends to the same rank of the next stage.
    fn send(&mut self, bytes: &[u8]) -> Result<()>;

    /// Fills `bytes` from one `send` of the same rank of the previous stage.
    fn receive(&mut self, bytes: &mut [u8]) -> Result<()>;
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::ConfigFields;

    #[test]
    fn ranks_cover_a_layers_heads_once_and_store_whole_cells() {
        for (kv_heads, cells) in [(12, 3), (6, 2), (4, 4), (4, 1)] {
            let settings = json!({"hidden_size": 96, "num_attention_heads": 12, "num_key_value_heads": kv_heads,
                                  "rope_theta": 100, "partial_rotary_factor": 1});
            let fields = ConfigFields::new("test", settings.as_object().unwrap().clone());
            let (attention, group) = (AttentionConfig::read(&fields).unwrap(), 12 / kv_heads);
            for ranks in 1..=12 {
                let heads = (0..ranks).flat_map(|rank| {
                    let HeadSlice { heads, kv_heads: stored, attended } =
                        HeadSlice::new(&attention, cells, rank, ranks);
                    let own_cells = share_or_team(cells, rank, ranks).0;
                    assert_eq!(stored, own_cells.start * kv_heads / cells..own_cells.end * kv_heads / cells);
                    assert_eq!(attended, heads.start / group..heads.end.div_ceil(group));
                    assert!(stored.start <= attended.start && attended.end <= stored.end);
                    assert!(!heads.is_empty() && (attended.len() == 1 || heads.len() == attended.len() * group));
                    heads
                });
                assert!(heads.eq(0..12), "{kv_heads} KV heads in {cells} cells on {ranks} ranks");
            }
        }
    }
}
