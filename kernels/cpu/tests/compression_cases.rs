//! Holds the tests of compressed attention and of routing by token, which both back ends must pass.

use std::ops::Range;

use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::{
    Attention, CellHeads, ChosenKeys, Compression, Entries, ExpertScoring, KeyIndex, KvPlace, PageWork, Routing,
    SequenceRows, Sparsity, TailPlace, View,
};
use baton_kv::{BlockTable, KvType, PageLayout};
use rand::RngExt;

use crate::attention_cases::{TOLERANCE, attach_spoilt, exact_heads, softmax};
use crate::rig::{Rig, bits, dot, random, seeded};

const DIM: usize = 24;
const INDEX_DIM: usize = 18;
const HEADS: usize = 3;
const WINDOW: usize = 21;
/// Entries lie in the first group, the window in the second, and tails across the others.
const GROUPS: usize = 8;
const SLOTS: usize = 2;
const TAILS: TailPlace = TailPlace { layer: 2 * SLOTS + 1, column: 45 };

#[derive(Clone, Copy, Debug)]
pub struct CompressionCase {
    tokens: usize,
    /// Only the rows from this one on choose and attend.
    first: usize,
    ratio: usize,
    /// With an index, entries overlap.
    top: Option<usize>,
    kv_type: KvType,
}

const SPARSE: CompressionCase = CompressionCase { tokens: 53, first: 0, ratio: 4, top: Some(5), kv_type: KvType::Bf16 };
/// The last has more entries than a span has keys, and than a GPU's block scores.
pub const CASES: [CompressionCase; 5] = [
    SPARSE,
    CompressionCase { ratio: 3, kv_type: KvType::Fp8, ..SPARSE },
    CompressionCase { tokens: 259, first: 250, ratio: 128, top: None, ..SPARSE },
    CompressionCase { ratio: 20, top: None, kv_type: KvType::Fp8, ..SPARSE },
    CompressionCase { tokens: 2070, first: 2064, ratio: 2, top: Some(250), ..SPARSE },
];

/// Each has a row for each token. What is stored as entries is independent of the tails, so that it can be exact.
struct CompressionInputs {
    tails: Vec<f32>,
    /// These are the queries, the window's keys and the entries.
    keys: [Vec<f32>; 3],
    /// These are the queries, entries and weights. They are small integers, so scores are exact and often tie.
    index: [Vec<f32>; 3],
}

fn place(group: usize, offset: usize, key_dim: usize) -> KvPlace {
    KvPlace { layer: group * SLOTS + 1, heads: Some(CellHeads { offset, count: 1, key_dim, value_dim: 0 }) }
}

impl CompressionCase {
    fn halves(&self) -> usize {
        1 + usize::from(self.top.is_some())
    }

    fn position_bias(&self) -> Vec<f32> {
        random(&mut seeded(4), self.ratio * self.halves() * DIM, 2.0)
    }

    fn inputs(&self) -> CompressionInputs {
        let (tokens, mut rng) = (self.tokens, seeded(5));
        let tails = random(&mut rng, tokens * 2 * self.halves() * DIM, 3.0);
        let mut integers = |count| Vec::from_iter((0..count).map(|_| [-2.0, -1.0, 1.0, 2.0][rng.random_range(0..4)]));
        CompressionInputs {
            tails,
            keys: [(1, HEADS), (2, 1), (3, 1)].map(|(seed, each)| exact_heads(seed, tokens * each, DIM)),
            index: [HEADS * INDEX_DIM, INDEX_DIM, HEADS].map(|width| integers(tokens * width)),
        }
    }

    fn expected_entries(&self, tails: &[f32]) -> Vec<f64> {
        let (ratio, width, bias) = (self.ratio, self.halves() * DIM, self.position_bias());
        let entry = |index: usize| {
            let (end, dim, mut sum, mut total) = (index / DIM + 1, index % DIM, 0.0, 0.0);
            for token in end.saturating_sub(self.halves() * ratio)..end {
                let column = if token / ratio == (end - 1) / ratio { width - DIM + dim } else { dim };
                let [value, gate] = [0, width].map(|first| f64::from(tails[token * 2 * width + first + column]));
                let weight = (gate + f64::from(bias[token % ratio * width + column])).exp();
                (sum, total) = (sum + weight * value, total + weight);
            }
            if end.is_multiple_of(ratio) { sum / total } else { 0.0 }
        };
        (0..self.tokens * DIM).map(entry).collect()
    }

