//! Fills decode steps up to a few sizes, so that a GPU can replay them as graphs.
//!
//! A row's bits do not depend on the other rows, so the filling changes no answer.

use baton_kv::{BlockTable, PageId};
use baton_protocol::{Chunk, OutputSpec, Step};

/// A chunk of more tokens than this takes a GPU's kernel for prompts.
const MOST_CHUNK_TOKENS: usize = 16;

pub struct Padding {
    /// This chunk adds one row, which touches only the null page and samples nothing.
    filler: Chunk,
    most_rows: usize,
}

impl Padding {
    pub fn new(null_page: PageId, attention_groups: usize, most_rows: usize) -> Self {
        let filler = Chunk {
            sequence: (u64::MAX, 0),
            tokens: vec![0],
            tables: vec![BlockTable::from_iter([null_page]); attention_groups],
            outputs: vec![OutputSpec::default()],
            ..Chunk::default()
        };
        Self { filler, most_rows }
    }

    /// Adds chunks to the end of a step whose shape is likely to recur, and tells whether it is such a step.
    pub fn pad(&self, step: &mut Step) -> bool {
        let rows: usize = step.chunks.iter().map(|chunk| chunk.tokens.len()).sum();
        let is_padded = (1..=self.most_rows).contains(&rows) && step.chunks.iter().all(recurs);
        if is_padded {
            step.chunks.resize(step.chunks.len() + bucket(rows).min(self.most_rows) - rows, self.filler.clone());
        }
        is_padded
    }
}

/// Tells whether the chunk adds nothing to its step's launches but rows. Otherwise the whole step runs eagerly.
fn recurs(chunk: &Chunk) -> bool {
    // The last layer leaves out rows that give no output.
    let outputs_all = chunk.outputs.iter().map(|spec| spec.row).eq(0..chunk.tokens.len());
    outputs_all && chunk.tokens.len() <= MOST_CHUNK_TOKENS && chunk.adapter.is_none() && chunk.images.is_empty()
}

/// The sizes are 1, 2, 4, the multiples of 8 up to 64, and from there on four for each doubling.
fn bucket(rows: usize) -> usize {
    let power = rows.next_power_of_two();
    rows.next_multiple_of(power.min(8).max(power / 8))
}

#[cfg(test)]
mod tests {
    use baton_protocol::AdapterId;

    use super::*;

    #[test]
    fn there_are_few_sizes_and_large_ones_add_under_a_quarter() {
        let mut sizes: Vec<_> = (1..=512).map(bucket).collect();
        assert!((32..=512).all(|rows| (rows..rows + rows / 4).contains(&sizes[rows - 1])));
        sizes.dedup();
        assert_eq!((&sizes[..6], sizes.len()), (&[1, 2, 4, 8, 16, 24][..], 23));
    }

    #[test]
    fn only_steps_of_plain_decoding_are_padded() {
        let padding = Padding::new(PageId(9), 1, 7);
        let decode = Chunk { sequence: (1, 0), ..padding.filler.clone() };
        let padded = |decodes: usize, last: &Chunk| {
            let mut step =
                Step { chunks: [vec![decode.clone(); decodes], vec![last.clone()]].concat(), ..Step::default() };
            padding.pad(&mut step).then_some(step.chunks.len())
        };
        assert_eq!([2, 4, 7].map(|decodes| padded(decodes, &decode)), [Some(4), Some(7), None]);
        let outputs = [0, 1].map(|row| OutputSpec { row, ..OutputSpec::default() }).into();
        assert_eq!(padded(1, &Chunk { tokens: vec![1, 2], outputs, ..decode.clone() }), Some(3));
        assert_eq!(padded(1, &Chunk { tokens: vec![1, 2], ..decode.clone() }), None);
        assert_eq!(padded(1, &Chunk { adapter: Some(AdapterId(0)), ..decode.clone() }), None);
    }
}
