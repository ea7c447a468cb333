//! Holds the check that every operation with a recurrent state must pass, on every back end.

use std::fmt::Debug;

use baton_kernels::{PageWork, Result, SequenceRows, View};
use baton_kv::{BlockTable, PageId, PageLayout};
use baton_protocol::{StateSave, StateWork};

use crate::rig::{Rig, bits};

pub const TOKENS: usize = 32;

/// Some tokens of a case's one sequence. States go by their numbers, which are below 8.
pub struct Piece {
    pub start: usize,
    pub tokens: usize,
    pub from: Option<u32>,
    pub saves: Vec<(usize, u32)>,
}

/// Makes a view of the pieces' rows, from values that have a row for each of the sequence's tokens.
pub fn put_pieces(rig: &mut Rig, all: &[f32], pieces: &[Piece]) -> View {
    let columns = all.len() / TOKENS;
    let rows = pieces.iter().map(|piece| &all[piece.start * columns..][..piece.tokens * columns]);
    rig.put(&Vec::from_iter(rows).concat(), columns)
}

pub trait StateCase: Debug {
    const TOLERANCE: f64;

    /// Returns the layout, and the number of pages in a state.
    fn pages(&self) -> (PageLayout, u32);

    /// Computes the whole sequence in plain arithmetic.
    fn exact(&self) -> Vec<f64>;

    /// Makes the pieces' operands, and returns the output and the operation that fills it.
    fn operation(&self, rig: &mut Rig, pieces: &[Piece]) -> (View, impl FnOnce(&mut Rig) -> Result<()> + use<Self>);

    fn attach(&self, rig: &mut Rig) {
        let (layout, state_pages) = self.pages();
        rig.attach(layout, 8 * (1 + state_pages as usize)).unwrap();
    }

    /// Runs the pieces in one step, and returns their outputs.
    fn step(&self, rig: &mut Rig, pieces: &[Piece]) -> Result<Vec<f32>> {
        let (output, operation) = self.operation(rig, pieces);
        let pages = |state: u32| Vec::from_iter((1..=self.pages().1).rev().map(|page| PageId(8 * page + state)));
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
        let result = operation(rig);
        rig.submit()?;
        rig.complete()?;
        result.map(|()| rig.get(output))
    }

    fn assert_exact_however_it_is_cut(&self, rig: &mut Rig) {
        self.attach(rig);
        let saves = vec![(1, 0), (2, 1), (16, 2), (31, 3)];
        let whole = self.step(rig, &[Piece { start: 0, tokens: TOKENS, from: None, saves: saves.clone() }]).unwrap();
        let columns = whole.len() / TOKENS;
        let view = rig.put(&whole, columns);
        rig.assert_near(view, &self.exact(), Self::TOLERANCE, &format!("{self:?}"));
        let from = |start: usize| bits(&whole[start * columns..]);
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
