//! Defines how a model's next weights are packed on another thread, while its back end runs steps.

use std::any::Any;

use crate::{MatrixPart, Result, Storage};

/// Matrices in host memory, packed for the back end whose stage made them.
pub type StagedMatrices = Box<dyn Any + Send>;

/// Opens a stage, on any thread. The engines of a machine that give the same key may share one copy of the matrices.
pub type StageOpener = Box<dyn Fn(Option<u128>) -> Result<Box<dyn WeightStage>> + Send + Sync>;

/// Takes a successor for each of the model's matrices, in the order in which those were loaded.
pub trait WeightStage {
    /// Refuses a matrix that the back end could not use in place of its predecessor.
    fn pack(&mut self, parts: &[MatrixPart], storage: Storage) -> Result<()>;

    /// See [`Backend::reads_matrices`](crate::Backend::reads_matrices).
    fn reads_matrices(&self) -> bool {
        true
    }

    /// Returns the matrices with their fingerprint, as [`Backend::finish_weights`](crate::Backend::finish_weights) does.
    fn finish(self: Box<Self>, fingerprint: &dyn Fn() -> String) -> Result<(StagedMatrices, String)>;
}
