//! Streams, events and kernel launches.

use std::ffi::{CString, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;

use baton_kernels::Result;
use bytemuck::Pod;
use cudarc::driver::sys::{self, CUevent_flags, CUstream_flags};

use super::{Address, Context, Doing, Handle, profile};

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

    /// Does nothing for an empty grid.
    pub fn launch(&self, function: &Function, shape: Shape, mut parameters: Parameters) -> Result<()> {
        let [x, y, z] = shape.grid.map(|blocks| u32::try_from(blocks).unwrap_or(u32::MAX));
        if x == 0 || y == 0 || z == 0 {
            return Ok(());
        }
        let key = |key: u32| without_provenance_mut::<c_void>(key as usize);
        let mut extra = [
            key(sys::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT),
            parameters.words.as_mut_ptr().cast(),
            key(sys::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT),
            (&raw mut parameters.bytes).cast(),
            key(sys::CU_LAUNCH_PARAM_END_AS_INT),
        ];
        let (threads, shared, stream) = (shape.threads as u32, shape.shared_bytes as u32, self.bind()?);
        let (kernel, extra) = (function.handle.0, extra.as_mut_ptr());
        profile::launch(self, function.name, || {
            // SAFETY: the parameters are copied before the call returns. The only host memory that a kernel is given
            // is the arena, at pages that its step holds.
            unsafe { sys::cuLaunchKernel(kernel, x, y, z, threads, 1, 1, shared, stream, null_mut(), extra) }
                .doing(format_args!("launch {}", function.name))
        })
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

pub(crate) struct Module {
    context: Arc<Context>,
    handle: Handle<sys::CUmod_st>,
}

impl Module {
    /// `cubin` is NVRTC's output, whole.
    pub fn load(context: &Arc<Context>, cubin: &[u8]) -> Result<Arc<Self>> {
        context.bind()?;
        let mut handle = null_mut();
        // SAFETY: a cubin states its own size, and the driver copies it.
        unsafe { sys::cuModuleLoadData(&mut handle, cubin.as_ptr().cast()) }.doing("load the kernels")?;
        Ok(Arc::new(Self { context: context.clone(), handle: Handle(handle) }))
    }

    pub fn function(self: &Arc<Self>, name: &'static str) -> Result<Function> {
        self.context.bind()?;
        let (mut handle, terminated) = (null_mut(), CString::new(name).expect("kernel names hold no NUL"));
        // SAFETY: the module is alive, and the call writes one handle.
        unsafe { sys::cuModuleGetFunction(&mut handle, self.handle.0, terminated.as_ptr()) }
            .doing(format_args!("find the kernel {name}"))?;
        Ok(Function { name, handle: Handle(handle), module: self.clone() })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is unloaded once, after its last function is gone.
        self.context.release(|| unsafe { sys::cuModuleUnload(self.handle.0) });
    }
}

pub(crate) struct Function {
    pub name: &'static str,
    handle: Handle<sys::CUfunc_st>,
    module: Arc<Module>,
}

impl Function {
    /// Without this, a launch may have only 48 KiB.
    pub fn allow_shared_bytes(&self, bytes: usize) -> Result<()> {
        self.module.context.bind()?;
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is alive.
        unsafe { sys::cuFuncSetAttribute(self.handle.0, attribute, bytes as i32) }
            .doing(format_args!("give {} its shared memory", self.name))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

/// A kernel's parameters, each at the next multiple of its alignment.
pub(crate) struct Parameters {
    words: [u64; 48],
    bytes: usize,
}

impl Default for Parameters {
    fn default() -> Self {
        Self { words: [0; 48], bytes: 0 }
    }
}

impl Parameters {
    pub fn with<T: Pod>(mut self, value: T) -> Self {
        let start = self.bytes.next_multiple_of(align_of::<T>());
        self.bytes = start + size_of::<T>();
        bytemuck::cast_slice_mut(&mut self.words)[start..self.bytes].copy_from_slice(bytemuck::bytes_of(&value));
        self
    }
}
