//! Launches the kernels that weigh, collapse and update several residual streams.

use baton_kernels::{MOST_STREAMS, Result, StreamBalance, StreamWork};

use crate::device::CudaDevice;
use crate::driver::LaunchShape;
use crate::kernels::parameters;

/// This must match `device/streams.cu`.
const UPDATE_THREADS: usize = 256;

pub fn mix_streams(device: &CudaDevice, work: &StreamWork) -> Result<()> {
    let (count, buffers, kernels) = (work.count()?, &device.buffers, &device.kernels);
    let (kernel, shape, parameters) = match *work {
        StreamWork::Balance { balance: StreamBalance { rounds, epsilon, parameters, .. }, weights } => {
            let affine = buffers.shaped(parameters, 2, weights.columns)?;
            let parameters = parameters![buffers.rows(weights)?, affine, count as u32, rounds as u32, epsilon];
            (&kernels.balance_streams, LaunchShape::fixed([weights.rows, 1], MOST_STREAMS * MOST_STREAMS), parameters)
        }
        StreamWork::Collapse { streams, weights, output } => {
            let weights = buffers.optional(weights, output.rows, count)?;
            let parameters = parameters![buffers.rows(streams)?, weights, buffers.rows(output)?, count as u32];
            (&kernels.collapse_streams, LaunchShape::octets(output.rows, output.columns), parameters)
        }
        StreamWork::Update { delta, logits, matrix, streams } => {
            let (rows, width) = (delta.rows, delta.columns);
            let (logits, matrix) =
                (buffers.shaped(logits, rows, count)?, buffers.optional(matrix, rows, count * count)?);
            let parameters = parameters![buffers.rows(delta)?, logits, matrix, buffers.rows(streams)?];
            (&kernels.update_streams, LaunchShape::looping([rows, width.div_ceil(UPDATE_THREADS)], width), parameters)
        }
        StreamWork::Gate { queries, keys, value, output } => {
            let [queries, keys] = [queries, keys].map(|view| buffers.shaped(view, output.rows, output.columns));
            let parameters = parameters![queries?, keys?, buffers.rows(value)?, buffers.rows(output)?];
            (&kernels.gate_streams, LaunchShape::looping([output.rows, count], value.columns), parameters)
        }
    };
    device.queue.launch(kernel, shape, parameters)
}
