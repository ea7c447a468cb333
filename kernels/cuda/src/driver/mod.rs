//! Owning handles over the CUDA driver. Every call to NVIDIA's libraries is in this folder.
//!
//! Handles make their context current before each call, so they may move between threads.
#![allow(unsafe_code)]

mod cublas;
mod hardware;
pub mod libraries;
mod memory;
mod nccl;
pub(crate) mod nvrtc;
mod pinning;
mod places;
mod probe;
pub(crate) mod profile;
mod stream;

use std::ptr::null_mut;
use std::sync::Arc;

use baton_kernels::{Error, Result};
use cudarc::driver::{DriverError, result, sys};

pub(crate) use cublas::{Algorithm, CublasLt, Gemm};
pub(crate) use hardware::Hardware;
pub(crate) use memory::{Address, DeviceMemory, PinnedArena, PinnedMemory};
pub(crate) use nccl::Communicator;
pub use probe::{Driver, find_driver, has_driver};
pub use probe::{Gpu, Probe, probe};
pub(crate) use stream::{Event, Function, Module, Parameters, Shape, Stream};

/// Names what was being done when the driver refused.
trait Doing<T> {
    fn doing(self, what: impl std::fmt::Display) -> Result<T>;
}

impl<T> Doing<T> for Result<T, DriverError> {
    fn doing(self, what: impl std::fmt::Display) -> Result<T> {
        self.map_err(|error| {
            if error.0 == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY {
                return Error::OutOfMemory(format!("CUDA cannot {what}"));
            }
            let reason = error.error_string().map_or("unknown error".into(), |text| text.to_string_lossy());
            Error::Device(format!("CUDA cannot {what}: {reason} (error {})", error.0 as u32))
        })
    }
}

impl Doing<()> for sys::CUresult {
    fn doing(self, what: impl std::fmt::Display) -> Result<()> {
        self.result().doing(what)
    }
}

/// A driver object's address.
struct Handle<T>(*mut T);

// SAFETY: the driver is thread-safe, and its objects belong to a context rather than to a thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

/// A device's primary context.
pub(crate) struct Context {
    device: sys::CUdevice,
    handle: Handle<sys::CUctx_st>,
}

impl Context {
    /// A [`Gpu`] exists only once the driver is loaded and initialized.
    pub fn open(gpu: &Gpu) -> Result<Arc<Self>> {
        let mut handle = null_mut();
        // SAFETY: the device came from `cuDeviceGet`, and the call writes one handle.
        unsafe { sys::cuDevicePrimaryCtxRetain(&mut handle, gpu.device) }.doing(format_args!("open {}", gpu.name))?;
        Ok(Arc::new(Self { device: gpu.device, handle: Handle(handle) }))
    }

    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained until `self` is dropped.
        unsafe { sys::cuCtxSetCurrent(self.handle.0) }.doing("select the GPU")
    }

    /// For destructors. Their errors repeat one that has been reported, since a failed context stays failed.
    fn release(&self, call: impl FnOnce() -> sys::CUresult) {
        if self.bind().is_ok() {
            call();
        }
    }

    pub fn free_bytes(&self) -> Result<usize> {
        self.bind()?;
        Ok(result::mem_get_info().doing("measure free memory")?.0)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this balances the retain in `open`, and every other handle holds the context alive.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}
