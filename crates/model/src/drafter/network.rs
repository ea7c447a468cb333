//! Loads a drafter's weights, and runs them. MTP and EAGLE-3 differ only in how they join a state and a token.

use baton_kernels::{Norm, RowToken, View};

use crate::blocks::{DecoderLayer, ForwardPass, LmHead, RotaryTables, TokenEmbedding, TokenPosition, WriteMode};
use crate::config::{DecoderConfig, DraftMethod, MtpNames};
use crate::drafter_files::DrafterFiles;
use crate::loader::{Linear, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::{Result, Slice, ensure};

/// The model's blocks that a drafter may use too.
pub struct ModelParts<'a> {
    pub config: &'a DecoderConfig,
    /// A later stage of a pipeline has no embedding.
    pub embedding: Option<TokenEmbedding>,
    pub final_norm: Norm,
    pub head: LmHead,
}

enum Joining {
    /// A state is the model's normalized output, and a projection of the pair is the layer's input.
    Mtp { model_norm: Norm, projection: Linear },
    /// A state is a projection of the taps. It starts the residual stream, and attention reads the pair itself.
    Eagle3 { from_taps: Linear, norm_before_residual: bool },
}

/// A drafter's own samples are looked up on the device, so they need a table in the order of its own ids.
#[derive(Clone, Copy)]
pub struct DrafterEmbeddings {
    pub of_model_ids: TokenEmbedding,
    pub of_own_ids: TokenEmbedding,
}

impl DrafterEmbeddings {
    /// `loaded` is the whole table, if this stage has it already.
    fn load(
        loader: &mut WeightLoader,
        config: &DecoderConfig,
        loaded: Option<TokenEmbedding>,
        own_ids: Option<&[u32]>,
    ) -> Result<Self> {
        let of_model_ids = loaded.map_or_else(|| TokenEmbedding::load(loader, config), Ok)?;
        let of_own_ids = own_ids.map_or(Ok(of_model_ids), |ids| TokenEmbedding::load_some(loader, config, ids))?;
        Ok(Self { of_model_ids, of_own_ids })
    }
}

pub struct DrafterNetwork {
    joining: Joining,
    pub embeddings: DrafterEmbeddings,
    token_norm: Norm,
    state_norm: Norm,
    layer: DecoderLayer,
    final_norm: Norm,
    pub head: LmHead,
    rotary: RotaryTables,
    embedded: ScratchBuffer,
    pair: ScratchBuffer,
}

