//! Streams of work on the GPU, and the events that order them.

use std::ptr::null_mut;
use std::sync::Arc;

use baton_kernels::Result;
use cudarc::driver::sys::{self, CUevent_flags, CUstream_flags};

use super::{Address, Context, Doing, Handle};

pub(crate) struct Stream {
    pub(super) context: Arc<Context>,
    handle: Handle<sys::CUstream_st>,
}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        context.bind()?;
        let mut handle = null_mut();
        // SAFETY: the call writes one handle.
        unsafe { sys::cuStreamCreate(&mut handle, CUstream_flags::CU_STREAM_NON_BLOCKING as u32) }
            .doing("create a stream")?;
        Ok(Self { context: context.clone(), handle: Handle(handle) })
    }

    pub(super) fn bind(&self) -> Result<sys::CUstream> {
        self.context.bind().map(|()| self.handle.0)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { sys::cuStreamSynchronize(self.bind()?) }.doing("finish its work")
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive, in one context.
        unsafe { sys::cuEventRecord(event.handle.0, self.bind()?) }.doing("record an event")
    }

    /// Holds later work back until `other` has done all that it now has. The event may be reused at once.
    pub fn follow(&self, other: &Self, event: &Event) -> Result<()> {
        other.record(event)?;
        // SAFETY: both are alive.
        unsafe { sys::cuStreamWaitEvent(self.bind()?, event.handle.0, 0) }.doing("order two streams")
    }

    pub fn fill(&self, address: Address, bytes: usize, byte: u8) -> Result<()> {
        // SAFETY: only device memory is touched.
        unsafe { sys::cuMemsetD8Async(address.0, byte, bytes, self.bind()?) }.doing("clear memory")
    }

    pub fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: only device memory is touched.
        unsafe { sys::cuMemcpyDtoDAsync_v2(to.0, from.0, bytes, self.bind()?) }.doing("copy within the GPU")
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is destroyed once.
        self.context.release(|| unsafe { sys::cuStreamDestroy_v2(self.handle.0) });
    }
}

pub(crate) struct Event {
    context: Arc<Context>,
    handle: Handle<sys::CUevent_st>,
}

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Self::with_flags(context, CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    pub(super) fn timed(context: &Arc<Context>) -> Result<Self> {
        Self::with_flags(context, CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn with_flags(context: &Arc<Context>, flags: CUevent_flags) -> Result<Self> {
        context.bind()?;
        let mut handle = null_mut();
        // SAFETY: the call writes one handle.
        unsafe { sys::cuEventCreate(&mut handle, flags as u32) }.doing("create an event")?;
        Ok(Self { context: context.clone(), handle: Handle(handle) })
    }

    /// Waits for this event. Both are [timed](Self::timed), and have been recorded.
    pub(super) fn seconds_since(&self, start: &Self) -> Result<f64> {
        self.synchronize()?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and the call writes one float.
        unsafe { sys::cuEventElapsedTime(&mut milliseconds, start.handle.0, self.handle.0) }.doing("time a kernel")?;
        Ok(f64::from(milliseconds) / 1e3)
    }

    pub fn synchronize(&self) -> Result<()> {
        self.context.bind()?;
        // SAFETY: the event is alive.
        unsafe { sys::cuEventSynchronize(self.handle.0) }.doing("finish a step")
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is destroyed once.
        self.context.release(|| unsafe { sys::cuEventDestroy_v2(self.handle.0) });
    }
}
