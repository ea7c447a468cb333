//! Keeps the weights that workers have packed in memory, for the process that restarts them.

use baton_engine::{Checkpoint, Isa, Quantize, Shard, SharedFile, hold_weights};
use parking_lot::Mutex;

use crate::args::{EngineArgs, ModelFolders};

pub struct HeldWeights {
    folders: ModelFolders,
    /// These are the parts of the model that engines load. There are none if each has weights of its own, or if the
    /// weights may be replaced, since the first ones would then never be given back.
    shards: Vec<Shard>,
    quantize: Option<Quantize>,
    isa: Option<Isa>,
    files: Mutex<Vec<SharedFile>>,
}

impl HeldWeights {
    pub fn new(flags: &EngineArgs, folders: &ModelFolders) -> Self {
        let is_held = !flags.private_weights && flags.weights_dir.is_none();
        let shape = flags.shape().ok().filter(|_| is_held);
        let shards = shape.iter().flat_map(|shape| (0..shape.members()).map(|member| shape.shard(member))).collect();
        Self { folders: folders.clone(), shards, quantize: flags.quantize, isa: flags.isa, files: Mutex::default() }
    }

    /// Takes hold of what a worker has just loaded, and lets go of weights whose files have changed since.
    pub fn renew(&self) {
        if self.shards.is_empty() {
            return;
        }
        let mut files = Vec::new();
        let draft = self.folders.draft.as_ref().map(|draft| (Checkpoint::open(draft), &[Shard::WHOLE][..]));
        for (checkpoint, shards) in [(self.folders.checkpoint(), &self.shards[..])].into_iter().chain(draft) {
            // Weights that cannot be held only make the next start slower.
            let Ok(checkpoint) = checkpoint else { continue };
            let hold = |&shard| hold_weights(&checkpoint, shard, self.quantize, self.isa).ok().flatten();
            files.extend(shards.iter().filter_map(hold));
        }
        *self.files.lock() = files;
    }
}
