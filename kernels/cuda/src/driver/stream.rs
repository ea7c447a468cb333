//! Wraps the GPU's streams, and the events that mark points in them.

use std::ptr::null_mut;
use std::sync::Arc;

use baton_kernels::Result;
use cudarc::driver::sys::{self, CUevent_flags, CUstream_flags};

use super::{CudaContext, DeviceAddress, DriverHandle, DriverResult};

pub(crate) struct CudaStream {
    pub(super) context: Arc<CudaContext>,
    handle: DriverHandle<sys::CUstream_st>,
}

impl CudaStream {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        context.bind()?;
        let mut handle = null_mut();
        // SAFETY: the call writes one handle.
        unsafe { sys::cuStreamCreate(&mut handle, CUstream_flags::CU_STREAM_NON_BLOCKING as u32) }
            .or_cannot("create a stream")?;
        Ok(Self { context: context.clone(), handle: DriverHandle(handle) })
    }

    pub(super) fn bind(&self) -> Result<sys::CUstream> {
        self.context.bind().map(|()| self.handle.0)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { sys::cuStreamSynchronize(self.bind()?) }.or_cannot("finish its work")
    }

    pub fn record(&self, event: &CudaEvent) -> Result<()> {
        // SAFETY: both are alive, in one context.
        unsafe { sys::cuEventRecord(event.handle.0, self.bind()?) }.or_cannot("record an event")
    }

    pub fn fill(&self, address: DeviceAddress, bytes: usize, byte: u8) -> Result<()> {
        // SAFETY: only device memory is touched.
        unsafe { sys::cuMemsetD8Async(address.0, byte, bytes, self.bind()?) }.or_cannot("clear memory")
    }

    pub fn copy(&self, from: DeviceAddress, to: DeviceAddress, bytes: usize) -> Result<()> {
        // SAFETY: only device memory is touched.
        unsafe { sys::cuMemcpyDtoDAsync_v2(to.0, from.0, bytes, self.bind()?) }.or_cannot("copy within the GPU")
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        // SAFETY: the stream is destroyed once.
        self.context.release(|| unsafe { sys::cuStreamDestroy_v2(self.handle.0) });
    }
}

pub(crate) struct CudaEvent {
    context: Arc<CudaContext>,
    handle: DriverHandle<sys::CUevent_st>,
}

impl CudaEvent {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        Self::with_flags(context, CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    pub(super) fn timed(context: &Arc<CudaContext>) -> Result<Self> {
        Self::with_flags(context, CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn with_flags(context: &Arc<CudaContext>, flags: CUevent_flags) -> Result<Self> {
        context.bind()?;
        let mut handle = null_mut();
        // SAFETY: the call writes one handle.
        unsafe { sys::cuEventCreate(&mut handle, flags as u32) }.or_cannot("create an event")?;
        Ok(Self { context: context.clone(), handle: DriverHandle(handle) })
    }

    /// Waits for this event. Both are [timed](Self::timed), and have been recorded.
    pub(super) fn seconds_since(&self, start: &Self) -> Result<f64> {
        self.synchronize()?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and the call writes one float.
        unsafe { sys::cuEventElapsedTime(&mut milliseconds, start.handle.0, self.handle.0) }
            .or_cannot("time a kernel")?;
        Ok(f64::from(milliseconds) / 1e3)
    }

    pub fn synchronize(&self) -> Result<()> {
        self.context.bind()?;
        // SAFETY: the event is alive.
        unsafe { sys::cuEventSynchronize(self.handle.0) }.or_cannot("finish its work")
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // SAFETY: the event is destroyed once.
        self.context.release(|| unsafe { sys::cuEventDestroy_v2(self.handle.0) });
    }
}
