//! A request that a gateway has split into two legs: one router computes the prompts, and another gives the answer.

use async_trait::async_trait;
use baton_protocol::Job;
use baton_routing::{HandoffHalf, JobEvent};

use crate::error::ApiError;
use crate::handoff_asked::{HandoffAsked, HandoffTicket};
use crate::heavy_work::HeavyWork;
use crate::model::ResolvedModel;
use crate::submit_options::SubmitOptions;

/// The router implements this if it has `--accept-handoffs`.
#[async_trait]
pub trait HandoffApi: Send + Sync {
    /// Issues the ticket of a prefill leg, or claims the prompts of a decode leg.
    async fn begin_leg(
        &self,
        asked: &HandoffAsked,
        model: &ResolvedModel,
        jobs: &[Job],
        options: &SubmitOptions,
        heavy_work: &HeavyWork,
    ) -> Result<HandoffLeg, ApiError>;
}

/// The answer holds this for as long as it lasts.
pub enum HandoffLeg {
    Prefill(Box<dyn PendingTicket>),
    Decode {
        imports: Vec<PromptImport>,
        /// Dropping it cancels the exports that have not ended.
        claim: Box<dyn Send + Sync>,
    },
}

/// The ticket can be claimed once this is dropped.
pub trait PendingTicket: Send + Sync {
    fn ticket(&self) -> &HandoffTicket;

    fn note_prefilled(&mut self, prompt: usize, cached_tokens: u32);
}

/// A prompt whose pages another router's worker is ready to send.
#[derive(Clone)]
pub struct PromptImport {
    /// Its place in the request.
    pub prompt: usize,
    pub half: HandoffHalf,
    /// What the prefill leg found cached.
    pub cached_tokens: u32,
}

impl HandoffLeg {
    pub fn ticket(&self) -> Option<&HandoffTicket> {
        match self {
            Self::Prefill(pending) => Some(pending.ticket()),
            Self::Decode { .. } => None,
        }
    }

    pub(crate) fn imports(&self) -> &[PromptImport] {
        match self {
            Self::Prefill(_) => &[],
            Self::Decode { imports, .. } => imports,
        }
    }

    /// Carries a prompt's count of cached tokens from the prefill leg's events to the decode leg's.
    pub(crate) fn observe(&mut self, prompt: usize, event: &mut JobEvent) {
        let cached_tokens = match (&mut *self, event) {
            (Self::Prefill(pending), JobEvent::Prompt(result)) => {
                return pending.note_prefilled(prompt, result.cached_tokens);
            }
            (_, JobEvent::Prompt(result)) => &mut result.cached_tokens,
            (_, JobEvent::Done(summary)) => &mut summary.cached_tokens,
            _ => return,
        };
        if let Some(import) = self.imports().iter().find(|import| import.prompt == prompt) {
            *cached_tokens = import.cached_tokens.max(*cached_tokens);
        }
    }
}
