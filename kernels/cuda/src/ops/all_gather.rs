//! Gathers a view's columns among tensor-parallel ranks.

use std::ops::Range;
use std::sync::Arc;

use baton_kernels::{Result, View, require};
use bytemuck::{cast_slice, cast_slice_mut};

use super::rows::copy_rows;
use crate::buffers::{GpuRows, element_bytes};
use crate::device::CudaDevice;
use crate::driver::{Communicator, LaunchShape};
use crate::kernels::parameters;
use crate::recording::DeviceCommand;

/// Every rank must cut the rows alike, whatever the size of its own workspace.
const BATCH_BYTES: usize = 32 << 20;

/// Tells whether every rank has come with this same value.
pub fn all_agree(device: &mut CudaDevice, group: &Communicator, value: u64) -> Result<bool> {
    let mut values = vec![value; group.ranks];
    let [staged] = device.arguments.stage(&mut device.queue, [cast_slice(&values)])?;
    group.all_gather(staged, size_of::<u64>(), device.queue.stream()?)?;
    device.queue.download(staged, cast_slice_mut(&mut values))?;
    Ok(values.iter().all(|&theirs| theirs == value))
}

/// NCCL takes equal, contiguous parts, so each rank's columns are padded to the widest.
pub fn all_gather(
    device: &mut CudaDevice,
    group: &Arc<Communicator>,
    view: View,
    parts: &[Range<usize>],
) -> Result<()> {
    let inside = parts.iter().all(|part| part.start <= part.end && part.end <= view.columns);
    require!(inside && parts.len() == group.ranks, "{parts:?} are not {} parts of {view:?}", group.ranks);
    let widest = parts.iter().map(Range::len).max().unwrap_or(0).max(1);
    let (whole, part_bytes) = (device.buffers.rows(view)?, widest * element_bytes(view.is_bf16));
    let is_even = parts.iter().enumerate().all(|(rank, part)| *part == (rank * widest..(rank + 1) * widest));
    let gather = |parts, bytes_per_rank| DeviceCommand::Gather { group: group.clone(), parts, bytes_per_rank };
    if is_even && view.rows == 1 {
        return device.queue.run(gather(whole.data, part_bytes));
    }
    let mut bounds = Default::default();
    if !is_even {
        let list: Vec<_> = parts.iter().map(|part| [part.start as u32, part.end as u32]).collect();
        [bounds] = device.arguments.stage(&mut device.queue, [cast_slice(&list)])?;
    }
    let batch = (BATCH_BYTES / (group.ranks * part_bytes)).min(view.rows).max(1);
    let staged = device.workspace.reserve(&mut device.queue, batch * group.ranks * part_bytes)?;
    let (staged, own) = (GpuRows::dense(staged, widest, view.is_bf16), parts[group.rank].clone());

    for first in (0..view.rows).step_by(batch) {
        let (rows, whole) = (batch.min(view.rows - first), whole.skip(first));
        copy_rows(device, whole.slice(own.clone()), staged.skip(group.rank * rows).slice(0..own.len()), rows)?;
        device.queue.run(gather(staged.data, rows * part_bytes))?;
        let mut shape = LaunchShape::octets(rows, widest);
        shape.grid[2] = group.ranks;
        device.queue.launch(&device.kernels.place_parts, shape, parameters![staged, bounds, whole])?;
    }
    Ok(())
}
