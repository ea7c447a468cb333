//! The CPU back end: each kernel is written once over a 16-lane vector type, and compiled for every instruction set.
#![allow(unsafe_code)]

mod attention;
mod backend;
mod buffers;
mod cores;
mod experts;
mod isa;
mod matmul;
mod memory;
mod pages;
mod pointwise;
mod pool;
pub mod roofline;
mod sampler;
mod shared_file;
mod simd;
mod weight_memory;

pub use backend::{CpuBackend, reference_backend};
pub use cores::Seat;
pub use isa::Isa;
pub use shared_file::SharedFile;
