//! The host's side of each operation: it checks the operands, stages lists and launches kernels.
//!
//! A `#[repr(C)]` struct has a twin of the same name in `device/`.

pub(crate) mod all_gather;
pub(crate) mod attention;
pub(crate) mod dense;
pub(crate) mod experts;
pub(crate) mod matmul;
pub(crate) mod outputs;
pub(crate) mod rows;
pub(crate) mod store;
