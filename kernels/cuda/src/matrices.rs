//! Loads weight matrices onto the device.

use std::ops::Range;
use std::sync::Arc;

use baton_kernels::{Error, MatrixId, MatrixPart, Result, Storage, require};
use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::buffers::FLOAT;
use crate::driver::{CudaContext, DeviceAddress, DeviceAllocation};
use crate::pack::{Packing, WeightFormat, pack};
use crate::queue::ComputeQueue;
use crate::variants::KernelChoice;

/// Bounds the host memory that loading a matrix takes.
const PACKED_AT_ONCE_BYTES: usize = 32 << 20;

/// This and `GpuShape` mirror structs in `device/weights.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GpuMatrix {
    pub codes: DeviceAddress,
    pub scales: DeviceAddress,
    order: DeviceAddress,
}

impl GpuMatrix {
    pub fn is_reordered(self) -> bool {
        self.order != DeviceAddress::default()
    }
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GpuShape {
    format: u32,
    pub outputs: u32,
    pub steps: u32,
    half_steps_per_group: u32,
    groups: u32,
}

/// All that decides which kernel suits a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct MatrixForm {
    pub format: WeightFormat,
    pub outputs: usize,
    pub steps: usize,
    pub half_steps_per_group: usize,
    pub groups: usize,
    /// The input has this many columns. If they were reordered, the packed input's are counted.
    pub inputs: usize,
}

impl MatrixForm {
    pub fn shape(self) -> GpuShape {
        let [outputs, steps, half_steps_per_group, groups] =
            [self.outputs, self.steps, self.half_steps_per_group, self.groups].map(|count| count as u32);
        GpuShape { format: self.format as u32, outputs, steps, half_steps_per_group, groups }
    }

    /// Returns the bytes of codes and of scales for this many outputs.
    pub fn bytes(self, outputs: usize) -> [usize; 2] {
        [self.steps * self.format.step_bytes(), self.groups * FLOAT].map(|bytes| outputs.next_multiple_of(8) * bytes)
    }

    /// Allocates the codes, the scales and `order_bytes` more.
    pub fn allocate(self, context: &Arc<CudaContext>, order_bytes: usize) -> Result<(DeviceAllocation, GpuMatrix)> {
        let [code_bytes, scale_bytes] = self.bytes(self.outputs);
        let memory = DeviceAllocation::new(context, code_bytes + scale_bytes + order_bytes, "weights")?;
        let (codes, scales) = (memory.address(), memory.address() + code_bytes);
        let order = if order_bytes == 0 { DeviceAddress::default() } else { scales + scale_bytes };
        Ok((memory, GpuMatrix { codes, scales, order }))
    }

    /// Skips the matrix's first `outputs` outputs, which must be a multiple of eight.
    pub fn skip(self, matrix: GpuMatrix, outputs: usize) -> GpuMatrix {
        let [code_bytes, scale_bytes] = self.bytes(outputs);
        GpuMatrix { codes: matrix.codes + code_bytes, scales: matrix.scales + scale_bytes, ..matrix }
    }
}

/// Consecutive outputs that are packed alike.
pub(crate) struct MatrixBand {
    first: usize,
    pub form: MatrixForm,
    pub matrix: GpuMatrix,
    /// The self-test chose these kernels. A matrix that was loaded after it has none.
    pub choice: Option<Arc<KernelChoice>>,
    memory: DeviceAllocation,
}

