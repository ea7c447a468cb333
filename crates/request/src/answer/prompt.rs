//! The answer to one prompt: what computing the prompt gave, and its choices.

use std::sync::Arc;

use baton_protocol::{Job, Logprobs, Token};
use baton_routing::{JobSummary, PromptResult};
use baton_text::Tokenizer;

use super::choice::{AnswerChoice, ChoiceRules, FinishCause, VersionSpan};
use super::cost::TokenCost;
use super::format::{AnswerFormat, Parsing};
use crate::model::ResolvedModel;
use crate::request::{Delivery, OutputsWanted};

pub struct PromptAnswer {
    pub id: String,
    pub outputs: Arc<OutputsWanted>,
    pub token_count: u32,
    /// The prompt's ids. They are kept only if the reply repeats or scores the prompt.
    pub token_ids: Arc<[u32]>,
    /// The prompt as it was sent or rendered, if it was not ids and the reply repeats it.
    pub text: Option<String>,
    pub result: PromptResult,
    /// The name of the version that gave the job's latest event.
    pub version: Arc<str>,
    /// Says which version gave `result`, once there is one.
    pub span: Option<VersionSpan>,
    pub choices: Vec<AnswerChoice>,
    /// The number of its first choice among the choices of all prompts.
    pub first_index: usize,
    /// Set when the job has ended.
    pub summary: Option<Box<JobSummary>>,
    pub skips_special_tokens: bool,
    pub(super) token_cost: TokenCost,
    rules: ChoiceRules,
    /// The choice that ended last of all. Its update waits for the job's end, so that it can tell usage and timings.
    last_to_end: Option<usize>,
}

impl PromptAnswer {
    /// Makes an empty answer for each job.
    pub(crate) fn for_jobs(
        jobs: &[Job],
        formats: Vec<AnswerFormat>,
        model: &ResolvedModel,
        delivery: Delivery,
    ) -> Vec<Self> {
        let (mut prompts, mut first_index) = (Vec::with_capacity(jobs.len()), 0);
        for (job, format) in jobs.iter().zip(formats) {
            let token_cost = TokenCost::new(&format, &model.info, delivery);
            let AnswerFormat { settings, outputs, text, parsing, prompt_text } = format;
            let sampling = &settings.sampling;
            let continued = text.as_ref().and_then(|_| continued_token(job, parsing, model));
            let keeps_ids = outputs.prompt || outputs.prompt_logprobs.is_some();
            prompts.push(Self {
                id: job.request_id.clone(),
                token_count: job.prompt.len() as u32,
                token_ids: if keeps_ids { job.prompt.clone() } else { Arc::default() },
                text: prompt_text,
                result: PromptResult::default(),
                version: model.version.clone(),
                span: None,
                choices: (0..sampling.choices()).map(|_| AnswerChoice::new(parsing.unwrap_or_default())).collect(),
                first_index,
                summary: None,
                outputs,
                skips_special_tokens: sampling.skip_special_tokens != Some(false),
                token_cost,
                rules: ChoiceRules::new(sampling, text, continued),
                last_to_end: None,
            });
            first_index += sampling.choices();
        }
        prompts
    }

    /// Gives the position of the first scored prompt token, and each such token with its scores.
    pub fn scored_tokens(&self) -> (usize, impl Iterator<Item = (u32, &Logprobs)> + Clone) {
        let first = self.outputs.prompt_logprobs_from.max(1) as usize;
        (first, self.token_ids.iter().copied().skip(first).zip(&self.result.logprobs))
    }

    /// Whether the client has been sent an event for any of its choices.
    pub fn is_announced(&self) -> bool {
        self.choices.iter().any(|choice| choice.announced)
    }

    /// Is empty unless the prompt was pooled. A classifier's logits are here too.
    pub fn embedding(&self) -> &[f32] {
        self.result.embedding.as_deref().unwrap_or_default()
    }

    pub(super) fn open(&mut self, result: PromptResult) {
        self.result = result;
        self.span = Some(VersionSpan { version: self.version.clone(), start: 0, end: self.token_count });
    }

    /// Adds a token to its choice, and returns that choice. Returns `None` for a token that was already on its way when
    /// a stop string ended the choice.
    pub(super) fn accept(&mut self, token: Token, tokenizer: Option<&Tokenizer>) -> Option<&AnswerChoice> {
        let index = token.choice as usize;
        let choice = self.choices.get_mut(index).filter(|choice| choice.finish.is_none())?;
        choice.extend_spans(&self.version);
        choice.accept(token, &self.rules, tokenizer);
        if choice.finish.is_some() && self.choices.iter().all(|choice| choice.finish.is_some()) {
            self.last_to_end = Some(index);
        }
        Some(&self.choices[index])
    }

    pub(super) fn holds_back_update(&self) -> bool {
        self.last_to_end.is_some()
    }

    /// Records the job's end, and returns the choices whose last update is now due.
    pub(super) fn end(&mut self, summary: Box<JobSummary>) -> Vec<usize> {
        let mut due = Vec::from_iter(self.last_to_end.take());
        // A choice that is still open was aborted, or had no tokens to generate.
        for (index, choice) in self.choices.iter_mut().enumerate() {
            if choice.finish.is_none() {
                choice.end(if summary.aborted { FinishCause::Abort } else { FinishCause::Length });
                due.push(index);
            }
        }
        // vLLM counts them only at the end.
        self.result.cached_tokens = summary.cached_tokens;
        self.summary = Some(summary);
        due
    }
}

/// Finds an ordinary token of a prompt that the answer continues. One such token tells the detokenizer as much as the
/// whole prompt would: that the answer's first space is text. The answer to a conversation continues nothing.
fn continued_token(job: &Job, parsing: Option<Parsing>, model: &ResolvedModel) -> Option<u32> {
    match (parsing, &model.tokenizer) {
        (None, Some(tokenizer)) => job.prompt.iter().copied().find(|&id| !tokenizer.is_special(id)),
        _ => None,
    }
}
