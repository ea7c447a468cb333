//! Events, from a worker to a router.

use std::sync::Arc;
use std::time::Duration;

use baton_protocol::{DraftStats, Event, Finish, Logprobs, Outcome, Prefilled, PromptOutputs, Token};

use super::all;
use crate::internal::{self as proto, event};

impl From<Event> for event::Kind {
    fn from(event: Event) -> Self {
        match event {
            Event::PromptOutputs(outputs) => {
                Self::PromptOutputs(Box::new(Prefilled { outputs: *outputs, ..Prefilled::default() }.into()))
            }
            Event::Prefilled(prefilled) => Self::Prefilled(Box::new((*prefilled).into())),
            Event::Token(token) => Self::Token(token.into()),
            Event::Weights(weights) => Self::Weights(Box::new(Arc::unwrap_or_clone(weights).into())),
            Event::Aborted => Self::Aborted(proto::Aborted {}),
            Event::Ended(outcome, drafts) => Self::Ended(proto::Ended {
                outcome: outcome_code(&outcome).into(),
                message: outcome.to_string(),
                verify_steps: drafts.verify_steps,
                accepted_tokens: drafts.accepted_tokens,
                displaced: matches!(outcome, Outcome::Displaced | Outcome::Retracted),
                retracted: outcome == Outcome::Retracted,
            }),
        }
    }
}

impl From<event::Kind> for Event {
    fn from(event: event::Kind) -> Self {
        match event {
            event::Kind::PromptOutputs(part) => Self::PromptOutputs(Box::new(Prefilled::from(*part).outputs)),
            event::Kind::Prefilled(prefilled) => Self::Prefilled(Box::new((*prefilled).into())),
            event::Kind::Token(token) => Self::Token(token.into()),
            event::Kind::Weights(weights) => Self::Weights(Arc::new((*weights).into())),
            event::Kind::Aborted(_) => Self::Aborted,
            event::Kind::Ended(ended) => {
                let drafts = DraftStats { verify_steps: ended.verify_steps, accepted_tokens: ended.accepted_tokens };
                Self::Ended(outcome(ended), drafts)
            }
        }
    }
}

fn outcome_code(outcome: &Outcome) -> proto::Outcome {
    match outcome {
        Outcome::Done => proto::Outcome::Done,
        Outcome::Cancelled => proto::Outcome::Cancelled,
        Outcome::Invalid(_) => proto::Outcome::Invalid,
        Outcome::Overloaded(_) | Outcome::Displaced | Outcome::Retracted => proto::Outcome::Overloaded,
        Outcome::Draining => proto::Outcome::Draining,
        Outcome::RoomFailed(_) => proto::Outcome::RoomFailed,
        Outcome::Failed(_) => proto::Outcome::Failed,
    }
}

fn outcome(ended: proto::Ended) -> Outcome {
    match ended.outcome() {
        proto::Outcome::Done => Outcome::Done,
        proto::Outcome::Cancelled => Outcome::Cancelled,
        proto::Outcome::Invalid => Outcome::Invalid(ended.message),
        proto::Outcome::Overloaded if ended.retracted => Outcome::Retracted,
        proto::Outcome::Overloaded if ended.displaced => Outcome::Displaced,
        proto::Outcome::Overloaded => Outcome::Overloaded(ended.message),
        proto::Outcome::Draining => Outcome::Draining,
        proto::Outcome::RoomFailed => Outcome::RoomFailed(ended.message),
        proto::Outcome::Failed | proto::Outcome::Unspecified => Outcome::Failed(ended.message),
    }
}

impl From<Prefilled> for proto::Prefilled {
    fn from(prefilled: Prefilled) -> Self {
        let PromptOutputs { logprobs, hidden_states, embedding, routed_experts } = prefilled.outputs;
        Self {
            cached_tokens: prefilled.cached_tokens,
            prompt_logprobs: all(logprobs),
            hidden_states: hidden_states.into_iter().map(|values| proto::Vector { values }).collect(),
            embedding: embedding.map(|values| proto::Vector { values }),
            routed_experts: to_bytes(&routed_experts),
            queue_us: prefilled.queue.as_micros() as u64,
            prefill_us: prefilled.prefill.as_micros() as u64,
            transfer_us: prefilled.transfer.as_micros() as u64,
            transfer_bytes: prefilled.transfer_bytes,
        }
    }
}

impl From<proto::Prefilled> for Prefilled {
    fn from(prefilled: proto::Prefilled) -> Self {
        Self {
            cached_tokens: prefilled.cached_tokens,
            outputs: PromptOutputs {
                logprobs: all(prefilled.prompt_logprobs),
                hidden_states: prefilled.hidden_states.into_iter().map(|state| state.values).collect(),
                embedding: prefilled.embedding.map(|embedding| embedding.values),
                routed_experts: from_bytes(&prefilled.routed_experts),
            },
            queue: Duration::from_micros(prefilled.queue_us),
            prefill: Duration::from_micros(prefilled.prefill_us),
            transfer: Duration::from_micros(prefilled.transfer_us),
            transfer_bytes: prefilled.transfer_bytes,
        }
    }
}

impl From<Token> for proto::Token {
    fn from(token: Token) -> Self {
        let finish = match token.finish {
            None => proto::Finish::Unspecified,
            Some(Finish::Stop) => proto::Finish::Stop,
            Some(Finish::Length) => proto::Finish::Length,
        };
        Self {
            choice: token.choice,
            id: token.id,
            finish: finish.into(),
            logprobs: token.logprobs.map(|logprobs| Box::new((*logprobs).into())),
            entropy: token.entropy,
            hidden_state: token.hidden_state.map(|values| proto::Vector { values }),
            routed_experts: to_bytes(&token.routed_experts),
        }
    }
}

impl From<proto::Token> for Token {
    fn from(token: proto::Token) -> Self {
        Self {
            choice: token.choice,
            id: token.id,
            finish: match token.finish() {
                proto::Finish::Unspecified => None,
                proto::Finish::Stop => Some(Finish::Stop),
                proto::Finish::Length => Some(Finish::Length),
            },
            logprobs: token.logprobs.map(|logprobs| Box::new((*logprobs).into())),
            entropy: token.entropy,
            hidden_state: token.hidden_state.map(|state| state.values),
            routed_experts: from_bytes(&token.routed_experts),
        }
    }
}

fn to_bytes(experts: &[u16]) -> Vec<u8> {
    experts.iter().flat_map(|expert| expert.to_le_bytes()).collect()
}

fn from_bytes(bytes: &[u8]) -> Vec<u16> {
    bytes.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair)).collect()
}

impl From<Logprobs> for proto::Logprobs {
    fn from(Logprobs { logprob, rank, top, ids }: Logprobs) -> Self {
        let (top_ids, top_logprobs) = top.into_iter().unzip();
        Self { logprob, rank, top_ids, top_logprobs, id_logprobs: ids }
    }
}

impl From<proto::Logprobs> for Logprobs {
    fn from(proto::Logprobs { logprob, rank, top_ids, top_logprobs, id_logprobs }: proto::Logprobs) -> Self {
        Self { logprob, rank, top: top_ids.into_iter().zip(top_logprobs).collect(), ids: id_logprobs }
    }
}
