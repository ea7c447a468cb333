//! Multiplies with Baton's own kernels, and looks up embeddings.

use baton_kernels::{Error, Lookup, Result, RowToken, View, require};
use bytemuck::{Pod, Zeroable, cast_slice};

use super::rows::GpuActivation;
use crate::buffers::GpuRows;
use crate::device::CudaDevice;
use crate::driver::{DeviceAddress, LaunchShape};
use crate::kernels::parameters;
use crate::matrices::{DeviceWeights, GpuMatrix, GpuShape, MatrixForm};
use crate::pack::{STEP, WeightFormat};
use crate::variants::Tiling;

/// This is the size of a `Tile` in `device/common.cuh`.
pub(super) const TILE_BYTES: usize = 12;
/// This bit marks a sample number among token ids. It must match `device/operands.cu`.
pub(super) const SAMPLED: u32 = 1 << 31;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GpuProduct {
    pub input: GpuRows,
    pub output: GpuRows,
    pub bias: GpuRows,
    pub matrix: GpuMatrix,
    pub matrices: DeviceAddress,
    pub tiles: DeviceAddress,
    pub slots: DeviceAddress,
    pub shape: GpuShape,
    pub rows: u32,
    pub tile_rows: u32,
    pub slots_per_row: u32,
    pub is_packed: u32,
    pub head_inputs: u32,
    pub head_outputs: u32,
    pub scale: f32,
    pub accumulate: u32,
    pub is_gated: u32,
    pub rounds_gate: u32,
    pub activation: GpuActivation,
}

impl GpuProduct {
    /// Makes a product that stores its plain sums.
    pub fn new(input: GpuRows, rows: usize, form: MatrixForm, matrix: GpuMatrix, output: GpuRows) -> Self {
        let (shape, rows) = (form.shape(), rows as u32);
        Self { input, output, matrix, shape, rows, slots_per_row: 1, scale: 1.0, ..Self::default() }
    }

    /// Narrows the product to at most `count` consecutive rows.
    pub fn part(self, first: usize, count: usize) -> Self {
        let rows = (self.rows as usize - first).min(count) as u32;
        Self { input: self.input.skip(first), output: self.output.skip(first), rows, ..self }
    }

    /// Tells whether kernels and cuBLASLt can take the input as it is.
    pub fn has_plain_input(&self) -> bool {
        self.input.is_bf16() && self.input.is_aligned()
    }

    /// Returns the size of one input row once it is packed.
    pub fn packed_bytes(&self) -> usize {
        self.shape.steps as usize * STEP * 2
    }
}

/// Packs the input of `rows` rows of tiles, and returns the product that reads them from there.
pub(super) fn pack_input(
    device: &CudaDevice,
    product: GpuProduct,
    rows: usize,
    to: DeviceAddress,
) -> Result<GpuProduct> {
    let columns = product.packed_bytes() / 2;
    let shape = LaunchShape::looping([rows, 1], columns / 8);
    device.queue.launch(&device.kernels.pack_input, shape, parameters![product, to])?;
    Ok(GpuProduct { input: GpuRows::dense(to, columns, true), is_packed: 1, ..product })
}

fn launch_product(device: &CudaDevice, tiling: &Tiling, product: GpuProduct, tiles: usize, heads: usize) -> Result<()> {
    let grid = [tiles, (product.shape.outputs as usize).div_ceil(tiling.outputs), heads];
    let shape = LaunchShape { grid, threads: tiling.threads, shared_bytes: tiling.shared_bytes };
    device.queue.launch(&tiling.function, shape, parameters![GpuProduct { tile_rows: tiling.rows as u32, ..product }])
}

/// Multiplies consecutive rows.
pub fn multiply(device: &mut CudaDevice, tiling: &Tiling, product: GpuProduct) -> Result<()> {
    let tiles = (product.rows as usize).div_ceil(tiling.rows);
    multiply_tiles(device, tiling, product, tiles, product.matrix.is_reordered())
}

