//! One placement of a job: its one or two assignments, and what they have reported so far.

use std::sync::Arc;
use std::time::Duration;

use baton_protocol::{AssignmentId, Order, Prefilled, PromptOutputs, ServedWeights, Token};

use super::environment::JobEnvironment;
use crate::ids::WorkerId;
use crate::placement::{Fleet, LoadReservation, WorkerPair, WorkerState};
use crate::record::FailoverCause;

/// The router's side of one assignment.
#[derive(Debug)]
pub struct SentAssignment {
    pub id: AssignmentId,
    pub worker: WorkerId,
    /// The id that the worker gave itself. It is kept for the record, since the worker may be gone by then.
    worker_name: String,
    /// This is present until the assignment ends.
    reservation: Option<LoadReservation>,
    /// The outputs that came ahead of `Prefilled`.
    early_outputs: PromptOutputs,
    /// The worker's report, with all of its outputs, until the client is given them.
    prefilled: Option<Box<Prefilled>>,
    has_prefilled: bool,
}

impl SentAssignment {
    pub fn new(id: AssignmentId, worker_name: String, reservation: LoadReservation) -> Self {
        Self {
            id,
            worker: reservation.worker(),
            worker_name,
            reservation: Some(reservation),
            early_outputs: PromptOutputs::default(),
            prefilled: None,
            has_prefilled: false,
        }
    }

    pub fn is_running(&self) -> bool {
        self.reservation.is_some()
    }

    /// Whether nothing of the prompt is still expected from this assignment.
    pub fn has_prefilled(&self) -> bool {
        self.has_prefilled
    }

    pub fn cached_tokens(&self) -> Option<u32> {
        self.prefilled.as_ref().map(|prefilled| prefilled.cached_tokens)
    }

    pub fn add_outputs(&mut self, outputs: PromptOutputs) {
        self.early_outputs.append(outputs);
    }

    pub fn set_prefilled(&mut self, mut prefilled: Box<Prefilled>, fleet: &mut Fleet) {
        let last_outputs = std::mem::replace(&mut prefilled.outputs, std::mem::take(&mut self.early_outputs));
        prefilled.outputs.append(last_outputs);
        self.prefilled = Some(prefilled);
        self.has_prefilled = true;
        if let Some(reservation) = &mut self.reservation {
            fleet.prefilled(reservation);
        }
    }

    /// Stops waiting for the assignment's `Prefilled`.
    pub fn waive_prefilled(&mut self) {
        self.has_prefilled = true;
    }

    pub fn take_prefilled(&mut self) -> Option<Prefilled> {
        self.prefilled.take().map(|prefilled| *prefilled)
    }

    pub fn end(&mut self, fleet: &mut Fleet) {
        if let Some(reservation) = self.reservation.take() {
            fleet.release(reservation);
        }
    }
}

#[derive(Debug)]
pub struct Attempt {
    /// This assignment gives the tokens.
    pub main: SentAssignment,
    /// This one computes the prompt, if the attempt is disaggregated.
    pub export: Option<SentAssignment>,
    pub began: Duration,
    /// The arithmetic of the main assignment's worker.
    pub arithmetic: usize,
    /// The weights of the main assignment's next token.
    pub weights: Arc<ServedWeights>,
    /// The tokens that overtook the prompt's result. They are lost with the attempt if it fails first.
    pub held_tokens: Vec<Token>,
    /// The router has cancelled the main assignment in order to resume it elsewhere.
    pub is_moving: bool,
}

/// What the failure of an attempt says about its workers.
pub struct Blame {
    /// The id, as it gave it, of the worker that most likely caused the failure.
    pub culprit: String,
    /// The next attempt should avoid this worker.
    pub suspect: WorkerId,
    /// This draining worker still holds the sequence's pages.
    pub prefix_source: Option<WorkerId>,
}

impl Attempt {
    pub fn assignments(&self) -> impl Iterator<Item = &SentAssignment> {
        [&self.main].into_iter().chain(&self.export)
    }

    /// Gives the assignment if its events still count.
    pub fn running(&mut self, id: AssignmentId) -> Option<&mut SentAssignment> {
        let mut assignments = [&mut self.main].into_iter().chain(&mut self.export);
        assignments.find(|assignment| assignment.id == id && assignment.is_running())
    }

    pub fn has_paused_worker(&self, fleet: &Fleet) -> bool {
        self.assignments().filter_map(|assignment| fleet.get(assignment.worker)).any(WorkerState::is_paused)
    }

    pub fn blame(&self, ended: AssignmentId, cause: FailoverCause) -> Blame {
        let (reporter, partner) = match &self.export {
            Some(export) if export.id == ended => (export, &self.main),
            Some(export) => (&self.main, export),
            None => (&self.main, &self.main),
        };
        let (mut culprit, mut suspect) = (reporter, reporter);
        if cause == FailoverCause::RoomFailed {
            // A broken handoff is reported by the end that is left, so the other end is the likelier cause.
            culprit = partner;
            // That is no proof, and of the two an exporter is the cheaper one to replace.
            suspect = self.export.as_ref().filter(|export| export.is_running()).unwrap_or(reporter);
        }
        let has_pages = cause == FailoverCause::Draining && self.main.id == ended && self.main.has_prefilled;
        let prefix_source = has_pages.then_some(self.main.worker);
        Blame { culprit: culprit.worker_name.clone(), suspect: suspect.worker, prefix_source }
    }

    /// Cancels what still runs, and releases the reservations.
    pub fn abandon(mut self, env: &mut JobEnvironment) {
        if self.main.is_running() {
            env.order(self.main.worker, self.main.id, Order::Cancel { choice: None });
        }
        self.main.end(&mut env.fleet);
        if let Some(mut export) = self.export {
            // An export that has delivered its pages ends by itself.
            if export.is_running() && !export.has_prefilled {
                env.order(export.worker, export.id, Order::Cancel { choice: None });
            }
            export.end(&mut env.fleet);
        }
    }

    pub fn pair(&self) -> Option<WorkerPair> {
        self.export.as_ref().map(|export| WorkerPair { sender: export.worker, receiver: self.main.worker })
    }
}
