//! Moves a shard's weights from a checkpoint to a back end.

use std::collections::HashSet;
use std::ops::Range;

use baton_kernels::{Floats, HeadShape, MatrixId, MatrixPart, Norm, Storage, View, Weights};

use crate::config::{DecoderConfig, LayerConfig, NormStyle, Quantization};
use crate::ensure;
use crate::formats;
use crate::load_target::LoadTarget;
use crate::part_source::PartSource;
use crate::scratch::{ScratchBuffer, ScratchPlan, ScratchSlot};
use crate::spread::WholeExperts;
use crate::stacked::StackedProjection;
use crate::tensors::{Tensor, Tensors};
use crate::{Checkpoint, Result, Shard, Slice};

/// Published checkpoints keep the decoder under one of these prefixes.
const DECODER_PREFIXES: [&str; 8] = [
    "model.",
    "",
    "model.text_model.",
    "language_model.model.",
    "model.language_model.",
    "backbone.",
    "transformer.",
    "thinker.model.",
];

/// After that prefix, a layer's number follows one of these.
const LAYER_LISTS: [&str; 4] = ["layers.", "encoder.layers.", "blocks.", "h."];

/// Some outputs of one stored projection.
#[derive(Clone, Debug)]
pub struct ProjectionPart {
    /// The name lacks the final `.weight`.
    pub name: String,
    /// The whole projection has this many outputs.
    pub outputs: usize,
    pub take: Range<usize>,
}

impl ProjectionPart {
    pub fn whole(name: String, outputs: usize) -> Self {
        Self { name, outputs, take: 0..outputs }
    }

    /// Takes the outputs of some of the projection's `all` heads.
    pub fn heads(name: String, all: usize, heads: &Range<usize>, width: usize) -> Self {
        Self { name, outputs: all * width, take: heads.start * width..heads.end * width }
    }

    /// Finds this part in a tensor of `outputs` outputs, in which its projection starts at `offset`.
    pub fn within(&self, offset: usize, outputs: usize) -> Self {
        Self { name: self.name.clone(), outputs, take: offset + self.take.start..offset + self.take.end }
    }
}

/// A projection, or this rank's outputs of one.
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    pub matrix: MatrixId,
    pub bias: Option<View>,
    pub outputs: usize,
}

/// A stored projection that adapters may update, and where this shard computes it.
pub struct AdapterTarget {
    /// The part's name starts at the list of layers, without the checkpoint's prefix.
    pub part: ProjectionPart,
    pub inputs: usize,
    pub matrix: MatrixId,
    pub first_column: usize,
}

/// What a load found out besides its blocks.
pub struct LoadSummary {
    pub targets: Vec<AdapterTarget>,
    pub scratch: ScratchPlan,
    pub attention: Vec<HeadShape>,
    pub experts: Vec<WholeExperts>,
}

pub struct WeightLoader<'a> {
    pub backend: LoadTarget<'a>,
    pub shard: Shard,
    /// The projections that `--quantize` applies to are stored this way.
    pub storage: Storage,
    /// The names of the decoder's tensors begin with this.
    pub prefix: &'static str,
    /// The blocks being loaded will see at most this many rows.
    pub rows: usize,
    tensors: &'a Tensors,
    quantization: Option<Quantization>,
    /// A layer with experts has this many.
    expert_count: usize,
    used: HashSet<&'a str>,
    /// These tensors have been read since the last matrix was packed.
    mapped: Vec<Tensor<'a>>,
    targets: Vec<AdapterTarget>,
    scratch: ScratchPlan,
    attention: Vec<HeadShape>,
    experts: Vec<WholeExperts>,
}

impl<'a> WeightLoader<'a> {
    pub fn new(checkpoint: &'a Checkpoint, backend: LoadTarget<'a>, shard: Shard, storage: Storage) -> Result<Self> {
        let quantization = checkpoint.config().quantization;
        checkpoint.config().check_quantize(storage != Storage::Native)?;
        let mut loader = Self {
            backend,
            shard,
            storage,
            prefix: "",
            rows: 0,
            tensors: checkpoint.tensors(),
            quantization,
            expert_count: checkpoint
                .config()
                .decoder
                .layers
                .iter()
                .find_map(LayerConfig::experts)
                .map_or(0, |it| it.count),
            used: HashSet::new(),
            mapped: Vec::new(),
            targets: Vec::new(),
            scratch: ScratchPlan::default(),
            attention: Vec::new(),
            experts: Vec::new(),
        };
        let table = format!("{}.weight", checkpoint.config().decoder.embedding_name);
        loader.prefix = loader.prefix_of(&table, &DECODER_PREFIXES);
        Ok(loader)
    }

