//! The one stream of updates that every dialect reads.
//!
//! An [`Answer`] applies its jobs' tokens to their choices, and says which choice has changed. A streamed reply writes
//! that choice and marks it as sent. A whole reply waits for the end and writes them all.

mod choice;
mod cost;
mod format;
mod prompt;
mod scores;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use baton_routing::JobEvent;
pub use choice::{AnswerChoice, ChoiceOutput, FinishCause, VersionSpan};
pub use cost::{charge_for_answer, decoded_bytes};
pub use format::{AnswerFormat, Parsing};
pub use prompt::PromptAnswer;
pub use scores::{label_scores, pair_scores};
use tokio::task::coop;

use crate::batch::{BatchEvent, JobBatch};
use crate::error::{ApiError, ErrorKind};
use crate::handoff::HandoffLeg;
use crate::memory::Charge;
use crate::model::ResolvedModel;
use crate::request::Delivery;

/// Names a choice that has a new token, or has ended. It holds indexes into [`Answer::prompts`] and their choices.
#[derive(Clone, Copy, Debug)]
pub struct ChoiceUpdate {
    pub prompt: usize,
    pub choice: usize,
}

/// Dropping it cancels the request's jobs.
pub struct Answer {
    pub model: Arc<ResolvedModel>,
    /// The name of the version that answered last.
    pub version: Arc<str>,
    pub prompts: Vec<PromptAnswer>,
    pub memory: Charge,
    /// Set if a gateway has split the request.
    pub handoff: Option<HandoffLeg>,
    batch: JobBatch,
    delivery: Delivery,
    /// Updates that are ready to be given. Only the end of a job makes more than one at a time.
    ready: VecDeque<ChoiceUpdate>,
    is_admitted: bool,
}

impl Answer {
    pub(crate) fn new(
        model: Arc<ResolvedModel>,
        prompts: Vec<PromptAnswer>,
        batch: JobBatch,
        delivery: Delivery,
        memory: Charge,
    ) -> Self {
        let version = model.version.clone();
        Self {
            model,
            version,
            prompts,
            memory,
            handoff: None,
            batch,
            delivery,
            ready: VecDeque::new(),
            is_admitted: false,
        }
    }

    pub fn choice(&self, update: ChoiceUpdate) -> &AnswerChoice {
        &self.prompts[update.prompt].choices[update.choice]
    }

    pub fn every_choice(&self) -> impl Iterator<Item = ChoiceUpdate> {
        let choices = |(prompt, PromptAnswer { choices, .. }): (usize, &PromptAnswer)| {
            (0..choices.len()).map(move |choice| ChoiceUpdate { prompt, choice })
        };
        self.prompts.iter().enumerate().flat_map(choices)
    }

    /// Tells whether the last update has been given.
    pub fn is_complete(&self) -> bool {
        self.ready.is_empty() && self.batch.is_finished()
    }

    /// Records that a stream has sent the choice, so that an incremental stream's next event holds only what is new.
    pub fn mark_sent(&mut self, update: ChoiceUpdate) {
        let choice = &mut self.prompts[update.prompt].choices[update.choice];
        choice.announced = true;
        if self.delivery == Delivery::Incremental {
            choice.produced.clear();
        }
    }

    /// Estimates the bytes that the prompts' scores, hidden states and embeddings take.
    pub fn prompt_result_bytes(&self) -> usize {
        let bytes = |it: &PromptAnswer| cost::prompt_results(&it.outputs, it.token_count as usize, &self.model.info);
        self.prompts.iter().map(bytes).sum()
    }

    /// Waits until a worker has taken the first job, so that a refusal can still be the reply's HTTP status. Call it
    /// before asking for any update.
    pub async fn admitted(&mut self) -> Result<(), ApiError> {
        if self.is_admitted {
            return Ok(());
        }
        let event = poll_fn(|context| self.batch.poll_oldest(context)).await?;
        self.is_admitted = true;
        self.apply(event)
    }

    /// Waits until every choice has ended.
    pub async fn complete(&mut self) -> Result<(), ApiError> {
        while poll_fn(|context| self.poll_update(context)).await.transpose()?.is_some() {}
        Ok(())
    }

    /// Gives the next update. An error cancels every job and frees the answer, and is the last item.
    pub fn poll_update(&mut self, context: &mut Context) -> Poll<Option<Result<ChoiceUpdate, ApiError>>> {
        // Thousands of choices can change at once, and the thread's other tasks must not wait for all of them.
        let budget = ready!(coop::poll_proceed(context));
        let update = ready!(self.poll_batch(context));
        budget.made_progress();
        if let Some(Err(_)) = update {
            self.batch.cancel();
            self.prompts.clear();
            self.ready.clear();
        }
        Poll::Ready(update)
    }

    fn poll_batch(&mut self, context: &mut Context) -> Poll<Option<Result<ChoiceUpdate, ApiError>>> {
        while self.ready.is_empty() {
            let Some(event) = ready!(self.batch.poll_event(context)?) else { break };
            self.apply(event)?;
        }
        Poll::Ready(self.ready.pop_front().map(Ok))
    }

    fn apply(&mut self, BatchEvent { job: number, new_version, mut event }: BatchEvent) -> Result<(), ApiError> {
        if let Some(leg) = &mut self.handoff {
            leg.observe(number, &mut event);
        }
        let prompt = &mut self.prompts[number];
        if let Some(version) = new_version {
            (self.version, prompt.version) = (version.clone(), version);
        }
        let update = |choice| ChoiceUpdate { prompt: number, choice };
        match event {
            JobEvent::Prompt(result) => prompt.open(*result),
            JobEvent::Token(token) => {
                let (index, tokenizer) = (token.choice, self.model.tokenizer.as_ref());
                self.memory.spend(prompt.token_cost.of(tokenizer.map_or(0, |it| it.token_bytes(token.id).len())))?;
                let Some(choice) = prompt.accept(token, tokenizer) else { return Ok(()) };
                if let Some(FinishCause::StopText(_)) = choice.finish {
                    self.batch.cancel_choice(number, index);
                }
                if !prompt.holds_back_update() {
                    self.ready.push_back(update(index as usize));
                }
            }
            JobEvent::Weights(_) => {}
            JobEvent::Done(summary) => {
                if summary.aborted && prompt.outputs.pooled.is_some() && prompt.embedding().is_empty() {
                    return Err(ApiError::new(ErrorKind::Unavailable, "the request was aborted"));
                }
                self.ready.extend(prompt.end(summary).into_iter().map(update));
            }
            JobEvent::Failed(refusal) => return Err(refusal.into()),
        }
        Ok(())
    }
}
