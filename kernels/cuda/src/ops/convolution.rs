//! Launches the gated convolution, which also reads and saves the step's recurrent states.

use baton_kernels::{Convolution, Result, View};
use bytemuck::{Pod, Zeroable};

use crate::buffers::GpuRows;
use crate::device::CudaDevice;
use crate::driver::LaunchShape;
use crate::kernels::parameters;
use crate::pool::{GpuLayer, GpuPagePool};

/// This must match `device/convolution.cu`.
const CONVOLUTION_THREADS: usize = 256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GpuStates {
    slot: GpuLayer,
    offset: u32,
    pages: u32,
    head_channels: u32,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GpuConvolution {
    inputs: [GpuRows; 3],
    weight: GpuRows,
    bias: GpuRows,
    output: GpuRows,
    taps: u32,
    padding: u32,
}

pub fn convolve(
    device: &mut CudaDevice,
    pool: &GpuPagePool,
    inputs: [View; 3],
    convolution: &Convolution,
    output: View,
) -> Result<()> {
    convolution.check(&pool.layout, pool.rows, pool.states.pages, output)?;
    let (buffers, View { rows, columns, .. }) = (&device.buffers, output);
    let [input_gate, output_gate, values] = inputs.map(|view| buffers.shaped(view, rows, columns));
    let operands = GpuConvolution {
        inputs: [input_gate?, output_gate?, values?],
        weight: buffers.shaped(convolution.weight, convolution.taps(), columns)?,
        bias: buffers.optional(convolution.bias, 1, columns)?,
        output: buffers.rows(output)?,
        taps: convolution.taps() as u32,
        padding: 0,
    };
    let states = GpuStates {
        slot: pool.slot(convolution.state.slot),
        offset: convolution.state.offset as u32,
        pages: pool.states.listed as u32,
        head_channels: (columns / pool.layout.kv_heads) as u32,
        padding: 0,
    };
    let plan = pool.states.address(&mut device.queue)?;
    let shape = LaunchShape::looping([rows, columns.div_ceil(CONVOLUTION_THREADS)], columns);
    device.queue.launch(&device.kernels.convolve, shape, parameters![operands, states, plan])
}
