//! Pauses, and changes of weights in place.
//!
//! A call changes the model's [`TrainingRecord`](baton_protocol::TrainingRecord), which routers and workers pass on to
//! each other, and each worker brings itself to what the record says. Start at `desk.rs`.

mod calls;
mod desk;
mod lock;
mod metrics;
mod records;
mod spread;
mod sync;
mod update;

pub use desk::{TrainedModel, TrainingDesk};
pub use records::TrainingRecords;
pub use spread::{introduce_peers, keep_introducing_peers};
pub use sync::{keep_record_in_sync, sync_before_joining};
pub use update::{UpdateOutcome, UpdateRequest};
