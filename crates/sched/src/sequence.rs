//! One choice's tokens, and the pages that hold their KV.

use std::sync::Arc;

use baton_kv::PageName;
use baton_protocol::{Finish, OutputSpec, Pick, Sample, ThinkingProgress};

use crate::grammar::{MaskRequest, StepMasks};
use crate::limits::MAX_DRAFT_TOKENS;
use crate::sequence_kv::SequenceKv;
use crate::spec::JobSpec;
use crate::token_rules;

#[derive(Default)]
pub struct ChoiceSequence {
    /// `None` for the one sequence of an export, or of a job that only scores or embeds its prompt.
    pub choice: Option<u32>,
    /// The prompt, then what has been generated. A later choice lacks the prompt until it is given pages, so that a job
    /// in the queue holds its prompt only once.
    pub tokens: Vec<u32>,
    /// How many of `tokens` are the prompt's.
    pub prompt_tokens: usize,
    /// The names of the full pages of `tokens`, as far as they have been needed.
    pub names: Vec<PageName>,
    /// `None` before it is admitted, and while it is preempted.
    pub kv: Option<SequenceKv>,
    /// Draft tokens for the next step only.
    pub draft: Vec<u32>,
    /// The index of its chunk in its latest step, if the next step could take that chunk's token from the engine.
    pub sampled_in: Option<usize>,
    /// Under a grammar, the masks for the next step. Accepting a token uses them up.
    pub masks: Option<Arc<StepMasks>>,
    /// How many generated tokens the grammar's matcher has been given.
    pub matched_tokens: usize,
    /// How far its generated tokens have come under the job's thinking budget.
    pub thinking: ThinkingProgress,
    /// For how many steps in a row it could have decoded and was left out.
    pub steps_missed: u64,
    /// Its turn came in a step that had too few tokens left for its next image, so it goes first in another.
    pub is_owed_a_step: bool,
    /// Its tenant is not charged for the tokens before this position, such as those it had before a preemption.
    pub paid: usize,
}

impl ChoiceSequence {
    /// A prompt is never empty, so this holds only for a later choice that has not been given pages yet.
    pub fn lacks_prompt(&self) -> bool {
        self.prompt_tokens == 0
    }

    pub fn generated(&self) -> &[u32] {
        &self.tokens[self.prompt_tokens..]
    }

    /// How many of its tokens need pages.
    pub fn kv_tokens(&self, spec: &JobSpec) -> usize {
        if spec.is_encoder { 0 } else { self.tokens.len() }
    }

    /// How many tokens no step has taken yet.
    pub fn unscheduled(&self) -> usize {
        self.kv.as_ref().map_or(0, |kv| self.tokens.len().saturating_sub(kv.scheduled))
    }

    pub fn is_decoding(&self) -> bool {
        self.choice.is_some() && self.unscheduled() == 1
    }

    /// Whether its next token is still being sampled, and another can come after that.
    pub fn can_follow(&self, spec: &JobSpec) -> bool {
        let is_sampling =
            self.kv.as_ref().is_some_and(|kv| kv.computed < kv.scheduled && kv.scheduled == self.tokens.len());
        is_sampling && self.sampled_in.is_some() && self.generated().len() + 1 < spec.job().max_tokens as usize
    }

    /// A longer draft could pass `max_tokens`.
    pub fn max_draft(&self, spec: &JobSpec) -> usize {
        (spec.job().max_tokens as usize).saturating_sub(self.generated().len() + 1).min(MAX_DRAFT_TOKENS)
    }

    /// Asks for the next step's masks, unless it has them. The grammar gets the draft, and returns what it allows.
    pub fn request_masks(&mut self, spec: &JobSpec) -> Option<MaskRequest> {
        if self.masks.is_some() {
            return None;
        }
        let tokens = self.generated()[self.matched_tokens..].to_vec();
        self.matched_tokens += tokens.len();
        let draft = std::mem::take(&mut self.draft);
        Some(MaskRequest { choice: self.choice?, tokens, draft, max_draft: self.max_draft(spec) })
    }

    /// Says how to sample the token that follows this sequence and then `draft`. `row` is that place in the chunk.
    pub fn sample_after(&self, draft: &[u32], row: usize, spec: &JobSpec) -> OutputSpec {
        let job = spec.job();
        let mut sample = Sample {
            params: job.sampling.clone(),
            choice: self.choice.unwrap_or(0),
            position: self.tokens.len() + draft.len(),
            prompt: spec.penalized_prompt.clone(),
            generated: if job.sampling.needs_generated_tokens() {
                [self.generated(), draft].concat()
            } else {
                Vec::new()
            },
            allowed: self.masks.as_ref().map(|step| step.masks[draft.len()].clone()),
            banned: Vec::new(),
        };
        token_rules::restrict(&mut sample, job, self.generated(), draft, self.thinking);
        OutputSpec {
            row,
            routed_experts: job.routed_experts_from.is_some_and(|from| sample.position > from as usize),
            pick: Pick::Sample(sample),
            logprobs: job.output_logprobs.clone(),
            entropy: job.entropy,
            hidden: job.hidden_states,
        }
    }

    /// Appends a sampled token, and says whether that ends the choice.
    pub fn accept(&mut self, token: u32, spec: &JobSpec) -> Option<Finish> {
        self.tokens.push(token);
        self.masks = None;
        if let Some(budget) = &spec.job().thinking_budget {
            self.thinking = budget.advance(self.thinking, &[token]);
        }
        if spec.job().stop_ids.binary_search(&token).is_ok() {
            Some(Finish::Stop)
        } else if self.generated().len() >= spec.job().max_tokens as usize {
            Some(Finish::Length)
        } else {
            None
        }
    }
}
