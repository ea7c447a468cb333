//! Tests sparse attention on every instruction set.

use baton_cpu::Isa;

use crate::rig::Rig;
use crate::sparse_cases::{CASES, LONG, assert_bad_choices_are_refused};

#[test]
fn a_row_attends_to_the_best_keys_with_the_same_bits_in_any_chunk() {
    for mut rig in Rig::all(3) {
        CASES.iter().for_each(|case| case.assert_right_in_any_chunks(&mut rig));
    }
}

#[test]
fn a_row_chooses_2048_of_200_000_keys() {
    LONG.assert_right_in_any_chunks(&mut Rig::new(Isa::best(), 2));
}

#[test]
fn only_the_chosen_keys_are_read() {
    CASES.iter().for_each(|case| case.assert_only_chosen_keys_are_read(&mut Rig::new(Isa::best(), 1)));
}

#[test]
fn choices_that_do_not_fit_are_refused() {
    assert_bad_choices_are_refused(&mut Rig::new(Isa::best(), 1));
}
