//! Holds the tests of heads that share cells, of sinks and of bidirectional ranges, which both back ends must pass.

use std::ops::Range;

use baton_kernels::tile::{PAGE_TOKENS, fp8_scale, from_fp8, to_fp8};
use baton_kernels::{Attention, CellHeads, KvPlace, PageWork, SequenceRows};
use baton_kv::{BlockTable, KvType, PageId, PageLayout};
use half::bf16;

use crate::rig::{Rig, bits, dot, random, seeded};

/// Softmax weights may be rounded to bfloat16.
pub const TOLERANCE: f64 = 1e-2;
const CELLS: usize = 2;
const TOKENS: usize = 275;
/// The second range crosses a step of keys and is wider than the window, and the third crosses a span.
const RANGES: [Range<usize>; 3] = [0..3, 30..90, 250..262];

/// Returns random heads that both KV types hold exactly.
pub fn exact_heads(seed: u64, heads: usize, dim: usize) -> Vec<f32> {
    let mut values = random(&mut seeded(seed), heads * dim, 1.5);
    for head in values.chunks_mut(dim.max(1)) {
        let scale = fp8_scale(head);
        head.iter_mut().for_each(|it| *it = bf16::from_bits(from_fp8(to_fp8(*it, scale), scale)).to_f32());
    }
    values
}

/// Attaches pages that an earlier user left full of NaN, and returns a table that takes them last first.
pub fn attach_spoilt(rig: &mut Rig, layout: PageLayout, tokens: usize) -> BlockTable {
    let pages = (0..layout.pages_for(tokens) as u32).rev().map(PageId);
    let memory = rig.attach(layout, pages.len()).unwrap();
    for page in pages.clone() {
        memory.write(page).unwrap().copy_from(0, &vec![0xff; layout.page_bytes()]).unwrap();
    }
    pages.collect()
}

/// Attends one query to keys and their values, beside a sink.
pub fn softmax<'a>(query: &[f32], scale: f32, sink: f32, seen: impl Iterator<Item = [&'a [f32]; 2]>) -> Vec<f64> {
    let (mut total, mut sums) = (f64::from(sink).exp(), Vec::new());
    for [key, value] in seen {
        let weight = (dot(query, key) * f64::from(scale)).exp();
        total += weight;
        sums.resize(value.len(), 0.0);
        sums.iter_mut().zip(value).for_each(|(sum, &value)| *sum += weight * f64::from(value));
    }
    sums.into_iter().map(|sum| sum / total).collect()
}

struct Layer {
    settings: Attention,
    dim: usize,
    kv_heads: usize,
    sinks: Option<Vec<f32>>,
    qkv: [Vec<f32>; 3],
}

impl Layer {
    fn new(offset: usize, count: usize, dim: usize, group: usize) -> Self {
        let place = KvPlace { layer: 1, heads: Some(CellHeads { offset, count, key_dim: dim, value_dim: dim }) };
        let kv_heads = CELLS * count;
        let qkv = [(1, group), (2, 1), (3, 1)].map(|(seed, each)| exact_heads(seed, TOKENS * kv_heads * each, dim));
        Self { settings: Attention::new(place, group, 0.3), dim, kv_heads, sinks: None, qkv }
    }

    fn expected(&self) -> Vec<f64> {
        let (Attention { group, scale, window, bidirectional, .. }, [queries, keys, values]) =
            (self.settings, &self.qkv);
        let rows = queries.chunks(self.dim).enumerate().flat_map(|(index, query)| {
            let (token, head) = (index / (self.kv_heads * group), index % (self.kv_heads * group));
            let range = RANGES.iter().find(|range| bidirectional && range.contains(&token));
            let seen = (token + 1).saturating_sub(window.unwrap_or(TOKENS))..range.map_or(token + 1, |range| range.end);
            let at = |key: usize| {
                [keys, values].map(|all| &all[(key * self.kv_heads + head / group) * self.dim..][..self.dim])
            };
            softmax(query, scale, self.sinks.as_ref().map_or(f32::NEG_INFINITY, |sinks| sinks[head]), seen.map(at))
        });
        rows.collect()
    }
}

