//! Packs a model's next matrices beside its present ones, with threads of its own, so that changing them takes no time.

use baton_kernels::{MatrixPart, Result, StageOpener, StagedMatrices, Storage, WeightStage};

use crate::isa::DetectedIsa;
use crate::matmul::PackedMatrix;
use crate::shared_file::weights_name;
use crate::thread_pool::ThreadPool;
use crate::weight_memory::WeightMemory;

/// All of a model's own matrices, in the order of their ids.
pub struct PackedModel {
    pub matrices: Vec<PackedMatrix>,
    pub memory: WeightMemory,
    pub fingerprint: String,
}

struct CpuStage {
    isa: DetectedIsa,
    pool: ThreadPool,
    memory: WeightMemory,
    matrices: Vec<PackedMatrix>,
}

pub fn opener(isa: DetectedIsa, threads: usize) -> StageOpener {
    Box::new(move |key| {
        let memory = WeightMemory::named(key.map(weights_name).as_deref());
        Ok(Box::new(CpuStage { isa, pool: ThreadPool::new(threads)?, memory, matrices: Vec::new() }))
    })
}

impl WeightStage for CpuStage {
    fn pack(&mut self, parts: &[MatrixPart], storage: Storage) -> Result<()> {
        self.matrices.push(PackedMatrix::pack(parts, storage, self.isa, &self.pool, &mut self.memory)?);
        Ok(())
    }

    fn reads_matrices(&self) -> bool {
        !self.memory.is_packed()
    }

    fn finish(self: Box<Self>, fingerprint: &dyn Fn() -> String) -> Result<(StagedMatrices, String)> {
        let Self { mut memory, matrices, .. } = *self;
        let fingerprint = memory.finish(fingerprint)?;
        Ok((Box::new(PackedModel { matrices, memory, fingerprint: fingerprint.clone() }), fingerprint))
    }
}
