//! Implements grouped-query attention (GQA), whose query heads share keys and values in groups.

use std::ops::Range;

use baton_kernels::{Norm, Rotary, View};

use super::ForwardPass;
use crate::config::{DecoderConfig, HeadNorm};
use crate::loader::{Linear, ProjectionPart, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::{Result, Slice};

pub struct GqaAttention {
    qkv: Linear,
    /// The first norm is for queries, and the second for keys.
    head_norms: Option<[Norm; 2]>,
    query_columns: usize,
    projected: ScratchBuffer,
}

impl GqaAttention {
    pub fn load(loader: &mut WeightLoader, name: &str, model: &DecoderConfig, slice: &Slice) -> Result<Self> {
        let parts = [
            ProjectionPart::heads(format!("{name}.q_proj"), model.heads, &slice.heads, model.head_dim),
            ProjectionPart::heads(format!("{name}.k_proj"), model.kv_heads, &slice.kv_heads, model.head_dim),
            ProjectionPart::heads(format!("{name}.v_proj"), model.kv_heads, &slice.kv_heads, model.head_dim),
        ];
        let qkv = loader.linear(&parts, model.attention_inputs, model.qkv_bias)?;
        let head_norms = match model.head_norm {
            Some(stored) => Some([
                head_norm(loader, &format!("{name}.q"), model, stored, model.heads, parts[0].take.clone())?,
                head_norm(loader, &format!("{name}.k"), model, stored, model.kv_heads, parts[1].take.clone())?,
            ]),
            None => None,
        };
        let projected = loader.buffer(ScratchSlot::Projected, qkv.outputs).bf16();
        Ok(Self { qkv, head_norms, query_columns: parts[0].take.len(), projected })
    }

    /// Stores the rows' keys and values, and returns their queries.
    pub fn store(&self, pass: &mut ForwardPass, input: View, layer: usize, rotary: Rotary) -> Result<View> {
        let qkv = pass.project_into(input, &self.qkv, self.projected)?;
        let values_start = self.query_columns.midpoint(qkv.columns);
        let queries = qkv.columns(0..self.query_columns);
        let keys = qkv.columns(self.query_columns..values_start);
        let values = qkv.columns(values_start..qkv.columns);
        match &self.head_norms {
            Some(norms) => pass.backend.norm_and_store(layer, norms, rotary, [queries, keys, values])?,
            None => pass.backend.rotate_and_store(layer, Some(rotary), queries, keys, Some(values))?,
        }
        Ok(queries)
    }
}

/// Loads the norm for `columns` of a projection with `heads` heads.
fn head_norm(
    loader: &mut WeightLoader,
    name: &str,
    model: &DecoderConfig,
    stored: HeadNorm,
    heads: usize,
    columns: Range<usize>,
) -> Result<Norm> {
    let (width, weight_name) = (model.head_dim, format!("{name}_{}.weight", model.names.head_norm));
    let weight = match stored {
        HeadNorm::Shared => loader.values(&weight_name, &[width])?,
        HeadNorm::Stacked => loader.values(&weight_name, &[heads, width])?[columns].to_vec(),
        HeadNorm::Listed => {
            let rows = (0..heads).map(|head| loader.values(&format!("{name}_layernorm.norms.{head}.weight"), &[width]));
            rows.collect::<Result<Vec<_>>>()?.concat()[columns].to_vec()
        }
    };
    loader.norm_of(weight, width, model.norm)
}
