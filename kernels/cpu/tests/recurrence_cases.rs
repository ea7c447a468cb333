//! Holds the checks of gated DeltaNet, KDA and Mamba2 that every back end must pass.

use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::{MatrixRecurrence, RecurrentHeads, Result, StatePlace, UpdateRule, View};
use baton_kv::{KvType, PageLayout};

use crate::rig::{Rig, random, seeded, widened};
use crate::state_cases::{Piece, StateCase, TOKENS, put_pieces};

const KV_HEADS: usize = 2;

#[derive(Clone, Copy, Debug)]
pub struct RecurrenceCase {
    rule: UpdateRule,
    heads: RecurrentHeads,
    /// A cell holds 192 floats in bfloat16, so it ends within strips. In FP8 it holds 104, and ends within their rows.
    kv_type: KvType,
    offset: usize,
    state_pages: u32,
}

const fn case(rule: UpdateRule, [count, groups, key_dim, value_dim]: [usize; 4], kv_type: KvType) -> RecurrenceCase {
    let (heads, offset) = (RecurrentHeads { count, groups, key_dim, value_dim }, 96);
    RecurrenceCase {
        rule,
        heads,
        kv_type,
        offset,
        state_pages: (offset + count * key_dim * value_dim).div_ceil(104) as u32,
    }
}

pub const CASES: [RecurrenceCase; 6] = [
    case(UpdateRule::Delta, [4, 2, 16, 32], KvType::Bf16),
    case(UpdateRule::Delta, [1, 1, 144, 16], KvType::Fp8),
    case(UpdateRule::Delta, [1, 1, 128, 128], KvType::Bf16),
    case(UpdateRule::ChannelDelta { floor: -1.5 }, [2, 2, 48, 32], KvType::Bf16),
    case(UpdateRule::Selective, [3, 1, 48, 48], KvType::Bf16),
    case(UpdateRule::Selective, [2, 2, 256, 16], KvType::Fp8),
];

impl RecurrenceCase {
    /// Returns the inputs, the controls and the parameters.
    fn operands(&self) -> [Vec<f32>; 3] {
        let (rng, heads) = (&mut seeded(self.heads.key_dim as u64), KV_HEADS * self.heads.count);
        let mut inputs = random(rng, TOKENS * KV_HEADS * self.heads.inputs(), 1.0);
        let mut controls = random(rng, TOKENS * self.rule.controls(self.heads.key_dim) * heads, 3.0);
        // One token has vectors of no length, and another has steps that forget everything, or nothing.
        inputs[9 * KV_HEADS * self.heads.inputs()..][..self.heads.inputs()].fill(0.0);
        controls[20 * self.rule.controls(self.heads.key_dim) * heads..][..2].copy_from_slice(&[-200.0, 200.0]);
        let rates = (0..heads).map(|head| [0.02, 0.3, 0.1][head % 3]).collect();
        [inputs, controls, [rates, random(rng, 2 * heads, 1.0)].concat()]
    }
}

impl StateCase for RecurrenceCase {
    const TOLERANCE: f64 = 2e-6;

    fn pages(&self) -> (PageLayout, u32) {
        let (page_tokens, kv_heads, kv_type) = (PAGE_TOKENS, KV_HEADS, self.kv_type);
        (PageLayout { page_tokens, layers: 2, kv_heads, key_dim: 12, value_dim: 12, kv_type }, self.state_pages)
    }

    fn operation(&self, rig: &mut Rig, pieces: &[Piece]) -> (View, impl FnOnce(&mut Rig) -> Result<()> + use<>) {
        let [inputs, controls, parameters] = self.operands();
        let [inputs, controls] = [inputs, controls].map(|all| put_pieces(rig, &all, pieces));
        let (state, parameters) =
            (StatePlace { slot: 1, offset: self.offset }, rig.put(&parameters, parameters.len() / 3));
        let recurrence = MatrixRecurrence { state, rule: self.rule, heads: self.heads, parameters };
        let output = rig.blank(inputs.rows, KV_HEADS * self.heads.outputs());
        (output, move |rig: &mut Rig| rig.recur(inputs, controls, &recurrence, output))
    }

    fn exact(&self) -> Vec<f64> {
        let [inputs, controls, parameters] = self.operands().map(|values| widened(&values));
        let RecurrentHeads { count, groups, key_dim, value_dim } = self.heads;
        let (heads, is_delta) = (KV_HEADS * count, self.rule != UpdateRule::Selective);
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        let (mut columns, mut outputs) = (vec![vec![0.0; key_dim]; heads * value_dim], Vec::new());
        for (token, head) in (0..TOKENS).flat_map(|token| (0..heads).map(move |head| (token, head))) {
            let inputs = &inputs[(token * KV_HEADS + head / count) * self.heads.inputs()..];
            let controls = &controls[token * self.rule.controls(self.heads.key_dim) * heads..];
            let [query, key] = [(0, key_dim as f64), (groups, 1.0)].map(|(first, shrink)| {
                let vector = &inputs[(first + head % count * groups / count) * key_dim..][..key_dim];
                let length = if is_delta { ((dot(vector, vector) + 1e-6) * shrink).sqrt() } else { 1.0 };
                Vec::from_iter(vector.iter().map(|value| value / length))
            });
            let [rate, bias, skip] = [0, 1, 2].map(|row| parameters[row * heads + head]);
            let step = (controls[head] + bias).exp().ln_1p();
            let strength = controls[(self.rule.controls(key_dim) - 1) * heads + head];
            let decays = Vec::from_iter((0..key_dim).map(|row| match self.rule {
                UpdateRule::ChannelDelta { floor } => {
                    (f64::from(floor) * sigmoid(rate * controls[head * key_dim + row])).exp()
                }
                _ => (-rate * step).exp(),
            }));
            let values = &inputs[2 * groups * key_dim + head % count * value_dim..][..value_dim];
            for (column, value) in columns[head * value_dim..].iter_mut().zip(values) {
                column.iter_mut().zip(&decays).for_each(|(entry, decay)| *entry *= decay);
                let written = if is_delta { (value - dot(column, &key)) * sigmoid(strength) } else { value * step };
                column.iter_mut().zip(&key).for_each(|(entry, key)| *entry += key * written);
                outputs.push(dot(column, &query) + skip * value);
            }
        }
        outputs
    }
}

pub fn assert_bad_matrices_are_refused(rig: &mut Rig) {
    let good = CASES[0];
    good.attach(rig);
    let shaped = |heads| RecurrenceCase { heads, ..good };
    let refusals = [
        (RecurrenceCase { offset: 16, ..good }, "cannot start at float 16"),
        (RecurrenceCase { state_pages: 11, ..good }, "11 pages"),
        (shaped(RecurrentHeads { groups: 3, ..good.heads }), "groups: 3"),
        (shaped(RecurrentHeads { key_dim: 24, ..good.heads }), "key_dim: 24"),
        (shaped(RecurrentHeads { value_dim: 144, ..good.heads }), "value_dim: 144"),
    ];
    let pieces = [Piece { start: 0, tokens: 2, from: None, saves: vec![(2, 0)] }];
    for (case, naming) in refusals {
        let error = case.step(rig, &pieces).unwrap_err().to_string();
        assert!(error.contains(naming), "{error:?} does not name {naming}");
    }
    RecurrenceCase { state_pages: 12, ..good }.step(rig, &pieces).unwrap();
}
