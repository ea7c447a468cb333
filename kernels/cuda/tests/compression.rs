//! Tests compressed attention with the CPU's cases.

use crate::compression_cases::{
    CASES, assert_bad_entries_are_refused, assert_fixed_experts_are_weighed_by_their_scores,
};
use crate::gpu::{cramped_gpu, gpu};

#[test]
fn a_row_attends_to_its_entries_and_its_window_with_the_same_bits_in_any_chunk() {
    CASES.iter().for_each(|case| case.assert_right_in_any_chunks(&mut gpu()));
    CASES[0].assert_right_in_any_chunks(&mut cramped_gpu());
}

#[test]
fn entries_that_do_not_fit_are_refused() {
    assert_bad_entries_are_refused(&mut gpu());
}

#[test]
fn fixed_experts_are_weighed_by_their_scores() {
    assert_fixed_experts_are_weighed_by_their_scores(&mut gpu());
}
