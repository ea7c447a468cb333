//! Decides where whole experts and their copies lie, and which slots travel to them. It uses no device and no link.
//!
//! The ranks of a stage all see the same counts, so they all decide alike. `docs/develop/experts.md` has the design.

mod placement;
mod table;
mod traffic;

pub use placement::ExpertCopy;
pub use table::{ExpertBuffers, ExpertMatrices, ExpertWork, HeldExperts, SpreadLayer, WholeExperts};
pub use traffic::{SlotRun, rounds};
