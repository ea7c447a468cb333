//! Places the lists that the host gives a step, such as its tokens and attention tasks, in fixed device memory.

use std::sync::Arc;

use baton_kernels::Result;

use crate::driver::{CudaContext, DeviceAddress, DeviceAllocation};

pub(crate) const LIST_ALIGNMENT: usize = 16;

/// Lists of the same sizes get the same addresses in every step, which lets a graph find them.
///
/// One block holds any ordinary step's lists. A step that needs more adds blocks, which are kept.
pub(crate) struct StepLists {
    blocks: Vec<DeviceAllocation>,
    current: usize,
    used: usize,
}

impl StepLists {
    pub fn new(context: &Arc<CudaContext>, bytes: usize) -> Result<Self> {
        Ok(Self { blocks: vec![DeviceAllocation::new(context, bytes, "a step's lists")?], current: 0, used: 0 })
    }

    /// Begins a step. Its lists are copied in the stream's order, so they cannot disturb the step before.
    pub fn clear(&mut self) {
        (self.current, self.used) = (0, 0);
    }

    pub fn place(&mut self, context: &Arc<CudaContext>, bytes: usize) -> Result<DeviceAddress> {
        while self.used + bytes > self.blocks[self.current].bytes() {
            if self.current + 1 == self.blocks.len() {
                let size = bytes.next_power_of_two().max(self.blocks[0].bytes());
                self.blocks.push(DeviceAllocation::new(context, size, "a step's lists")?);
            }
            (self.current, self.used) = (self.current + 1, 0);
        }
        let address = self.blocks[self.current].address() + self.used;
        self.used += bytes.next_multiple_of(LIST_ALIGNMENT);
        Ok(address)
    }
}
