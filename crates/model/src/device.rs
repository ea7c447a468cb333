//! The choice of a back end.

use baton_kernels::Backend;
use baton_kernels::cpu::CpuBackend;

use crate::{Device, EngineOptions, Error, Result};

pub fn open(options: &EngineOptions) -> Result<Box<dyn Backend>> {
    match options.device {
        Device::Auto | Device::Cpu => Ok(Box::new(CpuBackend::new(options.threads, options.isa)?)),
        Device::Cuda => Err(Error::Unsupported("this build has no CUDA back end".into())),
    }
}
