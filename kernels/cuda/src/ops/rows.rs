//! Launches the kernels for copies, norms and activations.

use baton_kernels::{Activation, Epilogue, Norm, NormKind, Result, View, require};
use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use crate::buffers::{FLOAT, GpuRows};
use crate::device::CudaDevice;
use crate::driver::{DeviceAddress, LaunchShape, WARP};
use crate::kernels::parameters;

const MOST_NORM_THREADS: usize = 512;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GpuActivation {
    kind: u32,
    cap: f32,
    slope: f32,
}

impl From<Activation> for GpuActivation {
    fn from(activation: Activation) -> Self {
        use Activation::*;
        let plain = |kind| Self { kind, ..Self::default() };
        match activation {
            Silu => plain(0),
            Gelu => plain(1),
            GeluTanh => plain(2),
            QuickGelu => plain(3),
            Sigmoid => plain(4),
            SoftCap(cap) => Self { cap, ..plain(5) },
            ReluSquared => plain(6),
            ClampedSwiglu { slope, limit } => Self { kind: 7, cap: limit, slope },
            Clamp { least, most } => Self { kind: 8, cap: most, slope: least },
            ClampedSilu(limit) => Self { kind: 9, cap: limit, slope: 1.0 },
        }
    }
}

/// The default stands for no norm.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct GpuNorm {
    weight: GpuRows,
    bias: GpuRows,
    width: u32,
    centred: u32,
    epsilon: f32,
    padding: u32,
}

/// The block's size fixes the order of the sums, so it depends on the width alone.
fn norm_shape(view: View, width: usize) -> LaunchShape {
    LaunchShape::fixed(
        [view.rows, view.columns / width],
        width.div_ceil(8).next_multiple_of(WARP).min(MOST_NORM_THREADS),
    )
}

pub fn copy_rows(device: &CudaDevice, input: GpuRows, output: GpuRows, rows: usize) -> Result<()> {
    copy_scaled(device, input, 1.0, output, rows)
}

pub fn copy_scaled(device: &CudaDevice, input: GpuRows, scale: f32, output: GpuRows, rows: usize) -> Result<()> {
    move_rows(device, input, DeviceAddress::default(), Epilogue { scale, ..Epilogue::STORE }, output, rows)
}

/// Copies or adds the input rows that are listed at `from`, or the leading ones if that is null.
fn move_rows(
    device: &CudaDevice,
    input: GpuRows,
    from: DeviceAddress,
    end: Epilogue,
    output: GpuRows,
    rows: usize,
) -> Result<()> {
    let parameters = parameters![input, from, output, end.scale, u32::from(end.accumulate)];
    device.queue.launch(&device.kernels.move_rows, LaunchShape::octets(rows, output.columns()), parameters)
}

/// Copies or adds one view to another. The epilogue has no bias.
pub fn combine(device: &CudaDevice, input: View, end: Epilogue, output: View) -> Result<()> {
    let source = device.buffers.shaped(input, output.rows, output.columns)?;
    move_rows(device, source, DeviceAddress::default(), end, device.buffers.rows(output)?, output.rows)
}

pub fn gather(device: &mut CudaDevice, input: View, rows: &[u32], output: View) -> Result<()> {
    require!(rows.iter().all(|&row| (row as usize) < input.rows), "a row is past {input:?}");
    let (source, target) = (device.buffers.rows(input)?, device.buffers.shaped(output, rows.len(), input.columns)?);
    let [from] = device.arguments.stage(&mut device.queue, [cast_slice(rows)])?;
    move_rows(device, source, from, Epilogue::STORE, target, rows.len())
}

pub fn write(device: &mut CudaDevice, values: &[f32], output: View) -> Result<()> {
    require!(values.len() == output.len(), "{} values do not fill {output:?}", values.len());
    let target = device.buffers.rows(output)?;
    if output.is_empty() || (output.span() == output.len() && !output.is_bf16) {
        return device.queue.upload(values, target.data);
    }
    let (batch, staged) = device.workspace.batch(&mut device.queue, output.rows, output.columns * FLOAT)?;
    for (index, values) in values.chunks(batch * output.columns).enumerate() {
        device.queue.upload(values, staged)?;
        copy_rows(
            device,
            GpuRows::dense(staged, output.columns, false),
            target.skip(index * batch),
            values.len() / output.columns,
        )?;
    }
    Ok(())
}

