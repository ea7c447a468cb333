//! A group whose ranks each have their own sequences, and share only the experts.
//!
//! Each rank is a worker with its own scheduler. Its steps need the others' experts, so the ranks meet before each one.
//! The leader takes no part in steps: it watches the ranks, and wakes them when one has work again.

mod leader;
mod line;
mod meetings;
mod member;

pub use leader::LockstepLeader;
pub use line::{LeaderEvent, LeaderLine};
pub use meetings::{AgreedChanges, Lockstep};
pub use member::LockstepMember;
