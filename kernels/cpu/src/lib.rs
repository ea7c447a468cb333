//! Runs a forward pass on the CPU. Each kernel is written once over a 16-lane vector type, and compiled for every
//! instruction set.
#![allow(unsafe_code)]

mod attention;
mod backend;
mod buffers;
mod cell;
mod compression;
mod convolution;
mod cores;
mod isa;
mod matmul;
mod memory;
mod moe;
mod ngrams;
mod pages;
mod parked;
mod pointwise;
mod recurrence;
pub mod roofline;
mod sampler;
mod shared_file;
mod simd;
mod stage;
mod streams;
mod thread_pool;
mod weight_memory;

pub use backend::{CpuBackend, reference_backend};
pub use cores::CoreShare;
pub use isa::Isa;
pub use shared_file::SharedFile;
