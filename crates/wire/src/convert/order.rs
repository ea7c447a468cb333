//! Orders, from a router to a worker.

use std::sync::Arc;
use std::time::Duration;

use baton_protocol::{
    Adapter, Assignment, Job, JobChoice, LogprobsMode, LogprobsWanted, Media, MediaKind, Order, Peer, PrefixSource,
    Room, RoomId, Route, SamplingParams, Tenant, ThinkingAutomaton, ThinkingBudget, ThinkingState,
};

use crate::internal::encoder_choice::Candidate;
use crate::internal::{self as proto, order, start, thinking_budget};

impl From<Order> for order::Kind {
    fn from(order: Order) -> Self {
        match order {
            Order::Start(assignment) => Self::Start(Box::new((*assignment).into())),
            Order::Cancel { choice } => Self::Cancel(proto::Cancel { choice }),
        }
    }
}

impl From<Assignment> for proto::Start {
    fn from(assignment: Assignment) -> Self {
        let room = |room: Room, peer: Peer| proto::Room {
            id: room.id.0.into(),
            peer_id: peer.id,
            peer_address: peer.address,
            tokens: room.tokens as u32,
        };
        let source = |PrefixSource { peer, tokens }| proto::PrefixSource { id: peer.id, address: peer.address, tokens };
        let choice = |peers: Vec<Peer>| proto::EncoderChoice {
            candidates: peers.into_iter().map(|Peer { id, address }| Candidate { id, address }).collect(),
        };
        Self {
            job: Some(assignment.job.into()),
            route: match assignment.route {
                Route::Local => None,
                Route::Export(export, peer) => Some(start::Route::Export(room(export, peer))),
                Route::Import(import, peer) => Some(start::Route::Import(room(import, peer))),
            },
            prefix_source: assignment.prefix_source.map(source),
            encoders: assignment.encoders.into_iter().map(choice).collect(),
            queue_ms: assignment.queue_timeout.as_millis().try_into().unwrap_or(u32::MAX),
            traceparent: assignment.traceparent,
            request_key: assignment.request_key,
            takes_prompt_outputs: assignment.takes_prompt_outputs,
            tenant: Some(proto::Tenant { name: assignment.tenant.name.to_string(), weight: assignment.tenant.weight }),
            decoded_tokens: assignment.decoded_tokens,
            weights: assignment.weights.map(|weights| proto::Weights {
                digest: weights.digest.clone(),
                label: weights.label.clone(),
                epoch: weights.epoch,
                continues: Vec::new(),
            }),
            is_resumed: assignment.is_resumed,
        }
    }
}

pub fn room_id(bytes: &[u8]) -> Result<RoomId, String> {
    bytes.try_into().map(RoomId).map_err(|_| "a room id has 16 bytes".into())
}

impl TryFrom<proto::Start> for Assignment {
    type Error = String;

    fn try_from(start: proto::Start) -> Result<Self, String> {
        let route = |route: fn(Room, Peer) -> Route, room: proto::Room| {
            let peer = Peer { id: room.peer_id, address: room.peer_address };
            room_id(&room.id).map(|id| route(Room { id, tokens: room.tokens as usize }, peer))
        };
        let source = |proto::PrefixSource { id, address, tokens }| PrefixSource { peer: Peer { id, address }, tokens };
        let tenant = |proto::Tenant { name, weight }| Tenant { name: name.into(), weight };
        let peers = |choice: proto::EncoderChoice| -> Vec<Peer> {
            choice.candidates.into_iter().map(|Candidate { id, address }| Peer { id, address }).collect()
        };
        Ok(Self {
            job: start.job.ok_or("the order has no job")?.into(),
            expected_cached: 0,
            route: match start.route {
                None => Route::Local,
                Some(start::Route::Export(room)) => route(Route::Export, room)?,
                Some(start::Route::Import(room)) => route(Route::Import, room)?,
            },
            prefix_source: start.prefix_source.map(source),
            encoders: start.encoders.into_iter().map(peers).collect(),
            queue_timeout: Duration::from_millis(start.queue_ms.into()),
            tenant: start.tenant.map(tenant).unwrap_or_default(),
            decoded_tokens: start.decoded_tokens,
            weights: start.weights.map(|weights| Arc::new(weights.into())),
            is_resumed: start.is_resumed,
            request_key: start.request_key,
            takes_prompt_outputs: start.takes_prompt_outputs,
            traceparent: start.traceparent,
        })
    }
}

