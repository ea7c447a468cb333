//! Lists the fast variants of products and attention, and the rules of thumb that choose among them.
//!
//! Their sizes are read from the kernels' sources, so that they are written down once.

use std::sync::Arc;

use baton_kernels::{Error, HeadShape, Result};
use baton_kv::KvType;

use crate::compile;
use crate::driver::{Algorithm, CudaFunction, CudaModule, Hardware, WARP};
use crate::pack::{STEP, WeightFormat};

const FORMATS: [WeightFormat; 5] =
    [WeightFormat::Bf16, WeightFormat::Int8, WeightFormat::Int4, WeightFormat::Fp8, WeightFormat::Fp4];

/// A kernel for products, and the part of the output that one of its blocks computes.
pub(crate) struct Tiling {
    pub function: CudaFunction,
    /// This is `None` for the defining kernel, which takes every format.
    pub format: Option<WeightFormat>,
    pub rows: usize,
    pub outputs: usize,
    pub threads: usize,
    pub shared_bytes: usize,
    pub fuses_gate: bool,
}

/// The fastest kernels that passed the self-test for one form of matrix.
pub(crate) struct KernelChoice {
    /// The buckets are sorted by rows, and there is at least one.
    pub buckets: Vec<RowBucket>,
    /// If set, cuBLASLt rounds differently from Baton's kernels, so every row must go through it.
    pub needs_cublas: bool,
}

pub(crate) struct RowBucket {
    /// The bucket serves at most this many rows.
    pub rows: usize,
    pub tiling: Arc<Tiling>,
    /// Where cuBLASLt is to be used, these are its algorithms for float32 and for bfloat16 outputs.
    pub algorithms: [Option<Algorithm>; 2],
}

impl KernelChoice {
    pub fn bucket(&self, rows: usize) -> &RowBucket {
        &self.buckets[self.buckets.partition_point(|bucket| bucket.rows < rows).min(self.buckets.len() - 1)]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AttentionPhase {
    Decode,
    Prefill,
}

pub(crate) struct AttentionKernel {
    pub function: CudaFunction,
    pub phase: AttentionPhase,
    kv_type: KvType,
    is_latent: bool,
    key_dim: usize,
    /// One block computes `output_dim` dimensions for `queries` queries.
    pub output_dim: usize,
    pub queries: usize,
    pub warps: usize,
    pub threads: usize,
    pub shared_bytes: usize,
    /// A block's result for one segment has this size, which is 0 if the kernel cannot leave one.
    pub partial_bytes: usize,
}

impl AttentionKernel {
    fn serves(&self, shape: HeadShape) -> bool {
        let fits = shape.key_dim <= self.key_dim && shape.output_dim <= self.output_dim;
        // Values are copied 16 bytes at a time, from rows that hold two tokens.
        let is_aligned = (2 * shape.value_dim * shape.kv_type.bytes()).is_multiple_of(16);
        fits && is_aligned && self.kv_type == shape.kv_type && self.is_latent == (shape.value_dim == 0)
    }
}

#[derive(Clone)]
pub(crate) struct Variants {
    /// The variants of one format or phase are sorted by rising size.
    pub tilings: Vec<Arc<Tiling>>,
    attention: Vec<Arc<AttentionKernel>>,
    pub defining_product: Arc<Tiling>,
    pub defining_attention: Arc<AttentionKernel>,
}

/// Parses each use of a macro in a unit into the kernel's name, the second argument, and the numbers that follow.
fn declarations<const N: usize>(unit: &str, name: &str) -> Result<Vec<(&'static str, &'static str, [usize; N])>> {
    let uses =
        compile::source(unit)?.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix('(')?.strip_suffix(')'));
    let parse = |arguments: &'static str| {
        let mut words = arguments.split(',').map(str::trim);
        let (kernel, word) = (words.next()?, words.next()?);
        Some((kernel, word, words.map(|number| number.parse().ok()).collect::<Option<Vec<_>>>()?.try_into().ok()?))
    };
    uses.map(|line| parse(line).ok_or_else(|| Error::Invalid(format!("cannot read {name}({line}) in {unit}.cu"))))
        .collect()
}

fn ring_bytes(format: WeightFormat, rows: usize, outputs: usize, steps: usize) -> usize {
    let scale_bytes = if format == WeightFormat::Bf16 { 0 } else { 8 };
    steps * (rows * 2 * STEP + outputs * (format.step_bytes() + scale_bytes))
}

