//! Holds the checks of residual streams, pooled keys and n-grams that every back end must pass.

use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::{
    CellHeads, KeyPooling, KvPlace, NgramHead, NgramTables, Norm, NormKind, PageWork, Result, RowToken, SequenceRows,
    StatePlace, Storage, StreamBalance, StreamWork, View,
};
use baton_kv::{KvType, PageLayout};

use crate::attention_cases::{attach_spoilt, exact_heads};
use crate::rig::{Rig, bits, dot, random, seeded, widened};
use crate::state_cases::{Piece, StateCase};

const ROWS: usize = 3;
const ROUNDS: usize = 3;
const EPSILON: f32 = 0.01;

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn balanced(count: usize, mut row: Vec<f64>) -> Vec<f64> {
    let epsilon = f64::from(EPSILON);
    row[..count].iter_mut().for_each(|weight| *weight = sigmoid(*weight) + epsilon);
    let Some(matrix) = row.get_mut(2 * count..) else { return row };
    let divided = |matrix: &[f64], by_rows: bool, extra: f64| {
        let line = |entry: usize| if by_rows { entry / count } else { entry % count };
        let sum = |own: usize| (0..matrix.len()).filter(|&it| line(it) == line(own)).map(|it| matrix[it]).sum::<f64>();
        Vec::from_iter((0..matrix.len()).map(|own| matrix[own] / (sum(own) + extra)))
    };
    let softmax = divided(&Vec::from_iter(matrix.iter().map(|entry| entry.exp())), true, 0.0);
    let mut entries = divided(&Vec::from_iter(softmax.iter().map(|entry| entry + epsilon)), false, epsilon);
    for _ in 1..ROUNDS {
        entries = divided(&divided(&entries, true, epsilon), false, epsilon);
    }
    matrix.copy_from_slice(&entries);
    row
}

pub fn assert_streams_are_exact(rig: &mut Rig) {
    for (count, width) in [(1, 5), (3, 301), (8, 40)] {
        let (rng, case) = (&mut seeded(count as u64), format!("{count} streams of {width}"));
        for columns in [count, (2 + count) * count] {
            let [logits, affine] = [ROWS, 2].map(|rows| random(rng, rows * columns, 2.0));
            let scaled = |row: &[f32]| {
                Vec::from_iter((0..columns).map(|at| f64::from(row[at] * affine[at] + affine[columns + at])))
            };
            let expected = Vec::from_iter(logits.chunks(columns).flat_map(|row| balanced(count, scaled(row))));
            let (weights, parameters) = (rig.put(&logits, columns), rig.put(&affine, columns));
            let balance = StreamBalance { count, rounds: ROUNDS, epsilon: EPSILON, parameters };
            rig.mix_streams(&StreamWork::Balance { balance, weights }).unwrap();
            rig.assert_near(weights, &expected, 1e-6, &case);
        }

        let widths = [count * width, count * width, width, count, count * count];
        let values = widths.map(|columns| random(rng, ROWS * columns, 1.0));
        let [streams, keys, delta, weights, matrix] = [0, 1, 2, 3, 4].map(|it| rig.put(&values[it], widths[it]));
        let [old, _, added, factors, mixing] = values.each_ref().map(|values| widened(values));
        // The closure is given a row, a stream and a column.
        let each = |count: usize, value: &dyn Fn(usize, usize, usize) -> f64| {
            Vec::from_iter(
                (0..ROWS * count * width).map(|at| value(at / width / count, at / width % count, at % width)),
            )
        };
        let sum = |row: usize, column: usize, weight: &dyn Fn(usize) -> f64| -> f64 {
            (0..count).map(|from| old[(row * count + from) * width + column] * weight(from)).sum()
        };

        let output = rig.blank(ROWS, width);
        for weights in [None, Some(weights)] {
            rig.mix_streams(&StreamWork::Collapse { streams, weights, output }).unwrap();
            let weight = |at: usize| if weights.is_some() { factors[at] } else { 1.0 / count as f64 };
            let expected = each(1, &|row, _, column| sum(row, column, &|from| weight(row * count + from)));
            rig.assert_near(output, &expected, 1e-6, &case);
        }
        for matrix in [None, Some(matrix)] {
            let streams = rig.put(&values[0], count * width);
            rig.mix_streams(&StreamWork::Update { delta, logits: weights, matrix, streams }).unwrap();
            let expected = each(count, &|row, to, column| {
                let kept = |from: usize| match matrix {
                    Some(_) => mixing[(row * count + from) * count + to],
                    None => f64::from(u8::from(from == to)),
                };
                sum(row, column, &kept) + 2.0 * sigmoid(factors[row * count + to]) * added[row * width + column]
            });
            rig.assert_near(streams, &expected, 1e-6, &case);
        }
        let output = rig.blank(ROWS, count * width);
        rig.mix_streams(&StreamWork::Gate { queries: streams, keys, value: delta, output }).unwrap();
        let expected = each(count, &|row, stream, column| {
            let [query, key] = [0, 1].map(|it| &values[it][(row * count + stream) * width..][..width]);
            let score = dot(query, key) / (width as f64).sqrt();
            sigmoid(score.abs().sqrt().copysign(score)) * added[row * width + column]
        });
        rig.assert_near(output, &expected, 1e-5, &case);
    }
    let [streams, output] = [9 * 4, 4].map(|columns| rig.blank(ROWS, columns));
    let error = rig.mix_streams(&StreamWork::Collapse { streams, weights: None, output }).unwrap_err().to_string();
    assert!(error.contains("up to 8 streams"), "{error}");
}

