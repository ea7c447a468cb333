//! The kernels that have no variants, by name, and the shapes of their launches.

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
    move_rows, place_parts, scale_rows, activate, normalize, add_normalized,
    pack_input, finish_product, embed,
    route, group_slots, mix_experts,
    rotate_and_store, write_back,
    scan_logits, count_digit, weigh_logits, pick_token, rank_logits,
    fill_random, find_difference,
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

    /// A thread for each eight columns of each row.
    pub fn octets(rows: usize, columns: usize) -> Self {
        Self::looping([rows, columns.div_ceil(8 * BLOCK)], columns.div_ceil(8))
    }

    pub fn fixed([x, y]: [usize; 2], threads: usize) -> Self {
        Self { grid: [x, y, 1], threads, shared_bytes: 0 }
    }
}
