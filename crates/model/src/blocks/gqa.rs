//! Implements grouped-query attention (GQA), whose query heads share keys and values in groups.

use std::ops::Range;

use baton_kernels::{Activation, Attention, KvPlace, Norm, Rotary, View};

use super::ForwardPass;
use crate::Result;
use crate::config::{AttentionConfig, HeadNorm, NormStyle, OutputGate, ValueSource};
use crate::loader::{Linear, ProjectionPart, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::shard::HeadSlice;

pub struct GqaAttention {
    /// This projection has the queries, the keys, the values and any gate, in that order.
    projection: Linear,
    /// These are the columns of those four.
    columns: [Range<usize>; 4],
    head_dim: usize,
    clip: Option<f32>,
    query_norm: Option<Norm>,
    key_norm: Option<Norm>,
    across: Option<AcrossHeads>,
    /// The values are these projected columns, normalized into the buffer.
    value_norm: Option<(Range<usize>, Norm, ScratchBuffer)>,
    projected: ScratchBuffer,
    /// This holds attention's output until it is gated.
    ungated: Option<ScratchBuffer>,
}

/// A norm across heads needs all of them. So every rank computes all keys, which are few, and gathers the queries.
struct AcrossHeads {
    queries: ScratchBuffer,
    /// This lists each rank's columns of the queries.
    shares: Vec<Range<usize>>,
    own_keys: Range<usize>,
}

impl GqaAttention {
    /// `shares` lists each rank's columns of all heads' queries.
    pub fn load(
        loader: &mut WeightLoader,
        name: &str,
        config: &AttentionConfig,
        style: NormStyle,
        slice: &HeadSlice,
        shares: Vec<Range<usize>>,
    ) -> Result<Self> {
        let is_across = config.head_norm == Some(HeadNorm::Across);
        let key_heads = if is_across { 0..config.kv_heads } else { slice.kv_heads.clone() };
        let parts = stored_parts(name, config, slice, &key_heads);
        let mut end = 0;
        let columns = parts.each_ref().map(|parts| {
            let start = end;
            end += parts.iter().map(|part| part.take.len()).sum::<usize>();
            start..end
        });
        let projection = loader.linear(&parts.concat(), config.inputs, config.qkv_bias)?;

        let own = |heads: &Range<usize>| heads.start * config.head_dim..heads.end * config.head_dim;
        let mut norm = |stored, name: String, heads, own| head_norm(loader, &name, config, style, stored, heads, own);
        let query_norm =
            config.head_norm.map(|stored| norm(stored, format!("{name}.q"), config.heads, own(&slice.heads)));
        let key_norm = config.head_norm.filter(|_| config.kv_from.is_none());
        let key_norm = key_norm.map(|stored| norm(stored, format!("{name}.k"), config.kv_heads, own(&slice.kv_heads)));
        let (query_norm, key_norm) = (query_norm.transpose()?, key_norm.transpose()?);
        let mut value_norm = None;
        if config.kv_from.is_some() {
            // Some checkpoints have these weights although the layer has no use for them.
            ["k_proj.", "v_proj.", "k_norm."].iter().for_each(|part| loader.skip(&format!("{name}.{part}")));
        } else if config.values != ValueSource::Projected {
            let source = columns[if config.values == ValueSource::NormalizedKeys { 1 } else { 2 }].clone();
            let buffer = loader.buffer(ScratchSlot::Small, source.len()).bf16();
            value_norm = Some((source, loader.unweighted_norm(config.head_dim, style)?, buffer));
        }
        let across = is_across.then(|| AcrossHeads {
            queries: loader.buffer(ScratchSlot::Wide, config.outputs()).bf16(),
            shares,
            own_keys: own(&slice.kv_heads),
        });
        let projected = loader.buffer(ScratchSlot::Projected, projection.outputs).bf16();
        let ungated = config.gate.map(|_| loader.buffer(ScratchSlot::Mixed, columns[0].len()).bf16());
        Ok(Self {
            projection,
            columns,
            head_dim: config.head_dim,
            clip: config.clip,
            query_norm,
            key_norm,
            value_norm,
            across,
            projected,
            ungated,
        })
    }

    /// Stores the rows' keys and values, unless the layer shares another's, and returns their queries.
    pub fn store(&self, pass: &mut ForwardPass, input: View, place: KvPlace, rotary: Option<Rotary>) -> Result<View> {
        let projected = pass.project_into(input, &self.projection, self.projected)?;
        if let Some(most) = self.clip {
            pass.backend.activate(projected, Activation::Clamp { least: -most, most }, None, projected)?;
        }
        let [mut queries, mut keys, mut values, _] = self.columns.clone().map(|columns| projected.columns(columns));
        if keys.columns == 0 {
            self.query_norm.iter().try_for_each(|norm| pass.backend.norm(queries, norm, queries))?;
            rotary.into_iter().try_for_each(|rotary| pass.backend.rotate(queries, self.head_dim, rotary))?;
            return Ok(queries);
        }
        if let Some((source, norm, buffer)) = &self.value_norm {
            values = pass.norm(projected.columns(source.clone()), norm, *buffer)?;
        }
        match (&self.query_norm.zip(self.key_norm).map(<[Norm; 2]>::from), &self.across, rotary) {
            (Some(norms), Some(across), _) => {
                let all = pass.view(across.queries, input.rows);
                let own = all.columns(across.shares[pass.links.shard.rank].clone());
                pass.backend.copy(queries, 1.0, own)?;
                pass.links.all_gather(pass.backend, all, &across.shares)?;
                pass.backend.norm(all, &norms[0], all)?;
                pass.backend.norm(keys, &norms[1], keys)?;
                (queries, keys) = (own, keys.columns(across.own_keys.clone()));
            }
            (Some(norms), None, Some(rotary)) => {
                pass.backend.norm_and_store(place, norms, rotary, [queries, keys, values])?;
                return Ok(queries);
            }
            (Some(norms), None, None) => {
                pass.backend.norm(queries, &norms[0], queries)?;
                pass.backend.norm(keys, &norms[1], keys)?;
            }
            (None, ..) => {}
        }
        pass.backend.rotate_and_store(place, rotary, queries, keys, Some(values))?;
        Ok(queries)
    }

    pub fn attend(&self, pass: &mut ForwardPass, queries: View, attention: &Attention, output: View) -> Result<()> {
        let Some(ungated) = self.ungated else { return Ok(pass.backend.attend(queries, attention, output)?) };
        let (ungated, projected) = (pass.view(ungated, queries.rows), pass.view(self.projected, queries.rows));
        pass.backend.attend(queries, attention, ungated)?;
        let gate = projected.columns(self.columns[3].clone());
        Ok(pass.backend.activate(gate, Activation::Sigmoid, Some(ungated), output)?)
    }
}

/// Returns where this rank's queries, keys, values and gate are stored.
fn stored_parts(
    name: &str,
    config: &AttentionConfig,
    slice: &HeadSlice,
    key_heads: &Range<usize>,
) -> [Vec<ProjectionPart>; 4] {
    let AttentionConfig { heads, kv_heads, head_dim, .. } = *config;
    let part = |projection: &str, all, own| ProjectionPart::heads(format!("{name}.{projection}"), all, own, head_dim);
    let mut qkv = [
        part("q_proj", heads, &slice.heads),
        part("k_proj", kv_heads, key_heads),
        part("v_proj", kv_heads, &slice.kv_heads),
    ];
    if let Some(fused_name) = config.fused_qkv {
        let (outputs, mut offset) = ((heads + 2 * kv_heads) * head_dim, 0);
        for part in &mut qkv {
            let fused = ProjectionPart { name: format!("{name}.{fused_name}"), ..part.within(offset, outputs) };
            offset += std::mem::replace(part, fused).outputs;
        }
    }
    let [queries, mut keys, mut values] = qkv.map(|part| vec![part]);
    if config.kv_from.is_some() {
        keys.clear();
    }
    if config.kv_from.is_some() || config.values == ValueSource::NormalizedKeys {
        values.clear();
    }
    let every_other = |first: usize| {
        let head = |head: usize| 2 * head + first..2 * head + first + 1;
        let part = |own| ProjectionPart::heads(format!("{name}.q_proj"), 2 * heads, &head(own), head_dim);
        slice.heads.clone().map(part).collect()
    };
    match config.gate {
        None => [queries, keys, values, Vec::new()],
        Some(OutputGate::Named(gate)) => [queries, keys, values, vec![part(gate, heads, &slice.heads)]],
        Some(OutputGate::WithQueries) => [every_other(0), keys, values, every_other(1)],
    }
}

/// Loads the norm for `columns` of a projection with `heads` heads.
fn head_norm(
    loader: &mut WeightLoader,
    name: &str,
    config: &AttentionConfig,
    style: NormStyle,
    stored: HeadNorm,
    heads: usize,
    columns: Range<usize>,
) -> Result<Norm> {
    let width = if stored == HeadNorm::Across { heads * config.head_dim } else { config.head_dim };
    let weight_name = format!("{name}_{}.weight", config.names.head_norm);
    let weight = match stored {
        HeadNorm::Shared | HeadNorm::Across => loader.values(&weight_name, &[width])?,
        HeadNorm::Unweighted => return loader.unweighted_norm(width, style),
        HeadNorm::Stacked => loader.values(&weight_name, &[heads, width])?[columns].to_vec(),
        HeadNorm::Listed => {
            let rows = (0..heads).map(|head| loader.values(&format!("{name}_layernorm.norms.{head}.weight"), &[width]));
            rows.collect::<Result<Vec<_>>>()?.concat()[columns].to_vec()
        }
    };
    loader.norm_of(weight, width, style)
}
