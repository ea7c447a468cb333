//! Tests the convolution with the CPU's cases.

use crate::convolution_cases::{CASES, assert_bad_states_are_refused};
use crate::gpu::{cramped_gpu, gpu};
use crate::state_cases::StateCase;

#[test]
fn a_convolution_is_exact_and_has_the_same_bits_from_any_save() {
    CASES.iter().for_each(|case| case.assert_exact_however_it_is_cut(&mut gpu()));
    CASES[2].assert_exact_however_it_is_cut(&mut cramped_gpu());
}

#[test]
fn states_that_do_not_fit_or_that_collide_are_refused() {
    assert_bad_states_are_refused(&mut gpu());
}
