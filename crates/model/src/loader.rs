//! Moves a shard's weights from a checkpoint to a back end.

use std::collections::HashSet;
use std::ops::Range;

use baton_kernels::{
    Backend, Floats, Fp8, HeadShape, Int4, Int4Packing, MatrixId, MatrixPart, ModelShapes, Norm, Storage, View, Weights,
};
use safetensors::Dtype;

use crate::config::{DecoderConfig, NormStyle, Quantization};
use crate::ensure;
use crate::scratch::{ModelScratch, ScratchBuffer, ScratchPlan, ScratchSlot};
use crate::tensors::{Tensor, Tensors};
use crate::{Checkpoint, Error, Result, Shard, Slice};

/// Published checkpoints keep the decoder under one of these prefixes.
const DECODER_PREFIXES: [&str; 5] =
    ["model.", "", "model.text_model.", "language_model.model.", "model.language_model."];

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
    /// The part's name starts at `layers.`, without the checkpoint's prefix.
    pub part: ProjectionPart,
    pub inputs: usize,
    pub matrix: MatrixId,
    pub first_column: usize,
}

pub struct WeightLoader<'a> {
    pub backend: &'a mut dyn Backend,
    pub shard: Shard,
    /// The projections that `--quantize` applies to are stored this way.
    pub storage: Storage,
    /// The names of the decoder's tensors begin with this.
    pub prefix: &'static str,
    /// The blocks being loaded will see at most this many rows.
    pub rows: usize,
    tensors: &'a Tensors,
    quantization: Option<Quantization>,
    used: HashSet<&'a str>,
    /// These tensors have been read since the last matrix was packed.
    mapped: Vec<Tensor<'a>>,
    targets: Vec<AdapterTarget>,
    scratch: ScratchPlan,
    attention: Vec<HeadShape>,
}

impl<'a> WeightLoader<'a> {
    pub fn new(
        checkpoint: &'a Checkpoint,
        backend: &'a mut dyn Backend,
        shard: Shard,
        storage: Storage,
    ) -> Result<Self> {
        let quantization = checkpoint.config().quantization;
        let twice = storage != Storage::Native && quantization.is_some();
        ensure!(!twice, Unsupported, "--quantize cannot be used with a checkpoint that is already quantized");
        let mut loader = Self {
            backend,
            shard,
            storage,
            prefix: "",
            rows: 0,
            tensors: checkpoint.tensors(),
            quantization,
            used: HashSet::new(),
            mapped: Vec::new(),
            targets: Vec::new(),
            scratch: ScratchPlan::default(),
            attention: Vec::new(),
        };
        loader.prefix = loader.prefix_of("embed_tokens.weight", &DECODER_PREFIXES);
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
        self.used.insert(tensor.name);
        self.mapped.push(tensor);
        Ok(tensor)
    }

    pub fn values(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        Ok(self.tensor(name)?.shaped(shape)?.floats()?.to_vec())
    }

    pub fn constant(&mut self, values: &[f32]) -> Result<View> {
        Ok(self.backend.constant(values)?)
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

    /// Returns this rank's share of a projection's outputs.
    pub fn share(&self, name: String, outputs: usize) -> Result<ProjectionPart> {
        let ranks = self.shard.ranks;
        ensure!(ranks <= outputs, Unsupported, "--tp {ranks} is more than the {outputs} outputs of {name}");
        Ok(ProjectionPart { name, outputs, take: self.shard.share(outputs) })
    }

    /// Finds a projection as it is stored. A quantized checkpoint keeps some of them dense.
    pub fn stored(&mut self, part: &ProjectionPart, inputs: usize) -> Result<MatrixPart<'a>> {
        let ProjectionPart { name, outputs, take } = part.clone();
        ensure!(
            self.quantization.is_some() || self.find(&format!("{name}.qweight")).is_none(),
            Malformed,
            "{name} is quantized, but config.json has no quantization_config; older tools wrote its settings to \
             quantize_config.json or quant_config.json"
        );
        let weights = match self.quantization {
            Some(Quantization::Int4 { packing, group_size, scattered })
                if self.find(&format!("{name}.weight")).is_none() =>
            {
                Weights::Int4(self.int4(part, inputs, packing, group_size.unwrap_or(inputs), scattered)?)
            }
            quantization => {
                let weight = self.tensor(&format!("{name}.weight"))?;
                // A convolution over whole patches is a matrix whose inputs have three axes.
                let is_convolution = matches!(*weight.shape(), [o, c, h, w] if (o, c * h * w) == (outputs, inputs));
                let weight = if is_convolution { weight } else { weight.shaped(&[outputs, inputs])? };
                match (quantization, weight.dtype()) {
                    (Some(Quantization::Fp8 { block_outputs, block_inputs }), Dtype::F8_E4M3) => {
                        let blocks = [outputs.div_ceil(block_outputs), inputs.div_ceil(block_inputs)];
                        let scales = self.tensor(&format!("{name}.weight_scale_inv"))?.shaped(&blocks)?.floats()?;
                        Weights::Fp8(Fp8 { codes: weight.bytes(), scales, block_outputs, block_inputs })
                    }
                    _ => Weights::Dense(weight.floats()?),
                }
            }
        };
        let stored = MatrixPart { weights, outputs, inputs, take };
        stored.validate().map_err(|error| Error::Malformed(format!("tensor {name}: {error}")))?;
        Ok(stored)
    }

