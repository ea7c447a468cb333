//! The messages that describe the server, a model and its tokenizer.

use baton_protocol::{ExpertShape, MediaKind};
use baton_request::{Access, Identity, ResolvedModel, limits};
use baton_text::TextFiles;
use baton_wire::v1;

use crate::api::Api;

pub fn server_info(api: &Api, identity: &Identity) -> v1::ServerInfo {
    v1::ServerInfo {
        version: env!("CARGO_PKG_VERSION").into(),
        max_message_bytes: api.max_body_bytes as u64,
        max_logprobs: api.requests.args().max_logprobs.0,
        max_choices: limits::CHOICES as u32,
        max_inputs: limits::PROMPTS as u32,
        key_name: identity.tenant.name.to_string(),
        is_admin: identity.access == Access::Admin,
    }
}

pub fn model_info(model: &ResolvedModel) -> v1::ModelInfo {
    let info = &model.info;
    let defaults = info.defaults;
    v1::ModelInfo {
        name: model.name.clone(),
        source: info.source.clone(),
        model_type: info.model_type.clone(),
        architectures: info.architectures.clone(),
        vocab_size: info.vocab_size,
        hidden_size: info.hidden_size,
        max_model_len: model.max_length,
        eos_token_ids: info.eos_ids.clone(),
        default_sampling: Some(v1::Sampling {
            temperature: defaults.temperature,
            top_k: defaults.top_k,
            top_p: defaults.top_p,
            min_p: defaults.min_p,
            repetition_penalty: defaults.repetition_penalty,
            frequency_penalty: defaults.frequency_penalty,
            presence_penalty: defaults.presence_penalty,
            max_tokens: defaults.max_tokens,
            ..Default::default()
        }),
        has_tokenizer: model.tokenizer.is_some(),
        base_model: if model.is_adapter { info.served_name.clone() } else { String::new() },
        weights_version: model.weights_version.clone(),
        weight_version: model.version.to_string(),
        image_token_id: model.media_token(MediaKind::Image),
        video_token_id: model.media_token(MediaKind::Video),
        audio_token_id: model.media_token(MediaKind::Audio),
        experts: info.experts.map(|ExpertShape { layers, top_k, count }| v1::ExpertShape { layers, top_k, count }),
    }
}

/// Each piece is copied only when it is asked for, so a slow client holds no copy of the files.
pub fn tokenizer_pieces(files: TextFiles) -> impl Iterator<Item = v1::TokenizerPiece> + Send {
    let mut places = Vec::new();
    for (name, data) in files.files() {
        places.extend((0..data.len()).step_by(limits::PIECE_BYTES).map(|start| (name.to_owned(), start)));
    }
    places.into_iter().filter_map(move |(name, start)| {
        let data = files.get(&name)?[start..].chunks(limits::PIECE_BYTES).next()?.to_vec();
        Some(v1::TokenizerPiece { name, data })
    })
}
