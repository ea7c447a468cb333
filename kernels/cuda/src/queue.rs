//! Owns the compute stream, and stages data between it and the host.

use std::sync::Arc;

use baton_kernels::Result;
use bytemuck::Pod;

use crate::driver::{
    CudaContext, CudaFunction, CudaStream, DeviceAddress, DeviceAllocation, KernelParameters, LaunchShape, PinnedMemory,
};

/// This many steps may be in flight.
pub(crate) const DEPTH: usize = 2;
/// A frame is the memory that the host fills for one step. There is one for each step in flight, and one for the step
/// being built.
pub(crate) const FRAMES: usize = DEPTH + 1;

const ALIGNMENT: usize = 16;

pub(crate) struct ComputeQueue {
    pub context: Arc<CudaContext>,
    pub stream: CudaStream,
    /// This counts the submitted steps, so it is also the number of the step being built.
    submitted: usize,
    staging: Vec<PinnedMemory>,
    staged: usize,
}

impl ComputeQueue {
    pub fn new(context: &Arc<CudaContext>, staging_bytes: usize) -> Result<Self> {
        let staging = (0..FRAMES).map(|_| PinnedMemory::new(context, staging_bytes)).collect::<Result<_>>()?;
        Ok(Self { context: context.clone(), stream: CudaStream::new(context)?, submitted: 0, staging, staged: 0 })
    }

    pub fn step(&self) -> usize {
        self.submitted
    }

    pub fn frame(&self) -> usize {
        self.submitted % FRAMES
    }

    pub fn next_step(&mut self) {
        self.submitted += 1;
        self.staged = 0;
    }

    pub fn launch(&self, kernel: &CudaFunction, shape: LaunchShape, parameters: KernelParameters) -> Result<()> {
        kernel.launch(&self.stream, shape, parameters)
    }

    /// Waits for everything queued, which frees the staging buffer.
    pub fn drain(&mut self) -> Result<()> {
        self.stream.synchronize()?;
        self.staged = 0;
        Ok(())
    }

    /// Queues a copy to the device. It waits only if this step has filled its staging buffer.
    pub fn upload<T: Pod>(&mut self, values: &[T], mut to: DeviceAddress) -> Result<()> {
        let frame = self.frame();
        let capacity = self.staging[frame].bytes();
        for piece in bytemuck::cast_slice::<T, u8>(values).chunks(capacity) {
            if self.staged + piece.len() > capacity {
                self.drain()?;
            }
            self.staging[frame].upload(self.staged, piece, to, &self.stream)?;
            self.staged += piece.len().next_multiple_of(ALIGNMENT);
            to = to + piece.len();
        }
        Ok(())
    }

    /// Copies from the device, and waits for that.
    pub fn download(&mut self, mut from: DeviceAddress, bytes: &mut [u8]) -> Result<()> {
        let frame = self.frame();
        for piece in bytes.chunks_mut(self.staging[frame].bytes()) {
            // The stream has read what was staged by the time this copy overwrites it.
            self.staging[frame].download(from, 0..piece.len(), &self.stream)?;
            self.drain()?;
            piece.copy_from_slice(self.staging[frame].get(0..piece.len()));
            from = from + piece.len();
        }
        Ok(())
    }
}

/// Device memory that one operation after another uses, in the compute stream's order.
///
/// It is sized at start for any ordinary step. A larger need makes it grow, once, rather than fail.
pub(crate) struct DeviceScratch(DeviceAllocation);

impl DeviceScratch {
    pub fn new(context: &Arc<CudaContext>, bytes: usize) -> Result<Self> {
        DeviceAllocation::new(context, bytes, "working space").map(Self)
    }

    pub fn bytes(&self) -> usize {
        self.0.bytes()
    }

    /// Returns how many of `items` fit at a time, at `item_bytes` each, and the address at which they go.
    pub fn batch(
        &mut self,
        queue: &mut ComputeQueue,
        items: usize,
        item_bytes: usize,
    ) -> Result<(usize, DeviceAddress)> {
        let address = self.reserve(queue, item_bytes)?;
        Ok(((self.bytes() / item_bytes.max(1)).min(items).max(1), address))
    }

    pub fn reserve(&mut self, queue: &mut ComputeQueue, bytes: usize) -> Result<DeviceAddress> {
        if bytes > self.bytes() {
            queue.drain()?;
            *self = Self::new(&queue.context, bytes.next_power_of_two())?;
        }
        Ok(self.0.address())
    }

    /// Uploads the lists one after another, in place of what was here.
    pub fn stage<const N: usize>(&mut self, queue: &mut ComputeQueue, lists: [&[u8]; N]) -> Result<[DeviceAddress; N]> {
        let padded = |list: &[u8]| list.len().next_multiple_of(ALIGNMENT);
        let mut next = self.reserve(queue, lists.map(padded).iter().sum())?;
        let mut addresses = [next; N];
        for (list, address) in lists.into_iter().zip(&mut addresses) {
            queue.upload(list, next)?;
            (*address, next) = (next, next + padded(list));
        }
        Ok(addresses)
    }
}
