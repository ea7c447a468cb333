//! Checks whether NVRTC and NCCL work here.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use baton_cuda::CudaOptions;
use baton_kernels::Backend;
use serde_json::json;

use crate::report;
use crate::setup::Setup;

/// Goes through the cache, so that later checks need not compile.
pub fn compile(folder: &Path) -> Result<()> {
    let found = baton_cuda::probe()?;
    let gpu = &found.gpus[0];
    report::measured(
        "gpu",
        json!({"name": gpu.name, "capability": gpu.capability, "memory_bytes": gpu.memory_bytes,
               "count": found.gpus.len(), "driver": found.driver, "nvrtc": found.nvrtc}),
    );
    let start = Instant::now();
    let units = baton_cuda::cached(gpu.capability, CudaOptions::default().cache.as_deref())?;
    let seconds = start.elapsed().as_secs_f64();
    for unit in &units {
        eprint!("{}", unit.log);
        fs::write(folder.join(format!("{}.sm_{}.cubin", unit.name, gpu.capability)), &unit.cubin)?;
    }
    report::judged("compile", !units.is_empty(), json!({"units": units.len(), "seconds": seconds}));
    Ok(())
}

pub fn nccl(setup: &Setup) -> Result<()> {
    const ROWS: usize = 3;
    const COLUMNS: usize = 64;
    if let Err(error) = baton_cuda::probe()?.check_nccl() {
        report::lacking("nccl", &error.to_string());
        return Ok(());
    }
    let mut backend = setup.backend()?;
    ensure!(backend.join(0, 1, &mut |_| Ok(()))?, "the back end did not use NCCL");
    let sent: Vec<_> = (0..ROWS * COLUMNS).map(|index| index as f32).collect();
    for view in [backend.allocate(ROWS, COLUMNS)?, backend.allocate(ROWS, COLUMNS)?.bf16()] {
        let mut received = vec![0.0; sent.len()];
        backend.write(&sent, view)?;
        backend.all_gather(view, std::slice::from_ref(&(0..COLUMNS)))?;
        backend.fetch(view, &mut received)?;
        ensure!(received == sent, "the gather changed {view:?}");
    }
    report::judged("nccl", true, json!({}));
    Ok(())
}
