//! Tests every CPU kernel on every instruction set of this machine: against plain arithmetic in `f64`, and bit for bit
//! against itself under other batches, chunks, slices and threads.

#![allow(unsafe_code)] // The attention tests look at raw pages.

mod attention;
mod attention_cases;
mod checkpoint;
mod compression;
mod compression_cases;
mod convolution;
mod convolution_cases;
mod copy_cases;
mod experts;
mod matmul;
mod operands;
mod pointwise;
mod recurrence;
mod recurrence_cases;
mod rig;
mod sampler;
mod sparse;
mod sparse_cases;
mod state_cases;
mod stream_cases;
mod streams;
