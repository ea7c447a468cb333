//! Tests gated DeltaNet and Mamba2 with the CPU's cases.

use crate::gpu::{cramped_gpu, gpu};
use crate::recurrence_cases::{CASES, assert_bad_matrices_are_refused};
use crate::state_cases::StateCase;

#[test]
fn a_recurrence_is_exact_and_has_the_same_bits_from_any_save() {
    CASES[1..].iter().for_each(|case| case.assert_exact_however_it_is_cut(&mut gpu()));
    CASES[0].assert_exact_however_it_is_cut(&mut cramped_gpu());
}

#[test]
fn matrices_that_do_not_fit_are_refused() {
    assert_bad_matrices_are_refused(&mut gpu());
}
