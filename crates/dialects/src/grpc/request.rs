//! Translates `baton.v1` messages to a request.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_protocol::{LogprobsMode, LogprobsWanted, MediaKind};
use baton_request::{
    ApiError, Charge, Delivery, ErrorKind, ExpertsWanted, GenerationSettings, Identity, MediaSource, OneOrMany,
    OutputsWanted, PooledOutput, Prompt, Request, RequestItem, RequestedGrammar, SamplingOptions, TextWanted,
    VideoSource, check_batch, check_media, join_salts, json_text, require,
};
use baton_text::{Constraint, GrammarSpec};
use baton_wire::v1::{self, constraint};
use serde::Deserialize;

use crate::caller::Caller;
use crate::json::JsonDocument;
use crate::openai::conversation::read_conversation;

pub fn call_identity<T>(call: &tonic::Request<T>) -> Arc<Identity> {
    call.extensions().get().cloned().expect("the router puts it into every call")
}

pub fn call_memory<T>(call: &tonic::Request<T>) -> Charge {
    call.extensions().get().cloned().expect("the router puts it into every call")
}

pub fn split<T>(call: tonic::Request<T>) -> Result<(Caller, T), ApiError> {
    let mut caller = Caller::from_headers(call_identity(&call), call.metadata().as_ref(), call_memory(&call))?;
    let timeout = call.metadata().get("grpc-timeout").and_then(|value| parse_timeout(value.to_str().ok()?));
    let now = Instant::now();
    caller.options.call = timeout.and_then(|timeout| Some(now..now.checked_add(timeout)?));
    Ok((caller, call.into_inner()))
}

