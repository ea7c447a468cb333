//! Holds the tests of sparse attention, which both back ends must pass.

use std::ops::Range;

use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::{Attention, CellHeads, ChosenKeys, KeyIndex, KvPlace, PageWork, SequenceRows, Sparsity};
use baton_kv::{KvType, PageLayout};
use rand::RngExt;

use crate::attention_cases::{TOLERANCE, attach_spoilt, exact_heads, softmax};
use crate::rig::{Rig, bits, dot, seeded};

const DIM: usize = 16;
const INDEX_DIM: usize = 18;
const GROUP: usize = 2;

#[derive(Clone, Copy, Debug)]
pub struct SparseCase {
    tokens: usize,
    /// Only the rows from this one on choose and attend.
    first: usize,
    cells: usize,
    /// This is 0 for one head without a weight.
    weighted_heads: usize,
    sparsity: Sparsity,
    local_blocks: usize,
    is_latent: bool,
    kv_type: KvType,
}

const BY_TOKEN: SparseCase = SparseCase {
    tokens: 45,
    first: 0,
    cells: 1,
    weighted_heads: 19,
    sparsity: Sparsity { block: 1, top: 19, pooled: false },
    local_blocks: 0,
    is_latent: true,
    kv_type: KvType::Bf16,
};
const BY_BLOCK: SparseCase = SparseCase {
    cells: 2,
    weighted_heads: 0,
    sparsity: Sparsity { block: 3, top: 4, pooled: false },
    local_blocks: 2,
    is_latent: false,
    ..BY_TOKEN
};
/// The long ones choose more keys than a span has, and the last has blocks of whole pages.
pub const CASES: [SparseCase; 7] = [
    BY_TOKEN,
    BY_BLOCK,
    SparseCase {
        weighted_heads: 2,
        sparsity: Sparsity { block: 4, top: 4, pooled: true },
        local_blocks: 1,
        ..BY_BLOCK
    },
    SparseCase { kv_type: KvType::Fp8, ..BY_BLOCK },
    SparseCase {
        tokens: 1030,
        first: 1020,
        weighted_heads: 2,
        sparsity: Sparsity { block: 1, top: 270, pooled: false },
        ..BY_TOKEN
    },
    SparseCase { tokens: 60, first: 50, kv_type: KvType::Fp8, ..BY_TOKEN },
    SparseCase {
        tokens: 422,
        first: 412,
        sparsity: Sparsity { block: 32, top: 9, pooled: false },
        local_blocks: 1,
        ..BY_BLOCK
    },
];

/// This has real sizes, and more rows than are scored at a time.
pub const LONG: SparseCase = SparseCase {
    tokens: 200_000,
    first: 199_978,
    weighted_heads: 1,
    sparsity: Sparsity { block: 1, top: 2048, pooled: false },
    ..BY_TOKEN
};

/// Each input has a row for each token.
struct SparseInputs {
    qkv: [Vec<f32>; 3],
    /// These are the queries, keys and weights. They are small integers, so scores are exact and often tie.
    index: [Vec<f32>; 3],
}

impl SparseCase {
    fn heads(&self) -> usize {
        self.weighted_heads.max(1)
    }

    fn inputs(&self) -> SparseInputs {
        let (heads, mut rng) = (self.tokens * self.cells, seeded(5));
        let mut integers = |count| Vec::from_iter((0..count).map(|_| [-2.0, -1.0, 1.0, 2.0][rng.random_range(0..4)]));
        SparseInputs {
            qkv: [(1, GROUP), (2, 1), (3, 1)].map(|(seed, each)| exact_heads(seed, heads * each, DIM)),
            index: [self.heads() * INDEX_DIM, INDEX_DIM, self.heads()].map(|width| integers(heads * width)),
        }
    }

