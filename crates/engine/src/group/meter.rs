//! Counts what a leader sends for each step, for a benchmark that runs no group.

use std::io;

use baton_protocol::Step;

use super::delta::Packer;
use super::protocol::{LeaderCommand, encode};
use crate::EngineInfo;

/// It must be given every step in order, since a leader sends only what has changed.
pub struct StepMeter(Packer);

impl StepMeter {
    pub fn new(info: &EngineInfo) -> Self {
        Self(Packer::new(2 * info.max_running))
    }

    /// Returns the size of the frame that each rank would get.
    pub fn bytes(&mut self, step: Step) -> io::Result<usize> {
        encode(&LeaderCommand::Step(self.0.pack(step)), &[]).map(|frame| frame.len())
    }
}
