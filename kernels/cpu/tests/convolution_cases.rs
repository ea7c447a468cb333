//! Holds the checks of the gated convolution and its states that every back end must pass.

use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::{Convolution, PageWork, Result, SequenceRows, StatePlace};
use baton_kv::{BlockTable, KvType, PageId, PageLayout};
use baton_protocol::{StateSave, StateWork};

use crate::rig::{Rig, bits, random, seeded};

const TOKENS: usize = 32;
const HEADS: usize = 3;
const STATE_PAGES: u32 = 8;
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
    place: StatePlace,
}

pub const CASES: [ConvolutionCase; 3] = [
    ConvolutionCase { taps: 2, width: 1, has_bias: false, place: StatePlace { slot: 0, offset: 0 } },
    ConvolutionCase { taps: 3, width: 101, has_bias: false, place: StatePlace { slot: 1, offset: 50 } },
    ConvolutionCase { taps: 6, width: 19, has_bias: true, place: StatePlace { slot: 1, offset: 127 } },
];

/// Some tokens of the case's one sequence. States go by their numbers.
struct Piece {
    start: usize,
    tokens: usize,
    from: Option<u32>,
    saves: Vec<(usize, u32)>,
}

impl ConvolutionCase {
    fn channels(&self) -> usize {
        HEADS * self.width
    }

    /// Returns the input gate, the output gate, the values, the weights and the bias.
    fn operands(&self) -> [Vec<f32>; 5] {
        let rng = &mut seeded(self.taps as u64);
        [TOKENS, TOKENS, TOKENS, self.taps, 1].map(|rows| random(rng, rows * self.channels(), 1.0))
    }

    fn attach(&self, rig: &mut Rig) {
        rig.attach(LAYOUT, 128).unwrap();
    }

    /// Runs the pieces in one step, and returns their outputs.
    fn step(&self, rig: &mut Rig, pieces: &[Piece]) -> Result<Vec<f32>> {
        let ([input_gate, output_gate, values, weight, bias], channels) = (self.operands(), self.channels());
        let inputs = [input_gate, output_gate, values].map(|all| {
            let rows = pieces.iter().map(|piece| &all[piece.start * channels..][..piece.tokens * channels]);
            rig.put(&Vec::from_iter(rows).concat(), channels)
        });
        let (weight, bias) = (rig.put(&weight, channels), self.has_bias.then(|| rig.put(&bias, channels)));
        let output = rig.blank(inputs[0].rows, channels);

        let pages = |state: u32| Vec::from_iter((0..STATE_PAGES).map(|page| PageId(127 - state - 8 * page)));
        let parts = (0..).zip(pieces).map(|(index, piece): (u32, _)| {
            let saves = piece.saves.iter().map(|&(tokens, state)| StateSave { tokens, pages: pages(state) }).collect();
            let table: BlockTable = (2 * index..2 * index + 2).map(PageId).collect();
            (piece, [table], StateWork { from: piece.from.map_or(Vec::new(), pages), saves })
        });
        let parts = Vec::from_iter(parts);
        let sequences = (0..).zip(&parts).map(|(index, (piece, tables, state))| SequenceRows {
            sequence: (index, 0),
            state,
            ..SequenceRows::new(piece.start, piece.tokens, tables)
        });
        rig.begin(PageWork { sequences: &Vec::from_iter(sequences), ..PageWork::default() })?;
        let result = rig.convolve(inputs, &Convolution { state: self.place, weight, bias }, output);
        rig.submit()?;
        rig.complete()?;
        result.map(|()| rig.get(output))
    }

    fn exact(&self) -> Vec<f64> {
        let ([input_gate, output_gate, values, weight, bias], channels) = (self.operands(), self.channels());
        let output = |index: usize| {
            let (token, channel) = (index / channels, index % channels);
            let term = |back: usize| {
                let (earlier, tap) = (index - back * channels, self.taps - 1 - back);
                f64::from(weight[tap * channels + channel])
                    * f64::from(input_gate[earlier])
                    * f64::from(values[earlier])
            };
            let sum: f64 = (0..self.taps.min(token + 1)).map(term).sum();
            (sum + if self.has_bias { f64::from(bias[channel]) } else { 0.0 }) * f64::from(output_gate[index])
        };
        (0..TOKENS * channels).map(output).collect()
    }

    pub fn assert_exact_however_it_is_cut(&self, rig: &mut Rig) {
        self.attach(rig);
        let saves = vec![(1, 0), (2, 1), (16, 2), (31, 3)];
        let whole = self.step(rig, &[Piece { start: 0, tokens: TOKENS, from: None, saves: saves.clone() }]).unwrap();
        let view = rig.put(&whole, self.channels());
        rig.assert_near(view, &self.exact(), 1e-6, &format!("{self:?}"));
        let from = |start: usize| bits(&whole[start * self.channels()..]);
        let rest = |(start, state)| Piece { start, tokens: TOKENS - start, from: Some(state), saves: Vec::new() };

        let batch = self.step(rig, &Vec::from_iter(saves.iter().copied().map(rest))).unwrap();
        assert!(bits(&batch).into_iter().eq(saves.iter().flat_map(|&(start, _)| from(start))), "{self:?} in a batch");

        self.step(rig, &[Piece { saves: vec![(1, 2), (2, 4)], ..rest((16, 2)) }]).unwrap();
        for (start, state) in [(17, 2), (18, 4)] {
            assert!(bits(&self.step(rig, &[rest((start, state))]).unwrap()) == from(start), "{self:?} from {start}");
        }

        for size in [1, 3] {
            let chunks = (0..TOKENS).step_by(size).map(|start| {
                let (tokens, from) = (size.min(TOKENS - start), (start > 0).then_some(5));
                self.step(rig, &[Piece { start, tokens, from, saves: vec![(tokens, 5)] }]).unwrap()
            });
            assert!(bits(&Vec::from_iter(chunks).concat()) == from(0), "{self:?} by {size}");
        }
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