/// Blocks of three tokens cross the ends of pages, and chunks of four cross the ends of blocks.
pub fn assert_pools_are_exact_in_any_chunks(rig: &mut Rig) {
    let (tokens, block, cells, dim) = (37, 3, 2, 38);
    let [keys, logits] = [1, 2].map(|seed| exact_heads(seed, tokens * cells, dim));
    let [bias, weight] = [block, 1].map(|rows| random(&mut seeded(3), rows * dim, 1.0));
    for (kv_type, is_gated) in [(KvType::Bf16, true), (KvType::Fp8, true), (KvType::Bf16, false)] {
        let pool = |head: usize| -> Vec<f64> {
            let at = |token: usize, column: usize| (head - (block - 1 - token) * cells) * dim + column;
            let logit = |token: usize, column: usize| f64::from(logits[at(token, column)] + bias[token * dim + column]);
            let share = |token, column| if is_gated { logit(token, column).exp() } else { 1.0 };
            let pooled = Vec::from_iter((0..dim).map(|column| {
                let weighted = (0..block).map(|token| share(token, column) * f64::from(keys[at(token, column)]));
                weighted.sum::<f64>() / (0..block).map(|token| share(token, column)).sum::<f64>()
            }));
            let length = (pooled.iter().map(|it| it * it).sum::<f64>() / dim as f64 + f64::from(EPSILON)).sqrt();
            let normed = pooled.iter().zip(&weight).map(|(value, &weight)| value / length * f64::from(weight));
            if is_gated { pooled } else { normed.collect() }
        };
        let own = |head: usize| widened(&keys[head * dim..][..dim]);
        let ends_block = |head: usize| head / cells % block == block - 1;
        let expected = (0..tokens * cells).flat_map(|head| if ends_block(head) { pool(head) } else { own(head) });

        let [whole, cut] = [tokens, 4].map(|chunk| {
            let head = PageLayout {
                page_tokens: PAGE_TOKENS,
                layers: 1,
                kv_heads: cells,
                key_dim: dim,
                value_dim: 0,
                kv_type,
            };
            let tables = [attach_spoilt(rig, PageLayout { key_dim: 2 * dim + 2, ..head }, tokens)];
            let [place, gates] = [0, head.head_bytes()].map(|offset| KvPlace {
                layer: 0,
                heads: Some(CellHeads { offset, count: 1, key_dim: dim, value_dim: 0 }),
            });
            let (bias, weight) = (rig.put(&bias, dim), rig.put(&weight, dim));
            let norm = Norm { kind: NormKind::Rms, width: dim, epsilon: EPSILON, weight, bias: None };
            let pooling = KeyPooling {
                place,
                block,
                gates: is_gated.then_some((gates, bias)),
                norm: (!is_gated).then_some(norm),
            };
            let [keys, logits] = [&keys, &logits].map(|all| rig.put(all, cells * dim));
            for start in (0..tokens).step_by(chunk) {
                let [keys, logits] = [keys, logits].map(|all| all.rows(start..tokens.min(start + chunk)));
                let sequences = &[SequenceRows::new(start, keys.rows, &tables)];
                rig.begin(PageWork { sequences, ..PageWork::default() }).unwrap();
                rig.rotate_and_store(place, None, keys.columns(0..0), keys, None).unwrap();
                rig.rotate_and_store(gates, None, keys.columns(0..0), logits, None).unwrap();
                rig.pool_keys(&pooling, keys).unwrap();
                rig.submit().unwrap();
                rig.complete().unwrap();
            }
            keys
        });
        rig.assert_near(whole, &Vec::from_iter(expected), 2e-6, &format!("{kv_type:?}, gated: {is_gated}"));
        assert!(bits(&rig.get(whole)) == bits(&rig.get(cut)), "a pool depends on its chunks");
    }
}