impl From<Job> for proto::Job {
    fn from(job: Job) -> Self {
        let choice = |JobChoice { index, generated }| proto::Choice { index, generated };
        let wanted = |LogprobsWanted { top, ids }| proto::LogprobsWanted { top, ids };
        Self {
            request_id: job.request_id,
            prompt: job.prompt.to_vec(),
            choices: job.choices.into_iter().map(choice).collect(),
            sampling: Some((&*job.sampling).into()),
            max_tokens: job.max_tokens,
            min_tokens: job.min_tokens,
            open_ended: job.open_ended,
            stop_ids: job.stop_ids,
            bad_words: job.bad_words.iter().map(|ids| proto::BadWord { ids: ids.clone() }).collect(),
            thinking_budget: job.thinking_budget.map(Into::into),
            grammar: job.grammar.as_deref().unwrap_or_default().into(),
            output_logprobs: job.output_logprobs.map(wanted),
            prompt_logprobs: job.prompt_logprobs.map(wanted),
            prompt_logprobs_from: job.prompt_logprobs_from,
            scales_prompt_logprobs: job.scales_prompt_logprobs,
            entropy: job.entropy,
            routed_experts_from: job.routed_experts_from,
            hidden_states: job.hidden_states,
            embedding: job.embedding,
            unnormalized: job.unnormalized,
            second_segment: job.second_segment,
            priority: job.priority,
            cache_salt: job.cache_salt,
            adapter: job.adapter.map(Into::into),
            media: job.media.into_iter().map(Into::into).collect(),
        }
    }
}

impl From<proto::Job> for Job {
    fn from(job: proto::Job) -> Self {
        let choice = |proto::Choice { index, generated }| JobChoice { index, generated };
        let wanted = |proto::LogprobsWanted { top, ids }| LogprobsWanted { top, ids };
        Self {
            request_id: job.request_id,
            prompt: job.prompt.into(),
            choices: job.choices.into_iter().map(choice).collect(),
            sampling: Arc::new(job.sampling.map(Into::into).unwrap_or_default()),
            max_tokens: job.max_tokens,
            min_tokens: job.min_tokens,
            open_ended: job.open_ended,
            stop_ids: job.stop_ids,
            bad_words: job.bad_words.into_iter().map(|word| word.ids).collect(),
            thinking_budget: job.thinking_budget.map(Into::into),
            grammar: if job.grammar.is_empty() { None } else { Some(job.grammar.into()) },
            output_logprobs: job.output_logprobs.map(wanted),
            prompt_logprobs: job.prompt_logprobs.map(wanted),
            prompt_logprobs_from: job.prompt_logprobs_from,
            scales_prompt_logprobs: job.scales_prompt_logprobs,
            entropy: job.entropy,
            routed_experts_from: job.routed_experts_from,
            hidden_states: job.hidden_states,
            embedding: job.embedding,
            unnormalized: job.unnormalized,
            second_segment: job.second_segment,
            priority: job.priority,
            cache_salt: job.cache_salt,
            adapter: job.adapter.map(Into::into),
            media: job.media.into_iter().map(Into::into).collect(),
            foreign: None,
        }
    }
}

