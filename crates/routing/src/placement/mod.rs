//! Which workers serve a job: one router's view of the workers of one model, and the choice among them.

mod choose;
mod demand;
mod encoders;
mod estimate;
mod fleet;
mod index;
mod load;
#[cfg(test)]
pub(crate) mod tests;
mod unreachable_pairs;
mod weights;
mod worker;

pub use choose::place;
pub use demand::{AttemptHistory, Demand, PinnedWorkers, Placement, PrefixHolder, Unplaced, VersionKey};
pub(crate) use encoders::{choose_encoders, media_keys};
pub use fleet::Fleet;
pub(crate) use unreachable_pairs::WorkerPair;
pub(crate) use weights::{Whereabouts, commonest_weights, locate_weights};
pub use worker::{LoadReservation, Presence, WorkerProfile, WorkerState};
