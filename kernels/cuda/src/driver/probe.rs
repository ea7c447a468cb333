//! Finds out whether CUDA can work on this host: the driver, NVRTC and NCCL together.

use baton_kernels::Result;

use super::{CudaDriver, Gpu, find_driver, nccl, nvrtc};

/// A usable CUDA installation. Versions are (major, minor).
#[derive(Clone, Debug)]
pub struct CudaInstallation {
    pub driver: (u32, u32),
    pub nvrtc: (u32, u32),
    /// There is at least one GPU, and they are in the driver's order.
    pub gpus: Vec<Gpu>,
}

impl CudaInstallation {
    /// Fails with the reason if tensor parallelism cannot use NCCL.
    pub fn check_nccl(&self) -> Result<()> {
        nccl::library().map(drop)
    }
}

/// Lists the GPUs without opening them, or says in one line what is missing and what to do.
pub fn probe() -> Result<CudaInstallation> {
    let CudaDriver { version, gpus } = find_driver()?;
    Ok(CudaInstallation { driver: version, nvrtc: nvrtc::version()?, gpus })
}

/// Fails with the reason if NVRTC cannot compile for this GPU.
pub fn check_compiler(gpu: &Gpu) -> Result<()> {
    let mut options = vec![format!("--gpu-architecture=sm_{}", gpu.capability)];
    // An answer from NVRTC's cache would not show that the compiler works.
    if nvrtc::can_skip_cache() {
        options.push("--no-cache".into());
    }
    nvrtc::compile(&[("trial.cu", "__global__ void trial() {}")], &options).map(drop)
}
