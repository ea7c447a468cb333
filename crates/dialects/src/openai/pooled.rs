//! The request fields that the routes for embeddings, labels and scores have in common.

use baton_request::{ApiError, GenerationSettings, OutputsWanted, Prompt, Request, require};
use baton_text::Truncation;
use schemars::JsonSchema;
use serde::Deserialize;

use super::options::{Envelope, ReplyOptions, UnsupportedChoiceOutputs};
use crate::caller::Caller;
use crate::json::{JsonDocument, refuse_fields};

#[derive(Deserialize, JsonSchema)]
pub struct PooledFields {
    /// Whether to scale an embedding to unit length, or to apply a classifier's activation. By default the checkpoint
    /// decides.
    use_activation: Option<bool>,
    /// An older name of `use_activation`.
    normalize: Option<bool>,
    /// An older name of `use_activation`.
    activation: Option<bool>,
    add_special_tokens: Option<bool>,
    /// Cut each input down to this many tokens, or with -1 to the most that the model takes.
    truncate_prompt_tokens: Option<i64>,
    /// True is the same as -1 for `truncate_prompt_tokens`.
    truncation: Option<bool>,
    /// The end of a text that is cut off. The default is `right`.
    truncation_side: Option<TruncationSide>,
    /// Cut the query of a pair down to this many tokens. 0 is no limit.
    max_tokens_per_query: Option<u32>,
    /// Cut the document of a pair down to this many tokens. 0 is no limit.
    max_tokens_per_doc: Option<u32>,
    /// Only `do_not_pad`.
    padding: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum TruncationSide {
    Left,
    Right,
}

refuse_fields!(UnsupportedPooling: embed_overrides, messages, mm_processor_kwargs, stream);

/// Reads the rest of a request, once its route has found the prompts and said what their vectors are for.
pub fn read_pooled(
    document: JsonDocument,
    caller: &Caller,
    id_prefix: &str,
    prompts: Vec<Prompt>,
    outputs: OutputsWanted,
) -> Result<(Request, ReplyOptions), ApiError> {
    document.read::<UnsupportedPooling>()?;
    document.read::<UnsupportedChoiceOutputs>()?;
    let fields: PooledFields = document.read()?;
    require!(fields.padding.is_none_or(|kind| kind == "do_not_pad"), "padding", "can only be `do_not_pad`");
    let tokens = fields.truncate_prompt_tokens.or((fields.truncation == Some(true)).then_some(-1));
    require!(tokens.is_none_or(|tokens| tokens == -1 || tokens > 0), "truncate_prompt_tokens", "must be -1 or above 0");
    let has_pairs = matches!(prompts.first(), Some(Prompt::Pair(..)));
    let of_text = |most: Option<u32>| most.filter(|&most| has_pairs && most > 0).map(|most| most as usize);
    let truncation = Truncation {
        tokens: tokens.map(|tokens| usize::try_from(tokens).unwrap_or(usize::MAX)),
        each_text: [fields.max_tokens_per_query, fields.max_tokens_per_doc].map(of_text),
        keeps_end: fields.truncation_side == Some(TruncationSide::Left),
    };

    let settings =
        GenerationSettings { add_special_tokens: fields.add_special_tokens, ..GenerationSettings::default() };
    let use_activation = fields.use_activation.or(fields.normalize).or(fields.activation);
    let outputs = OutputsWanted { use_activation, ..outputs };
    let (mut request, options) =
        document.read::<Envelope>()?.into_request(caller, id_prefix, prompts, settings, outputs)?;
    request.items.iter_mut().for_each(|item| item.truncation = truncation);
    Ok((request, options))
}