impl MatrixBand {
    fn load(queue: &mut ComputeQueue, parts: &[MatrixPart], packing: &Packing, first: usize) -> Result<Self> {
        let &Packing { format, steps, half_steps_per_group, groups, .. } = packing;
        let order = packing.order.as_deref().unwrap_or_default();
        let (outputs, inputs) = (parts.iter().map(|part| part.take.len()).sum(), parts[0].inputs.max(order.len()));
        let form = MatrixForm { format, outputs, steps, half_steps_per_group, groups, inputs };
        let (memory, matrix) = form.allocate(&queue.context, size_of_val(order))?;

        let padded = outputs.next_multiple_of(8);
        let batch = (PACKED_AT_ONCE_BYTES / packing.output_bytes()).max(1).next_multiple_of(8);
        for start in (0..padded).step_by(batch) {
            let ((codes, scales), to) =
                (pack(packing, parts, start..padded.min(start + batch)), form.skip(matrix, start));
            queue.upload(&codes, to.codes)?;
            queue.upload(&scales, to.scales)?;
        }
        queue.upload(order, matrix.order)?;
        Ok(Self { first, form, matrix, choice: None, memory })
    }

    /// Returns its place among the matrix's outputs.
    pub fn outputs(&self) -> Range<usize> {
        self.first..self.first + self.form.outputs
    }
}

pub(crate) struct DeviceWeights {
    pub inputs: usize,
    pub outputs: usize,
    pub bands: Vec<MatrixBand>,
}

impl DeviceWeights {
    /// Tells whether one launch can serve both.
    pub fn is_like(&self, other: &Self) -> bool {
        let form = |band: &MatrixBand| band.form;
        self.inputs == other.inputs && self.bands.iter().map(form).eq(other.bands.iter().map(form))
    }

    fn load(
        queue: &mut ComputeQueue,
        parts: &[MatrixPart],
        storage: Storage,
        bands: &mut Vec<MatrixBand>,
    ) -> Result<Self> {
        let inputs = parts.first().map_or(0, |part| part.inputs);
        require!(
            inputs > 0 && parts.iter().all(|part| part.inputs == inputs),
            "a matrix needs parts with equal inputs"
        );
        parts.iter().try_for_each(MatrixPart::validate)?;
        let packings = parts.iter().map(|part| Packing::of(part, storage)).collect::<Result<Vec<_>>>()?;
        let (mut outputs, mut rest) = (0, parts);
        for alike in packings.chunk_by(|a, b| a == b) {
            let parts = rest.split_off(..alike.len()).expect("every part has a packing");
            if parts.iter().any(|part| !part.take.is_empty()) {
                let band = MatrixBand::load(queue, parts, &alike[0], outputs)?;
                outputs += band.form.outputs;
                bands.push(band);
            }
        }
        Ok(Self { inputs, outputs, bands: std::mem::take(bands) })
    }
}

#[derive(Default)]
pub(crate) struct Matrices(Vec<Option<DeviceWeights>>);

impl Matrices {
    pub fn load(&mut self, queue: &mut ComputeQueue, parts: &[MatrixPart], storage: Storage) -> Result<MatrixId> {
        // After a failure, the bands so far must outlive the copies that are queued for them.
        let mut bands = Vec::new();
        let weights =
            DeviceWeights::load(queue, parts, storage, &mut bands).or_else(|error| queue.drain().and(Err(error)))?;
        self.0.push(Some(weights));
        Ok(MatrixId(self.0.len() as u32 - 1))
    }

    pub fn free(&mut self, queue: &mut ComputeQueue, matrix: MatrixId) {
        // If the device has failed, the next step reports it.
        let _ = queue.drain();
        if let Some(entry) = self.0.get_mut(matrix.0 as usize) {
            *entry = None;
        }
    }

    pub fn get(&self, matrix: MatrixId) -> Result<&DeviceWeights> {
        let found = self.0.get(matrix.0 as usize).and_then(Option::as_ref);
        found.ok_or_else(|| Error::Invalid(format!("{matrix:?} is not loaded")))
    }

    pub fn get_all(&self, matrices: &[MatrixId]) -> Result<Vec<&DeviceWeights>> {
        matrices.iter().map(|&matrix| self.get(matrix)).collect()
    }

    pub fn bands(&mut self) -> impl Iterator<Item = &mut MatrixBand> {
        self.0.iter_mut().flatten().flat_map(|weights| &mut weights.bands)
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().flatten().flat_map(|weights| &weights.bands).map(|band| band.memory.bytes()).sum()
    }
}
