//! Sorts the outputs that a step asks for by row, as the back end needs them, and puts the results back in order.

use baton_protocol::{Chunk, OutputSpec, RowOutput, Step};

/// Each chunk with its first row in the step.
pub fn with_rows(step: &Step) -> impl Iterator<Item = (&Chunk, usize)> {
    step.chunks.iter().scan(0, |next, chunk| Some((chunk, std::mem::replace(next, *next + chunk.tokens.len()))))
}

/// A step's reads, in the order of their rows.
pub struct Reads<'a> {
    /// The distinct rows of the step that are read.
    pub rows: Vec<u32>,
    pub by_row: Vec<Asked<'a>>,
}

pub struct Asked<'a> {
    /// An index into [`Reads::rows`].
    pub row: usize,
    pub read: &'a OutputSpec,
    /// Which chunk's, and which of its reads.
    place: (usize, usize),
}

impl<'a> Reads<'a> {
    pub fn new(step: &'a Step, is_last_stage: bool) -> Self {
        let mut by_row = Vec::new();
        if !is_last_stage {
            return Self { rows: Vec::new(), by_row };
        }
        for (index, (chunk, first_row)) in with_rows(step).enumerate() {
            let reads = chunk.outputs.iter().enumerate();
            by_row.extend(reads.map(|(place, read)| Asked { row: first_row + read.row, read, place: (index, place) }));
        }
        by_row.sort_by_key(|asked| asked.row);
        let mut rows = Vec::new();
        for asked in &mut by_row {
            if rows.last() != Some(&(asked.row as u32)) {
                rows.push(asked.row as u32);
            }
            asked.row = rows.len() - 1;
        }
        Self { rows, by_row }
    }

    pub fn order(&self, chunks: usize) -> ReadOrder {
        ReadOrder { chunks, places: self.by_row.iter().map(|asked| asked.place).collect() }
    }
}

/// Where each of the back end's readings belongs.
pub struct ReadOrder {
    chunks: usize,
    places: Vec<(usize, usize)>,
}

impl ReadOrder {
    pub fn arrange(self, readings: Vec<RowOutput>) -> Vec<Vec<RowOutput>> {
        let mut placed: Vec<_> = self.places.into_iter().zip(readings).collect();
        placed.sort_by_key(|(place, _)| *place);
        let mut chunks = vec![Vec::new(); self.chunks];
        for ((chunk, _), reading) in placed {
            chunks[chunk].push(reading);
        }
        chunks
    }
}
