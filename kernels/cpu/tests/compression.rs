//! Tests compressed attention on every instruction set.

use baton_cpu::Isa;

use crate::compression_cases::{
    CASES, assert_bad_entries_are_refused, assert_fixed_experts_are_weighed_by_their_scores,
};
use crate::rig::Rig;

#[test]
fn a_row_attends_to_its_entries_and_its_window_with_the_same_bits_in_any_chunk() {
    for mut rig in Rig::all(3) {
        CASES.iter().for_each(|case| case.assert_right_in_any_chunks(&mut rig));
    }
}

#[test]
fn entries_that_do_not_fit_are_refused() {
    assert_bad_entries_are_refused(&mut Rig::new(Isa::best(), 1));
}

#[test]
fn fixed_experts_are_weighed_by_their_scores() {
    assert_fixed_experts_are_weighed_by_their_scores(&mut Rig::new(Isa::best(), 1));
}
