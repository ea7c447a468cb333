//! The [`Backend`](baton_kernels::Backend) for NVIDIA GPUs. The driver, NVRTC and NCCL are opened at run time.
//!
//! None of this has run on a GPU; `docs/gpu.md` says how it is tested, and how it works.

/// Returns [`Error::Invalid`](baton_kernels::Error::Invalid) with the formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(baton_kernels::Error::Invalid(format!($($message)+)));
        }
    };
}

mod backend;
mod buffers;
mod compile;
mod driver;
mod kernels;
mod ops;
mod pack;
mod pool;
mod queue;
mod residency;
mod slots;

pub use backend::{CudaBackend, Options};
pub use compile::{Compiled, compile};
pub use driver::{Driver, find_driver, has_driver, libraries};
pub use driver::{Gpu, Probe, probe};