pub(super) fn multiply_tiles(
    device: &mut CudaDevice,
    tiling: &Tiling,
    product: GpuProduct,
    tiles: usize,
    is_reordered: bool,
) -> Result<()> {
    if product.has_plain_input() && !is_reordered {
        return launch_product(device, tiling, product, tiles, 1);
    }
    let product = GpuProduct { tile_rows: tiling.rows as u32, ..product };
    let (at_once, packed) = device.workspace.batch(&mut device.queue, tiles, tiling.rows * product.packed_bytes())?;
    for first in (0..tiles).step_by(at_once) {
        let count = at_once.min(tiles - first);
        let (part, rows) = if product.tiles == DeviceAddress::default() {
            let part = product.part(first * tiling.rows, count * tiling.rows);
            (part, part.rows as usize)
        } else {
            (GpuProduct { tiles: product.tiles + first * TILE_BYTES, ..product }, count * tiling.rows)
        };
        launch_product(device, tiling, pack_input(device, part, rows, packed)?, count, 1)?;
    }
    Ok(())
}

/// This takes one launch if the heads are packed alike and their inputs are plain.
pub fn head_matmul(
    device: &mut CudaDevice,
    input: View,
    heads: &[&DeviceWeights],
    shape: [usize; 2],
    output: View,
) -> Result<()> {
    let ([outputs, inputs], count, rows) = (shape, heads.len(), output.rows);
    require!(count > 0 && heads.iter().all(|head| [head.outputs, head.inputs] == shape), "a head is not {shape:?}");
    let (head_inputs, head_outputs) = (input.columns / count, output.columns / count);
    require!(inputs <= head_inputs && outputs <= head_outputs, "{shape:?} does not fit {input:?} and {output:?}");
    let (input, output) = (device.buffers.shaped(input, rows, input.columns)?, device.buffers.rows(output)?);
    let is_plain =
        |head: &&DeviceWeights| head.is_like(heads[0]) && !head.bands.iter().any(|band| band.matrix.is_reordered());
    for (head, weights) in heads.iter().enumerate() {
        for band in &weights.bands {
            let source = input.slice(head * head_inputs..head * head_inputs + inputs);
            let target = output.slice(head * head_outputs..output.columns()).slice(band.outputs());
            let product = GpuProduct::new(source, rows, band.form, band.matrix, target);
            let tiling = device.variants.tiling(band.form.format, rows);
            let takes_all = head == 0 && weights.bands.len() == 1 && product.has_plain_input() && head_inputs % 8 == 0;
            if takes_all && heads.iter().all(is_plain) {
                let matrices: Vec<_> = heads.iter().map(|head| head.bands[0].matrix).collect();
                let [matrices] = device.arguments.stage(&mut device.queue, [cast_slice(&matrices)])?;
                let (head_inputs, head_outputs) = (head_inputs as u32, head_outputs as u32);
                let product = GpuProduct { matrices, head_inputs, head_outputs, ..product };
                return launch_product(device, &tiling, product, rows.div_ceil(tiling.rows), count);
            }
            multiply(device, &tiling, product)?;
        }
    }
    Ok(())
}

/// `sampled` holds the token of each sample number.
pub fn embed(
    device: &mut CudaDevice,
    table: &DeviceWeights,
    lookup: &Lookup,
    tokens: &[RowToken],
    sampled: DeviceAddress,
    output: View,
) -> Result<()> {
    device.buffers.shaped(output, tokens.len(), table.inputs)?;
    lookup.check(tokens)?;
    let [words] = device.arguments.stage(&mut device.queue, [cast_slice(&token_words(tokens))])?;
    embed_listed(device, table, lookup, [words, sampled], output)
}

pub(super) fn token_words(tokens: &[RowToken]) -> Vec<u32> {
    let word = |token: &RowToken| match *token {
        RowToken::Known(id) => id,
        RowToken::Sampled(number) => SAMPLED | number,
    };
    tokens.iter().map(word).collect()
}

/// Looks up the [words](token_words) that are listed on the device.
pub(super) fn embed_listed(
    device: &CudaDevice,
    table: &DeviceWeights,
    lookup: &Lookup,
    [words, sampled]: [DeviceAddress; 2],
    output: View,
) -> Result<()> {
    let target = device.buffers.shaped(output, output.rows, table.inputs)?;
    let ids = [lookup.first_id, table.outputs as u32];
    for band in &table.bands {
        if !matches!(band.form.format, WeightFormat::Bf16 | WeightFormat::Int8) {
            return Err(Error::Unsupported("an embedding table must be dense".into()));
        }
        let parameters = parameters![
            band.matrix,
            band.form.shape(),
            words,
            sampled,
            target,
            ids,
            band.outputs().start as u32,
            lookup.scale
        ];
        device.queue.launch(&device.kernels.embed, LaunchShape::octets(output.rows, output.columns), parameters)?;
    }
    Ok(())
}
