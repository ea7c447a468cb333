//! A worker's pause and its weights, and what a change of either means for each job.
//!
//! No job waits in a paused worker, apart from the streams that `keep` leaves there. The others go back to their
//! routers, which later send them through prefill again like any stream that lost its worker. So no half of a handoff
//! is left waiting for the other, and no prompt is computed partly under old weights.

use std::sync::Arc;

use baton_protocol::{Assignment, Pause, PauseMode, ServedWeights};

use crate::job::JobState;
use crate::planted::WorkerBug;

/// How a job leaves a worker that will not run it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dismissal {
    /// Its router sends it again later.
    Retract,
    /// Its router ends it.
    Abort,
}

#[derive(Default)]
pub struct PauseState {
    mode: Option<PauseMode>,
    /// While the digest is empty, the worker takes jobs for any weights.
    weights: Arc<ServedWeights>,
}

impl PauseState {
    pub fn weights(&self) -> &Arc<ServedWeights> {
        &self.weights
    }

    pub fn is_paused(&self) -> bool {
        self.mode.is_some()
    }

    pub fn allows_steps(&self) -> bool {
        matches!(self.mode, None | Some(PauseMode::Wait))
    }

    pub fn status(&self, has_jobs: bool, has_steps: bool) -> Option<Pause> {
        let is_busy = has_steps || has_jobs && self.allows_steps();
        self.mode.map(|mode| Pause { mode, is_quiet: !is_busy })
    }

    pub fn set_mode(&mut self, mode: Option<PauseMode>) {
        self.mode = mode;
    }

    /// Gives the weights that it had.
    pub fn replace_weights(&mut self, weights: ServedWeights) -> Arc<ServedWeights> {
        std::mem::replace(&mut self.weights, Arc::new(weights))
    }

    /// Says what becomes of a new assignment, unless the worker takes it.
    pub fn for_order(&self, assignment: &Assignment, is_quiet: bool) -> Option<Dismissal> {
        let ours = &self.weights.digest;
        let is_for_others = assignment.weights.as_ref().is_some_and(|named| !ours.is_empty() && named.digest != *ours);
        match self.mode {
            Some(PauseMode::Abort) if assignment.is_resumed => Some(Dismissal::Abort),
            _ if is_for_others && !WorkerBug::TakesJobsForOtherWeights.is_planted() => Some(Dismissal::Retract),
            // A stream that has lost its worker may finish beside those that are waited for. A quiet worker stays quiet.
            Some(PauseMode::Wait) if assignment.is_resumed && !is_quiet => None,
            mode => mode.map(|_| Dismissal::Retract),
        }
    }

    /// Says what the pause does with a job that is here, unless the job stays.
    pub fn for_job(&self, job: &JobState) -> Option<Dismissal> {
        match self.mode? {
            PauseMode::Abort => Some(Dismissal::Abort),
            PauseMode::Wait if job.has_begun() => None,
            PauseMode::Keep if !job.is_prefilling() => None,
            PauseMode::Wait | PauseMode::Retract | PauseMode::Keep => Some(Dismissal::Retract),
        }
    }

    /// Whether a job that ran under the digest `earlier` may go on from its pages.
    pub fn carries_over(&self, job: &JobState, earlier: &str) -> bool {
        // Images were encoded by the old weights, so even pages that are computed again from them would be mixed.
        self.mode == Some(PauseMode::Keep)
            && self.weights.continues.iter().any(|digest| digest == earlier)
            && job.spec.job().media.is_empty()
    }
}
