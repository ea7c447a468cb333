//! Implements the [`Backend`](baton_kernels::Backend) for NVIDIA GPUs. NVIDIA's libraries are opened at run time.
//!
//! None of this has run on a GPU; `docs/develop/cuda.md` says how it is tested, and how it works.

mod backend;
mod buffers;
mod checksum;
mod compile;
mod device;
mod driver;
mod findings;
mod graphs;
mod kernels;
mod matrices;
mod ops;
mod pack;
mod page_memory;
mod pool;
mod queue;
mod recording;
mod self_test;
mod stage;
mod states;
mod step_lists;
mod tables;
mod variants;

pub use backend::{CudaBackend, CudaOptions};
pub use compile::{CompiledUnit, SOURCES_VARIABLE, cached, compile};
pub use driver::profile::{KernelTime, profile};
pub use driver::{CudaDriver, find_driver, has_driver, libraries};
pub use driver::{CudaInstallation, Gpu, check_compiler, probe};
pub use findings::{VariantFinding, VariantVerdict};
pub use self_test::{CHILD_COMMAND, OpenReference, SelfTest, SelfTestOptions, open_with_self_test, run_child};
