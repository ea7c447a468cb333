//! Opens the back end under test, and compares it with the CPU's.

use baton_cpu::Isa;
use baton_cuda::{CudaBackend, CudaOptions};

use crate::rig::Rig;

pub fn options() -> CudaOptions {
    baton_cuda_stand_in::load();
    CudaOptions { cache: Some(baton_cuda_stand_in::folder().join("baton/kernels")), ..CudaOptions::default() }
}

pub fn open(options: &CudaOptions) -> Rig {
    Rig(Box::new(CudaBackend::new(options).unwrap()))
}

pub fn gpu() -> Rig {
    open(&options())
}

/// Opens a GPU with buffers so small that operations go in batches, wait for each other, and make the buffers grow.
pub fn cramped_gpu() -> Rig {
    open(&CudaOptions { staging_bytes: Some(1024), ..options() })
}

pub fn cpu() -> Rig {
    Rig::new(Isa::Portable, 1)
}

/// Allows `tolerance` times the greatest expected magnitude.
#[track_caller]
pub fn assert_near(found: &[f32], expected: &[f32], tolerance: f32, case: impl std::fmt::Debug) {
    assert_eq!(found.len(), expected.len());
    let bound = tolerance * expected.iter().fold(0.0, |widest, value| value.abs().max(widest));
    assert!(bound > 0.0 || tolerance == 0.0, "{case:?} has nothing to compare");
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= bound, "{case:?}: value {index} is {found}, and {expected} on the CPU");
    }
}

#[track_caller]
pub fn compare(case: impl std::fmt::Debug, tolerance: f32, scene: impl Fn(&mut Rig) -> Vec<f32>) {
    assert_near(&scene(&mut gpu()), &scene(&mut cpu()), tolerance, case);
}
