//! The one event stream that every dialect reads.
//!
//! An [`Answer`] gathers what each choice produces and says which one has news. A streamed reply writes and clears
//! that choice; a whole reply waits for the end and writes them all.

mod choice;
mod cost;
mod part;
mod usage;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use baton_routing::JobSummary;
use baton_text::Tokenizer;
pub use choice::{Choice, Finish, Produced, ToolCall};
use cost::{Cost, TokenCost};
pub use part::Part;
use tokio::task::{coop, yield_now};
pub use usage::{Timings, Usage};

use crate::cluster::{ServedModel, SubmitOptions};
use crate::front::{ApiError, Front};
use crate::memory::Charge;
use crate::request::Prepared;

/// How many prompts of a batch are in the cluster at once, so that a large batch cannot overflow a queue by itself.
const PROMPTS_AT_ONCE: usize = 128;
/// Submitting a prompt hashes and copies it. After this many bytes, the thread's other tasks get a turn.
const BYTES_SUBMITTED_AT_ONCE: usize = 128 << 10;

/// How long the output of a choice is kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Delivery {
    /// To the end, for a whole reply or for a stream that repeats it.
    #[default]
    Whole,
    /// Until it has been sent.
    Incremental,
}

/// Which choice has news: a token, or its end.
#[derive(Clone, Copy, Debug)]
pub struct Update {
    pub part: usize,
    pub choice: usize,
}

/// Dropping it cancels the work.
pub struct Answer {
    pub model: ServedModel,
    pub parts: Vec<Part>,
    front: Arc<Front>,
    options: SubmitOptions,
    /// The parts that have started and have updates to come.
    active: Vec<usize>,
    /// The place in `active` that was asked last.
    turn: usize,
    started: usize,
}

impl Answer {
    /// Pays for the answer, in place of all that the request has paid so far.
    pub fn new(
        front: &Arc<Front>,
        model: ServedModel,
        batch: Vec<Prepared>,
        options: SubmitOptions,
        delivery: Delivery,
    ) -> Result<Self, ApiError> {
        let Cost { kept, credit } = Cost::of(&batch, model.info(), front.tokenizer(model.text()), delivery);
        options.memory.begin_answer(kept, credit)?;
        let mut parts = Vec::<Part>::with_capacity(batch.len());
        for prepared in batch {
            let first_index = parts.last().map_or(0, |last| last.first_index + last.choices.len());
            let token_cost = TokenCost::new(&prepared, model.info(), delivery);
            parts.push(Part::new(prepared, first_index, token_cost));
        }
        Ok(Self { model, parts, front: front.clone(), options, active: Vec::new(), turn: 0, started: 0 })
    }

    /// Hands the first prompts to the cluster.
    pub async fn start(mut self) -> Result<Self, ApiError> {
        while !self.start_waiting_parts()? {
            yield_now().await;
        }
        Ok(self)
    }

    pub fn memory(&self) -> &Charge {
        &self.options.memory
    }

    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        self.front.tokenizer(self.model.text())
    }

    /// Whether the last update has been given.
    pub fn is_complete(&self) -> bool {
        self.active.is_empty() && self.started == self.parts.len()
    }

    pub fn every_choice(&self) -> impl Iterator<Item = Update> {
        let choices = |(part, Part { choices, .. }): (usize, &Part)| {
            (0..choices.len()).map(move |choice| Update { part, choice })
        };
        self.parts.iter().enumerate().flat_map(choices)
    }

    /// Forgets what a stream has sent of a choice, so that its next event holds only news.
    pub fn mark_sent(&mut self, update: Update) -> &mut Choice {
        let choice = &mut self.parts[update.part].choices[update.choice];
        choice.produced.clear();
        choice.announced = true;
        choice
    }

    /// About how many bytes the scores, hidden states and embeddings of its prompts take.
    pub fn prompt_result_bytes(&self) -> usize {
        let bytes = |part: &Part| cost::prompt_results(&part.report, part.prompt_tokens as usize, self.model.info());
        self.parts.iter().map(bytes).sum()
    }

    /// Waits until a worker has taken the request, so that a refusal can still be the reply's status.
    pub async fn admitted(&mut self) -> Result<(), ApiError> {
        match self.parts.first_mut() {
            Some(part) => part.started().await,
            None => Ok(()),
        }
    }

    pub async fn complete(&mut self) -> Result<(), ApiError> {
        while poll_fn(|context| self.poll_update(context)).await.transpose()?.is_some() {}
        Ok(())
    }

    /// An error cancels all prompts, and is the last item.
    pub fn poll_update(&mut self, context: &mut Context) -> Poll<Option<Result<Update, ApiError>>> {
        // Thousands of choices can have news at once, and the thread's other tasks must not wait for all of it.
        let turn = ready!(coop::poll_proceed(context));
        let polled = self.poll_parts(context);
        if polled.is_ready() {
            turn.made_progress();
        }
        if let Poll::Ready(Some(Err(_))) = polled {
            self.parts.clear();
            self.active.clear();
            self.started = 0;
        }
        polled
    }

    fn poll_parts(&mut self, context: &mut Context) -> Poll<Option<Result<Update, ApiError>>> {
        if !self.start_waiting_parts()? {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let (tokenizer, memory) = (self.front.tokenizer(self.model.text()), &self.options.memory);
        for _ in 0..self.active.len() {
            self.turn = (self.turn + 1) % self.active.len();
            let part = self.active[self.turn];
            let Poll::Ready(choice) = self.parts[part].poll_choice(context, tokenizer, memory)? else { continue };
            if self.parts[part].is_exhausted() {
                self.active.remove(self.turn);
                self.spread_abort(part);
            }
            return Poll::Ready(Some(Ok(Update { part, choice })));
        }
        if self.active.is_empty() { Poll::Ready(None) } else { Poll::Pending }
    }

    /// False if it stopped early, and must be called again.
    fn start_waiting_parts(&mut self) -> Result<bool, ApiError> {
        let mut bytes = 0;
        while self.active.len() < PROMPTS_AT_ONCE
            && let Some(part) = self.parts.get_mut(self.started)
        {
            if bytes >= BYTES_SUBMITTED_AT_ONCE {
                return Ok(false);
            }
            bytes += part.waiting_bytes();
            let submit = |job| Ok(self.front.cluster.submit(&self.model, job, self.options.clone())?);
            part.start(self.front.tokenizer(self.model.text()), submit)?;
            self.active.push(self.started);
            self.started += 1;
        }
        if self.started == self.parts.len() {
            // The jobs hold it from here on, so it is settled when they end and not when the reply has been read.
            self.options.reservation = None;
        }
        Ok(true)
    }

    /// An abort cannot reach the prompts that the cluster has not seen yet, so they share the fate of the others.
    fn spread_abort(&mut self, ended: usize) {
        if self.parts[ended].summary.as_ref().is_some_and(|summary| summary.aborted) {
            for waiting in self.parts[self.started..].iter_mut().filter(|part| part.summary.is_none()) {
                waiting.end(Box::new(JobSummary { aborted: true, ..JobSummary::default() }));
            }
        }
    }
}
