//! Streams, events and kernel launches.

use std::ffi::{CString, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;

use baton_kernels::Result;
use bytemuck::Pod;
use cudarc::driver::sys::{self, CUevent_flags, CUstream_flags};

use super::{Address, Context, Doing, Handle};

pub(crate) struct Stream {
    context: Arc<Context>,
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

    pub fn zero(&self, address: Address, bytes: usize) -> Result<()> {
        // SAFETY: only device memory is touched.
        unsafe { sys::cuMemsetD8Async(address.0, 0, bytes, self.bind()?) }.doing("clear memory")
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
        // SAFETY: the parameters are copied before the call returns. The only host memory that a kernel is given is
        // the arena, at pages that its step holds.
        unsafe {
            sys::cuLaunchKernel(
                function.handle.0,
                x,
                y,
                z,
                threads,
                1,
                1,
                shared,
                stream,
                null_mut(),
                extra.as_mut_ptr(),
            )
        }
        .doing(format_args!("launch {}", function.name))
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
        context.bind()?;
        let mut handle = null_mut();
        // SAFETY: the call writes one handle.
        unsafe { sys::cuEventCreate(&mut handle, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32) }
            .doing("create an event")?;
        Ok(Self { context: context.clone(), handle: Handle(handle) })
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
        Ok(Function { name, handle: Handle(handle), _module: self.clone() })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is unloaded once, after its last function is gone.
        self.context.release(|| unsafe { sys::cuModuleUnload(self.handle.0) });
    }
}

pub(crate) struct Function {
    name: &'static str,
    handle: Handle<sys::CUfunc_st>,
    _module: Arc<Module>,
}

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

/// A kernel's parameters, each at the next multiple of its alignment.
#[derive(Default)]
pub(crate) struct Parameters {
    words: [u64; 32],
    bytes: usize,
}

impl Parameters {
    pub fn with<T: Pod>(mut self, value: T) -> Self {
        let start = self.bytes.next_multiple_of(align_of::<T>());
        self.bytes = start + size_of::<T>();
        bytemuck::cast_slice_mut(&mut self.words)[start..self.bytes].copy_from_slice(bytemuck::bytes_of(&value));
        self
    }
}
