//! Launches the convolution, which also reads and saves the step's recurrent states.

use baton_kernels::{Convolution, ConvolutionInputs, Result, View};
use bytemuck::{Pod, Zeroable};

use crate::buffers::GpuRows;
use crate::device::CudaDevice;
use crate::driver::LaunchShape;
use crate::kernels::parameters;
use crate::pool::GpuPagePool;

/// This must match `device/convolution.cu`.
const CONVOLUTION_THREADS: usize = 256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GpuConvolution {
    inputs: [GpuRows; 3],
    weight: GpuRows,
    bias: GpuRows,
    output: GpuRows,
    taps: u32,
    head_channels: u32,
}

pub fn convolve(
    device: &mut CudaDevice,
    pool: &GpuPagePool,
    inputs: ConvolutionInputs,
    convolution: &Convolution,
    output: View,
) -> Result<()> {
    convolution.check(&pool.layout, pool.rows, pool.states.pages, output)?;
    let (buffers, View { rows, columns, .. }) = (&device.buffers, output);
    let (gates, values) = inputs.parts();
    let [input_gate, output_gate] = gates.map(|gate| buffers.optional(gate, rows, columns));
    let operands = GpuConvolution {
        inputs: [input_gate?, output_gate?, buffers.shaped(values, rows, columns)?],
        weight: buffers.shaped(convolution.weight, convolution.taps(), columns)?,
        bias: buffers.optional(convolution.bias, 1, columns)?,
        output: buffers.rows(output)?,
        taps: convolution.taps() as u32,
        head_channels: (columns / pool.layout.kv_heads) as u32,
    };
    let plan = pool.states.address(&mut device.queue)?;
    let shape = LaunchShape::looping([rows, columns.div_ceil(CONVOLUTION_THREADS)], columns);
    device.queue.launch(
        &device.kernels.convolve,
        shape,
        parameters![operands, pool.layer_states(convolution.state), plan],
    )
}