    fn expected_outputs(&self, inputs: &CompressionInputs) -> Vec<f64> {
        let ([queries, recent, entries], [index_queries, index_keys, weights]) = (&inputs.keys, &inputs.index);
        let mut outputs = Vec::new();
        for position in self.first..self.tokens {
            let heads = position * HEADS..(position + 1) * HEADS;
            let mut ends = Vec::from_iter((self.ratio - 1..=position).step_by(self.ratio));
            ends.sort_by_cached_key(|&end| {
                let product =
                    |head: usize| dot(&index_queries[head * INDEX_DIM..][..INDEX_DIM], &index_keys[end * INDEX_DIM..]);
                -heads.clone().map(|head| product(head).max(0.0) * f64::from(weights[head])).sum::<f64>() as i64
            });
            ends.truncate(self.top.unwrap_or(usize::MAX));
            let window = ((position + 1).saturating_sub(WINDOW)..=position).map(|token| &recent[token * DIM..][..DIM]);
            let seen = Vec::from_iter(ends.iter().map(|end| &entries[end * DIM..][..DIM]).chain(window));
            for head in heads {
                let sink = (head % HEADS) as f32;
                outputs.extend(softmax(&queries[head * DIM..][..DIM], 0.3, sink, seen.iter().map(|&key| [key; 2])));
            }
        }
        outputs
    }

    fn attach(&self, rig: &mut Rig) -> Vec<BlockTable> {
        let (page_tokens, kv_type) = (PAGE_TOKENS, self.kv_type);
        let layout = PageLayout { page_tokens, layers: SLOTS, kv_heads: 1, key_dim: 52, value_dim: 0, kv_type };
        let pages = layout.pages_for(self.tokens);
        let all = attach_spoilt(rig, layout, GROUPS * pages * PAGE_TOKENS);
        all.pages.chunks(pages).map(|pages| pages.iter().copied().collect()).collect()
    }

    fn compression(&self, rig: &mut Rig) -> Compression {
        let position_bias = rig.put(&self.position_bias(), self.halves() * DIM);
        Compression { tails: TAILS, ratio: self.ratio, overlaps: self.top.is_some(), position_bias }
    }

    fn attention(&self, rig: &mut Rig, chosen: Option<View>) -> Attention {
        let entries = Some(Entries { place: place(0, 16, DIM), ratio: self.ratio, chosen });
        let sinks = Some(rig.constant(&[0.0, 1.0, 2.0]).unwrap());
        Attention { window: Some(WINDOW), sinks, entries, ..Attention::new(place(1, 32, DIM), HEADS, 0.3) }
    }

    /// Returns the entries, and the outputs of the rows from `first` on, which go in chunks of at most `chunk` rows.
    fn run(&self, rig: &mut Rig, inputs: &CompressionInputs, chunk: usize) -> [Vec<f32>; 2] {
        let (mut tables, compression, ratio) = (self.attach(rig), self.compression(rig), self.ratio);
        let (mut made, mut outputs) = (Vec::new(), Vec::new());
        let chunks = (self.first..self.tokens).step_by(chunk).map(|start| start..self.tokens.min(start + chunk));
        for Range { start, end } in std::iter::once(0..self.first).chain(chunks).filter(|rows| !rows.is_empty()) {
            let first = (start + 1).saturating_sub(WINDOW.max(compression.reach())) / PAGE_TOKENS;
            for table in &mut tables[1..] {
                *table = BlockTable { first, pages: table.pages[first - table.first..].into() };
            }
            let (rows, sequences) = (end - start, &[SequenceRows::new(start, end - start, &tables)]);
            rig.begin(PageWork { sequences, ..PageWork::default() }).unwrap();
            let mut put = |all: &Vec<f32>| {
                let width = all.len() / self.tokens;
                rig.put(&all[start * width..end * width], width)
            };
            let ([queries, recent, entries], tails) = (inputs.keys.each_ref().map(&mut put), put(&inputs.tails));
            let [index_queries, index_keys, weights] = inputs.index.each_ref().map(put);
            let (compressed, chosen) = (rig.blank(rows, DIM), self.top.map(|top| rig.blank(rows, top)));
            let (attention, index_place) = (self.attention(rig, chosen), place(0, 432, INDEX_DIM));
            rig.compress(tails, &compression, compressed).unwrap();
            made.extend(rig.get(compressed));
            rig.rotate_and_store(attention.place, None, queries, recent, None).unwrap();
            rig.store_entries(entries, attention.entries.unwrap().place, ratio).unwrap();
            rig.store_entries(index_keys, index_place, ratio).unwrap();
            if start >= self.first {
                if let Some(blocks) = chosen {
                    let sparsity = Sparsity { block: 1, top: blocks.columns, pooled: false };
                    let (chosen, weights) = (ChosenKeys { sparsity, blocks }, Some(weights));
                    let index = KeyIndex { place: index_place, weights, local_blocks: 0, chosen, ratio: Some(ratio) };
                    rig.choose_keys(index_queries, &index).unwrap();
                }
                let output = rig.blank(rows, queries.columns);
                rig.attend(queries, &attention, output).unwrap();
                outputs.extend(rig.get(output));
            }
            rig.submit().unwrap();
            rig.complete().unwrap();
        }
        [made, outputs]
    }

