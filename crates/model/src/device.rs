//! The choice of a back end.

use baton_cuda::CudaBackend;
use baton_kernels::Backend;
use baton_kernels::cpu::CpuBackend;

use crate::{Device, EngineOptions, Error, Result};

pub fn open(options: &EngineOptions) -> Result<Box<dyn Backend>> {
    match (options.device, options.isa) {
        (Device::Cpu, _) | (Device::Auto, Some(_)) => open_cpu(options),
        (Device::Cuda, Some(isa)) => Err(Error::Unsupported(format!("--isa {isa} is for the CPU, not --device cuda"))),
        (Device::Cuda, None) => {
            open_gpu(options).map_err(|reason| Error::Unsupported(format!("cannot use --device cuda: {reason}")))
        }
        (Device::Auto, None) => open_gpu(options).or_else(|reason| {
            tracing::info!("using the CPU, because {reason}");
            open_cpu(options)
        }),
    }
}

fn open_cpu(options: &EngineOptions) -> Result<Box<dyn Backend>> {
    Ok(Box::new(CpuBackend::new(options.threads, options.isa)?))
}

fn open_gpu(options: &EngineOptions) -> baton_kernels::Result<Box<dyn Backend>> {
    let (gpu, sharers) = seat(options.colocated_index, options.colocated, baton_cuda::probe()?.gpus.len());
    Ok(Box::new(CudaBackend::new(&baton_cuda::Options {
        gpu,
        memory_share: 1.0 / sharers as f64,
        ..Default::default()
    })?))
}

/// Deals a machine's GPUs out to its engines in turn. Returns this engine's, and how many engines share it.
fn seat(index: usize, engines: usize, gpus: usize) -> (usize, usize) {
    (index % gpus, (index % gpus..engines).step_by(gpus).count().max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn engines_are_spread_over_the_gpus() {
        assert_eq!([0, 1].map(|engine| seat(engine, 2, 1)), [(0, 2), (0, 2)]);
        assert_eq!([0, 1, 2].map(|engine| seat(engine, 3, 2)), [(0, 2), (1, 1), (0, 2)]);
        assert_eq!([2, 3].map(|engine| seat(engine, 4, 8)), [(2, 1), (3, 1)]);
    }
}
