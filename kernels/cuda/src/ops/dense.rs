//! Multiplies consecutive rows by one matrix, through cuBLASLt or the kernel that was chosen for it.

use std::sync::Arc;

use baton_kernels::{Activation, Epilogue, Error, Result, View, require};

use super::matmul::{GpuProduct, multiply, pack_input};
use super::rows::activate;
use crate::buffers::{FLOAT, GpuRows};
use crate::device::CudaDevice;
use crate::driver::{Algorithm, Gemm, LaunchShape};
use crate::kernels::parameters;
use crate::matrices::{DeviceWeights, MatrixBand, MatrixForm};
use crate::pack::STEP;
use crate::variants::{KernelChoice, Tiling};

/// Describes a product as cuBLASLt takes it. The input must be plain, and the output aligned.
pub(crate) fn gemm(product: &GpuProduct, form: MatrixForm) -> Gemm {
    Gemm {
        weights: product.matrix.codes,
        weight_stride: form.steps * STEP,
        input: product.input.data,
        input_stride: product.input.stride(),
        output: product.output.data,
        output_stride: product.output.stride(),
        rows: product.rows as usize,
        outputs: (product.shape.outputs as usize).next_multiple_of(8),
        inputs: form.inputs.next_multiple_of(8),
        is_bf16: product.output.is_bf16(),
        accumulate: product.accumulate != 0,
    }
}

pub fn matmul(
    device: &mut CudaDevice,
    input: View,
    weights: &DeviceWeights,
    end: Epilogue,
    output: View,
) -> Result<()> {
    let rows = output.rows;
    let (input, output) =
        (device.buffers.shaped(input, rows, weights.inputs)?, device.buffers.shaped(output, rows, weights.outputs)?);
    let bias = device.buffers.optional(end.bias, 1, weights.outputs)?;
    for band in &weights.bands {
        let product = GpuProduct {
            bias: if end.bias.is_some() { bias.slice(band.outputs()) } else { bias },
            scale: end.scale,
            accumulate: end.accumulate.into(),
            ..GpuProduct::new(input, rows, band.form, band.matrix, output.slice(band.outputs()))
        };
        // Adding a bias after cuBLASLt would take a second launch, so Baton's own kernel takes such products.
        // A matrix has its bias in every call, so its rows never mix the two kernels' bits.
        match band.choice.as_deref() {
            Some(choice) if end.bias.is_none() && uses_cublas(band, rows) => {
                multiply_in_buckets(device, choice, band.form, product)?
            }
            _ => multiply(device, &choose_tiling(device, band, rows), product)?,
        }
    }
    Ok(())
}

/// This takes one launch, unless cuBLASLt multiplies or the halves do not begin at whole tiles.
pub fn gated_matmul(
    device: &mut CudaDevice,
    input: View,
    weights: &DeviceWeights,
    activation: Activation,
    projected: View,
    output: View,
) -> Result<()> {
    let (rows, half) = (output.rows, output.columns);
    require!(weights.outputs == 2 * half, "{} gate and up outputs for {output:?}", weights.outputs);
    if let [band] = &weights.bands[..]
        && let tiling = choose_tiling(device, band, rows)
        && tiling.fuses_gate
        && half.is_multiple_of(8)
        && !uses_cublas(band, rows)
    {
        let (input, output) = (device.buffers.shaped(input, rows, weights.inputs)?, device.buffers.rows(output)?);
        let product = GpuProduct {
            is_gated: 1,
            rounds_gate: projected.is_bf16.into(),
            activation: activation.into(),
            ..GpuProduct::new(input, rows, band.form, band.matrix, output)
        };
        return multiply(device, &tiling, product);
    }
    matmul(device, input, weights, Epilogue::STORE, projected)?;
    activate(device, projected.columns(0..half), activation, Some(projected.columns(half..2 * half)), output)
}

fn choose_tiling(device: &CudaDevice, band: &MatrixBand, rows: usize) -> Arc<Tiling> {
    let choice = band.choice.as_ref().map(|choice| choice.bucket(rows).tiling.clone());
    choice.unwrap_or_else(|| device.variants.tiling(band.form.format, rows))
}

/// cuBLASLt never gets more rows at once than the self-test has tried.
fn multiply_in_buckets(
    device: &mut CudaDevice,
    choice: &KernelChoice,
    form: MatrixForm,
    product: GpuProduct,
) -> Result<()> {
    let (rows, mut first) = (product.rows as usize, 0);
    while first < rows {
        let count = (rows - first).min(choice.bucket(rows).rows);
        first += multiply_some(device, choice, form, product.part(first, count))?;
    }
    Ok(())
}

/// Multiplies as many of the rows as the workspace allows, and returns their number.
fn multiply_some(
    device: &mut CudaDevice,
    choice: &KernelChoice,
    form: MatrixForm,
    product: GpuProduct,
) -> Result<usize> {
    let (is_bf16, wanted) = (product.output.is_bf16(), product.rows as usize);
    let is_plain = product.scale == 1.0 && !(is_bf16 && product.accumulate != 0);
    let mut is_direct = is_plain && product.output.is_aligned();
    is_direct &= choice.bucket(wanted).algorithms[usize::from(is_bf16)].is_some();
    let outputs = form.outputs.next_multiple_of(8);
    let packed_bytes = if product.has_plain_input() { 0 } else { product.packed_bytes() };
    let sum_bytes = if is_direct { 0 } else { outputs * FLOAT };
    let (rows, workspace) = device.workspace.batch(&mut device.queue, wanted, packed_bytes + sum_bytes)?;
    if rows < wanted {
        return multiply_some(device, choice, form, product.part(0, rows));
    }

    let bucket = choice.bucket(rows);
    if let Some(algorithm) = bucket.algorithms[usize::from(is_direct && is_bf16)] {
        let whole = GpuProduct { tile_rows: product.rows, ..product };
        let mut plain = if packed_bytes > 0 { pack_input(device, whole, rows, workspace)? } else { whole };
        if !is_direct {
            (plain.output, plain.accumulate) = (GpuRows::dense(workspace + rows * packed_bytes, outputs, false), 0);
        }
        if run_cublas(device, algorithm, &gemm(&plain, form))? {
            let shape = LaunchShape::octets(if is_direct { 0 } else { rows }, outputs);
            device.queue.launch(&device.kernels.finish_product, shape, parameters![product, plain.output])?;
            return Ok(rows);
        }
    }
    if choice.needs_cublas {
        return Err(Error::Device(format!(
            "cuBLASLt refuses {rows} rows of a product that it passed the self-test with"
        )));
    }
    multiply(device, &bucket.tiling, product).map(|()| rows)
}

/// Returns false if the algorithm does not support these operands.
pub fn run_cublas(device: &mut CudaDevice, algorithm: Algorithm, gemm: &Gemm) -> Result<bool> {
    device.cublas.as_ref().map_or(Ok(false), |cublas| device.queue.multiply(cublas, algorithm, gemm))
}

fn uses_cublas(band: &MatrixBand, rows: usize) -> bool {
    band.choice.as_ref().is_some_and(|choice| choice.bucket(rows).algorithms != [None; 2])
}
