//! Loads weight matrices onto the device, and moves the model's own between it and the host.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use baton_kernels::{Error, HostRoom, MatrixId, MatrixImage, MatrixPart, Result, Storage, require};
use bytemuck::{Pod, Zeroable, cast_slice};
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

/// The parts of a matrix that make one band, before they are packed.
pub(crate) struct BandSource<'a> {
    parts: &'a [MatrixPart<'a>],
    packing: Packing,
    pub form: MatrixForm,
    pub order_bytes: usize,
}

impl<'a> BandSource<'a> {
    /// Checks a matrix's parts, and cuts them into bands.
    pub fn all(parts: &'a [MatrixPart<'a>], storage: Storage) -> Result<Vec<Self>> {
        let inputs = parts.first().map_or(0, |part| part.inputs);
        require!(
            inputs > 0 && parts.iter().all(|part| part.inputs == inputs),
            "a matrix needs parts with equal inputs"
        );
        parts.iter().try_for_each(MatrixPart::validate)?;
        let packings = parts.iter().map(|part| Packing::of(part, storage)).collect::<Result<Vec<_>>>()?;
        let lengths: Vec<usize> = packings.chunk_by(|a, b| a == b).map(<[_]>::len).collect();
        let (mut bands, mut rest, mut packings) = (Vec::new(), parts, packings.into_iter());
        for length in lengths {
            let (parts, packing) =
                rest.split_off(..length).zip(packings.nth(length - 1)).expect("a part has a packing");
            let Packing { format, steps, half_steps_per_group, groups, .. } = packing;
            let order = packing.order.as_deref().unwrap_or_default();
            let (outputs, inputs) = (parts.iter().map(|part| part.take.len()).sum(), inputs.max(order.len()));
            let form = MatrixForm { format, outputs, steps, half_steps_per_group, groups, inputs };
            let order_bytes = size_of_val(order);
            if outputs > 0 {
                bands.push(Self { parts, packing, form, order_bytes });
            }
        }
        Ok(bands)
    }

    pub fn bytes(&self) -> usize {
        self.form.bytes(self.form.outputs).iter().sum::<usize>() + self.order_bytes
    }

    /// Gives `put` each piece of the band's memory, with its offset.
    pub fn pack(&self, mut put: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
        let Self { parts, packing, form, .. } = self;
        let ([code_bytes, scale_bytes], padded) = (form.bytes(form.outputs), form.outputs.next_multiple_of(8));
        let batch = (PACKED_AT_ONCE_BYTES / packing.output_bytes()).max(1).next_multiple_of(8);
        for start in (0..padded).step_by(batch) {
            let (codes, scales) = pack(packing, parts, start..padded.min(start + batch));
            let [codes_before, scales_before] = form.bytes(start);
            put(codes_before, &codes)?;
            put(code_bytes + scales_before, cast_slice(&scales))?;
        }
        put(code_bytes + scale_bytes, cast_slice(packing.order.as_deref().unwrap_or_default()))
    }
}

/// What the memory of each of the model's bands holds, in the order of the bands.
pub(crate) struct HostBands(pub Vec<Vec<u8>>);

/// Consecutive outputs that are packed alike.
pub(crate) struct MatrixBand {
    first: usize,
    pub form: MatrixForm,
    pub matrix: GpuMatrix,
    /// The self-test chose these kernels. A matrix that was loaded after it has none.
    pub choice: Option<Arc<KernelChoice>>,
    order_bytes: usize,
    /// This is `None` while the band is released.
    memory: Option<DeviceAllocation>,
}

impl MatrixBand {
    fn load(queue: &mut ComputeQueue, source: &BandSource, first: usize) -> Result<Self> {
        let &BandSource { form, order_bytes, .. } = source;
        let (memory, matrix) = form.allocate(&queue.context, order_bytes)?;
        source.pack(|offset, bytes| queue.upload(bytes, matrix.codes + offset))?;
        Ok(Self { first, form, matrix, choice: None, order_bytes, memory: Some(memory) })
    }

