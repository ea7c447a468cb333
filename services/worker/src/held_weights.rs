//! Keeps the weights that workers have packed in memory, for the process that restarts them.

use std::path::PathBuf;

use baton_engine::GroupShape;
use baton_engine::{Checkpoint, DrafterSource, Isa, Quantize, Shard, SharedFile, hold_weights};
use parking_lot::Mutex;

use crate::args::{EngineArgs, ModelFolders};

pub struct HeldWeights {
    /// Each folder, its drafter, and the parts of it that engines load.
    models: Vec<(PathBuf, Option<DrafterSource>, Vec<Shard>)>,
    quantize: Option<Quantize>,
    isa: Option<Isa>,
    files: Mutex<Vec<SharedFile>>,
}

impl HeldWeights {
    pub fn new(flags: &EngineArgs, folders: &ModelFolders) -> Self {
        let shape = GroupShape { ranks: flags.tp, stages: flags.pp };
        let mut models = vec![(
            folders.model.clone(),
            folders.drafter.clone(),
            (0..shape.members()).map(|member| shape.shard(member)).collect(),
        )];
        models.extend(folders.draft.clone().map(|draft| (draft, None, vec![Shard::WHOLE])));
        models.retain(|_| !flags.private_weights);
        Self { models, quantize: flags.quantize, isa: flags.isa, files: Mutex::default() }
    }

    /// Takes hold of what a worker has just loaded, and lets go of weights whose files have changed since.
    pub fn renew(&self) {
        let mut files = Vec::new();
        // Weights that cannot be held only make the next start slower.
        for (folder, drafter, shards) in &self.models {
            let Ok(checkpoint) = Checkpoint::open(folder).and_then(|it| it.with_drafter(drafter.as_ref())) else {
                continue;
            };
            let hold = |&shard| hold_weights(&checkpoint, shard, self.quantize, self.isa).ok().flatten();
            files.extend(shards.iter().filter_map(hold));
        }
        *self.files.lock() = files;
    }
}
