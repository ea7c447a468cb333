//! Trades rows among the ranks of a group, in amounts that differ from pair to pair.

use baton_kernels::{Result, View, require};

use crate::buffers::element_bytes;
use crate::device::CudaDevice;
use crate::driver::Communicator;

/// The amounts change with every step, so no graph holds this.
pub fn all_to_all(device: &mut CudaDevice, group: &Communicator, sent: &[View], received: &[View]) -> Result<()> {
    require!(sent.len() == group.ranks && received.len() == group.ranks, "{} ranks need a part each", group.ranks);
    let place = |view: &View| {
        require!(view.span() == view.len(), "{view:?} has gaps between its rows");
        Ok((device.buffers.rows(*view)?.data, view.len() * element_bytes(view.is_bf16)))
    };
    let [sent, received] = [sent, received].map(|views| views.iter().map(place).collect::<Result<Vec<_>>>());
    group.all_to_all(&sent?, &received?, device.queue.stream()?)
}
