//! Launches gated DeltaNet, KDA and Mamba2, which also read and save the step's recurrent states.

use baton_kernels::{MatrixRecurrence, RecurrentHeads, Result, UpdateRule, View};
use bytemuck::{Pod, Zeroable};

use crate::buffers::GpuRows;
use crate::device::CudaDevice;
use crate::driver::{LaunchShape, WARP};
use crate::kernels::parameters;
use crate::pool::GpuPagePool;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GpuRecurrence {
    inputs: GpuRows,
    controls: GpuRows,
    parameters: GpuRows,
    output: GpuRows,
    heads: u32,
    groups: u32,
    key_dim: u32,
    value_dim: u32,
    is_delta: u32,
    length_epsilon: f32,
    decays_by_row: u32,
    decay_floor: f32,
}

pub fn recur(
    device: &mut CudaDevice,
    pool: &GpuPagePool,
    [inputs, controls]: [View; 2],
    recurrence: &MatrixRecurrence,
    output: View,
) -> Result<()> {
    recurrence.check(&pool.layout, pool.rows, pool.states.pages, output)?;
    let MatrixRecurrence { state, rule, heads, .. } = *recurrence;
    let (buffers, rows, all_heads) = (&device.buffers, output.rows, pool.layout.kv_heads * heads.count);
    let floor = if let UpdateRule::ChannelDelta { floor } = rule { Some(floor) } else { None };
    let operands = GpuRecurrence {
        inputs: buffers.shaped(inputs, rows, pool.layout.kv_heads * heads.inputs())?,
        controls: buffers.shaped(controls, rows, rule.controls(heads.key_dim) * all_heads)?,
        parameters: buffers.shaped(recurrence.parameters, MatrixRecurrence::PARAMETERS, all_heads)?,
        output: buffers.rows(output)?,
        heads: heads.count as u32,
        groups: heads.groups as u32,
        key_dim: heads.key_dim as u32,
        value_dim: heads.value_dim as u32,
        is_delta: (rule != UpdateRule::Selective).into(),
        length_epsilon: UpdateRule::LENGTH_EPSILON,
        decays_by_row: floor.is_some().into(),
        decay_floor: floor.unwrap_or_default(),
    };
    let plan = pool.states.address(&mut device.queue)?;
    let kernel = if heads.key_dim <= 128 { &device.kernels.recur_128 } else { &device.kernels.recur_256 };
    let shape = LaunchShape::fixed([pool.states.chunks, all_heads], heads.value_dim / RecurrentHeads::STRIP * WARP);
    device.queue.launch(kernel, shape, parameters![operands, pool.layer_states(state), plan, rows as u32])
}
