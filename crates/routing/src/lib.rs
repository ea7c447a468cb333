//! The router's core: which workers get a request, and what happens when one fails. It has no I/O and no clock.

pub mod balance;
pub mod placement;
pub mod recovery;
