//! Decisions with no I/O and no clock in them.

pub mod balance;
mod cost;
pub mod placement;
pub mod recovery;
mod tenant;
pub mod worker;

pub use cost::StepCost;
pub use tenant::{Tenant, TenantId, TenantLoad};
