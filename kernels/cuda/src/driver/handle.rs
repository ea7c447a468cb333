//! Defines the raw values that calls to the driver take and give: statuses, handles and device addresses.

use baton_kernels::{Error, Result};
use bytemuck::{Pod, Zeroable};
use cudarc::driver::{DriverError, sys};

/// Turns the driver's refusal into an error that says what could not be done.
pub(super) trait DriverResult<T> {
    fn or_cannot(self, what: impl std::fmt::Display) -> Result<T>;
}

impl<T> DriverResult<T> for Result<T, DriverError> {
    fn or_cannot(self, what: impl std::fmt::Display) -> Result<T> {
        self.map_err(|error| {
            if error.0 == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY {
                return Error::OutOfMemory(format!("CUDA cannot {what}"));
            }
            let reason = error.error_string().map_or("unknown error".into(), |text| text.to_string_lossy());
            Error::Device(format!("CUDA cannot {what}: {reason} (error {})", error.0 as u32))
        })
    }
}

impl DriverResult<()> for sys::CUresult {
    fn or_cannot(self, what: impl std::fmt::Display) -> Result<()> {
        self.result().or_cannot(what)
    }
}

/// A driver object's address.
pub(super) struct DriverHandle<T>(pub *mut T);

impl<T> Clone for DriverHandle<T> {
    fn clone(&self) -> Self {
        Self(self.0)
    }
}

// SAFETY: the driver is thread-safe, and its objects belong to a context rather than to a thread.
unsafe impl<T> Send for DriverHandle<T> {}
// SAFETY: the driver is thread-safe.
unsafe impl<T> Sync for DriverHandle<T> {}

/// An address as kernels see it. The default is null.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct DeviceAddress(pub u64);

impl std::ops::Add<usize> for DeviceAddress {
    type Output = Self;

    fn add(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}
