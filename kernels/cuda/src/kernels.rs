//! The kernels by name, and the shapes of their launches.

use std::sync::Arc;

use baton_kernels::Result;

use crate::driver::{Function, Module, Shape};

pub(crate) const WARP: usize = 32;
const BLOCK: usize = 256;

macro_rules! kernels {
    ($($name:ident),+ $(,)?) => {
        pub(crate) struct Kernels {
            $(pub $name: Function),+
        }

        impl Kernels {
            pub fn find(module: &Arc<Module>) -> Result<Arc<Self>> {
                Ok(Arc::new(Self { $($name: module.function(stringify!($name))?),+ }))
            }
        }
    };
}

kernels! {
    move_rows, scale_rows, activate, normalize,
    pack_input, embed_bf16, embed_int8,
    matmul_bf16_narrow, matmul_int8_narrow, matmul_int4_narrow, matmul_fp8_narrow,
    matmul_bf16_wide, matmul_int8_wide, matmul_int4_wide, matmul_fp8_wide,
    route, group_slots, mix_experts,
    rotate_and_store, write_back, attend_64, attend_128, merge_segments,
    read_logits,
}

/// Lists a kernel's parameters, in the order and with the types of its declaration.
macro_rules! parameters {
    ($($value:expr),+ $(,)?) => { $crate::driver::Parameters::default()$(.with($value))+ };
}
pub(crate) use parameters;

impl Shape {
    /// Blocks whose threads loop over `items`.
    pub fn looping(grid: [usize; 2], items: usize) -> Self {
        Self::fixed(grid, items.next_multiple_of(WARP).clamp(WARP, BLOCK))
    }

    /// A thread for each element.
    pub fn elements(rows: usize, columns: usize) -> Self {
        Self::looping([rows, columns.div_ceil(BLOCK)], columns)
    }

    pub fn fixed([x, y]: [usize; 2], threads: usize) -> Self {
        Self { grid: [x, y, 1], threads, shared_bytes: 0 }
    }
}
