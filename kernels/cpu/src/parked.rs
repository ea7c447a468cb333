//! Keeps released matrices in a temporary file. Their checkpoint would not do, since a trainer overwrites it.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

use baton_kernels::{Error, Result};

use crate::matmul::{PackedMatrix, PanelSegment, PanelShape};
use crate::stage::PackedModel;
use crate::thread_pool::ThreadPool;
use crate::weight_memory::WeightMemory;

struct ParkedSegment {
    shape: PanelShape,
    outputs: usize,
    bytes: usize,
}

pub struct ParkedModel {
    /// This has the segments' panels, end to end. It has no name, and so goes with the process.
    file: File,
    /// Each matrix has its number of inputs, and its segments.
    matrices: Vec<(usize, Vec<ParkedSegment>)>,
    /// Engines that shared the matrices do so again when they resume.
    shared_name: Option<String>,
    fingerprint: String,
}

impl ParkedModel {
    pub fn write<'a>(
        matrices: impl Iterator<Item = &'a PackedMatrix>,
        memory: &WeightMemory,
        fingerprint: &str,
        progress: &AtomicU64,
    ) -> Result<Self> {
        let (mut file, mut parked) = (tempfile::tempfile().map_err(failure)?, Vec::new());
        for matrix in matrices {
            let mut segments = Vec::new();
            for PanelSegment { shape, outputs, panels, .. } in &matrix.segments {
                file.write_all(bytemuck::cast_slice(panels.words())).map_err(failure)?;
                segments.push(ParkedSegment { shape: shape.clone(), outputs: *outputs, bytes: panels.len() });
            }
            parked.push((matrix.inputs, segments));
            progress.fetch_add(1, Ordering::Relaxed);
        }
        Ok(Self { file, matrices: parked, shared_name: memory.name().map(Into::into), fingerprint: fingerprint.into() })
    }

    pub fn read(&self, pool: &ThreadPool, progress: &AtomicU64) -> Result<PackedModel> {
        let (mut memory, mut matrices, mut offset) = (WeightMemory::named(self.shared_name.as_deref()), Vec::new(), 0);
        for (inputs, segments) in &self.matrices {
            let mut matrix = PackedMatrix { inputs: *inputs, outputs: 0, segments: Vec::new() };
            for &ParkedSegment { ref shape, outputs, bytes } in segments {
                let mut panels = memory.allocate(bytes, pool)?;
                if !memory.is_packed() {
                    self.file.read_exact_at(bytemuck::cast_slice_mut(panels.words_mut()), offset).map_err(failure)?;
                }
                offset += bytes as u64;
                matrix.segments.push(PanelSegment {
                    shape: shape.clone(),
                    first_output: matrix.outputs,
                    outputs,
                    panels,
                });
                matrix.outputs += outputs;
            }
            matrices.push(matrix);
            progress.fetch_add(1, Ordering::Relaxed);
        }
        let fingerprint = memory.finish(|| self.fingerprint.clone())?;
        Ok(PackedModel { matrices, memory, fingerprint })
    }
}

fn failure(error: io::Error) -> Error {
    let folder = std::env::temp_dir();
    Error::Device(format!("cannot keep the weights in {}: {error}; TMPDIR names another folder", folder.display()))
}
