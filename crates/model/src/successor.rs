//! Loads another checkpoint of a running model beside its steps, and later puts it in the place of the present one.
//!
//! Both are loaded by the same code, so the successor has the bits of a fresh load. All that can be wrong with it shows
//! while it is staged.

use std::path::Path;

use baton_kernels::{Backend, StagedMatrices, View, WeightStage};

use crate::config::ConfigFields;
use crate::forward::{LoadPlan, LoadedModel, ModelBlocks};
use crate::load_target::{LoadRecord, LoadTarget, StagedSoFar, misfit};
use crate::spread::WholeExperts;
use crate::{Checkpoint, DrafterInfo, DrafterSource, Error, Result, ensure};

/// A refusal names at most this many settings.
const MOST_DIFFERENCES: usize = 6;

/// How a running model was loaded. It holds no file, and any thread may use it.
pub struct ModelRecipe {
    plan: LoadPlan,
    record: LoadRecord,
    computation: String,
    settings: ConfigFields,
    context: Option<usize>,
    drafter_source: Option<DrafterSource>,
    drafter: Option<DrafterInfo>,
}

/// A successor that is ready, and no longer depends on its files.
pub struct StagedModel {
    blocks: ModelBlocks,
    experts: Vec<WholeExperts>,
    matrices: StagedMatrices,
    constants: Vec<(View, Vec<f32>)>,
    fingerprint: String,
}

impl ModelRecipe {
    pub fn new(checkpoint: &Checkpoint, model: &LoadedModel, plan: LoadPlan) -> Self {
        Self {
            plan,
            record: model.record().clone(),
            computation: checkpoint.config().computation(),
            settings: checkpoint.config().settings.clone(),
            context: checkpoint.context,
            drafter_source: checkpoint.drafter_source.clone(),
            drafter: checkpoint.drafter_info(),
        }
    }

    /// Opens a folder as the running model's was opened, and refuses it if it holds another model.
    pub fn open(&self, folder: &Path) -> Result<Checkpoint> {
        let checkpoint = Checkpoint::open(folder)?.watching_values().with_context(self.context);
        if checkpoint.config().computation() != self.computation {
            let mut differences = checkpoint.config().settings.differences(&self.settings);
            differences.truncate(MOST_DIFFERENCES);
            let cause = if differences.is_empty() {
                "its files for images, pooling or quantization differ".into()
            } else {
                format!("in config.json, {}", differences.join(", "))
            };
            return Err(Error::Unsupported(format!("the checkpoint is not of the model being served: {cause}")));
        }
        let checkpoint = checkpoint.with_drafter(self.drafter_source.as_ref())?;
        // Pages and pairs are named after the drafter.
        ensure!(checkpoint.drafter_info() == self.drafter, Unsupported, "the drafter has changed since it was loaded");
        Ok(checkpoint)
    }

    /// Reads and checks all of a checkpoint that [`open`](Self::open) gave.
    pub fn stage(&self, checkpoint: &Checkpoint, mut stage: Box<dyn WeightStage>) -> Result<StagedModel> {
        let (record, mut staged) = (&self.record, StagedSoFar::default());
        let target = LoadTarget::Later { stage: stage.as_mut(), record, staged: &mut staged };
        let (blocks, summary) = ModelBlocks::load(checkpoint, target, self.plan)?;
        let is_whole = staged.matrices == record.matrices.len() && staged.constants.len() == record.constants.len();
        if !is_whole || summary.scratch != record.scratch {
            return Err(misfit());
        }
        let (matrices, fingerprint) = stage.finish(&|| checkpoint.fingerprint().to_owned())?;
        Ok(StagedModel { blocks, experts: summary.experts, matrices, constants: staged.constants, fingerprint })
    }
}

impl StagedModel {
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// No step may be in flight. It fails only if the device does.
    pub fn replace(self, model: &mut LoadedModel, backend: &mut dyn Backend) -> Result<()> {
        self.constants.iter().try_for_each(|(view, values)| backend.write(values, *view))?;
        backend.replace_matrices(self.matrices, &model.progress())?;
        model.take_weights(self.blocks, self.experts);
        Ok(())
    }
}
