//! Prepares the next weights of the engine for one device.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use baton_kernels::StageOpener;
use baton_model::{Error, ModelRecipe, Result, Shard, StagedModel};
use parking_lot::Mutex;

use crate::engine::WeightUpdater;
use crate::options::EngineOptions;
use crate::sharing::weights_key;

pub struct DeviceUpdater {
    recipe: ModelRecipe,
    open_stage: StageOpener,
    shard: Shard,
    options: EngineOptions,
    /// This is locked for the whole of a `prepare`.
    prepared: Mutex<Option<StagedModel>>,
}

impl DeviceUpdater {
    pub fn new(recipe: ModelRecipe, open_stage: StageOpener, shard: Shard, options: EngineOptions) -> Self {
        Self { recipe, open_stage, shard, options, prepared: Mutex::default() }
    }

    /// Takes the prepared weights if they have this fingerprint. It never waits.
    pub fn take(&self, fingerprint: &str) -> Result<StagedModel> {
        let taken = self.prepared.try_lock().and_then(|mut it| it.take_if(|it| it.fingerprint() == fingerprint));
        taken.ok_or_else(|| not_prepared(fingerprint))
    }

    fn stage(&self, folder: &Path) -> Result<StagedModel> {
        let (checkpoint, EngineOptions { share_weights, quantize, isa, media_only, .. }) =
            (self.recipe.open(folder)?, &self.options);
        // It is the key of a fresh engine, so one that starts from this folder later shares the weights too.
        let key = weights_key(&checkpoint, self.shard, *quantize, *isa, *media_only).ok().filter(|_| *share_weights);
        self.recipe.stage(&checkpoint, (self.open_stage)(key)?)
    }
}

pub fn not_prepared(fingerprint: &str) -> Error {
    Error::BadStep(format!("the weights {fingerprint} are not prepared"))
}

impl WeightUpdater for DeviceUpdater {
    fn prepare(&self, folder: &Path) -> Result<String> {
        let mut prepared = self.prepared.lock();
        *prepared = None;
        // An index in a file that is being rewritten can be wrong although it was checked.
        let staged = catch_unwind(AssertUnwindSafe(|| self.stage(folder)));
        let staged =
            staged.unwrap_or_else(|_| Err(Error::Malformed(format!("cannot make sense of {}", folder.display()))));
        Ok(prepared.insert(staged?).fingerprint().to_owned())
    }

    fn discard(&self) {
        *self.prepared.lock() = None;
    }
}
