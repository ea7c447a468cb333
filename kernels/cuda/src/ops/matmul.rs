//! Matrices on the device, and products with them.

use baton_kernels::{Error, MatrixId, MatrixPart, Result, Storage, View};
use bytemuck::{Pod, Zeroable, cast_slice};

use super::Device;
use crate::buffers::{FLOAT, Rows};
use crate::driver::{self, Address, DeviceMemory, Function};
use crate::kernels::{Kernels, parameters};
use crate::pack::{Format, Packing, STEP};
use crate::queue::Queue;

/// Bounds the host memory that loading a matrix takes.
const PACKED_AT_ONCE_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Matrix {
    codes: Address,
    scales: Address,
    order: Address,
}

#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Shape {
    outputs: u32,
    steps: u32,
    steps_per_group: u32,
    groups: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Batch {
    pub matrix: Matrix,
    pub experts: Address,
    pub tiles: Address,
    pub slots: Address,
    pub rows: u32,
    pub tile_rows: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Epilogue {
    pub bias: Address,
    pub scale: f32,
    pub accumulate: u32,
}

/// The part of the output that one block computes. Both give the same bits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tiling {
    /// Many blocks, to stream the weights.
    Narrow,
    /// Uses each load many times.
    Wide,
}

impl Tiling {
    pub fn for_rows(rows: usize) -> Self {
        if rows <= 128 { Self::Narrow } else { Self::Wide }
    }

    pub fn rows(self) -> usize {
        if self == Self::Narrow { 32 } else { 64 }
    }

    fn outputs(self) -> usize {
        if self == Self::Narrow { 16 } else { 64 }
    }

    fn kernel(self, kernels: &Kernels, format: Format) -> &Function {
        match (self, format) {
            (Self::Narrow, Format::Bf16) => &kernels.matmul_bf16_narrow,
            (Self::Narrow, Format::Int8) => &kernels.matmul_int8_narrow,
            (Self::Narrow, Format::Int4) => &kernels.matmul_int4_narrow,
            (Self::Narrow, Format::Fp8) => &kernels.matmul_fp8_narrow,
            (Self::Wide, Format::Bf16) => &kernels.matmul_bf16_wide,
            (Self::Wide, Format::Int8) => &kernels.matmul_int8_wide,
            (Self::Wide, Format::Int4) => &kernels.matmul_int4_wide,
            (Self::Wide, Format::Fp8) => &kernels.matmul_fp8_wide,
        }
    }
}

/// Consecutive outputs that are packed alike.
pub(super) struct Band {
    pub first: usize,
    pub format: Format,
    pub shape: Shape,
    pub matrix: Matrix,
    memory: DeviceMemory,
}

impl Band {
    fn load(queue: &mut Queue, parts: &[MatrixPart], packing: &Packing, first: usize) -> Result<Self> {
        let outputs: usize = parts.iter().map(|part| part.take.len()).sum();
        let (padded, order) = (outputs.next_multiple_of(16), packing.order.as_deref().unwrap_or_default());
        let (code_bytes, scale_bytes) = (packing.output_bytes(), packing.groups() * FLOAT);
        let memory =
            DeviceMemory::new(&queue.context, padded * (code_bytes + scale_bytes) + size_of_val(order), "weights")?;
        let (codes, scales) = (memory.address(), memory.address() + padded * code_bytes);
        let order_address = if order.is_empty() { Address::default() } else { scales + padded * scale_bytes };

        let batch = (PACKED_AT_ONCE_BYTES / code_bytes).max(1).next_multiple_of(8);
        for start in (0..padded).step_by(batch) {
            let packed = packing.pack(parts, start..padded.min(start + batch));
            queue.upload(&packed.0, codes + start * code_bytes)?;
            queue.upload(&packed.1, scales + start * scale_bytes)?;
        }
        queue.upload(order, order_address)?;
        let [outputs, steps, steps_per_group, groups] =
            [outputs, packing.steps, packing.steps_per_group, packing.groups()].map(|count| count as u32);
        let (shape, matrix) =
            (Shape { outputs, steps, steps_per_group, groups }, Matrix { codes, scales, order: order_address });
        Ok(Self { first, format: packing.format, shape, matrix, memory })
    }

    pub fn columns(&self, output: View) -> View {
        output.columns(self.first..self.first + self.shape.outputs as usize)
    }

    /// Of one tile's input rows, once packed.
    pub fn tile_bytes(&self, tiling: Tiling) -> usize {
        tiling.rows() * self.shape.steps as usize * STEP * 2
    }
}

pub(crate) struct Weights {
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    pub(super) bands: Vec<Band>,
}

impl Weights {
    /// Whether one launch can serve both.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        let form = |band: &Band| (band.format, band.shape);
        self.inputs == other.inputs && self.bands.iter().map(form).eq(other.bands.iter().map(form))
    }

    fn load(queue: &mut Queue, parts: &[MatrixPart], storage: Storage, bands: &mut Vec<Band>) -> Result<Self> {
        let inputs = parts.first().map_or(0, |part| part.inputs);
        require!(
            inputs > 0 && parts.iter().all(|part| part.inputs == inputs),
            "a matrix needs parts with equal inputs"
        );
        parts.iter().try_for_each(MatrixPart::validate)?;
        let packings = parts.iter().map(|part| Packing::of(part, storage)).collect::<Result<Vec<_>>>()?;
        let (mut outputs, mut rest) = (0, parts);
        for alike in packings.chunk_by(|a, b| a == b) {
            let parts = rest.split_off(..alike.len()).expect("every part has a packing");
            let band = Band::load(queue, parts, &alike[0], outputs)?;
            outputs += band.shape.outputs as usize;
            bands.push(band);
        }
        Ok(Self { inputs, outputs, bands: std::mem::take(bands) })
    }
}

