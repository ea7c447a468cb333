//! Finds the driver and its GPUs. cudarc panics on a missing library, so this comes before any other call.

use std::path::Path;

use baton_kernels::{Error, Result};
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
};
use cudarc::driver::{result, sys};

use super::DriverResult;

/// This is the first compute capability with bfloat16 tensor cores.
const OLDEST_CAPABILITY: u32 = 80;
const OLDEST_CUDA: u32 = 12;

#[derive(Clone, Debug)]
pub struct Gpu {
    pub name: String,
    /// This is the major version times 10 plus the minor, such as 89 for `sm_89`.
    pub capability: u32,
    pub memory_bytes: usize,
    pub(super) device: sys::CUdevice,
}

impl Gpu {
    /// Fails with the reason if the kernels cannot run on this GPU.
    pub fn check(&self) -> Result<()> {
        if self.capability >= OLDEST_CAPABILITY {
            return Ok(());
        }
        let (name, major, minor) = (&self.name, self.capability / 10, self.capability % 10);
        Err(Error::Unsupported(format!(
            "{name} has compute capability {major}.{minor}; choose a GPU of 8.0 or later with CUDA_VISIBLE_DEVICES"
        )))
    }
}

/// NVIDIA's driver, which may lack the libraries to go with it.
#[derive(Clone, Debug)]
pub struct CudaDriver {
    /// The newest CUDA that it supports, as (major, minor).
    pub version: (u32, u32),
    /// There is at least one GPU, and they are in the driver's order.
    pub gpus: Vec<Gpu>,
}

/// Tells whether there is any sign of NVIDIA's driver, usable or not.
pub fn has_driver() -> bool {
    has_library() || Path::new("/dev/nvidiactl").exists()
}

fn has_library() -> bool {
    // SAFETY: loading NVIDIA's library runs only its own initializers, and the symbol is not called.
    unsafe { sys::is_culib_present() && sys::culib().get::<*const ()>(b"cuDriverGetVersion").is_ok() }
}

pub(super) fn driver_version() -> Result<(u32, u32)> {
    if !has_library() {
        let reason = if has_driver() {
            "the NVIDIA driver's libcuda.so.1 was not found; install it, or give the container NVIDIA's runtime \
                 with the capability `compute`"
        } else {
            "no NVIDIA driver is installed (libcuda.so.1 was not found)"
        };
        return Err(Error::Unsupported(reason.into()));
    }
    let mut version = 0;
    // SAFETY: the call writes one integer, and is allowed before `cuInit`.
    unsafe { sys::cuDriverGetVersion(&mut version) }.or_cannot("tell its version")?;
    match (version as u32 / 1000, version as u32 % 1000 / 10) {
        (major, minor) if major < OLDEST_CUDA => Err(Error::Unsupported(format!(
            "the NVIDIA driver is for CUDA {major}.{minor}; install driver 525 or later, for CUDA {OLDEST_CUDA}"
        ))),
        version => Ok(version),
    }
}

/// Starts the driver and lists its GPUs.
pub fn find_driver() -> Result<CudaDriver> {
    let version = driver_version()?;
    let unseen = |cause: String| {
        Error::Unsupported(format!("{cause}; check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` lists the GPU"))
    };
    result::init().or_cannot("start").map_err(|error| unseen(error.to_string()))?;
    let gpus = (0..result::device::get_count().or_cannot("count GPUs")?).map(describe).collect::<Result<Vec<_>>>()?;
    if gpus.is_empty() {
        return Err(unseen("the NVIDIA driver sees no GPU".into()));
    }
    Ok(CudaDriver { version, gpus })
}

fn describe(ordinal: i32) -> Result<Gpu> {
    let query = || {
        let device = result::device::get(ordinal)?;
        // SAFETY: the device came from `cuDeviceGet`.
        let (major, minor, memory_bytes) = unsafe {
            use result::device::{get_attribute, total_mem};
            (get_attribute(device, MAJOR)?, get_attribute(device, MINOR)?, total_mem(device)?)
        };
        Ok(Gpu {
            name: result::device::get_name(device)?,
            capability: (major * 10 + minor) as u32,
            memory_bytes,
            device,
        })
    };
    query().or_cannot(format_args!("describe GPU {ordinal}"))
}
