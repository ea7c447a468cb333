//! The calls that an encoder has open. Each asks for tiles of one item of media, and takes no pages and no step.
//!
//! A caller can always ask another encoder or do the work itself. So a call that cannot begin now is refused, and never
//! waits for a place or for a pause to end.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use baton_protocol::{Load, Outcome};

use crate::action::{Outbox, WorkerAction};
use crate::ids::WorkerJobId;
use crate::spec::JobSpec;

#[derive(Default)]
pub struct Encodings(BTreeMap<WorkerJobId, Arc<JobSpec>>);

impl Encodings {
    /// Opens a call on an encoder that has this `load`, and `places` for calls.
    pub fn open(&mut self, id: WorkerJobId, spec: Arc<JobSpec>, load: &Load, places: usize) -> Result<(), Outcome> {
        let has_weights = spec.assignment.weights.as_ref().is_some_and(|named| named.digest == load.weights.digest);
        if load.draining {
            return Err(Outcome::Draining);
        }
        if load.pause.is_some() || !has_weights {
            return Err(Outcome::Retracted);
        }
        if self.0.len() >= places {
            return Err(Outcome::Overloaded(format!("the encoder has its {places} calls open")));
        }
        self.0.insert(id, spec);
        Ok(())
    }

    /// Does nothing unless the call is open.
    pub fn end(&mut self, id: WorkerJobId, outcome: &Outcome, outbox: &mut Outbox) {
        if let Some(spec) = self.0.remove(&id) {
            outbox.push(WorkerAction::Ended { job: id, spec, outcome: outcome.clone(), has_generated: false });
        }
    }

    /// A pause of any mode ends every call, so that none has tiles of two sets of weights.
    pub fn retract(&mut self, outbox: &mut Outbox) {
        for id in Vec::from_iter(self.0.keys().copied()) {
            self.end(id, &Outcome::Retracted, outbox);
        }
    }

    pub fn positions(&self, id: WorkerJobId) -> Option<Range<usize>> {
        Some(0..self.0.get(&id)?.job().prompt.len())
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}