#[derive(Default)]
pub(crate) struct Matrices(Vec<Option<Weights>>);

impl Matrices {
    pub fn load(&mut self, queue: &mut Queue, parts: &[MatrixPart], storage: Storage) -> Result<MatrixId> {
        // After a failure, the bands so far must outlive the copies that are queued for them.
        let mut bands = Vec::new();
        let weights =
            Weights::load(queue, parts, storage, &mut bands).or_else(|error| queue.drain().and(Err(error)))?;
        self.0.push(Some(weights));
        Ok(MatrixId(self.0.len() as u32 - 1))
    }

    pub fn free(&mut self, queue: &mut Queue, matrix: MatrixId) {
        // If the device has failed, the next step reports it.
        let _ = queue.drain();
        if let Some(entry) = self.0.get_mut(matrix.0 as usize) {
            *entry = None;
        }
    }

    pub fn get(&self, matrix: MatrixId) -> Result<&Weights> {
        let found = self.0.get(matrix.0 as usize).and_then(Option::as_ref);
        found.ok_or_else(|| Error::Invalid(format!("{matrix:?} is not loaded")))
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().flatten().flat_map(|weights| &weights.bands).map(|band| band.memory.bytes()).sum()
    }
}

/// Some tiles of one band's product.
pub(super) struct Product<'a> {
    pub band: &'a Band,
    pub tiling: Tiling,
    pub tiles: usize,
    pub batch: Batch,
    pub input: Rows,
    pub slots_per_row: usize,
    pub packed: Address,
    pub epilogue: Epilogue,
    pub output: Rows,
}

impl Device {
    pub(super) fn multiply(&self, product: Product) -> Result<()> {
        let Product { band, tiling, tiles, batch, input, slots_per_row, packed, epilogue, output } = product;
        let rows = if batch.rows > 0 { batch.rows as usize } else { tiles * tiling.rows() };
        let shape = driver::Shape::looping([rows, 1], band.shape.steps as usize * STEP / 8);
        let parameters = parameters![input, batch, packed, band.shape.steps, slots_per_row as u32];
        self.queue.launch(&self.kernels.pack_input, shape, parameters)?;

        let shape = driver::Shape::fixed([tiles, output.columns().div_ceil(tiling.outputs())], 128);
        let parameters = parameters![packed, batch, band.shape, epilogue, output];
        self.queue.launch(tiling.kernel(&self.kernels, band.format), shape, parameters)
    }

    pub fn matmul(&mut self, input: View, weights: &Weights, end: baton_kernels::Epilogue, output: View) -> Result<()> {
        let source = self.buffers.shaped(input, output.rows, weights.inputs)?;
        self.buffers.shaped(output, input.rows, weights.outputs)?;
        self.buffers.optional(end.bias, 1, weights.outputs)?;
        let tiling = Tiling::for_rows(input.rows);
        for band in &weights.bands {
            let bias = end.bias.map(|bias| self.buffers.rows(band.columns(bias))).transpose()?.unwrap_or_default().data;
            let epilogue = Epilogue { bias, scale: end.scale, accumulate: end.accumulate.into() };
            let target = self.buffers.rows(band.columns(output))?;
            let (at_once, packed) = self.workspace.batch(&mut self.queue, input.rows, band.tile_bytes(tiling))?;
            for first in (0..input.rows).step_by(at_once * tiling.rows()) {
                let rows = (input.rows - first).min(at_once * tiling.rows());
                let (matrix, tile_rows) = (band.matrix, tiling.rows() as u32);
                let batch = Batch { matrix, rows: rows as u32, tile_rows, ..Batch::default() };
                let (tiles, input, output) = (rows.div_ceil(tiling.rows()), source.skip(first), target.skip(first));
                self.multiply(Product {
                    band,
                    tiling,
                    tiles,
                    batch,
                    input,
                    slots_per_row: 1,
                    packed,
                    epilogue,
                    output,
                })?;
            }
        }
        Ok(())
    }

    pub fn embed(&mut self, table: &Weights, ids: &[u32], scale: f32, output: View) -> Result<()> {
        let target = self.buffers.shaped(output, ids.len(), table.inputs)?;
        require!(ids.iter().all(|&id| (id as usize) < table.outputs), "an id is past the table's {}", table.outputs);
        let [ids] = self.arguments.stage(&mut self.queue, [cast_slice(ids)])?;
        for band in &table.bands {
            let kernel = match band.format {
                Format::Bf16 => &self.kernels.embed_bf16,
                Format::Int8 => &self.kernels.embed_int8,
                _ => return Err(Error::Unsupported("an embedding table must be dense".into())),
            };
            let parameters = parameters![band.matrix, band.shape, ids, target, band.first as u32, scale];
            self.queue.launch(kernel, driver::Shape::elements(output.rows, output.columns), parameters)?;
        }
        Ok(())
    }
}
