//! Wraps the CUDA driver in handles that own its objects. Every call to NVIDIA's libraries is in this folder.
//!
//! Handles make their context current before each call, so they may move between threads.
#![allow(unsafe_code)]

mod context;
mod cublas;
mod gpus;
mod graph;
mod handle;
mod hardware;
mod launch;
pub mod libraries;
mod memory;
mod nccl;
pub(crate) mod nvrtc;
mod places;
mod probe;
pub(crate) mod profile;
mod stream;

pub(crate) use context::CudaContext;
pub(crate) use cublas::{Algorithm, CublasLt, Gemm};
pub use gpus::{CudaDriver, Gpu, find_driver, has_driver};
pub(crate) use graph::CudaGraph;
pub(crate) use handle::DeviceAddress;
use handle::{DriverHandle, DriverResult};
pub(crate) use hardware::Hardware;
pub(crate) use launch::{CudaFunction, CudaModule, KernelParameters, LaunchShape, WARP};
pub(crate) use memory::{DeviceAllocation, PinnedMemory};
pub(crate) use nccl::Communicator;
pub use probe::{CudaInstallation, check_compiler, probe};
pub(crate) use stream::{CudaEvent, CudaStream};