    /// The layouts have equally many bytes, so only the shapes can show that a checkpoint names the wrong one.
    fn int4(
        &mut self,
        part: &ProjectionPart,
        inputs: usize,
        packing: Int4Packing,
        group_size: usize,
        scattered: bool,
    ) -> Result<Int4<'a>> {
        let (outputs, groups) = (part.outputs, inputs.div_ceil(group_size));
        let has_order = scattered || self.find(&format!("{}.g_idx", part.name)).is_some();
        let words = match packing {
            Int4Packing::Awq => [inputs, outputs.div_ceil(8)],
            Int4Packing::Gptq | Int4Packing::GptqV2 => [inputs.div_ceil(8), outputs],
        };
        let mut tensor = |suffix: &str, shape: &[usize]| self.tensor(&format!("{}.{suffix}", part.name))?.shaped(shape);
        Ok(Int4 {
            packing,
            qweight: tensor("qweight", &words)?.words()?,
            qzeros: tensor("qzeros", &[groups, outputs.div_ceil(8)])?.words()?,
            scales: tensor("scales", &[groups, outputs])?.floats()?,
            group_size,
            input_groups: if has_order { Some(tensor("g_idx", &[inputs])?.words()?) } else { None },
        })
    }

    /// Stacks the parts' outputs into one matrix.
    pub fn matrix(&mut self, parts: &[ProjectionPart], inputs: usize, storage: Storage) -> Result<MatrixId> {
        let stored = parts.iter().map(|part| self.stored(part, inputs)).collect::<Result<Vec<_>>>()?;
        let matrix = self.backend.load_matrix(&stored, storage)?;
        // Hashing the tensors while they are mapped saves the fingerprint from reading them again.
        if self.backend.reads_matrices() {
            for tensor in &self.mapped {
                tensor.hash_and_release();
            }
        }
        self.mapped.clear();
        Ok(matrix)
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
        Ok(self.backend.load_matrix(&[part], Storage::Native)?)
    }

    /// Loads a [`matrix`](Self::matrix) with its bias, and lets adapters target it.
    pub fn linear(&mut self, parts: &[ProjectionPart], inputs: usize, has_bias: bool) -> Result<Linear> {
        let matrix = self.matrix(parts, inputs, self.storage)?;
        let (mut bias, mut outputs) = (Vec::new(), 0);
        for part in parts {
            if has_bias {
                bias.extend(&self.values(&format!("{}.bias", part.name), &[part.outputs])?[part.take.clone()]);
            }
            if let Some(module) = part.name.strip_prefix(self.prefix).filter(|name| name.starts_with("layers.")) {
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
                || (name.ends_with(".bias") && tensor.bytes().iter().all(|byte| *byte == 0));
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

    /// Has the back end check and choose its kernels for all that has been loaded.
    pub fn prepare(&mut self, step_rows: usize) -> Result<()> {
        Ok(self.backend.prepare(&ModelShapes { step_rows, attention: self.attention.clone() })?)
    }

    /// Allocates what has been reserved.
    pub fn scratch(&mut self) -> Result<ModelScratch> {
        self.scratch.allocate(self.backend)
    }

    /// Returns the targets for adapters. It refuses a layer with a tensor that nothing read.
    pub fn finish(self, model: &DecoderConfig, slice: &Slice) -> Result<Vec<AdapterTarget>> {
        let stored_layers = model.layers.len().saturating_add(model.draft_layers);
        self.refuse_unused(|name| {
            let layer = name.strip_prefix(self.prefix).and_then(layer_of);
            layer.is_some_and(|layer| slice.layers.contains(&layer) || layer >= stored_layers)
        })?;
        self.tensors.release();
        Ok(self.targets)
    }
}

/// Returns the N of a name that begins `layers.N.`.
pub fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("layers.")?.split_once('.')?.0.parse().ok()
}
