//! The prompts of an SGLang request. Most fields take one value for all of them, or a list with one for each.

use std::collections::HashSet;

use baton_protocol::MediaKind;
use baton_request::{
    ApiError, Delivery, OneOrMany, Prompt, Request, RequestItem, check_batch, check_media, join_salts, require,
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::media::{FileData, files_of_each, videos_of_each};
use crate::caller::Caller;
use crate::json::{JsonDocument, Prompts, refuse_fields};

/// Give `text` or `input_ids`. A list of prompts gets a list of replies.
#[derive(Deserialize, JsonSchema)]
pub struct InputFields {
    text: Option<OneOrMany<String>>,
    #[schemars(with = "Option<OneOrMany<Vec<u32>>>")]
    input_ids: Option<Prompts>,
    /// Data URLs, base64 files or URLs: the images of one prompt, or for a batch those of each.
    image_data: Option<FileData>,
    /// The same for videos. Each is a URL, a list of frames, or an object with `url` and `fps` or `max_frames`.
    video_data: Option<Value>,
    /// The same for audio.
    audio_data: Option<FileData>,
    /// Comes back as `meta_info.id`. For a batch, a single id gets `_0`, `_1` and so on.
    rid: Option<OneOrMany<String>>,
    /// Optional when one model is served.
    model: Option<String>,
    /// The name of an adapter.
    lora_path: Option<OneOrMany<Option<String>>>,
    /// Higher runs sooner.
    priority: Option<i32>,
    /// Requests share cached prefixes only if their salts are equal.
    cache_salt: Option<OneOrMany<String>>,
    /// A second salt.
    extra_key: Option<OneOrMany<String>>,
}

refuse_fields! {
    UnsupportedInputs: bidir_prefix_len, custom_logit_processor, decision_layout, embed_overrides,
    image_max_dynamic_patch, images_config, input_embeds, lora_id, max_dynamic_patch, min_dynamic_patch,
    mm_processor_kwargs, multi_item_delimiter_indices, positional_embed_overrides, session_params,
    token_indices_to_pool,
}

/// Remembers how the prompts were sent, which the reply and its errors must mirror.
pub struct Inputs {
    pub is_batch: bool,
    /// The id that the reply shows for each prompt.
    pub ids: Vec<String>,
    prompt_field: &'static str,
}

/// A field's value for each prompt.
pub struct PerPrompt<T>(Option<OneOrMany<T>>);

impl<T> PerPrompt<T> {
    pub fn new(field: &str, values: Option<OneOrMany<T>>, prompts: usize) -> Result<Self, ApiError> {
        if let Some(OneOrMany::Many(values)) = &values {
            require!(values.len() == prompts, field, "has {} values for {prompts} prompts", values.len());
        }
        Ok(Self(values))
    }

    pub fn try_map<U>(self, convert: impl FnMut(T) -> Result<U, ApiError>) -> Result<PerPrompt<U>, ApiError> {
        self.0.map(|values| values.try_map(convert)).transpose().map(PerPrompt)
    }

    pub fn get(&self, prompt: usize) -> Option<&T> {
        match self.0.as_ref()? {
            OneOrMany::One(value) => Some(value),
            OneOrMany::Many(values) => values.get(prompt),
        }
    }
}

impl Inputs {
    /// Reads the prompts. The items that it gives have default settings and outputs, for the route to fill in.
    pub fn read(document: JsonDocument, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let fields: InputFields = document.read()?;
        document.read::<UnsupportedInputs>()?;
        let (prompt_field, prompts) = match (fields.text, fields.input_ids) {
            (Some(texts), None) => ("text", texts.map(Prompt::Text)),
            (None, Some(Prompts(ids))) if ids.as_slice().iter().all(|ids| matches!(ids, Prompt::Tokens(_))) => {
                ("input_ids", ids)
            }
            (None, Some(_)) => return Err(ApiError::invalid("input_ids", "must be token ids")),
            _ => return Err(ApiError::invalid("text", "give either `text` or `input_ids`")),
        };
        let (is_batch, count) = (matches!(prompts, OneOrMany::Many(_)), prompts.as_slice().len());
        check_batch(count).map_err(|error| error.at(prompt_field))?;

        let (job_ids, ids) = request_ids(fields.rid, caller, count, is_batch).map_err(|error| error.at("rid"))?;
        let salts = PerPrompt::new("cache_salt", fields.cache_salt, count)?;
        let extra_keys = PerPrompt::new("extra_key", fields.extra_key, count)?;
        let images = fields.image_data.map(|data| files_of_each(MediaKind::Image, data, is_batch)).transpose();
        let images = PerPrompt::new("image_data", images.map_err(|error| error.at("image_data"))?, count)?;
        let videos = fields.video_data.map(|data| videos_of_each(data, is_batch)).transpose();
        let videos = PerPrompt::new("video_data", videos.map_err(|error| error.at("video_data"))?, count)?;
        let audio = fields.audio_data.map(|data| files_of_each(MediaKind::Audio, data, is_batch)).transpose();
        let audio = PerPrompt::new("audio_data", audio.map_err(|error| error.at("audio_data"))?, count)?;
        let priority = caller.identity.reversed_priority("priority", fields.priority)?;
        let (mut items, mut video_count) = (Vec::with_capacity(count), 0);
        for (index, (prompt, id)) in prompts.into_vec().into_iter().zip(job_ids).enumerate() {
            let cache_salt =
                join_salts(salts.get(index).map(String::as_str), extra_keys.get(index).map(String::as_str))?;
            let images = images.get(index).cloned().unwrap_or_default();
            let videos = videos.get(index).cloned().unwrap_or_default();
            let audio = audio.get(index).cloned().unwrap_or_default();
            video_count += videos.len();
            check_media(MediaKind::Video, video_count).map_err(|error| error.at("video_data"))?;
            items.push(RequestItem {
                id,
                prompt,
                images,
                videos,
                audio,
                priority,
                cache_salt,
                ..RequestItem::default()
            });
        }

        let mut adapters = fields.lora_path.map(OneOrMany::into_vec).unwrap_or_default();
        adapters.dedup();
        require!(adapters.len() <= 1, "lora_path", "must be the same for every prompt of a request");
        let model = adapters.pop().flatten().filter(|name| !name.is_empty()).or(fields.model);
        Ok((Request { model, items, delivery: Delivery::Whole }, Self { is_batch, ids, prompt_field }))
    }

    pub fn spell(&self, field: &str) -> String {
        match field {
            "prompt" => self.prompt_field,
            "images" => "image_data",
            "videos" => "video_data",
            "audio_clips" => "audio_data",
            "logprobs" | "prompt_logprobs" => "top_logprobs_num",
            "logprob_token_ids" => "token_ids_logprob",
            "prompt_logprobs_start" => "logprob_start_len",
            "hidden_states" => "return_hidden_states",
            "max_tokens" => "sampling_params.max_new_tokens",
            "min_tokens" => "sampling_params.min_new_tokens",
            "thinking_token_budget" => "max_thinking_tokens",
            "seed" => "sampling_params.sampling_seed",
            "return_routed_experts" | "routed_experts_start_len" => field,
            "dimensions" | "model" | "return_text_in_logprobs" | "worker" => field,
            field => return format!("sampling_params.{field}"),
        }
        .to_owned()
    }
}

/// Returns the ids by which the prompts are aborted, and those that the reply shows. They differ where one id names a
/// batch.
fn request_ids(
    rid: Option<OneOrMany<String>>,
    caller: &Caller,
    count: usize,
    is_batch: bool,
) -> Result<(Vec<String>, Vec<String>), ApiError> {
    let ids: Vec<String> = match rid {
        Some(OneOrMany::Many(ids)) => {
            require!(ids.len() == count, "rid", "has {} values for {count} prompts", ids.len());
            require!(ids.iter().collect::<HashSet<_>>().len() == count, "rid", "has the same id twice");
            ids.into_iter().map(|id| caller.request_id(Some(id), "")).collect::<Result<_, _>>()?
        }
        Some(OneOrMany::One(id)) if is_batch => {
            let id = caller.request_id(Some(id), "")?;
            return Ok((vec![id.clone(); count], (0..count).map(|index| format!("{id}_{index}")).collect()));
        }
        Some(OneOrMany::One(id)) => vec![caller.request_id(Some(id), "")?],
        None => (0..count).map(|_| caller.request_id(None, "")).collect::<Result<_, _>>()?,
    };
    Ok((ids.clone(), ids))
}
