//! The router's core: which workers get a request, and what happens when one fails. It has no I/O and no clock.

pub mod balance;
mod client;
pub mod placement;
pub mod recovery;

pub use client::{JobEvent, JobSummary, JobTimings, PromptResult, Refusal};
