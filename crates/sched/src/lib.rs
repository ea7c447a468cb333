//! Decisions with no I/O and no clock in them.

pub mod balance;
mod cost;
pub mod placement;
pub mod recovery;
pub mod worker;

pub use cost::StepCost;
