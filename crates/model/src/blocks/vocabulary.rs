//! Turns tokens into the residual stream, and that into logits. Each rank holds a share of the vocabulary.

use baton_kernels::{Activation, Epilogue, MatrixId, Storage, View};

use super::ForwardPass;
use crate::Result;
use crate::config::DecoderConfig;
use crate::loader::WeightLoader;
use crate::scratch::{ScratchBuffer, ScratchSlot};

fn table_name(loader: &WeightLoader) -> String {
    format!("{}embed_tokens", loader.prefix)
}

/// Names the tensor that the head reads. A stored head that differs from the table wins over `tie_word_embeddings`.
fn head_name(loader: &WeightLoader, model: &DecoderConfig) -> String {
    let own = format!("{}lm_head", loader.prefix_of("lm_head.weight", &["", "language_model."]));
    let [head, table] = [&own, &table_name(loader)].map(|name| loader.find(&format!("{name}.weight")));
    let differs = || head.zip(table).is_some_and(|(head, table)| head.hash_and_release() != table.hash_and_release());
    if model.tied && !differs() { table_name(loader) } else { own }
}

pub struct TokenEmbedding {
    table: MatrixId,
    vocab: usize,
    scale: f32,
    /// This holds every rank's candidate embedding for a row, side by side.
    candidates: ScratchBuffer,
}

impl TokenEmbedding {
    pub fn load(loader: &mut WeightLoader, model: &DecoderConfig) -> Result<Self> {
        // A tied table is quantized like the head, even if the head is on another stage.
        let storage = if head_name(loader, model) == table_name(loader) { loader.storage } else { Storage::Native };
        let table = loader.matrix(&[loader.share(table_name(loader), model.vocab)?], model.hidden, storage)?;
        let candidates = loader.buffer(ScratchSlot::Projected, loader.shard.ranks * model.hidden);
        Ok(Self { table, vocab: model.vocab, scale: model.embedding_scale, candidates })
    }

    pub fn run(&self, pass: &mut ForwardPass, tokens: &[u32], output: View) -> Result<()> {
        let shard = pass.links.shard;
        if shard.ranks == 1 {
            return Ok(pass.backend.embed(self.table, tokens, self.scale, output)?);
        }
        // Each rank looks up the nearest token that it has, and then the true owner's row is picked.
        let own = shard.share(self.vocab);
        let nearest = |token: &u32| ((*token as usize).clamp(own.start, own.end - 1) - own.start) as u32;
        let candidates = pass.view(self.candidates, tokens.len());
        let own_candidates = pass.own(candidates);
        pass.backend.embed(self.table, &tokens.iter().map(nearest).collect::<Vec<_>>(), self.scale, own_candidates)?;
        pass.gather_shares(candidates)?;
        let owned = |(row, token): (usize, &u32)| {
            (row * shard.ranks + crate::shard::owner(self.vocab, *token as usize, shard.ranks)) as u32
        };
        let rows: Vec<u32> = tokens.iter().enumerate().map(owned).collect();
        Ok(pass.backend.gather(candidates.reshape(tokens.len() * shard.ranks, output.columns), &rows, output)?)
    }
}

pub struct LmHead {
    matrix: MatrixId,
    scale: f32,
    cap: Option<f32>,
    logits: ScratchBuffer,
}

impl LmHead {
    pub fn load(
        loader: &mut WeightLoader,
        model: &DecoderConfig,
        embedding: Option<&TokenEmbedding>,
        rows: usize,
    ) -> Result<Self> {
        let name = head_name(loader, model);
        let matrix = match embedding {
            Some(embedding) if name == table_name(loader) => embedding.table,
            _ => loader.matrix(&[loader.share(name, model.vocab)?], model.hidden, loader.storage)?,
        };
        let step_rows = loader.rows;
        loader.rows = rows;
        let logits = loader.buffer(ScratchSlot::Logits, model.vocab);
        loader.rows = step_rows;
        Ok(Self { matrix, scale: model.logit_scale, cap: model.logit_cap, logits })
    }

    /// Computes logits, for at most as many rows as the head was loaded for.
    pub fn run(&self, pass: &mut ForwardPass, hidden: View) -> Result<View> {
        let logits = pass.view(self.logits, hidden.rows);
        let own = pass.own(logits);
        pass.backend.matmul(hidden, self.matrix, Epilogue { scale: self.scale, ..Epilogue::STORE }, own)?;
        if let Some(cap) = self.cap {
            pass.backend.activate(own, Activation::SoftCap(cap), None, own)?;
        }
        pass.gather_shares(logits)?;
        Ok(logits)
    }
}