/// Parses a `grpc-timeout` header, which has at most eight digits and a unit.
fn parse_timeout(text: &str) -> Option<Duration> {
    let (amount, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(amount.parse().ok()?)
}

pub fn generation(message: v1::GenerateRequest, delivery: Delivery, caller: &mut Caller) -> Result<Request, ApiError> {
    check_media(MediaKind::Image, message.images.len())?;
    check_media(MediaKind::Video, message.videos.len())?;
    check_media(MediaKind::Audio, message.audio.len())?;
    let output = message.output.unwrap_or_default();
    if delivery == Delivery::Whole {
        let reason = "needs `Generate`, since `GenerateUnary` gives one message";
        require!(output.prompt_positions_per_message == 0, "output.prompt_positions_per_message", "{reason}");
        require!(!output.prompt_in_pieces, "output.prompt_in_pieces", "{reason}");
    }
    let settings = GenerationSettings {
        sampling: sampling(message.sampling.unwrap_or_default(), &output),
        grammar: message.constraint.map_or(Ok(None), |constraint| grammar(constraint, &caller.options.memory))?,
        add_special_tokens: None,
    };
    let wanted = |options: v1::LogprobsOptions| LogprobsWanted { top: options.top, ids: options.token_ids };
    let outputs = OutputsWanted {
        text: if output.text { TextWanted::Required("output.text") } else { TextWanted::Unwanted },
        logprobs: output.logprobs.map(wanted),
        prompt_logprobs: output.prompt_logprobs.map(wanted),
        prompt_logprobs_from: output.prompt_logprobs_start,
        logprobs_mode: logprobs_mode(output.logprobs_mode)?,
        routed_experts: if output.routed_experts { ExpertsWanted::Requested } else { ExpertsWanted::Unwanted },
        routed_experts_from: output.routed_experts_start,
        entropy: output.entropy,
        hidden_states: output.hidden_states,
        ..OutputsWanted::default()
    };
    let video = |video: v1::Video| VideoSource::from_file(video.data.into(), video.fps, video.max_frames);
    let item = RequestItem {
        prompt: Prompt::Tokens(message.token_ids),
        images: message.images.into_iter().map(|image| MediaSource::File(image.data.into())).collect(),
        videos: message.videos.into_iter().map(video).collect::<Result<_, _>>()?,
        audio: message.audio.into_iter().map(|clip| MediaSource::File(clip.data.into())).collect(),
        settings: Arc::new(settings),
        outputs: Arc::new(outputs),
        ..scheduled(message.request_id, message.scheduling, caller)?
    };
    Ok(Request { model: Some(message.model), items: vec![item], delivery })
}

fn logprobs_mode(number: i32) -> Result<Option<LogprobsMode>, ApiError> {
    match v1::LogprobsMode::try_from(number) {
        Ok(v1::LogprobsMode::Unspecified) => Ok(None),
        Ok(v1::LogprobsMode::Raw) => Ok(Some(LogprobsMode::Raw)),
        Ok(v1::LogprobsMode::Scaled) => Ok(Some(LogprobsMode::Scaled)),
        Ok(v1::LogprobsMode::Processed) => Ok(Some(LogprobsMode::Processed)),
        Err(_) => Err(ApiError::invalid("output.logprobs_mode", "is not a mode that this release knows")),
    }
}

pub fn embedding(message: v1::EmbedRequest, caller: &mut Caller) -> Result<Request, ApiError> {
    check_batch(message.inputs.len())?;
    let outputs = Arc::new(OutputsWanted { pooled: Some(PooledOutput::Embedding), ..OutputsWanted::default() });
    let shared = RequestItem { outputs, ..scheduled(message.request_id, message.scheduling, caller)? };
    let items = message
        .inputs
        .into_iter()
        .map(|input| RequestItem { prompt: Prompt::Tokens(input.token_ids), ..shared.clone() });
    Ok(Request { model: Some(message.model), items: items.collect(), delivery: Delivery::Whole })
}

/// What a chat's body says besides its conversation that bears on its tokens.
#[derive(Deserialize)]
struct ChatEncoding {
    model: Option<String>,
    add_special_tokens: Option<bool>,
}

/// Takes the prompt out of `message`. A chat's body may fill in the message's other fields.
pub fn tokenizable(message: &mut v1::TokenizeRequest, memory: &Charge) -> Result<Prompt, ApiError> {
    if message.chat.is_empty() {
        return Ok(Prompt::Text(std::mem::take(&mut message.text)));
    }
    require!(message.text.is_empty(), "chat", "give either `text` or `chat`");
    let mut body = std::mem::take(&mut message.chat).into_bytes();
    let document = JsonDocument::new(&mut body, memory).map_err(spell_in_chat)?;
    let ChatEncoding { model, add_special_tokens } = document.read().map_err(spell_in_chat)?;
    if let Some(model) = model {
        require!(message.model.is_empty() || message.model == model, "chat.model", "differs from `model`");
        message.model = model;
    }
    message.add_special_tokens = message.add_special_tokens.or(add_special_tokens);
    Ok(Prompt::Chat(Box::new(read_conversation(document).map_err(spell_in_chat)?)))
}

/// Gives the path in `TokenizeRequest` of what is at fault in its chat.
pub fn spell_in_chat(error: ApiError) -> ApiError {
    match error.param() {
        Some(_) => error.respell(|field| format!("chat.{field}")),
        None if error.kind == ErrorKind::Invalid => error.at("chat"),
        None => error,
    }
}

fn scheduled(id: String, scheduling: Option<v1::Scheduling>, caller: &mut Caller) -> Result<RequestItem, ApiError> {
    let scheduling = scheduling.unwrap_or_default();
    caller.options.pin.extend(scheduling.workers);
    // Protobuf cannot tell a priority of 0 from an absent one.
    let claimed = (scheduling.priority != 0).then_some(scheduling.priority);
    Ok(RequestItem {
        id: caller.request_id(Some(id), "")?,
        priority: caller.identity.priority("scheduling.priority", claimed)?,
        cache_salt: join_salts(Some(&scheduling.cache_salt), None)
            .map_err(|error| error.at("scheduling.cache_salt"))?,
        ..RequestItem::default()
    })
}

fn sampling(sampling: v1::Sampling, output: &v1::Output) -> SamplingOptions {
    SamplingOptions {
        temperature: sampling.temperature,
        top_p: sampling.top_p,
        top_k: sampling.top_k.map(i64::from),
        min_p: sampling.min_p,
        frequency_penalty: sampling.frequency_penalty,
        presence_penalty: sampling.presence_penalty,
        repetition_penalty: sampling.repetition_penalty,
        logit_bias: Some(sampling.logit_bias.into_iter().collect()),
        seed: sampling.seed.map(i128::from),
        n: sampling.n,
        max_tokens: sampling.max_tokens,
        min_tokens: Some(sampling.min_tokens),
        stop: Some(OneOrMany::Many(sampling.stop)),
        stop_token_ids: Some(sampling.stop_token_ids),
        stop_regex: Some(OneOrMany::Many(sampling.stop_regex)),
        bad_words: Some(sampling.bad_words),
        thinking_token_budget: sampling.thinking_token_budget.map(i64::from),
        ignore_eos: Some(sampling.ignore_eos),
        include_stop_str_in_output: Some(output.include_stop_str_in_output),
        skip_special_tokens: output.skip_special_tokens,
        ..SamplingOptions::default()
    }
}

fn grammar(message: v1::Constraint, memory: &Charge) -> Result<Option<RequestedGrammar>, ApiError> {
    let field = "constraint";
    let constraint = match message.kind {
        None => return Ok(None),
        Some(constraint::Kind::JsonSchema(text)) => Constraint::JsonSchema(json_text(field, &text, memory)?),
        Some(constraint::Kind::JsonObject(_)) => Constraint::JsonObject,
        Some(constraint::Kind::Regex(regex)) => Constraint::Regex(regex),
        Some(constraint::Kind::Choice(choices)) => Constraint::Choice(choices.values),
        Some(constraint::Kind::Grammar(rules)) => Constraint::Grammar(rules),
        Some(constraint::Kind::StructuralTag(text)) => Constraint::StructuralTag(json_text(field, &text, memory)?),
    };
    Ok(Some(RequestedGrammar {
        field,
        spec: GrammarSpec { constraint, whitespace: message.whitespace_pattern, reasoning: None },
    }))
}

/// Gives the path in `GenerateRequest` of a field that validation found at fault. Any field that is not named here is a
/// sampling option.
pub fn spell(field: &str) -> String {
    match field {
        "prompt" => "token_ids".to_owned(),
        "logprob_token_ids" => "output.logprobs.token_ids".to_owned(),
        "logprobs" | "prompt_logprobs" | "prompt_logprobs_start" | "hidden_states" => format!("output.{field}"),
        "return_routed_experts" => "output.routed_experts".to_owned(),
        "routed_experts_start_len" => "output.routed_experts_start".to_owned(),
        "worker" => "scheduling.workers".to_owned(),
        "audio_clips" => "audio".to_owned(),
        "constraint" | "images" | "videos" | "model" | "request_id" => field.to_owned(),
        path if path.contains('.') => path.to_owned(),
        option => format!("sampling.{option}"),
    }
}