impl From<Media> for proto::Media {
    fn from(Media { kind, data, start, length, grid, time }: Media) -> Self {
        let kind = match kind {
            MediaKind::Image => proto::MediaKind::Image,
            MediaKind::Video => proto::MediaKind::Video,
            MediaKind::Audio => proto::MediaKind::Audio,
        };
        let (columns, rows) = grid.unwrap_or_default();
        Self { kind: kind.into(), data, start, length, columns, rows, time }
    }
}

impl From<proto::Media> for Media {
    fn from(item: proto::Media) -> Self {
        let kind = match item.kind() {
            proto::MediaKind::Image => MediaKind::Image,
            proto::MediaKind::Video => MediaKind::Video,
            proto::MediaKind::Audio => MediaKind::Audio,
        };
        let proto::Media { data, start, length, columns, rows, time, .. } = item;
        Self { kind, data, start, length, grid: (columns > 0 || rows > 0).then_some((columns, rows)), time }
    }
}

impl From<&SamplingParams> for proto::Sampling {
    fn from(params: &SamplingParams) -> Self {
        let logprobs_mode = match params.logprobs_mode {
            LogprobsMode::Raw => proto::LogprobsMode::Raw,
            LogprobsMode::Scaled => proto::LogprobsMode::Scaled,
            LogprobsMode::Processed => proto::LogprobsMode::Processed,
        };
        Self {
            temperature: params.temperature,
            top_k: params.top_k,
            top_p: params.top_p,
            min_p: params.min_p,
            frequency_penalty: params.frequency_penalty,
            presence_penalty: params.presence_penalty,
            repetition_penalty: params.repetition_penalty,
            seed: params.seed,
            logit_bias: params.logit_bias.iter().map(|&(id, bias)| proto::LogitBias { id, bias }).collect(),
            logprobs_mode: logprobs_mode.into(),
        }
    }
}

impl From<proto::Sampling> for SamplingParams {
    fn from(sampling: proto::Sampling) -> Self {
        Self {
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            frequency_penalty: sampling.frequency_penalty,
            presence_penalty: sampling.presence_penalty,
            repetition_penalty: sampling.repetition_penalty,
            seed: sampling.seed,
            logit_bias: sampling.logit_bias.iter().map(|entry| (entry.id, entry.bias)).collect(),
            logprobs_mode: match sampling.logprobs_mode() {
                proto::LogprobsMode::Raw => LogprobsMode::Raw,
                proto::LogprobsMode::Scaled => LogprobsMode::Scaled,
                proto::LogprobsMode::Processed => LogprobsMode::Processed,
            },
        }
    }
}

impl From<ThinkingBudget> for proto::ThinkingBudget {
    fn from(ThinkingBudget { tokens, start, automaton }: ThinkingBudget) -> Self {
        let state = |ThinkingState { next, is_reasoning, forced, banned }| thinking_budget::State {
            next,
            is_reasoning,
            forced,
            banned,
        };
        let (ids, classes) = automaton.classes.iter().copied().unzip();
        Self {
            tokens,
            start: start.into(),
            states: automaton.states.iter().cloned().map(state).collect(),
            ids,
            classes,
        }
    }
}

impl From<proto::ThinkingBudget> for ThinkingBudget {
    fn from(proto::ThinkingBudget { tokens, start, states, ids, classes }: proto::ThinkingBudget) -> Self {
        let state = |thinking_budget::State { next, is_reasoning, forced, banned }| ThinkingState {
            next,
            is_reasoning,
            forced,
            banned,
        };
        let (classes, states) = (ids.into_iter().zip(classes).collect(), states.into_iter().map(state).collect());
        let automaton = Arc::new(ThinkingAutomaton { classes, states });
        Self { tokens, start: start.try_into().unwrap_or(u8::MAX), automaton }
    }
}

impl From<Adapter> for proto::Adapter {
    fn from(Adapter { name, digest }: Adapter) -> Self {
        Self { name, digest }
    }
}

impl From<proto::Adapter> for Adapter {
    fn from(proto::Adapter { name, digest }: proto::Adapter) -> Self {
        Self { name, digest }
    }
}
