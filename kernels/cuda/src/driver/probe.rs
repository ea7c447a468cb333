//! Finds out whether CUDA can work here. cudarc panics on a missing library, so this comes before any other call.

use baton_kernels::{Error, Result};
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
};
use cudarc::driver::{result, sys};

use super::{Doing, nccl, nvrtc};

/// The first with bfloat16 tensor cores.
const OLDEST_CAPABILITY: u32 = 80;
const OLDEST_CUDA: u32 = 12;

#[derive(Clone, Debug)]
pub struct Gpu {
    pub name: String,
    /// Major times 10, plus minor: 89 for `sm_89`.
    pub capability: u32,
    pub memory_bytes: usize,
    pub(super) device: sys::CUdevice,
}

impl Gpu {
    /// Why the kernels cannot run on this GPU, if so.
    pub fn check(&self) -> Result<()> {
        if self.capability >= OLDEST_CAPABILITY {
            return Ok(());
        }
        let (name, major, minor) = (&self.name, self.capability / 10, self.capability % 10);
        Err(Error::Unsupported(format!("{name} has compute capability {major}.{minor}; 8.0 or later is needed")))
    }
}

/// A usable CUDA installation. Versions are (major, minor).
#[derive(Clone, Debug)]
pub struct Probe {
    pub driver: (u32, u32),
    pub nvrtc: (u32, u32),
    /// At least one, in the driver's order.
    pub gpus: Vec<Gpu>,
}

impl Probe {
    /// Why tensor parallelism cannot use NCCL, if so.
    pub fn check_nccl(&self) -> Result<()> {
        nccl::library().map(drop)
    }
}

/// Lists the GPUs without opening them, or says in one line what is missing.
pub fn probe() -> Result<Probe> {
    // SAFETY: loading NVIDIA's library runs only its own initializers, and the symbol is not called.
    let present = unsafe { sys::is_culib_present() && sys::culib().get::<*const ()>(b"cuDriverGetVersion").is_ok() };
    if !present {
        return Err(Error::Unsupported("no NVIDIA driver is installed (libcuda.so.1 was not found)".into()));
    }
    let mut version = 0;
    // SAFETY: the call writes one integer, and is allowed before `cuInit`.
    unsafe { sys::cuDriverGetVersion(&mut version) }.doing("tell its version")?;
    let driver = (version as u32 / 1000, version as u32 % 1000 / 10);
    recent_enough("the NVIDIA driver", driver)?;

    result::init().doing("start")?;
    let gpus = (0..result::device::get_count().doing("count GPUs")?).map(describe).collect::<Result<Vec<_>>>()?;
    if gpus.is_empty() {
        return Err(Error::Unsupported("the NVIDIA driver sees no GPU".into()));
    }
    Ok(Probe { driver, nvrtc: nvrtc::version()?, gpus })
}

pub(super) fn recent_enough(part: &str, (major, minor): (u32, u32)) -> Result<()> {
    if major >= OLDEST_CUDA {
        return Ok(());
    }
    Err(Error::Unsupported(format!("{part} is for CUDA {major}.{minor}; {OLDEST_CUDA}.0 or later is needed")))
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
    query().doing(format_args!("describe GPU {ordinal}"))
}
