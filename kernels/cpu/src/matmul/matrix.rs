//! A matrix as the CPU keeps it: runs of outputs of one shape, cut into panels.

use baton_kernels::{MatrixPart, Result, Storage, Weights, require};

use super::format::{Kind, STEPS, spread};
use super::pack::{Row, pack_panel};
use crate::isa::Detected;
use crate::memory::Block;
use crate::pool::Pool;
use crate::simd::LANES;
use crate::simd::portable::Lanes;
use crate::weight_memory::WeightMemory;

/// The inputs that a tile covers before the next tile runs, which keeps its panels in the second-level cache.
pub const PASS_INPUTS: usize = 2048;

/// How a panel is cut along its inputs.
#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    pub kind: Kind,
    pub blocks: usize,
    /// The last group may have fewer.
    pub group_blocks: usize,
    /// The input at each packed position, or `None` for padding. Set only where a checkpoint's groups are scattered
    /// or are not whole blocks.
    pub order: Option<Vec<Option<u32>>>,
}

impl Shape {
    fn of(part: &MatrixPart, storage: Storage) -> Self {
        let plain = |kind: Kind, group_inputs: usize| Self {
            kind,
            blocks: part.inputs.div_ceil(kind.block_inputs()),
            group_blocks: group_inputs / kind.block_inputs(),
            order: None,
        };
        let grouped = |kind: Kind, group_of: &dyn Fn(usize) -> usize| {
            let mut groups = vec![Vec::new(); (0..part.inputs).map(group_of).max().unwrap_or(0) + 1];
            (0..part.inputs).for_each(|input| groups[group_of(input)].push(Some(input as u32)));
            let size = groups.iter().map(Vec::len).max().unwrap_or(1).next_multiple_of(kind.block_inputs());
            groups.iter_mut().for_each(|group| group.resize(size, None));
            let order = groups.concat();
            if (0..part.inputs).all(|input| order[input] == Some(input as u32)) {
                return plain(kind, size);
            }
            Self { blocks: order.len() / kind.block_inputs(), order: Some(order), ..plain(kind, size) }
        };
        match (part.weights, storage) {
            (Weights::Dense(_), Storage::Native) => plain(Kind::Bf16, PASS_INPUTS),
            (Weights::Dense(_), Storage::Int8) => plain(Kind::Int8, Kind::Int8.block_inputs()),
            (Weights::Int4(int4), _) => grouped(Kind::Int4, &|input| int4.group(input)),
            (Weights::Fp8(fp8), _) => grouped(Kind::Fp8, &|input| input / fp8.block_inputs),
        }
    }

    pub fn groups(&self) -> usize {
        self.blocks.div_ceil(self.group_blocks)
    }

    pub fn group_inputs(&self) -> usize {
        self.group_blocks * self.kind.block_inputs()
    }

    pub fn group_lines(&self) -> usize {
        self.kind.header_lines() + self.group_blocks * self.kind.block_lines()
    }

    pub fn panel_lines(&self) -> usize {
        self.groups() * self.kind.header_lines() + self.blocks * self.kind.block_lines()
    }

    #[inline(always)]
    pub fn input_at(&self, position: usize, inputs: usize) -> Option<usize> {
        match &self.order {
            Some(order) => order[position].map(|input| input as usize),
            None => (position < inputs).then_some(position),
        }
    }
}

/// Consecutive outputs of one shape.
pub struct Segment {
    pub shape: Shape,
    pub first_output: usize,
    pub outputs: usize,
    pub panels: Block,
}

pub struct Matrix {
    pub inputs: usize,
    pub outputs: usize,
    pub segments: Vec<Segment>,
}

impl Matrix {
    pub fn pack(
        parts: &[MatrixPart],
        storage: Storage,
        isa: Detected,
        pool: &Pool,
        memory: &mut WeightMemory,
    ) -> Result<Self> {
        require!(!parts.is_empty(), "a matrix needs at least one part");
        let mut matrix = Self { inputs: parts[0].inputs, outputs: 0, segments: Vec::new() };
        let mut shaped = Vec::new();
        for part in parts {
            part.validate()?;
            require!(part.inputs == matrix.inputs, "cannot stack {} inputs on {}", part.inputs, matrix.inputs);
            shaped.push((Shape::of(part, storage), part));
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
            matrix.segments.push(Segment { shape, first_output: matrix.outputs, outputs: rows.len(), panels });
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
        if shape.kind != Kind::Int8 {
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
            let weights: [f32; 4 * STEPS] = bytemuck::cast(spread::<Lanes>(bytemuck::cast(stored)));
            values.copy_from_slice(&weights[..values.len()]);
        }
    }

    /// Whether its two halves are whole panels of one shape.
    pub fn splits_in_halves(&self) -> bool {
        self.segments.len() == 1 && self.outputs.is_multiple_of(2 * LANES)
    }

    /// Whether it came from unquantized weights, which [`unpack_row`](Self::unpack_row) needs.
    pub fn is_dense(&self) -> bool {
        self.segments.iter().all(|segment| matches!(segment.shape.kind, Kind::Bf16 | Kind::Int8))
    }
}

fn pack_panels(shape: &Shape, rows: &[Row], isa: Detected, pool: &Pool, panels: &mut Block) {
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