    fn chosen_keys(&self, [queries, keys, weights]: &[Vec<f32>; 3], position: usize, cell: usize) -> Vec<usize> {
        let (Sparsity { block, top, pooled }, first) = (self.sparsity, (position * self.cells + cell) * self.heads());
        let score = |key: usize| -> f64 {
            let key = &keys[(key * self.cells + cell) * INDEX_DIM..][..INDEX_DIM];
            let product = |head: usize| dot(&queries[head * INDEX_DIM..], key);
            let weighted = |head: usize| product(head).max(0.0) * f64::from(weights[head]);
            if self.weighted_heads == 0 { product(first) } else { (first..first + self.heads()).map(weighted).sum() }
        };
        let keys_of = |number: usize| number * block..(position + 1).min((number + 1) * block);
        let (mut blocks, ends_pool) = (Vec::from_iter(0..=position / block), pooled && position % block == block - 1);
        blocks.sort_by_cached_key(|&number| {
            let is_far = number + self.local_blocks <= position / block || ends_pool;
            let scored = keys_of(number).rev().take(if pooled { 1 } else { block });
            (is_far, scored.map(|key| -score(key) as i64).min())
        });
        blocks.into_iter().take(top - usize::from(ends_pool)).flat_map(keys_of).collect()
    }

    fn expected(&self, inputs: &SparseInputs) -> Vec<f64> {
        let [queries, keys, values] = &inputs.qkv;
        let (values, mut outputs) = (if self.is_latent { keys } else { values }, Vec::new());
        for kv_head in self.first * self.cells..self.tokens * self.cells {
            let (position, cell) = (kv_head / self.cells, kv_head % self.cells);
            let chosen = self.chosen_keys(&inputs.index, position, cell);
            let at = |key: &usize| [keys, values].map(|all| &all[(key * self.cells + cell) * DIM..][..DIM]);
            for query in queries[kv_head * GROUP * DIM..].chunks(DIM).take(GROUP) {
                outputs.extend(softmax(query, 0.3, f32::NEG_INFINITY, chosen.iter().map(at)));
            }
        }
        outputs
    }

    fn layout(&self) -> PageLayout {
        let (kv_heads, kv_type) = (self.cells, self.kv_type);
        PageLayout {
            page_tokens: PAGE_TOKENS,
            layers: 1,
            kv_heads,
            key_dim: DIM + INDEX_DIM + 2,
            value_dim: DIM,
            kv_type,
        }
    }

    fn settings(&self, rig: &mut Rig, rows: usize) -> (Attention, KeyIndex) {
        let place = |offset, key_dim, value_dim| KvPlace {
            layer: 0,
            heads: Some(CellHeads { offset, count: 1, key_dim, value_dim }),
        };
        let after = PageLayout { key_dim: DIM, ..self.layout() }.head_bytes();
        let chosen = ChosenKeys { sparsity: self.sparsity, blocks: rig.blank(rows, self.cells * self.sparsity.top) };
        let attention = Attention::new(place(0, DIM, if self.is_latent { 0 } else { DIM }), GROUP, 0.3);
        let index = KeyIndex {
            place: place(after, INDEX_DIM, 0),
            weights: None,
            local_blocks: self.local_blocks,
            chosen,
            ratio: None,
        };
        (Attention { chosen: Some(chosen), ..attention }, index)
    }

