//! Holds a matrix as the CPU multiplies it: in segments of outputs that have one shape, each cut into panels.

use baton_kernels::{MatrixPart, Result, Storage, StoredRow, require};

use super::format::{PanelKind, STEPS, spread};
use super::pack::pack_panel;
use super::shape::PanelShape;
use crate::isa::DetectedIsa;
use crate::memory::SlabBlock;
use crate::simd::LANES;
use crate::simd::portable::PortableVector;
use crate::thread_pool::ThreadPool;
use crate::weight_memory::WeightMemory;

/// Consecutive outputs of one shape.
pub struct PanelSegment {
    pub shape: PanelShape,
    pub first_output: usize,
    pub outputs: usize,
    pub panels: SlabBlock,
}

pub struct PackedMatrix {
    pub inputs: usize,
    pub outputs: usize,
    pub segments: Vec<PanelSegment>,
}

impl PackedMatrix {
    pub fn pack(
        parts: &[MatrixPart],
        storage: Storage,
        isa: DetectedIsa,
        pool: &ThreadPool,
        memory: &mut WeightMemory,
    ) -> Result<Self> {
        require!(!parts.is_empty(), "a matrix needs at least one part");
        let mut matrix = Self { inputs: parts[0].inputs, outputs: 0, segments: Vec::new() };
        let mut shaped = Vec::new();
        for part in parts {
            part.validate()?;
            require!(part.inputs == matrix.inputs, "cannot stack {} inputs on {}", part.inputs, matrix.inputs);
            shaped.push((PanelShape::of(part, storage), part));
        }
        for run in shaped.chunk_by(|a, b| a.0 == b.0) {
            let shape = run[0].0.clone();
            let rows: Vec<_> =
                run.iter().flat_map(|&(_, part)| part.take.clone().map(move |row| (part, row))).collect();
            let bytes = rows.len().div_ceil(LANES) * shape.panel_lines() * size_of::<[u32; LANES]>();
            let mut panels = memory.allocate(bytes, pool)?;
            if !memory.is_packed() {
                pack_panels(&shape, &rows, isa, pool, &mut panels);
            }
            matrix.segments.push(PanelSegment { shape, first_output: matrix.outputs, outputs: rows.len(), panels });
            matrix.outputs += rows.len();
        }
        Ok(matrix)
    }

    /// Reads one output's weights back, times `scale`.
    pub fn unpack_row(&self, output: usize, scale: f32, values: &mut [f32]) {
        let segment = &self.segments[self.segments.partition_point(|s| s.first_output + s.outputs <= output)];
        let (shape, output) = (&segment.shape, output - segment.first_output);
        let lines = &segment.panels.words().as_chunks::<LANES>().0[output / LANES * shape.panel_lines()..];
        let word = |line: usize| lines[line][output % LANES];
        if shape.kind != PanelKind::Int8 {
            for (input, value) in values.iter_mut().enumerate() {
                *value = f32::from_bits(word(input / 2) >> (input % 2 * 16) << 16) * scale;
            }
            return;
        }
        for (group, values) in values.chunks_mut(4 * STEPS).enumerate() {
            let header = group * shape.group_lines();
            let stored: [f32; 4 * STEPS] = std::array::from_fn(|place| {
                let byte = word(header + 1 + place / 4).to_le_bytes()[place % 4];
                (f32::from(byte) - 128.0) * f32::from_bits(word(header)) * scale
            });
            let weights: [f32; 4 * STEPS] = bytemuck::cast(spread::<PortableVector>(bytemuck::cast(stored)));
            values.copy_from_slice(&weights[..values.len()]);
        }
    }

    /// Tells whether its two halves are whole panels of one shape.
    pub fn splits_in_halves(&self) -> bool {
        self.segments.len() == 1 && self.outputs.is_multiple_of(2 * LANES)
    }

    /// Tells whether it came from unquantized weights, which [`unpack_row`](Self::unpack_row) needs.
    pub fn is_dense(&self) -> bool {
        self.segments.iter().all(|segment| matches!(segment.shape.kind, PanelKind::Bf16 | PanelKind::Int8))
    }
}

fn pack_panels(shape: &PanelShape, rows: &[StoredRow], isa: DetectedIsa, pool: &ThreadPool, panels: &mut SlabBlock) {
    let lines = panels.words_mut().as_chunks_mut().0;
    // Threads take long stretches, or they would all wait for the same huge page to be cleared.
    let stretch = rows.len().div_ceil(LANES * 2 * pool.threads()).max(1);
    let stretches = lines.chunks_mut(stretch * shape.panel_lines()).zip(rows.chunks(stretch * LANES));
    pool.run_each(stretches, |_, (lines, rows)| {
        for (panel, rows) in lines.chunks_mut(shape.panel_lines()).zip(rows.chunks(LANES)) {
            pack_panel(isa, shape, rows, panel);
        }
    });
}
