//! Tests residual streams, pooled keys and n-grams on every instruction set.

use crate::rig::Rig;
use crate::state_cases::StateCase;
use crate::stream_cases::{NgramCase, assert_pools_are_exact_in_any_chunks, assert_streams_are_exact};

#[test]
fn streams_are_weighed_collapsed_updated_and_gated_exactly() {
    Rig::all(3).for_each(|mut rig| assert_streams_are_exact(&mut rig));
}

#[test]
fn a_block_of_keys_is_pooled_exactly_in_any_chunks() {
    Rig::all(3).for_each(|mut rig| assert_pools_are_exact_in_any_chunks(&mut rig));
}

#[test]
fn n_grams_find_the_same_rows_from_any_save() {
    Rig::all(3).for_each(|mut rig| NgramCase.assert_exact_however_it_is_cut(&mut rig));
}
