//! Chooses and opens an engine's back end.

use baton_cpu::{CpuBackend, Isa, reference_backend};
use baton_cuda::SelfTestOptions;
use baton_kernels::Backend;
use baton_model::{Checkpoint, Error, Result, Shard};

use crate::{Device, EngineOptions, sharing};

pub struct OpenedDevice {
    pub backend: Box<dyn Backend>,
    /// The GPU memory that an engine can count on. It is the same for all that are colocated on GPUs of one kind, so
    /// that the ranks of a group derive the same sizes from it.
    pub gpu_bytes: Option<usize>,
    /// This says why the CPU was taken although NVIDIA's driver is there, and what to do about it.
    pub warning: Option<String>,
}

pub fn open(checkpoint: &Checkpoint, shard: Shard, options: &EngineOptions) -> Result<OpenedDevice> {
    let open_cpu = |warning: Option<String>| {
        let mut backend = CpuBackend::new(options.threads, options.isa)?;
        sharing::join_neighbours(&mut backend, checkpoint, shard, options)?;
        Ok(OpenedDevice { backend: Box::new(backend), gpu_bytes: None, warning })
    };
    match (options.device, options.isa) {
        (Device::Cpu, _) | (Device::Auto, Some(_)) => open_cpu(None),
        (Device::Cuda, Some(isa)) => Err(Error::Unsupported(format!("--isa {isa} is for the CPU, not --device cuda"))),
        (Device::Cuda, None) => open_gpu(options)
            .map_err(|error| Error::Unsupported(format!("cannot use --device cuda: {}", with_remedy(&error)))),
        (Device::Auto, None) => open_gpu(options).or_else(|error| {
            if !baton_cuda::has_driver() {
                tracing::info!("using the CPU, because {error}");
                return open_cpu(None);
            }
            let warning = format!("using the CPU, not the GPU: {}", with_remedy(&error));
            tracing::warn!("{warning}");
            open_cpu(Some(warning))
        }),
    }
}

/// Returns how many GPUs the engines on this machine will take in turn, as far as can be told without opening one.
pub fn usable_gpus(device: Device, isa: Option<Isa>) -> usize {
    if device == Device::Cpu || isa.is_some() {
        return 0;
    }
    baton_cuda::probe().map_or(0, |found| found.gpus.iter().filter(|gpu| gpu.check().is_ok()).count())
}

/// Runs the hidden command that a worker starts to test its GPU in a process of its own.
pub fn run_gpu_self_test() -> ! {
    baton_cuda::run_child(reference_backend)
}

fn with_remedy(error: &baton_kernels::Error) -> String {
    match error {
        // These errors already say what to do.
        baton_kernels::Error::Unsupported(_) => error.to_string(),
        baton_kernels::Error::OutOfMemory(_) => {
            format!("{error}; free the GPU's memory, whose users `nvidia-smi` lists")
        }
        _ => format!("{error}; run `baton doctor`"),
    }
}

fn open_gpu(options: &EngineOptions) -> baton_kernels::Result<OpenedDevice> {
    let gpus = baton_cuda::probe()?.gpus;
    let (gpu, sharers) = assign_gpu(options.colocated_index, options.colocated, gpus.len());
    let cuda = baton_cuda::CudaOptions {
        gpu,
        memory_share: 1.0 / sharers as f64,
        graphs: options.cuda_graphs,
        ..Default::default()
    };
    let test = SelfTestOptions {
        mode: options.self_test.clone(),
        deadline: options.self_test_deadline,
        reference: reference_backend,
    };
    let backend = baton_cuda::open_with_self_test(&cuda, test)?;
    let (_, most_sharers) = assign_gpu(0, options.colocated, gpus.len());
    Ok(OpenedDevice {
        backend: Box::new(backend),
        gpu_bytes: Some(gpus[gpu].memory_bytes / most_sharers),
        warning: None,
    })
}

/// Deals a machine's GPUs out to its engines in turn. Returns this engine's GPU, and how many engines share it.
fn assign_gpu(index: usize, engines: usize, gpus: usize) -> (usize, usize) {
    (index % gpus, (index % gpus..engines).step_by(gpus).count().max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn engines_are_spread_over_the_gpus() {
        assert_eq!([0, 1].map(|engine| assign_gpu(engine, 2, 1)), [(0, 2), (0, 2)]);
        assert_eq!([0, 1, 2].map(|engine| assign_gpu(engine, 3, 2)), [(0, 2), (1, 1), (0, 2)]);
        assert_eq!([2, 3].map(|engine| assign_gpu(engine, 4, 8)), [(2, 1), (3, 1)]);
    }
}
