//! Finds some outputs of a projection, and copies them if the back ends cannot read them as they are stored.

use std::ops::Range;

use baton_kernels::{FloatType, Floats, MatrixPart, Weights};

use crate::config::Quantization;
use crate::formats::StoredProjection;
use crate::marlin::MarlinPart;
use crate::stacked::transposed;
use crate::tensors::{Tensor, Tensors};
use crate::{Result, ensure};

/// Finding one reads no weights.
pub enum PartSource<'a> {
    Ready(MatrixPart<'a>),
    Marlin(MarlinPart<'a>),
    Scattered { layout: DenseLayout<'a>, kind: FloatType, inputs: usize, take: Range<usize> },
}

pub enum DenseLayout<'a> {
    /// The weights are `[inputs][outputs]`.
    Transposed(&'a [u8]),
    /// The weights are cut into equal slices, each of which has rows of this many bytes.
    Sliced { slices: Vec<&'a [u8]>, row_bytes: usize },
}

impl<'a> PartSource<'a> {
    /// Also returns the tensors that it comes from. `shape` is the projection's outputs and inputs, and a layer with
    /// experts has `experts` of them.
    pub fn find(
        tensors: &'a Tensors,
        name: &str,
        shape: [usize; 2],
        take: Range<usize>,
        quantization: Option<Quantization>,
        experts: usize,
    ) -> Result<(Self, Vec<Tensor<'a>>)> {
        let mut projection = StoredProjection::find(name, shape, |suffix| tensors.find(&format!("{name}.{suffix}")));
        if projection.tensors.is_empty() {
            let slices = tensors.slices(&format!("{name}.weight"));
            if !slices.is_empty() {
                return Ok((Self::sliced(name, &slices, shape, take)?, slices));
            }
            if let Some((all, number)) = joined_tensor(tensors, name) {
                return Ok((Self::joined(all, number, experts, shape, take)?, vec![all]));
            }
        }
        let source = match quantization {
            Some(Quantization::Marlin { group_size }) if projection.peek("weight").is_none() => {
                Self::Marlin(MarlinPart::read(&mut projection, group_size, take)?)
            }
            _ => Self::Ready(projection.part(quantization, take)?),
        };
        Ok((source, projection.tensors_read().collect()))
    }

    /// Grok's experts are published cut for eight GPUs, by their outputs or by their inputs.
    fn sliced(name: &str, slices: &[Tensor<'a>], [outputs, inputs]: [usize; 2], take: Range<usize>) -> Result<Self> {
        let (count, first) = (slices.len(), slices[0]);
        let fits = matches!(*first.shape(), [rows, columns]
            if [rows.saturating_mul(count), columns] == [outputs, inputs] || [rows, columns.saturating_mul(count)] == [outputs, inputs]);
        ensure!(
            fits,
            Malformed,
            "tensor {name}.weight has {count} slices of {:?}, which do not make {outputs}x{inputs}",
            first.shape()
        );
        let kind = first.floats()?.kind;
        let slices = slices.iter().map(|slice| Ok(slice.typed(first.dtype())?.shaped(first.shape())?.bytes()));
        let layout =
            DenseLayout::Sliced { slices: slices.collect::<Result<_>>()?, row_bytes: first.shape()[1] * kind.bytes() };
        Ok(Self::Scattered { layout, kind, inputs, take })
    }

    /// DBRX joins the rows of all experts. Those of its last projection, `w2`, are an expert's inputs.
    fn joined(
        all: Tensor<'a>,
        number: usize,
        experts: usize,
        [outputs, inputs]: [usize; 2],
        take: Range<usize>,
    ) -> Result<Self> {
        let is_transposed = all.name.ends_with(".w2");
        let [rows, columns] = if is_transposed { [inputs, outputs] } else { [outputs, inputs] };
        let Floats { kind, bytes } = all.shaped(&[experts * rows, columns])?.floats()?;
        let bytes = &bytes[number * (bytes.len() / experts)..][..bytes.len() / experts];
        if is_transposed {
            return Ok(Self::Scattered { layout: DenseLayout::Transposed(bytes), kind, inputs, take });
        }
        Ok(Self::Ready(MatrixPart { weights: Weights::Dense(Floats { kind, bytes }), outputs, inputs, take }))
    }

    /// Returns what [`part`](Self::part) needs. Without `needs_weights`, it may have only the right size.
    pub fn copy(&self, needs_weights: bool) -> Vec<u8> {
        let (layout, width, inputs, take) = match self {
            Self::Ready(_) => return Vec::new(),
            Self::Marlin(packed) => return packed.unpack(needs_weights),
            Self::Scattered { layout, kind, inputs, take } => (layout, kind.bytes(), *inputs, take.clone()),
        };
        let whole_row = inputs * width;
        match layout {
            _ if !needs_weights => vec![0; take.len() * whole_row],
            DenseLayout::Transposed(bytes) => {
                transposed(bytes, inputs, width)[take.start * whole_row..take.end * whole_row].to_vec()
            }
            DenseLayout::Sliced { slices, row_bytes } => {
                let (across, rows) = (whole_row / row_bytes, slices[0].len() / row_bytes);
                let mut copy = Vec::with_capacity(take.len() * whole_row);
                for output in take {
                    for slice in &slices[output / rows..][..across] {
                        copy.extend_from_slice(&slice[output % rows * row_bytes..][..*row_bytes]);
                    }
                }
                copy
            }
        }
    }

    pub fn part<'b>(&'b self, copy: &'b [u8]) -> MatrixPart<'b> {
        match self {
            Self::Ready(part) => part.clone(),
            Self::Marlin(packed) => packed.part(copy),
            Self::Scattered { kind, inputs, take, .. } => {
                MatrixPart::whole(Weights::Dense(Floats { kind: *kind, bytes: copy }), take.len(), *inputs)
            }
        }
    }
}

/// For the projection `experts.mlp.3.w1`, returns the tensor `experts.mlp.w1` and 3.
fn joined_tensor<'a>(tensors: &'a Tensors, name: &str) -> Option<(Tensor<'a>, usize)> {
    let (layer, rest) = name.split_once(".experts.mlp.")?;
    let (number, projection) = rest.split_once('.')?;
    Some((tensors.find(&format!("{layer}.experts.mlp.{projection}"))?, number.parse().ok()?))
}
