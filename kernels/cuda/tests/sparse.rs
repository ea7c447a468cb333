//! Tests sparse attention with the CPU's cases.

use crate::gpu::{cramped_gpu, gpu};
use crate::sparse_cases::{CASES, assert_bad_choices_are_refused};

#[test]
fn a_row_attends_to_the_best_keys_with_the_same_bits_in_any_chunk() {
    CASES.iter().for_each(|case| case.assert_right_in_any_chunks(&mut gpu()));
    CASES[..2].iter().for_each(|case| case.assert_right_in_any_chunks(&mut cramped_gpu()));
}

#[test]
fn only_the_chosen_keys_are_read() {
    CASES[..4].iter().for_each(|case| case.assert_only_chosen_keys_are_read(&mut gpu()));
}

#[test]
fn choices_that_do_not_fit_are_refused() {
    assert_bad_choices_are_refused(&mut gpu());
}
