//! Holds the checks of the convolution and its states that every back end must pass.

use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::{Convolution, ConvolutionInputs, Result, StatePlace, View};
use baton_kv::{KvType, PageLayout};

use crate::rig::{Rig, random, seeded};
use crate::state_cases::{Piece, StateCase, TOKENS, put_pieces};

const HEADS: usize = 3;
/// A cell holds 64 floats.
const LAYOUT: PageLayout = PageLayout {
    page_tokens: PAGE_TOKENS,
    layers: 2,
    kv_heads: HEADS,
    key_dim: 4,
    value_dim: 4,
    kv_type: KvType::Bf16,
};

#[derive(Clone, Copy, Debug)]
pub struct ConvolutionCase {
    taps: usize,
    /// Each head has this many channels.
    width: usize,
    has_bias: bool,
    is_gated: bool,
    place: StatePlace,
    state_pages: u32,
}

const SMALLEST: ConvolutionCase = ConvolutionCase {
    taps: 2,
    width: 1,
    has_bias: false,
    is_gated: true,
    place: StatePlace { slot: 0, offset: 0 },
    state_pages: 8,
};

pub const CASES: [ConvolutionCase; 4] = [
    SMALLEST,
    ConvolutionCase { taps: 3, width: 101, place: StatePlace { slot: 1, offset: 50 }, ..SMALLEST },
    ConvolutionCase { taps: 6, width: 19, has_bias: true, place: StatePlace { slot: 1, offset: 127 }, ..SMALLEST },
    ConvolutionCase { taps: 4, width: 531, has_bias: true, is_gated: false, state_pages: 25, ..SMALLEST },
];

impl ConvolutionCase {
    fn channels(&self) -> usize {
        HEADS * self.width
    }

    /// Returns the input gate, the output gate, the values, the weights and the bias.
    fn operands(&self) -> [Vec<f32>; 5] {
        let rng = &mut seeded(self.taps as u64);
        [TOKENS, TOKENS, TOKENS, self.taps, 1].map(|rows| random(rng, rows * self.channels(), 1.0))
    }
}

impl StateCase for ConvolutionCase {
    const TOLERANCE: f64 = 1e-6;

    fn pages(&self) -> (PageLayout, u32) {
        (LAYOUT, self.state_pages)
    }

    fn operation(&self, rig: &mut Rig, pieces: &[Piece]) -> (View, impl FnOnce(&mut Rig) -> Result<()> + use<>) {
        let ([input_gate, output_gate, values, weight, bias], channels) = (self.operands(), self.channels());
        let [input_gate, output_gate, values] =
            [input_gate, output_gate, values].map(|all| put_pieces(rig, &all, pieces));
        let gated = ConvolutionInputs::Gated { input_gate, output_gate, values };
        let inputs = if self.is_gated { gated } else { ConvolutionInputs::Activated(values) };
        let (weight, bias) = (rig.put(&weight, channels), self.has_bias.then(|| rig.put(&bias, channels)));
        let (convolution, output) = (Convolution { state: self.place, weight, bias }, rig.blank(values.rows, channels));
        (output, move |rig: &mut Rig| rig.convolve(inputs, &convolution, output))
    }

    fn exact(&self) -> Vec<f64> {
        let ([input_gate, output_gate, values, weight, bias], channels) = (self.operands(), self.channels());
        let output = |index: usize| {
            let (token, channel) = (index / channels, index % channels);
            let term = |back: usize| {
                let (earlier, tap) = (index - back * channels, self.taps - 1 - back);
                let gate = if self.is_gated { input_gate[earlier] } else { 1.0 };
                f64::from(weight[tap * channels + channel]) * f64::from(gate) * f64::from(values[earlier])
            };
            let sum: f64 = (0..self.taps.min(token + 1)).map(term).sum();
            let sum = sum + if self.has_bias { f64::from(bias[channel]) } else { 0.0 };
            if self.is_gated { sum * f64::from(output_gate[index]) } else { sum / (1.0 + (-sum).exp()) }
        };
        (0..TOKENS * channels).map(output).collect()
    }
}

pub fn assert_bad_states_are_refused(rig: &mut Rig) {
    let case = CASES[1];
    case.attach(rig);
    let piece = |from, saves: &[(usize, u32)]| Piece { start: 4, tokens: 2, from, saves: saves.to_vec() };
    let at = |slot, offset| ConvolutionCase { place: StatePlace { slot, offset }, ..case };
    let refusals = [
        (case, vec![piece(None, &[])], "0 pages"),
        (case, vec![piece(Some(0), &[(3, 1)])], "after 3 of 2 tokens"),
        (case, vec![piece(Some(0), &[(1, 1)]), piece(Some(0), &[(2, 1)])], "the same page"),
        (case, vec![piece(Some(0), &[(1, 0)]), piece(Some(0), &[])], "starts from"),
        (at(0, 311), vec![piece(Some(0), &[])], "8 pages"),
        (at(2, 0), vec![piece(Some(0), &[])], "slot 2"),
    ];
    for (case, pieces, naming) in refusals {
        let error = case.step(rig, &pieces).unwrap_err().to_string();
        assert!(error.contains(naming), "{error:?} does not name {naming}");
    }
    at(0, 310).step(rig, &[piece(Some(0), &[(2, 0)])]).unwrap();
}
