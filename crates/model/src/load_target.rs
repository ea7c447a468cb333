//! Takes a load's matrices and constants: to a back end at the start, or to a stage when they are to replace those.

use baton_kernels::{Backend, MatrixId, MatrixPart, Storage, View, WeightStage};

use crate::scratch::ScratchPlan;
use crate::{Error, Result};

/// What the first load put on the back end, in order. A later load hands out the same ids and views.
#[derive(Clone, Default)]
pub struct LoadRecord {
    pub is_gpu: bool,
    /// Each matrix comes with its numbers of outputs and inputs.
    pub matrices: Vec<(MatrixId, [usize; 2])>,
    pub constants: Vec<View>,
    pub scratch: ScratchPlan,
}

pub enum LoadTarget<'a> {
    First { backend: &'a mut dyn Backend, record: &'a mut LoadRecord },
    Later { stage: &'a mut dyn WeightStage, record: &'a LoadRecord, staged: &'a mut StagedSoFar },
}

#[derive(Default)]
pub struct StagedSoFar {
    pub matrices: usize,
    pub constants: Vec<(View, Vec<f32>)>,
}

impl LoadTarget<'_> {
    pub fn is_gpu(&self) -> bool {
        match self {
            Self::First { record, .. } => record.is_gpu,
            Self::Later { record, .. } => record.is_gpu,
        }
    }

    pub fn reads_matrices(&self) -> bool {
        match self {
            Self::First { backend, .. } => backend.reads_matrices(),
            Self::Later { stage, .. } => stage.reads_matrices(),
        }
    }

    pub fn load_matrix(&mut self, parts: &[MatrixPart], storage: Storage) -> Result<MatrixId> {
        let shape = [parts.iter().map(|part| part.take.len()).sum(), parts.first().map_or(0, |part| part.inputs)];
        match self {
            Self::First { backend, record } => {
                let matrix = backend.load_matrix(parts, storage)?;
                record.matrices.push((matrix, shape));
                Ok(matrix)
            }
            Self::Later { stage, record, staged } => {
                let &(matrix, _) =
                    record.matrices.get(staged.matrices).filter(|it| it.1 == shape).ok_or_else(misfit)?;
                stage.pack(parts, storage)?;
                staged.matrices += 1;
                Ok(matrix)
            }
        }
    }

    pub fn constant(&mut self, values: &[f32]) -> Result<View> {
        match self {
            Self::First { backend, record } => {
                let view = backend.constant(values)?;
                record.constants.push(view);
                Ok(view)
            }
            Self::Later { record, staged, .. } => {
                let view = record.constants.get(staged.constants.len()).filter(|view| view.len() == values.len());
                let view = *view.ok_or_else(misfit)?;
                staged.constants.push((view, values.to_vec()));
                Ok(view)
            }
        }
    }
}

/// Every tensor's shape has been checked against an equal configuration, so only optional tensors can cause this.
pub fn misfit() -> Error {
    let cause = "such as an lm_head.weight that is tied in only one of them";
    Error::Unsupported(format!("the checkpoint has other tensors than the one being served, {cause}"))
}
