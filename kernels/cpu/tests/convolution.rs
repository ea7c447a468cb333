//! Tests the convolution on every instruction set.

use baton_cpu::Isa;

use crate::convolution_cases::{CASES, assert_bad_states_are_refused};
use crate::rig::Rig;
use crate::state_cases::StateCase;

#[test]
fn a_convolution_is_exact_and_has_the_same_bits_from_any_save() {
    for mut rig in Rig::all(3) {
        CASES.iter().for_each(|case| case.assert_exact_however_it_is_cut(&mut rig));
    }
}

#[test]
fn states_that_do_not_fit_or_that_collide_are_refused() {
    assert_bad_states_are_refused(&mut Rig::new(Isa::Portable, 1));
}
