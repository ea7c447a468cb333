//! The choice of a back end.

use baton_cuda::CudaBackend;
use baton_kernels::Backend;
use baton_kernels::cpu::CpuBackend;

use crate::{Device, EngineOptions, Error, Result, Shard};

pub fn open(options: &EngineOptions, shard: Shard) -> Result<Box<dyn Backend>> {
    match (options.device, options.isa) {
        (Device::Cpu, _) | (Device::Auto, Some(_)) => open_cpu(options),
        (Device::Cuda, Some(isa)) => Err(Error::Unsupported(format!("--isa {isa} is for the CPU, not --device cuda"))),
        (Device::Cuda, None) => {
            open_gpu(options, shard).map_err(|reason| Error::Unsupported(format!("cannot use --device cuda: {reason}")))
        }
        (Device::Auto, None) => open_gpu(options, shard).or_else(|reason| {
            tracing::info!("using the CPU, because {reason}");
            open_cpu(options)
        }),
    }
}

fn open_cpu(options: &EngineOptions) -> Result<Box<dyn Backend>> {
    Ok(Box::new(CpuBackend::new(options.threads, options.isa)?))
}

fn open_gpu(options: &EngineOptions, shard: Shard) -> baton_kernels::Result<Box<dyn Backend>> {
    let (gpu, sharers) = seat(options, shard, baton_cuda::probe()?.gpus.len());
    Ok(Box::new(CudaBackend::new(&baton_cuda::Options {
        gpu,
        memory_share: 1.0 / sharers as f64,
        ..Default::default()
    })?))
}

/// Deals a machine's GPUs out in turn. Returns this shard's, and how many workers share it.
fn seat(options: &EngineOptions, shard: Shard, gpus: usize) -> (usize, usize) {
    // A larger group has its other members on other machines.
    let members = (shard.stages * shard.ranks).min(gpus);
    let gpu = (options.colocated_index * members + shard.stage * shard.ranks + shard.rank) % gpus;
    (gpu, (gpu..options.colocated * members).step_by(gpus).count().max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workers_and_ranks_are_spread_over_the_gpus() {
        let seat = |colocated_index, colocated, (rank, ranks), gpus| {
            let options = EngineOptions { colocated, colocated_index, ..EngineOptions::default() };
            seat(&options, Shard { rank, ranks, ..Shard::WHOLE }, gpus)
        };
        assert_eq!([0, 1].map(|worker| seat(worker, 2, (0, 1), 1)), [(0, 2), (0, 2)]);
        assert_eq!([0, 1, 2].map(|worker| seat(worker, 3, (0, 1), 2)), [(0, 2), (1, 1), (0, 2)]);
        assert_eq!([0, 1].map(|rank| seat(1, 2, (rank, 2), 4)), [(2, 1), (3, 1)]);
        assert_eq!([7, 8].map(|rank| seat(0, 1, (rank, 16), 8)), [(7, 1), (0, 1)]);
    }
}