    /// Returns the outputs of the rows from `first` on, which go in chunks of at most `chunk` rows.
    fn run(&self, rig: &mut Rig, inputs: &SparseInputs, chunk: usize) -> Vec<f32> {
        let (tables, mut outputs) = ([attach_spoilt(rig, self.layout(), self.tokens)], Vec::new());
        let chunks = (self.first..self.tokens).step_by(chunk).map(|start| start..self.tokens.min(start + chunk));
        for Range { start, end } in std::iter::once(0..self.first).chain(chunks).filter(|rows| !rows.is_empty()) {
            let sequences = &[SequenceRows::new(start, end - start, &tables)];
            rig.begin(PageWork { sequences, ..PageWork::default() }).unwrap();
            let [[queries, keys, values], [index_queries, index_keys, weights]] =
                [&inputs.qkv, &inputs.index].map(|three| {
                    three.each_ref().map(|all| {
                        let width = all.len() / self.tokens;
                        rig.put(&all[start * width..end * width], width)
                    })
                });
            let (attention, index) = self.settings(rig, end - start);
            rig.rotate_and_store(attention.place, None, queries, keys, (!self.is_latent).then_some(values)).unwrap();
            rig.rotate_and_store(index.place, None, index_queries, index_keys, None).unwrap();
            if start >= self.first {
                let (weights, output) =
                    ((self.weighted_heads > 0).then_some(weights), rig.blank(end - start, queries.columns));
                rig.choose_keys(index_queries, &KeyIndex { weights, ..index }).unwrap();
                rig.attend(queries, &attention, output).unwrap();
                outputs.extend(rig.get(output));
            }
            rig.submit().unwrap();
            rig.complete().unwrap();
        }
        outputs
    }

    pub fn assert_right_in_any_chunks(&self, rig: &mut Rig) {
        let inputs = self.inputs();
        let whole = self.run(rig, &inputs, self.tokens);
        let view = rig.put(&whole, DIM);
        rig.assert_near(view, &self.expected(&inputs), TOLERANCE, &format!("{self:?}"));
        assert!(bits(&self.run(rig, &inputs, 4)) == bits(&whole), "{self:?} depends on its chunks");
    }

    /// A mask would not do, since a weight of 0 leaves a value that is NaN as it is.
    pub fn assert_only_chosen_keys_are_read(&self, rig: &mut Rig) {
        let (last, mut inputs) = (Self { first: self.tokens - 1, ..*self }, self.inputs());
        let expected = last.run(rig, &inputs, 1);
        for cell in 0..self.cells {
            let chosen = self.chosen_keys(&inputs.index, last.first, cell);
            for key in (0..self.tokens).filter(|key| !chosen.contains(key)) {
                inputs.qkv[1..]
                    .iter_mut()
                    .for_each(|all| all[(key * self.cells + cell) * DIM..][..DIM].fill(f32::INFINITY));
            }
        }
        assert!(last.run(rig, &inputs, 1) == expected, "{self:?} reads other keys");
    }
}

pub fn assert_bad_choices_are_refused(rig: &mut Rig) {
    let tables = [attach_spoilt(rig, BY_BLOCK.layout(), 20)];
    rig.begin(PageWork { sequences: &[SequenceRows::new(0, 20, &tables)], ..PageWork::default() }).unwrap();
    let (attention, index) = BY_BLOCK.settings(rig, 20);
    let [index_queries, queries, output] = [INDEX_DIM, GROUP * DIM, GROUP * DIM].map(|width| rig.blank(20, 2 * width));
    let narrow = ChosenKeys { blocks: index.chosen.blocks.columns(0..7), ..index.chosen };
    let refusals = [
        (rig.choose_keys(index_queries, &KeyIndex { local_blocks: 0, ..index }), "local blocks"),
        (rig.choose_keys(index_queries, &KeyIndex { chosen: narrow, ..index }), "does not fit 20 rows"),
        (rig.choose_keys(queries, &index), "does not fit"),
        (rig.attend(queries, &Attention { chosen: Some(narrow), ..attention }, output), "does not fit 20 rows"),
        (rig.attend(queries, &Attention { window: Some(9), ..attention }, output), "with a window"),
    ];
    for (result, naming) in refusals {
        assert!(result.as_ref().is_err_and(|error| error.to_string().contains(naming)), "{result:?} for {naming}");
    }
    // Numbers that no index wrote stay within the sequence's pages.
    for number in [1e9, -5.0, f32::NAN] {
        rig.write(&vec![number; index.chosen.blocks.len()], index.chosen.blocks).unwrap();
        rig.attend(queries, &attention, output).unwrap();
    }
    rig.submit().unwrap();
    rig.complete().unwrap();
}
