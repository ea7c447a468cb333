//! Treats a packed matrix as a run of bytes, so that it can be copied to another engine. Each segment gives the order of
//! its inputs, if it has one, and then its panels.

use std::ops::Range;

use baton_kernels::{MatrixImage, Result, require};
use bytemuck::{cast_slice, cast_slice_mut};

use super::{PackedMatrix, PanelSegment, PanelShape};
use crate::thread_pool::ThreadPool;
use crate::weight_memory::WeightMemory;

/// This stands for padding in an order.
const NO_INPUT: u32 = u32::MAX;

fn order_words(shape: &PanelShape) -> Vec<u32> {
    shape.order.iter().flatten().map(|input| input.unwrap_or(NO_INPUT)).collect()
}

pub fn describe(matrix: &PackedMatrix) -> MatrixImage {
    let mut image = MatrixImage { form: matrix.inputs.to_string(), bytes: 0 };
    for PanelSegment { shape, outputs, panels, .. } in &matrix.segments {
        let order_bytes = size_of_val(&order_words(shape)[..]);
        image.form += &format!("{:?}", (shape.kind, shape.blocks, shape.group_blocks, order_bytes, outputs));
        image.bytes += order_bytes + panels.len();
    }
    image
}

pub fn blank_like(matrix: &PackedMatrix, memory: &mut WeightMemory, pool: &ThreadPool) -> Result<PackedMatrix> {
    let blank = |segment: &PanelSegment| {
        Ok(PanelSegment {
            shape: segment.shape.clone(),
            panels: memory.allocate(segment.panels.len(), pool)?,
            ..*segment
        })
    };
    Ok(PackedMatrix { segments: matrix.segments.iter().map(blank).collect::<Result<_>>()?, ..*matrix })
}

/// Walks a piece of an image through the image's parts.
struct PieceCursor {
    piece: Range<usize>,
    passed: usize,
}

impl PieceCursor {
    fn new(matrix: &PackedMatrix, offset: usize, bytes: usize) -> Result<Self> {
        let (end, all) = (offset.saturating_add(bytes), describe(matrix).bytes);
        require!(end <= all, "a matrix of {all} bytes has no byte {end}");
        Ok(Self { piece: offset..end, passed: 0 })
    }

    /// Returns where the next part and the piece overlap: in the part, and in the piece.
    fn overlap(&mut self, part_bytes: usize) -> (Range<usize>, Range<usize>) {
        let part = self.passed..self.passed + part_bytes;
        self.passed = part.end;
        let within = |outer: &Range<usize>, inner: &Range<usize>| {
            let [start, end] = [inner.start, inner.end].map(|at| at.clamp(outer.start, outer.end) - outer.start);
            start..end
        };
        (within(&part, &self.piece), within(&self.piece, &part))
    }
}

pub fn read(matrix: &PackedMatrix, offset: usize, bytes: &mut [u8]) -> Result<()> {
    let mut cursor = PieceCursor::new(matrix, offset, bytes.len())?;
    for segment in &matrix.segments {
        for words in [&order_words(&segment.shape)[..], segment.panels.words()] {
            let (in_part, in_piece) = cursor.overlap(size_of_val(words));
            bytes[in_piece].copy_from_slice(&cast_slice::<u32, u8>(words)[in_part]);
        }
    }
    Ok(())
}

pub fn write(matrix: &mut PackedMatrix, offset: usize, bytes: &[u8]) -> Result<()> {
    let mut cursor = PieceCursor::new(matrix, offset, bytes.len())?;
    for segment in &mut matrix.segments {
        let mut order = order_words(&segment.shape);
        for words in [&mut order[..], segment.panels.words_mut()] {
            let (in_part, in_piece) = cursor.overlap(size_of_val(words));
            cast_slice_mut::<u32, u8>(words)[in_part].copy_from_slice(&bytes[in_piece]);
        }
        for (input, word) in segment.shape.order.iter_mut().flatten().zip(order) {
            *input = (word != NO_INPUT).then_some(word);
        }
    }
    Ok(())
}
