//! One placement of a job: its one or two assignments, and what they have reported so far.

use std::time::Duration;

use baton_protocol::{AssignmentId, Prefilled, PromptOutputs, Token};

use crate::ids::WorkerId;
use crate::placement::{Fleet, LoadReservation, WorkerPair};

/// The router's side of one assignment.
#[derive(Debug)]
pub struct SentAssignment {
    pub id: AssignmentId,
    pub worker: WorkerId,
    /// The id that the worker gave itself. It is kept for the record, since the worker may be gone by then.
    pub worker_name: String,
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
    /// The tokens that overtook the prompt's result. They are lost with the attempt if it fails first.
    pub held_tokens: Vec<Token>,
    /// The router has cancelled the main assignment in order to resume it elsewhere.
    pub is_moving: bool,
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

    pub fn pair(&self) -> Option<WorkerPair> {
        self.export.as_ref().map(|export| WorkerPair { sender: export.worker, receiver: self.main.worker })
    }
}
