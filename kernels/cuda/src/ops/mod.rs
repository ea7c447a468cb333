//! Holds the host's side of each operation, which checks the operands, stages lists and launches kernels.
//!
//! A `#[repr(C)]` struct such as `GpuNorm` mirrors the one in `device/` that has its name without `Gpu`.

pub(crate) mod all_gather;
pub(crate) mod all_to_all;
pub(crate) mod attention;
pub(crate) mod attention_plan;
pub(crate) mod compression;
pub(crate) mod convolution;
pub(crate) mod dense;
pub(crate) mod experts;
pub(crate) mod index;
pub(crate) mod matmul;
pub(crate) mod ngrams;
pub(crate) mod outputs;
pub(crate) mod recurrence;
pub(crate) mod rows;
pub(crate) mod store;
pub(crate) mod streams;