    /// Returns the first prefix under which the tensor exists, or else the first, which an error will then name.
    pub fn prefix_of(&self, name: &str, prefixes: &[&'static str]) -> &'static str {
        prefixes.iter().find(|prefix| self.find(&format!("{prefix}{name}")).is_some()).unwrap_or(&prefixes[0])
    }

    pub fn find(&self, name: &str) -> Option<Tensor<'a>> {
        self.tensors.find(name)
    }

    fn tensor(&mut self, name: &str) -> Result<Tensor<'a>> {
        let tensor = self.tensors.get(name)?;
        self.note_read(tensor);
        Ok(tensor)
    }

    fn note_read(&mut self, tensor: Tensor<'a>) {
        self.used.insert(tensor.name);
        self.mapped.push(tensor);
    }

    pub fn values(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        Ok(self.tensor(name)?.shaped(shape)?.floats()?.to_vec())
    }

    pub fn integers(&mut self, name: &str, shape: &[usize]) -> Result<Vec<i64>> {
        self.tensor(name)?.shaped(shape)?.integers()
    }

    pub fn constant(&mut self, values: &[f32]) -> Result<View> {
        self.backend.constant(values)
    }

    pub fn norm(&mut self, name: &str, width: usize, style: NormStyle) -> Result<Norm> {
        let weight = self.values(&format!("{name}.weight"), &[width])?;
        let mut norm = self.norm_of(weight, width, style)?;
        if style.bias {
            let bias = self.values(&format!("{name}.bias"), &[width])?;
            norm.bias = Some(self.constant(&bias)?);
        }
        Ok(norm)
    }

    /// Loads a norm with no bias over each run of `width` columns.
    pub fn norm_of(&mut self, mut weight: Vec<f32>, width: usize, style: NormStyle) -> Result<Norm> {
        weight.iter_mut().for_each(|value| *value += style.offset);
        Ok(Norm { kind: style.kind, width, epsilon: style.epsilon, weight: self.constant(&weight)?, bias: None })
    }

    /// Makes a norm that has no weights.
    pub fn unweighted_norm(&mut self, width: usize, style: NormStyle) -> Result<Norm> {
        self.norm_of(vec![1.0; width], width, NormStyle { offset: 0.0, ..style })
    }

    /// Lets the tensors whose names begin with `prefix` go unread.
    pub fn skip(&mut self, prefix: &str) {
        self.used.extend(self.tensors.iter().map(|tensor| tensor.name).filter(|name| name.starts_with(prefix)));
    }

    /// Returns this rank's share of a projection's outputs.
    pub fn share(&self, name: String, outputs: usize) -> Result<ProjectionPart> {
        let ranks = self.shard.ranks;
        ensure!(ranks <= outputs, Unsupported, "--tp {ranks} is more than the {outputs} outputs of {name}");
        Ok(ProjectionPart { name, outputs, take: self.shard.share(outputs) })
    }