pub fn fetch(device: &mut CudaDevice, input: View, values: &mut [f32]) -> Result<()> {
    require!(values.len() == input.len(), "{input:?} does not fill {} values", values.len());
    let source = device.buffers.rows(input)?;
    if input.is_empty() || (input.span() == input.len() && !input.is_bf16) {
        return device.queue.download(source.data, cast_slice_mut(values));
    }
    let (batch, staged) = device.workspace.batch(&mut device.queue, input.rows, input.columns * FLOAT)?;
    for (index, values) in values.chunks_mut(batch * input.columns).enumerate() {
        copy_rows(
            device,
            source.skip(index * batch),
            GpuRows::dense(staged, input.columns, false),
            values.len() / input.columns,
        )?;
        device.queue.download(staged, cast_slice_mut(values))?;
    }
    Ok(())
}

pub fn scale_rows(device: &CudaDevice, input: View, output: View) -> Result<()> {
    let parameters = parameters![device.buffers.shaped(input, output.rows, 1)?, device.buffers.rows(output)?];
    device.queue.launch(&device.kernels.scale_rows, LaunchShape::octets(output.rows, output.columns), parameters)
}

pub fn activate(
    device: &CudaDevice,
    input: View,
    activation: Activation,
    up: Option<View>,
    output: View,
) -> Result<()> {
    let (buffers, View { rows, columns, .. }) = (&device.buffers, output);
    let (input, up) = (buffers.shaped(input, rows, columns)?, buffers.optional(up, rows, columns)?);
    let parameters = parameters![input, up, buffers.rows(output)?, GpuActivation::from(activation)];
    device.queue.launch(&device.kernels.activate, LaunchShape::octets(rows, columns), parameters)
}

/// Checks a norm against the columns that it is for.
pub(super) fn norm_of(device: &CudaDevice, norm: &Norm, columns: usize) -> Result<GpuNorm> {
    let width = norm.width;
    require!(width > 0 && columns.is_multiple_of(width), "{columns} columns are not runs of {width}");
    let weights = if norm.weight.columns == width { width } else { columns };
    Ok(GpuNorm {
        weight: device.buffers.shaped(norm.weight, 1, weights)?,
        bias: device.buffers.optional(norm.bias, 1, weights)?,
        width: width as u32,
        centred: (norm.kind == NormKind::Layer).into(),
        epsilon: norm.epsilon,
        padding: 0,
    })
}

pub fn norm(device: &CudaDevice, input: View, norm: &Norm, output: View) -> Result<()> {
    let (buffers, View { rows, columns, .. }) = (&device.buffers, output);
    let parameters =
        parameters![buffers.shaped(input, rows, columns)?, norm_of(device, norm, columns)?, buffers.rows(output)?];
    device.queue.launch(&device.kernels.normalize, norm_shape(output, norm.width), parameters)
}

pub fn add_normalized(
    device: &CudaDevice,
    delta: View,
    norm: &Norm,
    residual: View,
    next: Option<(&Norm, View)>,
) -> Result<()> {
    let (buffers, View { rows, columns, .. }) = (&device.buffers, residual);
    require!(next.is_none_or(|(next, _)| next.width == norm.width), "the two norms differ in width");
    let parameters = parameters![
        buffers.shaped(delta, rows, columns)?,
        norm_of(device, norm, columns)?,
        buffers.rows(residual)?,
        next.map(|(norm, _)| norm_of(device, norm, columns)).transpose()?.unwrap_or_default(),
        buffers.optional(next.map(|(_, normed)| normed), rows, columns)?,
    ];
    device.queue.launch(&device.kernels.add_normalized, norm_shape(residual, norm.width), parameters)
}
