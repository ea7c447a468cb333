//! Owns the compute stream, and stages data between it and the host.
//!
//! Work is either queued at once, or recorded and then run as a whole, perhaps by a graph. Operations need not know
//! which: anything that must reach the stream itself ends the recording first.

use std::cell::RefCell;
use std::sync::Arc;

use baton_kernels::Result;
use bytemuck::Pod;

use crate::driver::{
    Algorithm, CublasLt, CudaContext, CudaFunction, CudaStream, DeviceAddress, DeviceAllocation, Gemm,
    KernelParameters, LaunchShape, PinnedMemory,
};
use crate::graphs::GraphCache;
use crate::recording::{DeviceCommand, Recording};
use crate::step_lists::{LIST_ALIGNMENT, StepLists};

/// This many steps may be in flight.
pub(crate) const DEPTH: usize = 2;
/// A frame is the memory that the host fills for one step. There is one for each step in flight, and one for the step
/// being built.
pub(crate) const FRAMES: usize = DEPTH + 1;

pub(crate) struct ComputeQueue {
    pub context: Arc<CudaContext>,
    stream: CudaStream,
    /// This counts the submitted steps, so it is also the number of the step being built.
    submitted: usize,
    staging: Vec<PinnedMemory>,
    staged: usize,
    lists: StepLists,
    /// A recorded step's lists gather here, to go to the address in one copy.
    unsent: (DeviceAddress, Vec<u8>),
    is_recording: bool,
    recording: RefCell<Recording>,
    graphs: GraphCache,
}

impl ComputeQueue {
    pub fn new(context: &Arc<CudaContext>, staging_bytes: usize) -> Result<Self> {
        Ok(Self {
            context: context.clone(),
            stream: CudaStream::new(context)?,
            submitted: 0,
            staging: (0..FRAMES).map(|_| PinnedMemory::new(context, staging_bytes)).collect::<Result<_>>()?,
            staged: 0,
            lists: StepLists::new(context, staging_bytes)?,
            unsent: Default::default(),
            is_recording: false,
            recording: RefCell::default(),
            graphs: GraphCache::default(),
        })
    }

    pub fn step(&self) -> usize {
        self.submitted
    }

    pub fn frame(&self) -> usize {
        self.submitted % FRAMES
    }

    pub fn begin_step(&mut self) {
        self.lists.clear();
    }

    pub fn next_step(&mut self) {
        self.submitted += 1;
        self.staged = 0;
    }

    /// Holds work back from here until the stream is next needed.
    pub fn record(&mut self) {
        self.is_recording = true;
    }

    pub fn is_recording(&self) -> bool {
        self.is_recording
    }

    /// Keeps this step's graph apart from those of steps that give another value.
    pub fn distinguish(&mut self, value: usize) {
        self.recording.get_mut().distinguish(value);
    }

