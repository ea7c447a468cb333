//! Holds the model's states as the drafter takes them: those of a step's rows, and the last of each recent sequence.

use std::collections::{HashMap, HashSet};

use baton_kernels::View;
use baton_protocol::Step;

use crate::Result;
use crate::blocks::ForwardPass;
use crate::loader::WeightLoader;
use crate::outputs::with_rows;
use crate::scratch::{ScratchBuffer, ScratchSlot};

/// A sequence, and the position of the token that a state is to be paired with.
pub type StateKey = ((u64, u32), usize);

pub struct DrafterStates {
    /// The first `capacity` rows are for the kept states, and the step's follow.
    buffer: ScratchBuffer,
    /// The kept states pass through here, because an operation cannot read what it writes.
    staging: ScratchBuffer,
    capacity: usize,
    /// What each kept row is the state of, the most recent first.
    kept: Vec<StateKey>,
}

impl DrafterStates {
    pub fn new(loader: &mut WeightLoader, hidden: usize, capacity: usize) -> Self {
        let buffer = loader.buffer_of(ScratchSlot::Drafter, capacity + loader.rows, hidden);
        Self { buffer, staging: loader.buffer_of(ScratchSlot::Narrowed, capacity, hidden), capacity, kept: Vec::new() }
    }

    /// Returns the place for the states of a step's rows.
    pub fn of_step(&self, pass: &ForwardPass, rows: usize) -> View {
        pass.view(self.buffer, self.capacity + rows).rows(self.capacity..self.capacity + rows)
    }

    /// Gives each row of the step the state of the position before it.
    ///
    /// A sequence that starts from pages which it did not compute here has no such state for its first row, which takes
    /// its own instead. That makes one key inexact, and can change only drafts.
    pub fn previous(&self, pass: &mut ForwardPass, step: &Step, output: View) -> Result<()> {
        let kept: HashMap<StateKey, usize> = self.kept.iter().copied().zip(0..).collect();
        let mut rows = Vec::with_capacity(output.rows);
        for (chunk, first_row) in with_rows(step) {
            let own = self.capacity + first_row;
            rows.push(kept.get(&(chunk.sequence, chunk.start)).copied().unwrap_or(own) as u32);
            rows.extend(own as u32..(own + chunk.tokens.len() - 1) as u32);
        }
        let all = pass.view(self.buffer, self.capacity + output.rows);
        Ok(pass.backend.gather(all, &rows, output)?)
    }

    /// Keeps the states of these rows of the step in place of their sequences' earlier ones, and returns them in order.
    /// Beyond the capacity, the sequences that ran longest ago lose theirs.
    pub fn keep(&mut self, pass: &mut ForwardPass, latest: &[(StateKey, usize)]) -> Result<View> {
        let replaced: HashSet<_> = latest.iter().map(|&((sequence, _), _)| sequence).collect();
        let older = self.kept.iter().copied().zip(0..).filter(|((sequence, _), _)| !replaced.contains(sequence));
        let newer = latest.iter().map(|&(key, row)| (key, (self.capacity + row) as u32));
        let (kept, rows): (Vec<_>, Vec<_>) = newer.chain(older).take(self.capacity).unzip();

        let step_rows = latest.iter().map(|&(_, row)| row + 1).max().unwrap_or(0);
        let (all, staged) = (pass.view(self.buffer, self.capacity + step_rows), pass.view(self.staging, rows.len()));
        pass.backend.gather(all, &rows, staged)?;
        pass.backend.copy(staged, 1.0, all.rows(0..rows.len()))?;
        self.kept = kept;
        Ok(all.rows(0..latest.len().min(self.capacity)))
    }
}
