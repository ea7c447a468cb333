//! Loads compiled kernels and launches them.

use std::ffi::{CString, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;

use baton_kernels::Result;
use bytemuck::Pod;
use cudarc::driver::sys;

use super::{CudaContext, CudaStream, DriverHandle, DriverResult, profile};

pub(crate) const WARP: usize = 32;
const BLOCK: usize = 256;

pub(crate) struct CudaModule {
    context: Arc<CudaContext>,
    handle: DriverHandle<sys::CUmod_st>,
}

impl CudaModule {
    /// `cubin` must be NVRTC's whole output.
    pub fn load(context: &Arc<CudaContext>, cubin: &[u8]) -> Result<Arc<Self>> {
        context.bind()?;
        let mut handle = null_mut();
        // SAFETY: a cubin states its own size, and the driver copies it.
        unsafe { sys::cuModuleLoadData(&mut handle, cubin.as_ptr().cast()) }.or_cannot("load the kernels")?;
        Ok(Arc::new(Self { context: context.clone(), handle: DriverHandle(handle) }))
    }

    pub fn function(self: &Arc<Self>, name: &'static str) -> Result<CudaFunction> {
        self.context.bind()?;
        let (mut handle, terminated) = (null_mut(), CString::new(name).expect("kernel names hold no NUL"));
        // SAFETY: the module is alive, and the call writes one handle.
        unsafe { sys::cuModuleGetFunction(&mut handle, self.handle.0, terminated.as_ptr()) }
            .or_cannot(format_args!("find the kernel {name}"))?;
        Ok(CudaFunction { name, handle: DriverHandle(handle), module: self.clone() })
    }
}

impl Drop for CudaModule {
    fn drop(&mut self) {
        // SAFETY: the module is unloaded once, after its last function is gone.
        self.context.release(|| unsafe { sys::cuModuleUnload(self.handle.0) });
    }
}

#[derive(Clone)]
pub(crate) struct CudaFunction {
    pub name: &'static str,
    handle: DriverHandle<sys::CUfunc_st>,
    module: Arc<CudaModule>,
}

impl CudaFunction {
    /// Tells the loaded kernels apart.
    pub fn id(&self) -> usize {
        self.handle.0.addr()
    }

    /// Queues the kernel on a stream. It does nothing for an empty grid.
    pub fn launch(&self, stream: &CudaStream, shape: LaunchShape, parameters: &KernelParameters) -> Result<()> {
        let [x, y, z] = shape.grid.map(|blocks| u32::try_from(blocks).unwrap_or(u32::MAX));
        if x == 0 || y == 0 || z == 0 {
            return Ok(());
        }
        let key = |key: u32| without_provenance_mut::<c_void>(key as usize);
        let mut extra = [
            key(sys::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT),
            parameters.words.as_ptr().cast_mut().cast(),
            key(sys::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT),
            (&raw const parameters.bytes).cast_mut().cast(),
            key(sys::CU_LAUNCH_PARAM_END_AS_INT),
        ];
        let (threads, shared, raw_stream) = (shape.threads as u32, shape.shared_bytes as u32, stream.bind()?);
        let (kernel, extra) = (self.handle.0, extra.as_mut_ptr());
        profile::launch(stream, self.name, || {
            // SAFETY: the parameters are only read, before the call returns, and no kernel is given host memory.
            unsafe { sys::cuLaunchKernel(kernel, x, y, z, threads, 1, 1, shared, raw_stream, null_mut(), extra) }
                .or_cannot(format_args!("launch {}", self.name))
        })
    }

    /// Raises the kernel's limit on shared memory, which is otherwise 48 KiB.
    pub fn allow_shared_bytes(&self, bytes: usize) -> Result<()> {
        self.module.context.bind()?;
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is alive.
        unsafe { sys::cuFuncSetAttribute(self.handle.0, attribute, bytes as i32) }
            .or_cannot(format_args!("give {} its shared memory", self.name))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct LaunchShape {
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

impl LaunchShape {
    /// Makes blocks whose threads loop over `items`.
    pub fn looping(grid: [usize; 2], items: usize) -> Self {
        Self::fixed(grid, items.next_multiple_of(WARP).clamp(WARP, BLOCK))
    }

    /// Makes a thread for each item.
    pub fn threads(items: usize) -> Self {
        Self::looping([items.div_ceil(BLOCK), 1], items)
    }

    /// Makes a thread for each eight columns of each row.
    pub fn octets(rows: usize, columns: usize) -> Self {
        Self::looping([rows, columns.div_ceil(8 * BLOCK)], columns.div_ceil(8))
    }

    pub fn fixed([x, y]: [usize; 2], threads: usize) -> Self {
        Self { grid: [x, y, 1], threads, shared_bytes: 0 }
    }
}

/// A kernel's parameters, each at the next multiple of its alignment.
pub(crate) struct KernelParameters {
    words: [u64; 48],
    bytes: usize,
}

impl Default for KernelParameters {
    fn default() -> Self {
        Self { words: [0; 48], bytes: 0 }
    }
}

impl KernelParameters {
    pub fn words(&self) -> &[u64] {
        &self.words[..self.bytes.div_ceil(size_of::<u64>())]
    }

    pub fn with<T: Pod>(mut self, value: T) -> Self {
        let start = self.bytes.next_multiple_of(align_of::<T>());
        self.bytes = start + size_of::<T>();
        bytemuck::cast_slice_mut(&mut self.words)[start..self.bytes].copy_from_slice(bytemuck::bytes_of(&value));
        self
    }
}