/// The boundary occurs alone, twice in a row, and just before a save. Token 0 must not be taken for an empty state.
#[derive(Debug)]
pub struct NgramCase;

impl NgramCase {
    const BOUNDARY: u32 = 9;
    const WIDTH: usize = 10;
    /// Products with these take all 63 bits.
    const MULTIPLIERS: [u64; 4] = [23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071, 31_415_926_535_897];
    /// Each head has its tokens, and the rows of its table.
    const HEADS: [(usize, usize); 4] = [(2, 23), (2, 29), (3, 31), (4, 37)];

    fn token(position: usize) -> u32 {
        match position {
            5 | 10 | 11 | 15 => Self::BOUNDARY,
            _ => (position * position * 7919 % 248_320) as u32,
        }
    }

    fn table(rows: usize) -> Vec<f32> {
        random(&mut seeded(rows as u64), rows * Self::WIDTH, 1.0)
    }
}

impl StateCase for NgramCase {
    const TOLERANCE: f64 = 0.0;

    fn pages(&self) -> (PageLayout, u32) {
        let (page_tokens, kv_type) = (PAGE_TOKENS, KvType::Bf16);
        (PageLayout { page_tokens, layers: 2, kv_heads: 2, key_dim: 2, value_dim: 2, kv_type }, 2)
    }

    fn exact(&self) -> Vec<f64> {
        let found = |position: usize, (tokens, rows): (usize, usize)| {
            let is_cut =
                |back: usize| back > position || (1..back).any(|it| Self::token(position - it) == Self::BOUNDARY);
            let token = |back: usize| if is_cut(back) { Self::BOUNDARY } else { Self::token(position - back) };
            let hash = (0..tokens).fold(0, |hash, back| hash ^ (u64::from(token(back)) * Self::MULTIPLIERS[back]));
            widened(&Self::table(rows)[(hash % rows as u64) as usize * Self::WIDTH..][..Self::WIDTH])
        };
        let rows = (0..crate::state_cases::TOKENS).flat_map(|at| Self::HEADS.map(|head| found(at, head)).concat());
        rows.map(|value| value * 0.5).collect()
    }

    fn operation(&self, rig: &mut Rig, pieces: &[Piece]) -> (View, impl FnOnce(&mut Rig) -> Result<()> + use<>) {
        let positions = pieces.iter().flat_map(|piece| piece.start..piece.start + piece.tokens);
        let tokens = Vec::from_iter(positions.map(|position| RowToken::Known(Self::token(position))));
        let heads = Self::HEADS.map(|(tokens, rows)| NgramHead {
            table: rig.dense(&Self::table(rows), Self::WIDTH, Storage::Native),
            tokens,
        });
        let output = rig.blank(tokens.len(), heads.len() * Self::WIDTH);
        // The state's three floats lie in two pages.
        let (state, boundary) = (StatePlace { slot: 1, offset: 30 }, Self::BOUNDARY);
        (output, move |rig: &mut Rig| {
            let tables = NgramTables { state, multipliers: &Self::MULTIPLIERS, boundary, heads: &heads, scale: 0.5 };
            rig.embed_ngrams(&tables, &tokens, output)
        })
    }
}
