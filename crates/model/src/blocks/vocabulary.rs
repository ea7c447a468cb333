//! Turns tokens into the residual stream, and that into logits. Each rank holds a share of the vocabulary.

use baton_kernels::{Activation, Epilogue, Lookup, MatrixId, Norm, RowToken, Storage, View};

use super::ForwardPass;
use crate::Result;
use crate::config::DecoderConfig;
use crate::loader::WeightLoader;
use crate::scratch::{ScratchBuffer, ScratchSlot};

fn table_name(loader: &WeightLoader, model: &DecoderConfig) -> String {
    format!("{}{}", loader.prefix, model.embedding_name)
}

/// Names the tensor that the head reads. A stored head that differs from the table wins over `tie_word_embeddings`.
fn head_name(loader: &WeightLoader, model: &DecoderConfig) -> String {
    let own =
        format!("{}{}", loader.prefix_of("lm_head.weight", &["", "language_model.", "thinker."]), model.head_name);
    let [head, table] = [&own, &table_name(loader, model)].map(|name| loader.find(&format!("{name}.weight")));
    let differs = || head.zip(table).is_some_and(|(head, table)| head.hash_and_release() != table.hash_and_release());
    if model.tied && !differs() { table_name(loader, model) } else { own }
}

#[derive(Clone, Copy)]
pub struct TokenEmbedding {
    lookup: Lookup,
    /// This holds every rank's candidate embedding for a row, side by side.
    candidates: ScratchBuffer,
    norm: Option<Norm>,
}

impl TokenEmbedding {
    pub fn load(loader: &mut WeightLoader, model: &DecoderConfig) -> Result<Self> {
        // A tied table is quantized like the head, even if the head is on another stage.
        let storage =
            if head_name(loader, model) == table_name(loader, model) { loader.storage } else { Storage::Native };
        let table = loader.matrix(&[loader.share(table_name(loader, model), model.vocab)?], model.hidden, storage)?;
        Self::of_model(loader, model, table, model.vocab)
    }

    /// Loads a table that is no head.
    pub fn load_named(loader: &mut WeightLoader, model: &DecoderConfig, name: String) -> Result<Self> {
        let table = loader.matrix(&[loader.share(name, model.vocab)?], model.hidden, Storage::Native)?;
        Self::of_model(loader, model, table, model.vocab)
    }

    /// Loads a table whose token `i` is the model's token `ids[i]`.
    pub fn load_some(loader: &mut WeightLoader, model: &DecoderConfig, ids: &[u32]) -> Result<Self> {
        let own = &ids[loader.shard.share(ids.len())];
        let table =
            loader.rows_of(&format!("{}.weight", table_name(loader, model)), [model.vocab, model.hidden], own)?;
        Self::of_model(loader, model, table, ids.len())
    }

    fn of_model(loader: &mut WeightLoader, model: &DecoderConfig, table: MatrixId, vocabulary: usize) -> Result<Self> {
        let norm = model.embedding_norm.then(|| loader.unweighted_norm(model.hidden, model.norm)).transpose()?;
        Ok(Self { norm, ..Self::new(loader, table, [vocabulary, model.hidden], model.embedding_scale) })
    }

    /// `table` is this rank's share of the rows of a table of this shape.
    pub fn new(loader: &mut WeightLoader, table: MatrixId, [vocabulary, width]: [usize; 2], scale: f32) -> Self {
        let candidates = loader.buffer(ScratchSlot::Projected, loader.shard.ranks * width);
        let first_id = loader.shard.share(vocabulary).start as u32;
        Self { lookup: Lookup { table, first_id, vocabulary, scale }, candidates, norm: None }
    }

    pub fn run(&self, pass: &mut ForwardPass, tokens: &[RowToken], output: View) -> Result<()> {
        self.look_up(pass, tokens, output)?;
        Ok(self.norm.as_ref().map_or(Ok(()), |norm| pass.backend.norm(output, norm, output))?)
    }

    fn look_up(&self, pass: &mut ForwardPass, tokens: &[RowToken], output: View) -> Result<()> {
        let ranks = pass.links.shard.ranks;
        if ranks == 1 {
            return Ok(pass.backend.embed(&self.lookup, tokens, output)?);
        }
        // The host may not know a token, and so which rank has it. The others give -0.0, so the sum is that rank's row.
        let candidates = pass.view(self.candidates, tokens.len());
        let own = pass.own(candidates);
        pass.backend.embed(&self.lookup, tokens, own)?;
        pass.gather_shares(candidates)?;
        let of_rank = |rank| candidates.head(rank, ranks, output.columns);
        pass.backend.copy(of_rank(0), 1.0, output)?;
        Ok((1..ranks).try_for_each(|rank| pass.backend.add(of_rank(rank), 1.0, output))?)
    }
}

#[derive(Clone, Copy)]
pub struct LmHead {
    /// It computes logits for at most this many rows at a time.
    pub rows: usize,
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
            Some(embedding) if name == table_name(loader, model) => embedding.lookup.table,
            _ => loader.matrix(&[loader.share(name, model.vocab)?], model.hidden, loader.storage)?,
        };
        let logits = loader.buffer_of(ScratchSlot::Logits, rows, model.vocab);
        Ok(Self { rows, matrix, scale: model.logit_scale, cap: model.logit_cap, logits })
    }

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
