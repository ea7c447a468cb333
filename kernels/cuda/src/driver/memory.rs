//! Allocates device memory, and host memory that the device can reach.

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;

use baton_kernels::Result;
use cudarc::driver::sys;

use super::{CudaContext, CudaStream, DeviceAddress, DriverHandle, DriverResult};

fn mebibytes(bytes: usize) -> usize {
    bytes.div_ceil(1 << 20)
}

/// An allocation on the GPU. Its owner drops it only when no queued work uses it.
pub(crate) struct DeviceAllocation {
    context: Arc<CudaContext>,
    address: DeviceAddress,
    bytes: usize,
}

impl DeviceAllocation {
    pub fn new(context: &Arc<CudaContext>, bytes: usize, purpose: &str) -> Result<Self> {
        context.bind()?;
        let mut address = DeviceAddress::default();
        // SAFETY: the call writes one address. It refuses a size of 0.
        let status = unsafe { sys::cuMemAlloc_v2(&mut address.0, bytes.max(1)) };
        if status != sys::CUresult::CUDA_SUCCESS {
            let (wanted, free) = (mebibytes(bytes), context.free_bytes()? >> 20);
            status.or_cannot(format_args!("allocate {wanted} MiB for {purpose}, with {free} MiB free on the GPU"))?;
        }
        Ok(Self { context: context.clone(), address, bytes })
    }

    pub fn address(&self) -> DeviceAddress {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for DeviceAllocation {
    fn drop(&mut self) {
        // SAFETY: the address came from `cuMemAlloc` and is freed once.
        self.context.release(|| unsafe { sys::cuMemFree_v2(self.address.0) });
    }
}

/// Page-locked host memory for staging. Its owner leaves a range alone while a queued copy uses it.
pub(crate) struct PinnedMemory {
    context: Arc<CudaContext>,
    start: DriverHandle<u8>,
    bytes: usize,
}

impl PinnedMemory {
    pub fn new(context: &Arc<CudaContext>, bytes: usize) -> Result<Self> {
        context.bind()?;
        let mut start = null_mut();
        // SAFETY: the call writes one address, from which `bytes` may then be written.
        unsafe {
            sys::cuMemHostAlloc(&mut start, bytes, 0).or_cannot(format_args!("pin {} MiB", mebibytes(bytes)))?;
            start.cast::<u8>().write_bytes(0, bytes);
        }
        Ok(Self { context: context.clone(), start: DriverHandle(start.cast()), bytes })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn at(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.bytes, "{range:?} of {} pinned bytes", self.bytes);
        self.start.0.wrapping_add(range.start)
    }

    pub fn get(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: the range is checked and initialized, and no queued copy uses it.
        unsafe { std::slice::from_raw_parts(self.at(&range), range.len()) }
    }

    /// Stages `bytes` at `offset`, and queues their copy to the device.
    pub fn upload(&mut self, offset: usize, bytes: &[u8], to: DeviceAddress, stream: &CudaStream) -> Result<()> {
        let staged = self.at(&(offset..offset + bytes.len()));
        // SAFETY: the range is checked, and no queued copy uses it.
        unsafe {
            staged.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            sys::cuMemcpyHtoDAsync_v2(to.0, staged.cast(), bytes.len(), stream.bind()?).or_cannot("copy to the GPU")
        }
    }

    pub fn download(&mut self, from: DeviceAddress, to: Range<usize>, stream: &CudaStream) -> Result<()> {
        // SAFETY: the range is checked, and is read only after the stream has been waited for.
        unsafe { sys::cuMemcpyDtoHAsync_v2(self.at(&to).cast(), from.0, to.len(), stream.bind()?) }
            .or_cannot("copy from the GPU")
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: the address came from `cuMemHostAlloc` and is freed once.
        self.context.release(|| unsafe { sys::cuMemFreeHost(self.start.0.cast()) });
    }
}