/// Returns each layer's outputs, from chunks that end at `ends`. In a step, all layers store before any attends.
fn run(rig: &mut Rig, layout: PageLayout, layers: &[Layer; 2], ends: &[usize]) -> [Vec<f32>; 2] {
    let (tables, mut outputs, mut start) = ([attach_spoilt(rig, layout, TOKENS)], [Vec::new(), Vec::new()], 0);
    for &end in ends {
        let within = RANGES.iter().filter(|range| (start..end).contains(&range.start));
        let bidirectional = &Vec::from_iter(within.map(|range| range.start - start..range.end - start));
        let sequences = &[SequenceRows { bidirectional, ..SequenceRows::new(start, end - start, &tables) }];
        rig.begin(PageWork { sequences, ..PageWork::default() }).unwrap();
        let queries = layers.each_ref().map(|layer| {
            let [queries, keys, values] = layer.qkv.each_ref().map(|all| {
                let width = all.len() / TOKENS;
                rig.put(&all[start * width..end * width], width)
            });
            rig.rotate_and_store(layer.settings.place, None, queries, keys, Some(values)).unwrap();
            queries
        });
        for ((layer, queries), outputs) in layers.iter().zip(queries).zip(&mut outputs) {
            let sinks = layer.sinks.as_ref().map(|sinks| rig.constant(sinks).unwrap());
            let output = rig.blank(queries.rows, queries.columns);
            rig.attend(queries, &Attention { sinks, ..layer.settings }, output).unwrap();
            outputs.extend(rig.get(output));
        }
        rig.submit().unwrap();
        rig.complete().unwrap();
        start = end;
    }
    outputs
}

/// One layer has two narrow heads in a cell, a window, sinks and bidirectional ranges. The other has one wide head.
pub fn assert_layers_share_cells(rig: &mut Rig, kv_type: KvType) {
    let layout =
        PageLayout { page_tokens: PAGE_TOKENS, layers: 2, kv_heads: CELLS, key_dim: 70, value_dim: 64, kv_type };
    let narrow_bytes = PageLayout { key_dim: 16, value_dim: 16, ..layout }.head_bytes();
    let mut layers = [Layer::new(0, 2, 16, 2), Layer::new(2 * narrow_bytes, 1, 32, 1)];
    layers[0].sinks = Some(vec![0.0, 3.0, -2.0, 5.0, 1.0, 200.0, -200.0, 2.0]);
    (layers[0].settings.window, layers[0].settings.bidirectional) = (Some(20), true);

    let whole = run(rig, layout, &layers, &[TOKENS]);
    let cut = run(rig, layout, &layers, &[3, 4, 30, 100, 249, 262, 263, TOKENS]);
    for ((layer, whole), cut) in layers.iter().zip(whole).zip(cut) {
        let (view, case) = (rig.put(&whole, layer.dim), format!("{kv_type:?}, {:?}", layer.settings));
        rig.assert_near(view, &layer.expected(), TOLERANCE, &case);
        assert!(bits(&whole) == bits(&cut), "{case} depends on its chunks");
    }
}

pub fn assert_bad_places_and_ranges_are_refused(rig: &mut Rig) {
    let kv_type = KvType::Bf16;
    let layout = PageLayout { page_tokens: PAGE_TOKENS, layers: 1, kv_heads: 1, key_dim: 16, value_dim: 16, kv_type };
    let tables = [attach_spoilt(rig, layout, 4)];
    let rows = SequenceRows::new(0, 4, &tables);
    for bidirectional in [&[0..2, 1..3], &[0..1, 2..5]] {
        let sequences = &[SequenceRows { bidirectional, ..rows }];
        let error = rig.begin(PageWork { sequences, ..PageWork::default() }).unwrap_err();
        assert!(error.to_string().contains("rising ranges"), "{error}");
    }
    rig.begin(PageWork { sequences: &[rows], ..PageWork::default() }).unwrap();
    for (offset, count) in [(528, 1), (0, 3), (8, 1), (0, 0)] {
        let place = KvPlace { layer: 0, heads: Some(CellHeads { offset, count, key_dim: 8, value_dim: 8 }) };
        let [queries, keys, values] = [(); 3].map(|()| rig.blank(4, 8 * count));
        let error = rig.rotate_and_store(place, None, queries, keys, Some(values)).unwrap_err();
        assert!(error.to_string().contains("in cells of 1024 bytes"), "{error}");
    }
}