impl DrafterNetwork {
    /// `layer` is the drafter's layer as it will attend, and `slice` says where its KV lies.
    pub fn load<'a>(
        loader: &mut WeightLoader<'a>,
        files: &'a DrafterFiles,
        model: ModelParts,
        layer: &DecoderConfig,
        slice: &Slice,
    ) -> Result<Self> {
        match (&files.config.method, &files.tensors) {
            (DraftMethod::Mtp(names), _) => Self::mtp(loader, names, model, layer, slice),
            (&DraftMethod::Eagle3 { norm_before_residual }, Some(tensors)) => {
                // Some heads carry a copy of the model's embedding, which need not be loaded twice.
                let table = loader.find(&format!("{}embed_tokens.weight", loader.prefix));
                let own =
                    ["", "model."].iter().find_map(|prefix| tensors.find(&format!("{prefix}embed_tokens.weight")));
                let is_shared =
                    own.is_none_or(|own| table.is_some_and(|table| table.hash_and_release() == own.hash_and_release()));
                let shared = is_shared
                    .then(|| DrafterEmbeddings::load(loader, model.config, model.embedding, files.token_ids.as_deref()))
                    .transpose()?;
                loader.reading(tensors, files.config.quantization, |loader| {
                    Self::eagle3(loader, files, shared, &model, norm_before_residual, layer, slice)
                })
            }
            (DraftMethod::Eagle3 { .. }, None) => unreachable!("a head is opened with its tensors"),
        }
    }

    fn mtp(
        loader: &mut WeightLoader,
        names: &MtpNames,
        model: ModelParts,
        config: &DecoderConfig,
        slice: &Slice,
    ) -> Result<Self> {
        let hidden = config.hidden;
        let projection = loader.shared_linear(names.projection.clone(), 2 * hidden, hidden, false)?;
        let joining = Joining::Mtp { model_norm: model.final_norm, projection };
        let ends = (DrafterEmbeddings::load(loader, model.config, model.embedding, None)?, model.head);
        let norms = [&names.token_norm, &names.state_norm, &names.final_norm].map(String::clone);
        let network = Self::assemble(loader, joining, ends, norms, &names.layer, config, slice)?;
        // DeepSeek stores copies of the model's embedding and head with the layer.
        let is_copy = |part: &str| part.starts_with("embed_tokens.") || part.starts_with("shared_head.head.");
        let layer = format!("{}.", names.layer);
        let has_index = model.config.attentions().any(|attention| attention.index.is_some());
        let is_idle = |part: &str| is_copy(part) || has_index && part.starts_with("self_attn.indexer.");
        loader.refuse_unused(|name| name.strip_prefix(&layer).is_some_and(|part| !is_idle(part)))?;
        Ok(network)
    }

    fn eagle3(
        loader: &mut WeightLoader,
        files: &DrafterFiles,
        shared: Option<DrafterEmbeddings>,
        model: &ModelParts,
        norm_before_residual: bool,
        config: &DecoderConfig,
        slice: &Slice,
    ) -> Result<Self> {
        loader.prefix = loader.prefix_of("fc.weight", &["", "model."]);
        let prefix = loader.prefix;
        let fits = shared.is_none() || config.hidden == model.config.hidden;
        ensure!(fits, Malformed, "the EAGLE-3 head has a hidden_size of its own, and no embed_tokens");
        let embeddings =
            shared.map_or_else(|| DrafterEmbeddings::load(loader, config, None, files.token_ids.as_deref()), Ok)?;
        let scored = DecoderConfig { vocab: files.config.draft_vocab, ..config.clone() };
        let head = LmHead::load(loader, &scored, None, model.head.rows)?;
        let inputs = files.config.taps.len() * model.config.hidden;
        let from_taps = loader.shared_linear(format!("{prefix}fc"), inputs, config.hidden, false)?;

        let is_numbered = loader.find(&format!("{prefix}layers.0.hidden_norm.weight")).is_some();
        let layer = format!("{prefix}{}", if is_numbered { "layers.0" } else { "midlayer" });
        let norms = [format!("{layer}.input_layernorm"), format!("{layer}.hidden_norm"), format!("{prefix}norm")];
        let joining = Joining::Eagle3 { from_taps, norm_before_residual };
        let network = Self::assemble(loader, joining, (embeddings, head), norms, &layer, config, slice)?;
        loader.refuse_unused(|name| !matches!(name, "d2t" | "t2d") && !name.ends_with("embed_tokens.weight"))?;
        Ok(network)
    }

    /// `norms` names those of the token, of the state and of the layer's output.
    fn assemble(
        loader: &mut WeightLoader,
        joining: Joining,
        (embeddings, head): (DrafterEmbeddings, LmHead),
        norms: [String; 3],
        layer: &str,
        config: &DecoderConfig,
        slice: &Slice,
    ) -> Result<Self> {
        let [token_norm, state_norm, final_norm] = norms.map(|name| loader.norm(&name, config.hidden, config.norm));
        Ok(Self {
            joining,
            embeddings,
            token_norm: token_norm?,
            state_norm: state_norm?,
            layer: DecoderLayer::load_named(loader, layer, config, slice, 0)?,
            final_norm: final_norm?,
            head,
            rotary: RotaryTables::new(loader, &config.layers),
            embedded: loader.buffer(ScratchSlot::Delta, config.hidden),
            pair: loader.buffer(ScratchSlot::Tapped, 2 * config.hidden).bf16(),
        })
    }

    /// Turns the model's taps into states.
    pub fn read_taps(&self, pass: &mut ForwardPass, taps: View, states: View) -> Result<()> {
        match &self.joining {
            Joining::Mtp { model_norm, .. } => Ok(pass.backend.norm(taps, model_norm, states)?),
            Joining::Eagle3 { from_taps, .. } => pass.project_shared(taps, from_taps, WriteMode::Replace, states),
        }
    }

    /// Pairs each token with its row of `residual`, which comes as the state before it and leaves as the layer's residual
    /// stream. Stores the pairs' keys and values, and returns their queries.
    pub fn store(
        &self,
        pass: &mut ForwardPass,
        embedding: &TokenEmbedding,
        tokens: &[RowToken],
        positions: &[TokenPosition],
        residual: View,
    ) -> Result<View> {
        let (embedded, pair) = (pass.view(self.embedded, residual.rows), pass.view(self.pair, residual.rows));
        embedding.run(pass, tokens, embedded)?;
        pass.backend.norm(embedded, &self.token_norm, pair.head(0, 2, residual.columns))?;
        pass.backend.norm(residual, &self.state_norm, pair.head(1, 2, residual.columns))?;
        let input = match &self.joining {
            Joining::Mtp { projection, .. } => {
                pass.project_shared(pair, projection, WriteMode::Replace, residual)?;
                self.layer.normalize(pass, residual)?
            }
            Joining::Eagle3 { norm_before_residual, .. } => {
                if *norm_before_residual {
                    pass.backend.norm(residual, &self.state_norm, residual)?;
                }
                pair
            }
        };
        let positions = self.rotary.write(pass, positions)?;
        self.layer.store(pass, input, positions[0])
    }

    /// Runs the rest of the layer, and returns the head's input. `residual` is left as the next link's state.
    pub fn finish(&self, pass: &mut ForwardPass, queries: View, residual: View) -> Result<View> {
        let attended = self.layer.mix(pass, queries, None)?;
        self.layer.finish(pass, attended, residual, None)?;
        let normed = match self.joining {
            Joining::Mtp { .. } => residual,
            Joining::Eagle3 { .. } => pass.view(self.embedded, residual.rows),
        };
        pass.backend.norm(residual, &self.final_norm, normed)?;
        Ok(normed)
    }
}