    fn bytes(&self) -> usize {
        self.memory.as_ref().map_or(0, DeviceAllocation::bytes)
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

    /// The image is the memory of one band after another.
    pub fn image(&self) -> MatrixImage {
        let forms = Vec::from_iter(self.bands.iter().map(|band| (band.form, band.order_bytes)));
        MatrixImage { form: format!("{forms:?}"), bytes: self.bands.iter().map(MatrixBand::bytes).sum() }
    }

    /// Lists where on the device each stretch of a piece of the image lies.
    pub fn locate(&self, offset: usize, bytes: usize) -> Result<Vec<(DeviceAddress, Range<usize>)>> {
        let (mut stretches, mut passed, end) = (Vec::new(), 0, offset.saturating_add(bytes));
        for band in &self.bands {
            let (first, last) = (offset.max(passed), end.min(passed + band.bytes()));
            if first < last {
                stretches.push((band.matrix.codes + (first - passed), first - offset..last - offset));
            }
            passed += band.bytes();
        }
        require!(end <= passed, "a matrix of {passed} bytes has no byte {end}");
        Ok(stretches)
    }

    fn load(
        queue: &mut ComputeQueue,
        parts: &[MatrixPart],
        storage: Storage,
        bands: &mut Vec<MatrixBand>,
    ) -> Result<Self> {
        let mut outputs = 0;
        for source in BandSource::all(parts, storage)? {
            bands.push(MatrixBand::load(queue, &source, outputs)?);
            outputs += source.form.outputs;
        }
        Ok(Self { inputs: parts[0].inputs, outputs, bands: std::mem::take(bands) })
    }
}

#[derive(Default)]
pub(crate) struct Matrices {
    all: Vec<Option<DeviceWeights>>,
    /// This many leading matrices are the model's own, and adapters' follow.
    of_model: usize,
    /// The model's bands are here while they are released.
    released: Option<HostBands>,
}

impl Matrices {
    pub fn load(&mut self, queue: &mut ComputeQueue, parts: &[MatrixPart], storage: Storage) -> Result<MatrixId> {
        // After a failure, the bands so far must outlive the copies that are queued for them.
        let mut bands = Vec::new();
        let weights =
            DeviceWeights::load(queue, parts, storage, &mut bands).or_else(|error| queue.drain().and(Err(error)))?;
        self.all.push(Some(weights));
        Ok(MatrixId(self.all.len() as u32 - 1))
    }

    pub fn blank_like(&mut self, context: &Arc<CudaContext>, matrix: MatrixId) -> Result<MatrixId> {
        let original = self.get(matrix)?;
        let blank = |band: &MatrixBand| {
            let (memory, matrix) = band.form.allocate(context, band.order_bytes)?;
            Ok(MatrixBand { matrix, choice: band.choice.clone(), memory: Some(memory), ..*band })
        };
        let weights = DeviceWeights { bands: original.bands.iter().map(blank).collect::<Result<_>>()?, ..*original };
        self.all.push(Some(weights));
        Ok(MatrixId(self.all.len() as u32 - 1))
    }

    pub fn write_image(&self, queue: &mut ComputeQueue, matrix: MatrixId, offset: usize, bytes: &[u8]) -> Result<()> {
        require!(matrix.0 as usize >= self.of_model, "matrix {} cannot be overwritten", matrix.0);
        let stretches = self.get(matrix)?.locate(offset, bytes.len())?;
        stretches.into_iter().try_for_each(|(address, stretch)| queue.upload(&bytes[stretch], address))
    }

    pub fn free(&mut self, queue: &mut ComputeQueue, matrix: MatrixId) {
        // If the device has failed, the next step reports it.
        let _ = queue.drain();
        if let Some(entry) = self.all.get_mut(matrix.0 as usize) {
            *entry = None;
        }
    }

