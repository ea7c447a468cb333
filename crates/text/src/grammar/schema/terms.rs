//! The ids and names with which rules and shapes refer to each other.

use std::rc::Rc;

pub type RuleId = usize;
pub type PatternId = usize;
pub type Name = Rc<str>;

/// The rule that every value satisfies.
pub const ANYTHING: RuleId = 0;
/// The rule that no value satisfies.
pub const NOTHING: RuleId = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JsonType {
    Null,
    Boolean,
    Integer,
    Number,
    String,
    Array,
    Object,
}
