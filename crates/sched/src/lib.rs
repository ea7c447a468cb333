//! Decisions with no I/O and no clock in them.

pub mod balance;
pub mod placement;
pub mod recovery;
pub mod worker;