    /// Finds a projection as it is stored.
    pub fn stored(&mut self, part: &ProjectionPart, inputs: usize) -> Result<PartSource<'a>> {
        let (shape, take) = ([part.outputs, inputs], part.take.clone());
        let (source, read) =
            PartSource::find(self.tensors, &part.name, shape, take, self.quantization, self.expert_count)?;
        read.into_iter().for_each(|tensor| self.note_read(tensor));
        Ok(source)
    }

    /// Stacks the parts' outputs into one matrix.
    pub fn matrix(&mut self, parts: &[ProjectionPart], inputs: usize, storage: Storage) -> Result<MatrixId> {
        let stored = parts.iter().map(|part| self.stored(part, inputs)).collect::<Result<Vec<_>>>()?;
        let copies: Vec<_> = stored.iter().map(|source| source.copy(self.backend.reads_matrices())).collect();
        let parts: Vec<_> = stored.iter().zip(&copies).map(|(source, copy)| source.part(copy)).collect();
        let matrix = self.backend.load_matrix(&parts, storage)?;
        self.release_mapped();
        Ok(matrix)
    }

    /// Hashing the tensors while they are mapped saves the fingerprint from reading them again.
    fn release_mapped(&mut self) {
        if self.backend.reads_matrices() {
            for tensor in &self.mapped {
                tensor.hash_and_release();
            }
        }
        self.mapped.clear();
    }

    /// Looks for a projection in which all of a layer's experts are stacked. `shape` is one's outputs and inputs.
    pub fn stack(&self, name: &str, experts: usize, shape: [usize; 2]) -> StackedProjection<'a> {
        StackedProjection::find(self.tensors, name, experts, shape)
    }

    /// Makes a matrix of the `takes` of each `held` expert in a stack, and returns them with all biases, end to end.
    pub fn unstack(
        &mut self,
        mut stack: StackedProjection<'a>,
        held: &Range<usize>,
        takes: &[Range<usize>],
        has_bias: bool,
    ) -> Result<(Vec<MatrixId>, Vec<f32>)> {
        let (mut matrices, mut biases) = (Vec::new(), Vec::new());
        for number in 0..stack.experts {
            let is_held = held.contains(&number);
            matrices.extend(stack.with_expert(number, is_held && self.backend.reads_matrices(), |expert| {
                if has_bias {
                    let bias = expert.bias()?;
                    takes.iter().for_each(|take| biases.extend_from_slice(&bias[take.clone()]));
                }
                let parts = takes.iter().map(|take| expert.part(self.quantization, take.clone()));
                let parts = parts.collect::<Result<Vec<_>>>()?;
                is_held.then(|| self.backend.load_matrix(&parts, self.storage)).transpose()
            })?);
        }
        stack.all.tensors_read().for_each(|tensor| self.note_read(tensor));
        self.release_mapped();
        Ok((matrices, biases))
    }

    /// Returns the parts' biases, end to end.
    pub fn biases(&mut self, parts: &[ProjectionPart]) -> Result<Vec<f32>> {
        let mut biases = Vec::new();
        for part in parts {
            biases.extend(&self.values(&format!("{}.bias", part.name), &[part.outputs])?[part.take.clone()]);
        }
        Ok(biases)
    }

    /// Makes a matrix of some rows of a dense tensor.
    pub fn rows_of(&mut self, name: &str, shape: [usize; 2], rows: &[u32]) -> Result<MatrixId> {
        let all = self.tensor(name)?.shaped(&shape)?.floats()?;
        let row_bytes = all.bytes.len() / shape[0];
        let mut bytes = vec![0; rows.len() * row_bytes];
        if self.backend.reads_matrices() {
            for (taken, &row) in bytes.chunks_mut(row_bytes).zip(rows) {
                taken.copy_from_slice(&all.bytes[row as usize * row_bytes..][..row_bytes]);
            }
        }
        let part = MatrixPart::whole(Weights::Dense(Floats { bytes: &bytes, ..all }), rows.len(), shape[1]);
        self.backend.load_matrix(&[part], Storage::Native)
    }

    /// Makes a matrix of some rows of a table, whose rows lie in one tensor after another. FP8 rows are widened as they
    /// are, and the caller applies their scale.
    pub fn table(&mut self, names: &[String], rows: Range<usize>, width: usize) -> Result<MatrixId> {
        let (mut parts, mut first) = (Vec::new(), 0);
        for name in names {
            let count = self.tensors.get(name)?.shape().first().copied().unwrap_or(0);
            let [start, end] = [rows.start, rows.end].map(|row| row.saturating_sub(first).min(count));
            if start < end {
                let values = self.tensor(name)?.shaped(&[count, width])?.table_floats()?;
                parts.push(MatrixPart { take: start..end, ..MatrixPart::whole(Weights::Dense(values), count, width) });
            }
            first += count;
        }
        ensure!(
            !rows.is_empty() && rows.end <= first,
            Malformed,
            "the table that begins with {} has no rows {rows:?}",
            names[0]
        );
        let matrix = self.backend.load_matrix(&parts, Storage::Native)?;
        self.release_mapped();
        Ok(matrix)
    }

    /// Loads a [`matrix`](Self::matrix) with its bias, and lets adapters target it.
    pub fn linear(&mut self, parts: &[ProjectionPart], inputs: usize, has_bias: bool) -> Result<Linear> {
        let matrix = self.matrix(parts, inputs, self.storage)?;
        let (bias, mut outputs) = (if has_bias { self.biases(parts)? } else { Vec::new() }, 0);
        for part in parts {
            if let Some(module) = part.name.strip_prefix(self.prefix).filter(|name| layer_of(name).is_some()) {
                let part = ProjectionPart { name: module.to_owned(), ..part.clone() };
                self.targets.push(AdapterTarget { part, inputs, matrix, first_column: outputs });
            }
            outputs += part.take.len();
        }
        Ok(Linear { matrix, bias: if has_bias { Some(self.constant(&bias)?) } else { None }, outputs })
    }

    /// Loads a [`linear`](Self::linear) for this rank's share of the outputs.
    pub fn shared_linear(&mut self, name: String, inputs: usize, outputs: usize, has_bias: bool) -> Result<Linear> {
        self.linear(&[self.share(name, outputs)?], inputs, has_bias)
    }

    /// Loads a [`shared_linear`](Self::shared_linear) from a dense tensor of this shape, whose inputs are all places of
    /// one channel after another. The matrix takes all channels of one place after another.
    pub fn channels_last(&mut self, name: String, shape: &[usize], channels: usize, has_bias: bool) -> Result<Linear> {
        let all = self.tensor(&format!("{name}.weight"))?.shaped(shape)?.floats()?;
        let (part, inputs, size) =
            (self.share(name, shape[0])?, shape[1..].iter().product::<usize>(), all.kind.bytes());
        let outputs = part.take.len();
        let mut bytes = vec![0; outputs * inputs * size];
        if self.backend.reads_matrices() {
            for (index, value) in bytes.chunks_mut(size).enumerate() {
                let (row, place, channel) =
                    (part.take.start + index / inputs, index % inputs / channels, index % channels);
                value.copy_from_slice(
                    &all.bytes[(row * inputs + channel * (inputs / channels) + place) * size..][..size],
                );
            }
        }
        let own = MatrixPart::whole(Weights::Dense(Floats { bytes: &bytes, ..all }), outputs, inputs);
        let matrix = self.backend.load_matrix(&[own], Storage::Native)?;
        let bias = has_bias.then(|| self.biases(&[part]).and_then(|bias| self.constant(&bias))).transpose()?;
        Ok(Linear { matrix, bias, outputs })
    }

    /// Reserves scratch memory in a slot for activations of this width.
    pub fn buffer(&mut self, slot: ScratchSlot, columns: usize) -> ScratchBuffer {
        self.buffer_of(slot, self.rows, columns)
    }

    pub fn buffer_of(&mut self, slot: ScratchSlot, rows: usize, columns: usize) -> ScratchBuffer {
        self.scratch.reserve(slot, rows, columns)
    }

    /// Loads blocks that adapters do not apply to.
    pub fn without_adapters<T>(&mut self, load: impl FnOnce(&mut Self) -> T) -> T {
        let targets = self.targets.len();
        let loaded = load(self);
        self.targets.truncate(targets);
        loaded
    }

    /// Loads blocks from another checkpoint's tensors.
    pub fn reading<T>(
        &mut self,
        tensors: &'a Tensors,
        quantization: Option<Quantization>,
        load: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let own = (self.tensors, self.quantization, self.storage, self.prefix, std::mem::take(&mut self.used));
        (self.tensors, self.quantization) = (tensors, quantization);
        if quantization.is_some() {
            self.storage = Storage::Native;
        }
        let loaded = load(self);
        tensors.release();
        (self.tensors, self.quantization, self.storage, self.prefix, self.used) = own;
        loaded
    }

    /// Refuses a tensor that nothing read, if it `matters`, because its checkpoint would then compute something that
    /// Baton does not.
    pub fn refuse_unused(&self, matters: impl Fn(&str) -> bool) -> Result<()> {
        for tensor in self.tensors.iter().filter(|tensor| !self.used.contains(tensor.name) && matters(tensor.name)) {
            let name = tensor.name;
            // Old checkpoints store rotary frequencies, and GPTQ tools give every projection a bias of zeros.
            let is_idle = name.ends_with("rotary_emb.inv_freq")
                || (name.ends_with(".bias") && tensor.bytes().iter().all(|byte| *byte == 0))
                || (self.quantization.is_some() && formats::is_idle(tensor));
            ensure!(is_idle, Unsupported, "tensor {name} has no place in the model that config.json describes");
        }
        Ok(())
    }

    /// Notes that a block attends with heads of this shape.
    pub fn attends(&mut self, shape: HeadShape) {
        if !self.attention.contains(&shape) {
            self.attention.push(shape);
        }
    }

    /// Takes over a layer's whole experts, and returns their number among such layers.
    pub fn holds(&mut self, experts: WholeExperts) -> usize {
        self.experts.push(experts);
        self.experts.len() - 1
    }

    /// Refuses a layer with a tensor that nothing read.
    pub fn finish(self, model: &DecoderConfig, slice: &Slice) -> Result<LoadSummary> {
        let stored_layers = model.layers.len().saturating_add(model.draft_layers);
        self.refuse_unused(|name| {
            let layer = name.strip_prefix(self.prefix).and_then(layer_of);
            layer.is_some_and(|layer| slice.layers.contains(&layer) || layer >= stored_layers)
        })?;
        self.tensors.release();
        Ok(LoadSummary {
            targets: self.targets,
            scratch: self.scratch,
            attention: self.attention,
            experts: self.experts,
        })
    }
}

/// Returns the N of a name that begins `layers.N.`, or with another name for the layers.
pub fn layer_of(name: &str) -> Option<usize> {
    LAYER_LISTS.iter().find_map(|list| name.strip_prefix(list))?.split_once('.')?.0.parse().ok()
}
