//! Implements DeepSeek's multi-head latent attention (MLA).
//!
//! Only the compressed vector and the rotated key are cached. The projection that would expand them is applied to the
//! queries before attention and to its outputs afterwards, for prompts too, so that a token has one way to be computed.

use baton_kernels::{Attention, Floats, KvPlace, MatrixId, MatrixPart, Norm, Rotary, Storage, View, Weights};

use super::ForwardPass;
use crate::Result;
use crate::config::{AttentionConfig, MlaShape, NormStyle};
use crate::loader::{Linear, ProjectionPart, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::shard::HeadSlice;

pub struct MlaAttention {
    shape: MlaShape,
    compress_query: Option<(Linear, Norm, ScratchBuffer)>,
    query: Linear,
    compress: Linear,
    norm: Norm,
    /// Each head has a matrix from its query's unrotated part to the compressed space, and one from that space to its
    /// value.
    to_latent: Vec<MatrixId>,
    to_value: Vec<MatrixId>,
    projected: ScratchBuffer,
    keys: ScratchBuffer,
    queries: ScratchBuffer,
    attended: ScratchBuffer,
}

impl MlaAttention {
    pub fn load(
        loader: &mut WeightLoader,
        name: &str,
        config: &AttentionConfig,
        shape: MlaShape,
        slice: &HeadSlice,
    ) -> Result<Self> {
        let MlaShape { query_rank, kv_rank, plain_dim, value_dim, epsilon } = shape;
        let (key_dim, style) = (config.cached_dims().0, NormStyle::rms(epsilon));
        let compress_query = match query_rank {
            Some(rank) => Some((
                loader.linear(&[ProjectionPart::whole(format!("{name}.q_a_proj"), rank)], config.inputs, false)?,
                loader.norm(&format!("{name}.q_a_layernorm"), rank, style)?,
                loader.buffer(ScratchSlot::Activated, rank),
            )),
            None => None,
        };
        let query_name = format!("{name}.{}", if query_rank.is_some() { "q_b_proj" } else { "q_proj" });
        let query = ProjectionPart::heads(query_name, config.heads, &slice.heads, config.head_dim);
        let query = loader.linear(&[query], query_rank.unwrap_or(config.inputs), false)?;

        let expand = ProjectionPart::whole(format!("{name}.kv_b_proj"), config.heads * (plain_dim + value_dim));
        let source = loader.stored(&expand, kv_rank)?;
        let copy = source.copy(loader.backend.reads_matrices());
        let expand = source.part(&copy);
        let (mut to_latent, mut to_value) = (Vec::new(), Vec::new());
        for first_key in slice.heads.clone().map(|head| head * (plain_dim + value_dim)) {
            let mut transposed = vec![0.0; kv_rank * plain_dim];
            // Weights that another engine has packed need only the right shape.
            if loader.backend.reads_matrices() {
                for (index, weight) in transposed.iter_mut().enumerate() {
                    *weight = expand.weight(first_key + index % plain_dim, index / plain_dim);
                }
            }
            let keys = MatrixPart::whole(Weights::Dense(Floats::from_f32(&transposed)), kv_rank, plain_dim);
            let values = MatrixPart { take: first_key + plain_dim..first_key + plain_dim + value_dim, ..expand };
            to_latent.push(loader.backend.load_matrix(&[keys], Storage::Native)?);
            to_value.push(loader.backend.load_matrix(&[values], Storage::Native)?);
        }
        Ok(Self {
            shape,
            compress_query,
            query,
            compress: loader.linear(
                &[ProjectionPart::whole(format!("{name}.kv_a_proj_with_mqa"), key_dim)],
                config.inputs,
                false,
            )?,
            norm: loader.norm(&format!("{name}.kv_a_layernorm"), kv_rank, style)?,
            projected: loader.buffer(ScratchSlot::Projected, query.outputs).bf16(),
            keys: loader.buffer(ScratchSlot::Small, key_dim),
            queries: loader.buffer(ScratchSlot::Wide, slice.heads.len() * key_dim).bf16(),
            attended: loader.buffer(ScratchSlot::Mixed, slice.heads.len() * kv_rank).bf16(),
            to_latent,
            to_value,
        })
    }

    /// Stores the rows' compressed keys, and returns their queries in the same space.
    pub fn store(&self, pass: &mut ForwardPass, input: View, place: KvPlace, rotary: Option<Rotary>) -> Result<View> {
        let MlaShape { kv_rank, plain_dim, .. } = self.shape;
        let keys = pass.project_into(input, &self.compress, self.keys)?;
        pass.backend.norm(keys.columns(0..kv_rank), &self.norm, keys.columns(0..kv_rank))?;

        let mut query_input = input;
        if let Some((linear, norm, buffer)) = &self.compress_query {
            query_input = pass.project_into(input, linear, *buffer)?;
            pass.backend.norm(query_input, norm, query_input)?;
        }
        let projected = pass.project_into(query_input, &self.query, self.projected)?;
        let queries = pass.view(self.queries, input.rows);
        pass.backend.head_matmul(projected, &self.to_latent, [kv_rank, plain_dim], queries)?;
        let heads = self.to_latent.len();
        let [from, to] = [projected, queries].map(|view| view.reshape(view.rows * heads, view.columns / heads));
        if from.columns > plain_dim {
            pass.backend.copy(from.columns(plain_dim..from.columns), 1.0, to.columns(kv_rank..to.columns))?;
        }
        let rotary = rotary.map(|rotary| Rotary { start: kv_rank, ..rotary });
        pass.backend.rotate_and_store(place, rotary, queries, keys, None)?;
        Ok(queries)
    }

    /// Returns the normalized, compressed queries that [`store`](Self::store) has just computed.
    pub fn compressed_queries(&self, pass: &ForwardPass, rows: usize) -> Option<View> {
        self.compress_query.as_ref().map(|&(.., buffer)| pass.view(buffer, rows))
    }

    pub fn attend(&self, pass: &mut ForwardPass, queries: View, attention: &Attention, output: View) -> Result<()> {
        let attended = pass.view(self.attended, queries.rows);
        pass.backend.attend(queries, attention, attended)?;
        Ok(pass.backend.head_matmul(attended, &self.to_value, [self.shape.value_dim, self.shape.kv_rank], output)?)
    }
}
