//! Finds the kernels that have no variants by their names.

use std::sync::Arc;

use baton_kernels::Result;

use crate::driver::{CudaFunction, CudaModule};

macro_rules! kernels {
    ($($name:ident),+ $(,)?) => {
        pub(crate) struct Kernels {
            $(pub $name: CudaFunction),+
        }

        impl Kernels {
            pub fn find(module: &Arc<CudaModule>) -> Result<Arc<Self>> {
                Ok(Arc::new(Self { $($name: module.function(stringify!($name))?),+ }))
            }
        }
    };
}

kernels! {
    move_rows, place_parts, scale_rows, activate, normalize, add_normalized,
    pack_input, finish_product, embed,
    route, list_experts, group_slots, mix_experts,
    rotate_and_store, set_entries, checksum,
    convolve, recur_128, recur_256,
    balance_streams, collapse_streams, update_streams, gate_streams, hash_ngrams,
    pool_keys, score_keys, choose_blocks, gather_keys,
    store_tails, weigh_tails, store_entries, gather_entries,
    scan_logits, count_digit, weigh_logits, scale_logits, pick_token, rank_logits,
    fill_random, find_difference,
}

/// Lists a kernel's parameters, in the order and with the types of its declaration.
macro_rules! parameters {
    ($($value:expr),+ $(,)?) => { $crate::driver::KernelParameters::default()$(.with($value))+ };
}
pub(crate) use parameters;
