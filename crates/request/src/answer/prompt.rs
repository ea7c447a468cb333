//! One prompt's share of an answer: its job's events, applied to its choices.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use baton_protocol::{Job, Logprobs, Token};
use baton_routing::{JobEvent, JobSummary, PromptResult};
use baton_text::{Output, OutputOptions, Tokenizer};
use futures::StreamExt;

use super::choice::Stopping;
use super::cost::{TokenCost, job_bytes};
use super::{Choice, Finish};
use crate::cluster::Generation;
use crate::front::{ApiError, Kind};
use crate::memory::Charge;
use crate::request::{Prepared, Report};

pub struct Part {
    pub id: String,
    pub report: Arc<Report>,
    pub prompt_tokens: u32,
    /// Empty unless the report repeats or scores the prompt, and until the job is submitted or aborted.
    pub prompt_ids: Vec<u32>,
    pub prompt_text: Option<String>,
    pub prompt: PromptResult,
    pub choices: Vec<Choice>,
    /// The number of its first choice among those of all parts.
    pub first_index: usize,
    /// Set when the job has ended.
    pub summary: Option<Box<JobSummary>>,
    pub skips_special_tokens: bool,
    stopping: Stopping,
    token_cost: TokenCost,
    continues_prompt: bool,
    state: State,
    /// Choices whose last update is held until the job ends, so that the update can tell usage and timings.
    closing: Vec<usize>,
}

enum State {
    Waiting(Box<(Job, Option<OutputOptions>)>),
    Running(Generation),
    Ended,
}

impl Part {
    pub(super) fn new(prepared: Prepared, first_index: usize, token_cost: TokenCost) -> Self {
        let Prepared { job, settings, report, text, parsing, prompt_text } = prepared;
        let stops = text.as_ref().map(|text| text.stops.clone()).unwrap_or_default();
        Self {
            id: job.request_id.clone(),
            prompt_tokens: job.prompt.len() as u32,
            prompt_ids: Vec::new(),
            prompt_text,
            prompt: PromptResult::default(),
            choices: (0..settings.sampling.choices()).map(|_| Choice::new(parsing.unwrap_or_default())).collect(),
            first_index,
            summary: None,
            report,
            skips_special_tokens: settings.sampling.skip_special_tokens != Some(false),
            stopping: Stopping::new(&settings.sampling, stops),
            token_cost,
            continues_prompt: parsing.is_none(),
            state: State::Waiting(Box::new((job, text))),
            closing: Vec::new(),
        }
    }

    pub(super) fn start(
        &mut self,
        tokenizer: Option<&Tokenizer>,
        submit: impl FnOnce(Job) -> Result<Generation, ApiError>,
    ) -> Result<(), ApiError> {
        let Some((job, text)) = self.take_job() else { return Ok(()) };
        if let Some((tokenizer, options)) = tokenizer.zip(text) {
            // One ordinary token tells a choice as much as the whole prompt does.
            let before = job.prompt.iter().find(|&&id| !tokenizer.is_special(id)).filter(|_| self.continues_prompt);
            let before = before.map_or(&[][..], std::slice::from_ref);
            for choice in &mut self.choices {
                choice.pipeline = Some(Output::new(tokenizer, before, &options));
            }
        }
        self.state = State::Running(submit(job)?);
        Ok(())
    }

    /// The size of its job, until that is submitted.
    pub(super) fn waiting_bytes(&self) -> usize {
        if let State::Waiting(waiting) = &self.state { job_bytes(&waiting.0) } else { 0 }
    }

    /// Leaves the part ended, and gives its job if that has not been submitted.
    fn take_job(&mut self) -> Option<(Job, Option<OutputOptions>)> {
        let State::Waiting(waiting) = std::mem::replace(&mut self.state, State::Ended) else { return None };
        if self.report.prompt || self.report.prompt_logprobs.is_some() {
            self.prompt_ids = waiting.0.prompt.to_vec();
        }
        Some(*waiting)
    }

    /// The position of the first scored prompt token, and each such token with its scores.
    pub fn scored_prompt(&self) -> (usize, impl Iterator<Item = (u32, &Logprobs)> + Clone) {
        let first = self.report.prompt_logprobs_from.max(1) as usize;
        (first, self.prompt_ids.iter().copied().skip(first).zip(&self.prompt.logprobs))
    }

    /// Empty unless the prompt was embedded.
    pub fn embedding(&self) -> &[f32] {
        self.prompt.embedding.as_deref().unwrap_or_default()
    }

    pub(super) fn is_exhausted(&self) -> bool {
        matches!(self.state, State::Ended) && self.closing.is_empty()
    }

    /// Waits for a worker to take the job.
    pub(super) async fn started(&mut self) -> Result<(), ApiError> {
        let State::Running(generation) = &mut self.state else { return Ok(()) };
        Ok(generation.started().await?)
    }

    /// The next choice that has something new. Not to be called once the part is exhausted.
    pub(super) fn poll_choice(
        &mut self,
        context: &mut Context,
        tokenizer: Option<&Tokenizer>,
        memory: &Charge,
    ) -> Poll<Result<usize, ApiError>> {
        let broken = || ApiError::new(Kind::Internal, "the answer ended early");
        loop {
            let State::Running(generation) = &mut self.state else {
                return Poll::Ready(self.closing.pop().ok_or_else(broken));
            };
            match ready!(generation.poll_next_unpin(context)).ok_or_else(broken)? {
                JobEvent::Prompt(prompt) => self.prompt = *prompt,
                JobEvent::Token(token) => {
                    memory.spend(self.token_cost.of(tokenizer.map_or(0, |it| it.token_bytes(token.id).len())))?;
                    if let Some(choice) = self.accept(token) {
                        return Poll::Ready(Ok(choice));
                    }
                }
                JobEvent::Done(summary) if summary.aborted && self.report.embedding && self.embedding().is_empty() => {
                    return Poll::Ready(Err(ApiError::new(Kind::Unavailable, "the request was aborted")));
                }
                JobEvent::Done(summary) => self.end(summary),
                JobEvent::Failed(refusal) => return Poll::Ready(Err(refusal.into())),
            }
        }
    }

    /// Returns the choice to report now, if any.
    fn accept(&mut self, token: Token) -> Option<usize> {
        let index = token.choice as usize;
        // Tokens that were on their way when a stop string ended the choice are dropped.
        let choice = self.choices.get_mut(index).filter(|choice| choice.finish.is_none())?;
        choice.accept(token, &self.stopping);
        match (&choice.finish, &self.state) {
            (None, _) => return Some(index),
            (Some(Finish::StopText(_)), State::Running(generation)) => generation.cancel_choice(index as u32),
            (Some(_), _) => {}
        }
        if self.choices.iter().any(|choice| choice.finish.is_none()) {
            return Some(index);
        }
        self.closing.push(index);
        None
    }

    /// A choice that is still open was aborted, or had no tokens to generate.
    pub(super) fn end(&mut self, summary: Box<JobSummary>) {
        for (index, choice) in self.choices.iter_mut().enumerate().rev().filter(|(_, choice)| choice.finish.is_none()) {
            choice.end(if summary.aborted { Finish::Abort } else { Finish::Length });
            self.closing.push(index);
        }
        self.summary = Some(summary);
        self.take_job();
    }
}
