//! Reads one projection's weights from its tensors, in whichever format the checkpoint stores them.

use std::ops::Range;

use baton_kernels::{ByteCode, ByteWeights, FloatType, Fp4, Int4, Int4Packing, MatrixPart, Weights};
use safetensors::Dtype;

use crate::config::{Quantization, ScaledFormats};
use crate::tensors::Tensor;
use crate::{Error, Result, ensure};

/// The names of a projection's tensors end in these.
const SUFFIXES: &[&str] = &[
    "weight",
    "bias",
    "qweight",
    "qzeros",
    "scale",
    "scales",
    "g_idx",
    "B",
    "s",
    "blocks",
    "weight_packed",
    "weight_scale",
    "weight_scale_inv",
    "weight_scale_2",
    "weight_global_scale",
    "weight_zero_point",
    "weight_g_idx",
];

/// Quantized checkpoints have these tensors for rounding activations or KV, which Baton does not do by them, to repeat a
/// shape, or as a kernel's scratch memory.
const IDLE_SUFFIXES: [&str; 11] = [
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "activation_scale",
    ".output_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".prob_scale",
    "weight_shape",
    ".workspace",
];

/// Tells whether a tensor of a quantized checkpoint can be left unread.
pub fn is_idle(tensor: Tensor) -> bool {
    // Older versions of compressed-tensors saved the zero points of symmetric schemes too.
    IDLE_SUFFIXES.iter().any(|suffix| tensor.name.ends_with(suffix))
        || (tensor.name.ends_with("_zero_point") && tensor.bytes().iter().all(|byte| *byte == 0))
}

pub struct StoredProjection<'a> {
    pub name: String,
    pub outputs: usize,
    pub inputs: usize,
    /// The outputs come from two projections, which may each have a scale of their own.
    pub has_halves: bool,
    /// Each tensor comes with its suffix.
    pub tensors: Vec<(&'static str, Tensor<'a>)>,
    /// The tensors with these suffixes have been read.
    pub read: Vec<&'static str>,
}

impl<'a> StoredProjection<'a> {
    /// Gathers the tensors that `find` returns for the suffixes.
    pub fn find(name: &str, [outputs, inputs]: [usize; 2], find: impl Fn(&str) -> Option<Tensor<'a>>) -> Self {
        let tensors = SUFFIXES.iter().filter_map(|&suffix| Some((suffix, find(suffix)?))).collect();
        Self { name: name.to_owned(), outputs, inputs, has_halves: false, tensors, read: Vec::new() }
    }

