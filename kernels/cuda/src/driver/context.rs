//! Opens the context through which a process uses one GPU.

use std::ptr::null_mut;
use std::sync::Arc;

use baton_kernels::Result;
use cudarc::driver::{result, sys};

use super::{DriverHandle, DriverResult, Gpu};

/// A device's primary context.
pub(crate) struct CudaContext {
    pub(super) device: sys::CUdevice,
    handle: DriverHandle<sys::CUctx_st>,
}

impl CudaContext {
    /// A [`Gpu`] exists only once the driver is loaded and initialized.
    pub fn open(gpu: &Gpu) -> Result<Arc<Self>> {
        let mut handle = null_mut();
        // SAFETY: the device came from `cuDeviceGet`, and the call writes one handle.
        unsafe { sys::cuDevicePrimaryCtxRetain(&mut handle, gpu.device) }
            .or_cannot(format_args!("open {}", gpu.name))?;
        Ok(Arc::new(Self { device: gpu.device, handle: DriverHandle(handle) }))
    }

    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained until `self` is dropped.
        unsafe { sys::cuCtxSetCurrent(self.handle.0) }.or_cannot("select the GPU")
    }

    /// Makes a destructor's call. Its error is ignored: a failed context stays failed, so that has been reported
    /// already.
    pub(super) fn release(&self, call: impl FnOnce() -> sys::CUresult) {
        if self.bind().is_ok() {
            call();
        }
    }

    /// Orders what NICs have written to this GPU before all later work.
    pub fn flush_rdma_writes(&self) -> Result<()> {
        let target = sys::CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
        let scope = sys::CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER;
        self.bind()?;
        // SAFETY: the call takes no pointer.
        unsafe { sys::cuFlushGPUDirectRDMAWrites(target, scope) }.or_cannot("flush the NIC's writes")
    }

    pub fn free_bytes(&self) -> Result<usize> {
        self.bind()?;
        Ok(result::mem_get_info().or_cannot("measure free memory")?.0)
    }
}

impl Drop for CudaContext {
    fn drop(&mut self) {
        // SAFETY: this balances the retain in `open`, and every other handle holds the context alive.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}