    /// Ends the recording, if there is one, and queues its work.
    pub fn flush(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.is_recording) {
            return Ok(());
        }
        let queued = self.send_lists().and_then(|()| self.graphs.run(self.recording.get_mut(), &self.stream));
        self.discard();
        queued
    }

    /// Drops recorded work that has not been queued.
    pub fn discard(&mut self) {
        self.is_recording = false;
        self.recording.get_mut().clear();
        self.unsent.1.clear();
    }

    pub fn forget_graphs(&mut self) {
        self.graphs = GraphCache::default();
    }

    /// Gives the stream for work that no graph can hold.
    pub fn stream(&mut self) -> Result<&CudaStream> {
        self.flush().map(|()| &self.stream)
    }

    pub fn run(&self, command: DeviceCommand) -> Result<()> {
        if !self.is_recording {
            return command.issue(&self.stream);
        }
        self.recording.borrow_mut().push(command);
        Ok(())
    }

    pub fn launch(&self, kernel: &CudaFunction, shape: LaunchShape, parameters: KernelParameters) -> Result<()> {
        self.run(DeviceCommand::Launch(kernel.clone(), shape, parameters))
    }

    pub fn fill(&self, address: DeviceAddress, bytes: usize, byte: u8) -> Result<()> {
        self.run(DeviceCommand::Fill { address, bytes, byte })
    }

    pub fn copy(&self, from: DeviceAddress, to: DeviceAddress, bytes: usize) -> Result<()> {
        self.run(DeviceCommand::Copy { from, to, bytes })
    }

    /// Returns false, with nothing queued, if the algorithm does not support these operands.
    pub fn multiply(&mut self, cublas: &Arc<CublasLt>, algorithm: Algorithm, gemm: &Gemm) -> Result<bool> {
        if !self.is_recording {
            return cublas.multiply(algorithm, gemm, &self.stream);
        }
        let command = DeviceCommand::Multiply(cublas.clone(), algorithm, *gemm);
        match cublas.took(algorithm, gemm) {
            Some(false) => Ok(false),
            Some(true) => self.run(command).map(|()| true),
            // Only the call itself tells. No earlier recording had this product, so this one would run eagerly anyway.
            None => {
                self.send_lists()?;
                self.recording.get_mut().catch_up(&self.stream)?;
                let is_taken = cublas.multiply_and_remember(algorithm, gemm, &self.stream)?;
                if is_taken {
                    self.recording.get_mut().push_issued(command);
                }
                Ok(is_taken)
            }
        }
    }

    /// Waits for everything queued.
    pub fn drain(&mut self) -> Result<()> {
        self.flush().and(self.free_staging())
    }

    fn free_staging(&mut self) -> Result<()> {
        self.stream.synchronize().map(|()| self.staged = 0)
    }

    /// Puts a list on the device, where it stays until the next step begins.
    pub fn keep<T: Pod>(&mut self, values: &[T]) -> Result<DeviceAddress> {
        let bytes = bytemuck::cast_slice(values);
        let address = self.lists.place(&self.context, bytes.len())?;
        if !self.is_recording {
            return self.send(bytes, address).map(|()| address);
        }
        let offset = self.unsent.1.len().next_multiple_of(LIST_ALIGNMENT);
        if offset > 0 && self.unsent.0 + offset == address {
            self.unsent.1.resize(offset, 0);
        } else {
            self.send_lists()?;
            self.unsent.0 = address;
        }
        self.unsent.1.extend_from_slice(bytes);
        Ok(address)
    }

    fn send_lists(&mut self) -> Result<()> {
        let mut bytes = std::mem::take(&mut self.unsent.1);
        let sent = self.send(&bytes, self.unsent.0);
        bytes.clear();
        self.unsent.1 = bytes;
        sent
    }

    /// Queues a copy to the device. It waits only if this step has filled its staging buffer.
    pub fn upload<T: Pod>(&mut self, values: &[T], to: DeviceAddress) -> Result<()> {
        if !self.is_recording || values.is_empty() {
            return self.send(bytemuck::cast_slice(values), to);
        }
        // A graph would freeze the address in the staging buffer, which changes with the frame.
        let kept = self.keep(values)?;
        self.copy(kept, to, size_of_val(values))
    }

    fn send(&mut self, bytes: &[u8], mut to: DeviceAddress) -> Result<()> {
        let frame = self.frame();
        let capacity = self.staging[frame].bytes();
        for piece in bytes.chunks(capacity) {
            if self.staged + piece.len() > capacity {
                self.free_staging()?;
            }
            self.staging[frame].upload(self.staged, piece, to, &self.stream)?;
            self.staged += piece.len().next_multiple_of(LIST_ALIGNMENT);
            to = to + piece.len();
        }
        Ok(())
    }

    /// Copies from the device, and waits for that.
    pub fn download(&mut self, mut from: DeviceAddress, bytes: &mut [u8]) -> Result<()> {
        self.flush()?;
        let frame = self.frame();
        for piece in bytes.chunks_mut(self.staging[frame].bytes()) {
            // The stream has read what was staged by the time this copy overwrites it.
            self.staging[frame].download(from, 0..piece.len(), &self.stream)?;
            self.free_staging()?;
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

    pub fn address(&self) -> DeviceAddress {
        self.0.address()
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
        Ok(self.address())
    }

    /// Uploads lists for the current operation, one after another, in place of what was here.
    pub fn stage<const N: usize>(&mut self, queue: &mut ComputeQueue, lists: [&[u8]; N]) -> Result<[DeviceAddress; N]> {
        let mut addresses = [DeviceAddress::default(); N];
        // A recorded step's lists all go up before its first launch, so each needs a place of its own.
        if queue.is_recording() {
            for (list, address) in lists.into_iter().zip(&mut addresses) {
                *address = queue.keep(list)?;
            }
            return Ok(addresses);
        }
        let padded = |list: &[u8]| list.len().next_multiple_of(LIST_ALIGNMENT);
        let mut next = self.reserve(queue, lists.map(padded).iter().sum())?;
        for (list, address) in lists.into_iter().zip(&mut addresses) {
            queue.upload(list, next)?;
            (*address, next) = (next, next + padded(list));
        }
        Ok(addresses)
    }
}
