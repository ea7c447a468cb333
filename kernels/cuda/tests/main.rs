//! Compares the CUDA back end with the portable CPU one, through the stand-in driver or on a GPU with
//! `BATON_TEST_GPU=1`.

#![allow(unsafe_code)] // The tests call the driver, and reach pages without guards.

#[path = "../../cpu/tests/attention_cases.rs"]
mod attention_cases;
#[allow(dead_code)] // Shared with the CPU kernels' tests.
#[path = "../../cpu/tests/checkpoint.rs"]
mod checkpoint;
#[path = "../../cpu/tests/compression_cases.rs"]
mod compression_cases;
#[path = "../../cpu/tests/convolution_cases.rs"]
mod convolution_cases;
#[path = "../../cpu/tests/copy_cases.rs"]
mod copy_cases;
#[path = "../../cpu/tests/recurrence_cases.rs"]
mod recurrence_cases;
#[allow(dead_code)] // Likewise.
#[path = "../../cpu/tests/rig.rs"]
mod rig;
#[allow(dead_code)] // Likewise.
#[path = "../../cpu/tests/sparse_cases.rs"]
mod sparse_cases;
#[path = "../../cpu/tests/state_cases.rs"]
mod state_cases;
#[path = "../../cpu/tests/stream_cases.rs"]
mod stream_cases;

mod attention;
mod capture;
mod compiling;
mod compression;
mod convolution;
mod faults;
mod gpu;
mod graphs;
mod machine_code;
mod matmul;
mod pages;
mod recurrence;
mod rows;
mod sampling;
mod self_test;
mod sparse;
mod steps;
mod streams;
mod variants;