impl Variants {
    /// Finds the variants, except those that need more shared memory than the GPU has. `module` looks up a unit's
    /// module.
    pub fn find<'a>(module: impl Fn(&str) -> &'a Arc<CudaModule>, hardware: &Hardware) -> Result<Self> {
        let function = |unit: &str, name, shared_bytes| {
            if shared_bytes > hardware.shared_bytes {
                tracing::debug!("this GPU has too little shared memory for the kernel {name}");
                return Ok(None);
            }
            let function = module(unit).function(name)?;
            function.allow_shared_bytes(shared_bytes).map(|()| Some(function))
        };
        let (mut tilings, mut attention) = (Vec::new(), Vec::new());
        for format in FORMATS {
            let unit = format!("matmul_{}", format.name());
            for (name, _, [rows, outputs, row_warps, output_warps, steps, stages]) in declarations(&unit, "MATMUL")? {
                let shared_bytes = ring_bytes(format, rows, outputs, stages * steps);
                let (threads, format) = (row_warps * output_warps * WARP, Some(format));
                tilings.extend(function(&unit, name, shared_bytes)?.map(|function| {
                    Arc::new(Tiling { function, format, rows, outputs, threads, shared_bytes, fuses_gate: true })
                }));
            }
        }
        for kv_type in [KvType::Bf16, KvType::Fp8] {
            let unit = format!("attention_{}", kv_type.name());
            for (name, cells, [key_dim, output_dim, teams, team_warps, slots]) in declarations(&unit, "ATTEND")? {
                let (queries, warps) = (16 * teams, teams * team_warps);
                let exchanged_bytes = if team_warps > 1 { queries * 64 * 4 } else { 0 };
                let shared_bytes = (slots * 64 + queries) * key_dim * 2 + exchanged_bytes;
                let (phase, partial_bytes) = match teams {
                    1 => (AttentionPhase::Decode, (warps + output_dim / 8) * WARP * 16),
                    _ => (AttentionPhase::Prefill, 0),
                };
                let (is_latent, threads) = (cells.ends_with("Latent"), warps * WARP);
                attention.extend(function(&unit, name, shared_bytes)?.map(|function| {
                    Arc::new(AttentionKernel {
                        function,
                        phase,
                        kv_type,
                        is_latent,
                        key_dim,
                        output_dim,
                        queries,
                        warps,
                        threads,
                        shared_bytes,
                        partial_bytes,
                    })
                }));
            }
        }
        let function = module("basic").function("matmul_defining")?;
        let defining_product = Tiling {
            function,
            format: None,
            rows: 16,
            outputs: 32,
            threads: 4 * WARP,
            shared_bytes: 0,
            fuses_gate: false,
        };
        let defining_attention = AttentionKernel {
            function: module("basic").function("attend_defining")?,
            phase: AttentionPhase::Prefill,
            kv_type: KvType::Bf16,
            is_latent: false,
            key_dim: usize::MAX,
            output_dim: 32,
            queries: 16,
            warps: 1,
            threads: WARP,
            shared_bytes: 0,
            partial_bytes: 0,
        };
        Ok(Self {
            tilings,
            attention,
            defining_product: defining_product.into(),
            defining_attention: defining_attention.into(),
        })
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        let products = self.tilings.iter().map(|tiling| tiling.function.name);
        products.chain(self.attention.iter().map(|kernel| kernel.function.name))
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.tilings.retain(|tiling| keep(tiling.function.name));
        self.attention.retain(|kernel| keep(kernel.function.name));
    }

    pub fn tilings_for(&self, format: WeightFormat) -> impl Iterator<Item = &Arc<Tiling>> {
        self.tilings.iter().filter(move |tiling| tiling.format == Some(format))
    }

    /// Returns the smallest tile that holds the rows, and so reads each weight once, or else the largest.
    pub fn tiling(&self, format: WeightFormat, rows: usize) -> Arc<Tiling> {
        let holding = self.tilings_for(format).find(|tiling| tiling.rows >= rows);
        holding.or_else(|| self.tilings_for(format).last()).unwrap_or(&self.defining_product).clone()
    }

    /// Lists the variants that can serve a phase, best first.
    pub fn attention_for(
        &self,
        shape: HeadShape,
        phase: AttentionPhase,
    ) -> impl Iterator<Item = &Arc<AttentionKernel>> {
        self.attention.iter().filter(move |kernel| kernel.phase == phase && kernel.serves(shape))
    }

    /// Either phase's kernel can stand in for the other's.
    pub fn attention(&self, shape: HeadShape, phase: AttentionPhase) -> Arc<AttentionKernel> {
        let other = || self.attention.iter().find(|kernel| kernel.serves(shape));
        self.attention_for(shape, phase).next().or_else(other).unwrap_or(&self.defining_attention).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_product_fits_the_gpu_with_the_least_shared_memory() {
        for format in FORMATS {
            let variants = declarations(&format!("matmul_{}", format.name()), "MATMUL").unwrap();
            assert_eq!(variants.len(), 5);
            for (name, _, [rows, outputs, _, _, steps, stages]) in variants {
                assert!(ring_bytes(format, rows, outputs, stages * steps) <= 99 << 10, "{name}");
            }
        }
    }
}
