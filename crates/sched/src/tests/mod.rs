//! Short stories about one worker's core. The simulator tests many of them together, under faults.

mod encoders;
mod encodings;
mod fairness;
mod host_tier;
mod orders;
mod pauses;
mod ranks;
mod rig;
mod scheduling;
mod storage;
mod whole_images;