    pub fn peek(&self, suffix: &str) -> Option<Tensor<'a>> {
        self.tensors.iter().find(|found| found.0 == suffix).map(|found| found.1)
    }

    pub fn tensor(&mut self, suffix: &'static str) -> Result<Tensor<'a>> {
        self.read.push(suffix);
        self.peek(suffix).ok_or_else(|| Error::Malformed(format!("tensor {}.{suffix} is missing", self.name)))
    }

    pub fn tensors_read(&self) -> impl Iterator<Item = Tensor<'a>> {
        self.tensors.iter().filter(|(suffix, _)| self.read.contains(suffix)).map(|(_, tensor)| *tensor)
    }

    pub fn bias(&mut self) -> Result<Vec<f32>> {
        Ok(self.tensor("bias")?.shaped(&[self.outputs])?.floats()?.to_vec())
    }

    /// Returns some of the outputs. A quantized checkpoint keeps some projections dense.
    pub fn part(&mut self, quantization: Option<Quantization>, take: Range<usize>) -> Result<MatrixPart<'a>> {
        let part =
            MatrixPart { weights: self.weights(quantization)?, outputs: self.outputs, inputs: self.inputs, take };
        part.validate().map_err(|error| Error::Malformed(format!("tensor {}: {error}", self.name)))?;
        Ok(part)
    }

    fn weights(&mut self, quantization: Option<Quantization>) -> Result<Weights<'a>> {
        match quantization {
            Some(Quantization::Int4 { packing, group_size, scattered }) if self.peek("weight").is_none() => {
                self.int4(packing, group_size.unwrap_or(self.inputs), scattered)
            }
            Some(Quantization::Scaled(formats)) => self.scaled(formats),
            Some(Quantization::Int4 { .. } | Quantization::Marlin { .. }) => self.dense(),
            None => {
                ensure!(
                    ["qweight", "B", "weight_packed", "blocks", "weight_scale_2"]
                        .iter()
                        .all(|suffix| self.peek(suffix).is_none()),
                    Malformed,
                    "{} is quantized, but config.json has no quantization_config; older tools wrote its settings to \
                     quantize_config.json or quant_config.json",
                    self.name
                );
                self.dense()
            }
        }
    }

    /// One checkpoint may mix these formats, and its tensors show which each projection has.
    fn scaled(&mut self, formats: ScaledFormats) -> Result<Weights<'a>> {
        let Self { outputs, inputs, .. } = *self;
        if self.peek("blocks").is_some() {
            let codes = self.tensor("blocks")?.typed(Dtype::U8)?.shaped(&[outputs, inputs.div_ceil(32), 16])?;
            return self.fp4(codes, "scales");
        }
        let codes = self.tensor(if self.peek("weight_packed").is_some() { "weight_packed" } else { "weight" })?;
        match codes.dtype() {
            Dtype::F8_E4M3 => self.bytes(ByteCode::E4m3, codes.shaped(&[outputs, inputs])?, formats),
            // DeepSeek-V4 stores pairs of FP4 codes as signed bytes.
            Dtype::I8 if self.peek("scale").is_some() => {
                self.fp4(codes.shaped(&[outputs, inputs.div_ceil(2)])?, "scale")
            }
            Dtype::I8 => self.bytes(ByteCode::Signed, codes.shaped(&[outputs, inputs])?, formats),
            Dtype::I32 if inputs > 4 && codes.shape() == [outputs, inputs.div_ceil(4)] => {
                self.bytes(ByteCode::Offset, codes, formats)
            }
            Dtype::I32 => self.int4_rows(codes.shaped(&[outputs, inputs.div_ceil(8)])?, formats),
            Dtype::U8 => self.fp4(codes.shaped(&[outputs, inputs.div_ceil(2)])?, "weight_scale"),
            _ => self.dense(),
        }
    }

    fn bytes(&mut self, kind: ByteCode, codes: Tensor<'a>, formats: ScaledFormats) -> Result<Weights<'a>> {
        // Under each name, the codes are multiplied by the scales.
        let suffix = ["weight_scale", "scale"].into_iter().find(|suffix| self.peek(suffix).is_some());
        let scales = self.tensor(suffix.unwrap_or("weight_scale_inv"))?;
        let [block_outputs, block_inputs] = self.block_of(scales, formats.block)?;
        Ok(Weights::Bytes(ByteWeights {
            kind,
            codes: codes.bytes(),
            scales: scales.scales()?,
            block_outputs,
            block_inputs,
        }))
    }

    /// Returns the outputs and inputs that one of these scales covers. Only a stated block may be cut short at the edges.
    fn block_of(&self, scales: Tensor, stated: Option<[usize; 2]>) -> Result<[usize; 2]> {
        let Self { outputs, inputs, has_halves, .. } = *self;
        let grid = match *scales.shape() {
            [] => [1, 1],
            [rows] => [rows, 1],
            [rows, columns] | [rows, 1, columns, 1] => [rows, columns],
            _ => [0, 0],
        };
        match (grid, stated) {
            (_, Some(block)) if grid == [outputs.div_ceil(block[0]), inputs.div_ceil(block[1])] => Ok(block),
            ([1, 1], _) => Ok([outputs, inputs]),
            ([2, 1], _) if has_halves => Ok([outputs / 2, inputs]),
            ([rows, groups], _) if rows == outputs && inputs.is_multiple_of(groups) => Ok([1, inputs / groups]),
            _ => Err(Error::Malformed(format!(
                "tensor {} has shape {:?}, which fits neither the weight_block_size nor the rows of a {outputs}x{inputs} matrix",
                scales.name,
                scales.shape()
            ))),
        }
    }

    fn int4_rows(&mut self, codes: Tensor<'a>, formats: ScaledFormats) -> Result<Weights<'a>> {
        let (outputs, inputs, scales) = (self.outputs, self.inputs, self.tensor("weight_scale")?);
        let group_size = self.block_of(scales, None)?[1];
        let groups = inputs / group_size;
        let scales = scales.shaped(&[outputs, groups])?.floats()?;
        let has_zeros = formats.has_zeros || self.peek("weight_zero_point").is_some_and(|it| it.dtype() == Dtype::I32);
        let has_order = formats.scattered || self.peek("weight_g_idx").is_some();
        let mut words = |suffix, shape: &[usize]| self.tensor(suffix)?.shaped(shape)?.words();
        Ok(Weights::Int4(Int4 {
            packing: Int4Packing::Rows,
            qweight: codes.bytes(),
            qzeros: if has_zeros { words("weight_zero_point", &[outputs.div_ceil(8), groups])? } else { &[] },
            scales,
            group_size,
            input_groups: if has_order { Some(words("weight_g_idx", &[inputs])?) } else { None },
        }))
    }

    /// The type of the scales tells MXFP4 from NVFP4.
    fn fp4(&mut self, codes: Tensor<'a>, scale_suffix: &'static str) -> Result<Weights<'a>> {
        let scales = self.tensor(scale_suffix)?;
        // The second scale of NVFP4 is a divisor in compressed-tensors, and a factor in ModelOpt.
        let (group_size, factor) = match scales.scales()?.kind {
            FloatType::E8m0 if self.peek("weight_scale_2").is_none() => (32, 1.0),
            _ if self.peek("weight_packed").is_some() => (16, self.scalar("weight_global_scale")?.recip()),
            _ => (16, self.scalar("weight_scale_2")?),
        };
        let scales = if group_size == 16 { scales.typed(Dtype::F8_E4M3)? } else { scales };
        let scales = scales.shaped(&[self.outputs, self.inputs.div_ceil(group_size)])?.scales()?;
        Ok(Weights::Fp4(Fp4 { codes: codes.bytes(), scales, group_size, factor }))
    }

    fn scalar(&mut self, suffix: &'static str) -> Result<f32> {
        let tensor = self.tensor(suffix)?;
        Ok(if tensor.shape().is_empty() { tensor } else { tensor.shaped(&[1])? }.floats()?.get(0))
    }

    fn dense(&mut self) -> Result<Weights<'a>> {
        let (weight, shape) = (self.tensor("weight")?, [self.outputs, self.inputs]);
        // A convolution over whole patches is a matrix whose inputs have several axes.
        let is_convolution = matches!(weight.shape(), [outputs, inputs @ ..]
            if inputs.len() >= 3 && [*outputs, inputs.iter().product()] == shape);
        Ok(Weights::Dense(if is_convolution { weight } else { weight.shaped(&shape)? }.floats()?))
    }

    /// The layouts have equally many bytes, so only the shapes can show that a checkpoint names the wrong one.
    fn int4(&mut self, packing: Int4Packing, group_size: usize, scattered: bool) -> Result<Weights<'a>> {
        let Self { outputs, inputs, .. } = *self;
        let (groups, has_order) = (inputs.div_ceil(group_size), scattered || self.peek("g_idx").is_some());
        let words =
            if packing == Int4Packing::Awq { [inputs, outputs.div_ceil(8)] } else { [inputs.div_ceil(8), outputs] };
        Ok(Weights::Int4(Int4 {
            packing,
            qweight: self.tensor("qweight")?.shaped(&words)?.words()?,
            qzeros: self.tensor("qzeros")?.shaped(&[groups, outputs.div_ceil(8)])?.words()?,
            scales: self.tensor("scales")?.shaped(&[groups, outputs])?.floats()?,
            group_size,
            input_groups: if has_order { Some(self.tensor("g_idx")?.shaped(&[inputs])?.words()?) } else { None },
        }))
    }
}