    pub fn assert_right_in_any_chunks(&self, rig: &mut Rig) {
        let (inputs, case) = (self.inputs(), format!("{self:?}"));
        let whole = self.run(rig, &inputs, self.tokens);
        let [entries, outputs] = whole.each_ref().map(|values| rig.put(values, DIM));
        rig.assert_near(entries, &self.expected_entries(&inputs.tails), 1e-5, &case);
        rig.assert_near(outputs, &self.expected_outputs(&inputs), TOLERANCE, &case);
        assert!(bits(&self.run(rig, &inputs, 5).concat()) == bits(&whole.concat()), "{case} depends on its chunks");
    }
}

pub fn assert_bad_entries_are_refused(rig: &mut Rig) {
    let (mut tables, compression) = (SPARSE.attach(rig), SPARSE.compression(rig));
    let [tails, entries, chosen, queries, output] =
        [4 * DIM, DIM, 5, HEADS * DIM, HEADS * DIM].map(|it| rig.blank(4, it));
    let attention = SPARSE.attention(rig, Some(chosen));
    tables[3] = BlockTable { first: 2, pages: tables[3].pages[2..].into() };
    rig.begin(PageWork { sequences: &[SequenceRows::new(32, 4, &tables)], ..PageWork::default() }).unwrap();
    let beyond = TailPlace { column: 400, ..TAILS };
    let refusals = [
        (rig.compress(tails, &compression, entries), "before its block table"),
        (rig.compress(tails, &Compression { tails: beyond, ..compression }, entries), "no pages"),
        (rig.compress(tails, &Compression { overlaps: false, ..compression }, entries), "do not fit"),
        (rig.store_entries(entries, place(0, 1600, DIM), 4), "does not fit in cells"),
        (rig.store_entries(entries, place(0, 0, DIM), 0), "each 0 tokens"),
        (rig.store_entries(entries, place(3, 0, DIM), 4), "before its block table"),
        (rig.attend(queries, &Attention { skipped_keys: 1, ..attention }, output), "no other limit"),
    ];
    for (result, naming) in refusals {
        assert!(result.as_ref().is_err_and(|error| error.to_string().contains(naming)), "{result:?} for {naming}");
    }
    // Numbers that no index wrote stay within the sequence's pages.
    for number in [1e9, -5.0, f32::NAN] {
        rig.write(&vec![number; chosen.len()], chosen).unwrap();
        rig.attend(queries, &attention, output).unwrap();
    }
    rig.submit().unwrap();
    rig.complete().unwrap();
}

pub fn assert_fixed_experts_are_weighed_by_their_scores(rig: &mut Rig) {
    let scores = [0.5, 3.0, 1.0, 10.0f64];
    let logits = scores.map(|score| (score * score).exp_m1().ln() as f32).repeat(3);
    let (logits, fixed) = (rig.put(&logits, 4), rig.put(&[2.0, 0.0, 1.0, 1.0, 0.0, 3.0], 2));
    let (slots, mixed, listed) = (rig.put(&[1.0, 0.0, 0.0, 1.0].repeat(3), 2), rig.blank(3, 2), rig.blank(3, 2));
    for (fixed, experts) in [(Some(fixed), [2, 0, 1, 1, 0, 3]), (None, [3, 1, 3, 1, 3, 1])] {
        rig.route(logits, &Routing { scoring: ExpertScoring::SqrtSoftplus, fixed, ..Routing::softmax(2) }).unwrap();
        rig.list_experts(listed).unwrap();
        rig.mix_experts(slots, mixed).unwrap();
        assert_eq!(rig.get(listed), experts.map(|expert: usize| expert as f32));
        rig.assert_near(mixed, &experts.map(|expert| scores[expert]), 1e-6, "weights");
    }
}
