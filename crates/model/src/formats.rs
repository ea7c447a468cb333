//! Reads one projection's weights from its tensors, in whichever format the checkpoint stores them.

use std::ops::Range;

use baton_kernels::{Fp8, Int4, Int4Packing, MatrixPart, Weights};
use safetensors::Dtype;

use crate::config::Quantization;
use crate::tensors::Tensor;
use crate::{Error, Result, ensure};

/// The names of a projection's tensors end in these.
const SUFFIXES: &[&str] = &["weight", "bias", "qweight", "qzeros", "scales", "g_idx", "weight_scale_inv"];

pub struct StoredProjection<'a> {
    pub name: String,
    pub outputs: usize,
    pub inputs: usize,
    /// Each tensor comes with its suffix.
    pub tensors: Vec<(&'static str, Tensor<'a>)>,
    /// The tensors with these suffixes have been read.
    pub read: Vec<&'static str>,
}

impl<'a> StoredProjection<'a> {
    /// Gathers the tensors that `find` returns for the suffixes.
    pub fn find(name: &str, [outputs, inputs]: [usize; 2], find: impl Fn(&str) -> Option<Tensor<'a>>) -> Self {
        let tensors = SUFFIXES.iter().filter_map(|&suffix| Some((suffix, find(suffix)?))).collect();
        Self { name: name.to_owned(), outputs, inputs, tensors, read: Vec::new() }
    }

    pub fn peek(&self, suffix: &str) -> Option<Tensor<'a>> {
        self.tensors.iter().find(|found| found.0 == suffix).map(|found| found.1)
    }

    fn tensor(&mut self, suffix: &'static str) -> Result<Tensor<'a>> {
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
        let Self { outputs, inputs, .. } = *self;
        ensure!(
            quantization.is_some() || self.peek("qweight").is_none(),
            Malformed,
            "{} is quantized, but config.json has no quantization_config; older tools wrote its settings to \
             quantize_config.json or quant_config.json",
            self.name
        );
        match (quantization, self.peek("weight").map(|weight| weight.dtype())) {
            (Some(Quantization::Int4 { packing, group_size, scattered }), None) => {
                self.int4(packing, group_size.unwrap_or(inputs), scattered)
            }
            (Some(Quantization::Fp8 { block_outputs, block_inputs }), Some(Dtype::F8_E4M3)) => {
                let codes = self.tensor("weight")?.shaped(&[outputs, inputs])?.bytes();
                let blocks = [outputs.div_ceil(block_outputs), inputs.div_ceil(block_inputs)];
                let scales = self.tensor("weight_scale_inv")?.shaped(&blocks)?.floats()?;
                Ok(Weights::Fp8(Fp8 { codes, scales, block_outputs, block_inputs }))
            }
            _ => self.dense(),
        }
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
