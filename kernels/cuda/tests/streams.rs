//! Tests residual streams, pooled keys and n-grams with the CPU's cases.

use crate::gpu::gpu;
use crate::state_cases::StateCase;
use crate::stream_cases::{NgramCase, assert_pools_are_exact_in_any_chunks, assert_streams_are_exact};

#[test]
fn streams_are_weighed_collapsed_updated_and_gated_exactly() {
    assert_streams_are_exact(&mut gpu());
}

#[test]
fn a_block_of_keys_is_pooled_exactly_in_any_chunks() {
    assert_pools_are_exact_in_any_chunks(&mut gpu());
}

#[test]
fn n_grams_find_the_same_rows_from_any_save() {
    NgramCase.assert_exact_however_it_is_cut(&mut gpu());
}
