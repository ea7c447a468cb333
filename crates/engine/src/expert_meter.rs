//! Shows other threads what the whole experts of each rank have done.

use std::sync::Arc;

use baton_model::ExpertWork;
use parking_lot::Mutex;

/// Clones share the figures.
#[derive(Clone, Default)]
pub struct ExpertMeter(Arc<Mutex<Vec<ExpertWork>>>);

impl ExpertMeter {
    /// Returns the figures of each member of the engine, or none unless its ranks hold whole experts. A group's are as
    /// old as its ranks' last heartbeats.
    pub fn read(&self) -> Vec<ExpertWork> {
        self.0.lock().clone()
    }

    pub(crate) fn record(&self, member: usize, work: ExpertWork) {
        let mut members = self.0.lock();
        let known = members.len().max(member + 1);
        members.resize(known, ExpertWork::default());
        members[member] = work;
    }
}
