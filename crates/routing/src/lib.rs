//! The router's core: which workers get a job, what its client receives, and what happens when a worker fails.
//!
//! It has no I/O, clock or lock, so the router and the simulator run the same code. Start reading at [`Dispatcher`].

mod action;
mod balance;
mod client;
mod dispatcher;
mod ids;
mod job;
pub mod limits;
mod page_names;
pub mod placement;
pub mod planted;
mod record;
mod release;
mod settings;
mod shares;
#[cfg(test)]
mod tests;

pub use action::RouterAction;
pub use balance::{Balancer, RoleChange};
pub use client::{JobEvent, JobSummary, JobTimings, PromptResult, Refusal};
pub use dispatcher::Dispatcher;
pub use ids::{JobId, WorkerId};
pub use job::{HandoffHalf, JobTerms, RoutedJob};
pub use page_names::PageNamer;
pub use placement::{Fleet, Presence, VersionKey, WorkerState};
pub use record::{Ending, Failover, FailoverCause, JobRecord};
pub use release::{LiveVersion, Release, RolloutStep, Standing, find_version};
pub use settings::{Disaggregate, Policy, RoutingSettings};
pub use shares::{choose_version, version_shares};