    pub fn get(&self, matrix: MatrixId) -> Result<&DeviceWeights> {
        require!(self.released.is_none(), "the weights are released");
        let found = self.all.get(matrix.0 as usize).and_then(Option::as_ref);
        found.ok_or_else(|| Error::Invalid(format!("{matrix:?} is not loaded")))
    }

    pub fn get_all(&self, matrices: &[MatrixId]) -> Result<Vec<&DeviceWeights>> {
        matrices.iter().map(|&matrix| self.get(matrix)).collect()
    }

    pub fn bands(&mut self) -> impl Iterator<Item = &mut MatrixBand> {
        self.all.iter_mut().flatten().flat_map(|weights| &mut weights.bands)
    }

    pub fn bytes(&self) -> usize {
        self.all.iter().flatten().flat_map(|weights| &weights.bands).map(MatrixBand::bytes).sum()
    }

    /// Notes that the matrices so far are the model's own.
    pub fn finish_model(&mut self) {
        self.of_model = self.all.len();
    }

    /// Lists the form, and the bytes of the order, of each band of each of the model's matrices.
    pub fn model_forms(&self) -> Vec<Vec<(MatrixForm, usize)>> {
        let forms = |weights: &DeviceWeights| weights.bands.iter().map(|band| (band.form, band.order_bytes)).collect();
        self.all[..self.of_model].iter().flatten().map(forms).collect()
    }

    fn model_bands(&mut self) -> impl Iterator<Item = &mut MatrixBand> {
        self.all[..self.of_model].iter_mut().flatten().flat_map(|weights| &mut weights.bands)
    }

    /// Overwrites the bands where they lie, so the device needs no room for a second copy, and graphs stay valid.
    pub fn replace(&mut self, queue: &mut ComputeQueue, next: HostBands, progress: &AtomicU64) -> Result<()> {
        if let Some(released) = &mut self.released {
            *released = next;
            return Ok(());
        }
        require!(
            self.model_bands().map(|band| band.bytes()).eq(next.0.iter().map(Vec::len)),
            "the bands differ in size"
        );
        upload(queue, &next, self.model_bands().map(|band| band.matrix), progress)
    }

    pub fn release(&mut self, queue: &mut ComputeQueue, progress: &AtomicU64) -> Result<()> {
        if self.released.is_some() {
            return Ok(());
        }
        let mut room = HostRoom::default();
        let download = |band: &mut MatrixBand| {
            room.take(band.bytes())?;
            let mut bytes = vec![0; band.bytes()];
            progress.fetch_add(1, Ordering::Relaxed);
            queue.download(band.matrix.codes, &mut bytes).map(|()| bytes)
        };
        let bands = self.model_bands().map(download).collect::<Result<_>>()?;
        self.released = Some(HostBands(bands));
        self.model_bands().for_each(|band| (band.memory, band.matrix) = (None, GpuMatrix::default()));
        Ok(())
    }

    pub fn resume(&mut self, queue: &mut ComputeQueue, progress: &AtomicU64) -> Result<()> {
        let Some(released) = &self.released else { return Ok(()) };
        let allocate = |(form, order_bytes): (MatrixForm, usize)| form.allocate(&queue.context, order_bytes);
        let places = self.model_forms().into_iter().flatten().map(allocate).collect::<Result<Vec<_>>>()?;
        upload(queue, released, places.iter().map(|(_, matrix)| *matrix), progress)?;
        for (band, (memory, matrix)) in self.model_bands().zip(places) {
            (band.memory, band.matrix) = (Some(memory), matrix);
        }
        self.released = None;
        Ok(())
    }
}

/// Leaves no copy queued, even after an error.
fn upload(
    queue: &mut ComputeQueue,
    bands: &HostBands,
    places: impl Iterator<Item = GpuMatrix>,
    progress: &AtomicU64,
) -> Result<()> {
    let queued = bands.0.iter().zip(places).try_for_each(|(bytes, place)| {
        progress.fetch_add(1, Ordering::Relaxed);
        queue.upload(bytes, place.codes)
    });
    queued.and(queue.drain())
}
