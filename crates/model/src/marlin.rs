//! Undoes Marlin's packing of symmetric 4-bit weights, which follows the registers of its GPU kernel.

use std::ops::Range;

use baton_kernels::{Floats, Int4, Int4Packing, MatrixPart, Weights};

use crate::formats::StoredProjection;
use crate::{Result, ensure};

/// A tile of this many inputs and outputs is stored in one run of words.
const TILE_INPUTS: usize = 16;
const TILE_OUTPUTS: usize = 64;
const TILE_WORDS: usize = TILE_INPUTS * TILE_OUTPUTS / 8;

/// Some outputs of a projection in Marlin's packing.
pub struct MarlinPart<'a> {
    words: &'a [[u8; 4]],
    scales: Floats<'a>,
    outputs: usize,
    inputs: usize,
    groups: usize,
    take: Range<usize>,
}

impl<'a> MarlinPart<'a> {
    pub fn read(projection: &mut StoredProjection<'a>, group_size: Option<usize>, take: Range<usize>) -> Result<Self> {
        let StoredProjection { outputs, inputs, .. } = *projection;
        let group_size = group_size.unwrap_or(inputs);
        ensure!(
            outputs.is_multiple_of(TILE_OUTPUTS)
                && inputs.is_multiple_of(TILE_INPUTS)
                && inputs.is_multiple_of(group_size),
            Malformed,
            "{} is {outputs}x{inputs}, which Marlin cannot pack with a group_size of {group_size}",
            projection.name
        );
        // AutoAWQ keeps its usual names.
        let [words, scales] = if projection.peek("qweight").is_some() { ["qweight", "scales"] } else { ["B", "s"] };
        let words = projection.tensor(words)?.shaped(&[inputs / TILE_INPUTS, 2 * outputs])?.words()?.as_chunks().0;
        let groups = inputs / group_size;
        let scales = projection.tensor(scales)?.shaped(&[groups, outputs])?.floats()?;
        Ok(Self { words, scales, outputs, inputs, groups, take })
    }

    fn code_bytes(&self) -> usize {
        self.take.len() * self.inputs / 2
    }

    /// Returns the codes and then the scales, each with a row for every output. Without `needs_weights` they are zeros.
    pub fn unpack(&self, needs_weights: bool) -> Vec<u8> {
        let (row_bytes, scale_bytes) = (self.inputs / 2, self.scales.kind.bytes());
        let mut bytes = vec![0; self.code_bytes() + self.take.len() * self.groups * scale_bytes];
        if !needs_weights {
            return bytes;
        }
        let (codes, scales) = bytes.split_at_mut(self.code_bytes());
        // Going through a tile's outputs together uses all of each cache line that is read.
        for (first, rows) in self.take.clone().step_by(TILE_OUTPUTS).zip(codes.chunks_mut(TILE_OUTPUTS * row_bytes)) {
            for (band, tiles) in self.words.chunks(2 * self.outputs).enumerate() {
                for (output, row) in (first..).zip(rows.chunks_mut(row_bytes)) {
                    let tile = &tiles[output / TILE_OUTPUTS * TILE_WORDS..];
                    row.as_chunks_mut().0[band] = codes_of(tile, output % TILE_OUTPUTS);
                }
            }
        }
        for (index, scale) in scales.chunks_mut(scale_bytes).enumerate() {
            let place = index % self.groups * self.outputs + self.scale_place(self.take.start + index / self.groups);
            scale.copy_from_slice(&self.scales.bytes[place * scale_bytes..][..scale_bytes]);
        }
        bytes
    }

    /// A group's scales are transposed in blocks. The kernel applies those of a single group at another point, where its
    /// threads hold pairs of outputs.
    fn scale_place(&self, output: usize) -> usize {
        if self.groups > 1 {
            output / 64 * 64 + output % 8 * 8 + output % 64 / 8
        } else {
            output / 32 * 32 + output % 8 / 2 * 8 + output % 32 / 8 * 2 + output % 2
        }
    }

    /// Describes what [`unpack`](Self::unpack) returned.
    pub fn part<'b>(&self, unpacked: &'b [u8]) -> MatrixPart<'b> {
        let (qweight, scales) = unpacked.split_at(self.code_bytes());
        let weights = Int4 {
            packing: Int4Packing::Rows,
            qweight,
            qzeros: &[],
            scales: Floats { kind: self.scales.kind, bytes: scales },
            group_size: self.inputs / self.groups,
            input_groups: None,
        };
        MatrixPart::whole(Weights::Int4(weights), self.take.len(), self.inputs)
    }
}

/// Returns the 16 codes of one of a tile's outputs, two to a byte. Four words hold them, and those of the output 8 away.
/// In word `p`, an output's two bytes have inputs `2p` and `2p + 8`, and then the inputs after those.
fn codes_of(tile: &[[u8; 4]], output: usize) -> [u8; 8] {
    let mut codes = [0; 8];
    for pair in 0..4 {
        let (word, side) = (tile[(output % 8 * 4 + pair) * 4 + output / 16], output % 16 / 8);
        let (even, odd) = (word[side], word[side + 2]);
        (codes[pair], codes[pair + 4]) = (even & 0x0f | odd << 4, even >> 4 | odd & 0xf0);
    }
    codes
}
