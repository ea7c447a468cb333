//! Validation: from a request's items to jobs that any worker can run.

use std::sync::Arc;

use baton_protocol::{Job, JobChoice, LogprobsWanted, ModelInfo};
use baton_text::{Constraint, NoCall, OutputOptions, StopTable};

use super::encode::Encoded;
use super::grammar::Enforced;
use super::{Alternatives, Item, Parsing, ReasoningText, Report, Settings, Text, check_ids, limits};
use crate::cluster::{ModelText, ServedModel};
use crate::front::{ApiError, Front, require};

/// A valid prompt: its job, and what the router needs to present the answer.
pub struct Prepared {
    pub job: Job,
    pub settings: Arc<Settings>,
    pub report: Arc<Report>,
    /// `None` if no text is made.
    pub text: Option<OutputOptions>,
    /// `None` unless the prompt is a conversation.
    pub parsing: Option<Parsing>,
    /// The prompt as it was sent or rendered, if it was not ids and the reply repeats it.
    pub prompt_text: Option<String>,
}

/// Prepares requests for one model. Its methods block.
#[derive(Clone, Copy)]
pub struct Preparer<'a> {
    pub front: &'a Front,
    pub text: &'a Arc<ModelText>,
    pub model: &'a ModelInfo,
    pub context: u32,
}

/// What the prompts of a request add up to.
#[derive(Default)]
struct Totals {
    sequences: usize,
    copied_bytes: usize,
    reported_numbers: usize,
}

impl<'a> Preparer<'a> {
    pub fn new(front: &'a Front, model: &'a ServedModel) -> Self {
        Self { front, text: model.text(), model: model.info(), context: model.max_length() }
    }

    pub(super) fn prepare(self, items: Vec<(Item, Encoded)>) -> Result<Vec<Prepared>, ApiError> {
        let mut totals = Totals::default();
        let mut batch = Vec::with_capacity(items.len());
        for (item, encoded) in items {
            let prepared = self.prepare_item(item, encoded, batch.last())?;
            totals.add(&prepared, self.model)?;
            batch.push(prepared);
        }
        Ok(batch)
    }

    fn prepare_item(
        &self,
        item: Item,
        mut encoded: Encoded,
        previous: Option<&Prepared>,
    ) -> Result<Prepared, ApiError> {
        let Item { id, settings, report, priority, cache_salt, .. } = item;
        let sampling = &settings.sampling;
        sampling.check_counts()?;
        let draw = sampling.draw(self.model)?;
        self.check_logprobs(&report)?;
        let width = self.model.hidden_size;
        require!(
            report.dimensions.is_none_or(|wanted| wanted == width),
            "dimensions",
            "can only be the model's {width}"
        );

        let images = self.place_images(&mut encoded.ids, encoded.images, &encoded.image_sizes)?;
        let prompt_tokens = encoded.ids.len() as u32;
        let (min_tokens, max_tokens) =
            if report.embedding { (0, 0) } else { sampling.length(prompt_tokens, self.context, self.model)? };
        require!(report.prompt_logprobs_from <= prompt_tokens + 1, "prompt_logprobs_start", "is past the prompt's end");

        let mut parsing = encoded.parsing;
        let enforced = encoded.grammar.as_ref();
        let grammar = enforced.map(|grammar| grammar.compiled(max_tokens)).transpose()?.map(Arc::from);
        let constraint = enforced.and_then(Enforced::constraint);
        if let (Some(parsing), Some(constraint)) = (&mut parsing, constraint) {
            // Constrained content could look like a call. Only these are meant to hold one.
            parsing
                .tools
                .take_if(|_| !matches!(constraint, Constraint::StructuralTag(_) | Constraint::ToolCalls { .. }));
        }

        let choices = if max_tokens == 0 { 0 } else { sampling.choices() as u32 };
        let job = Job {
            request_id: id,
            prompt: encoded.ids.into(),
            choices: (0..choices).map(|index| JobChoice { index, generated: Vec::new() }).collect(),
            sampling: draw.into(),
            max_tokens,
            min_tokens,
            open_ended: sampling.max_tokens.is_none() && prompt_tokens + max_tokens == self.context,
            stop_ids: sampling.stop_ids(self.model, grammar.is_some())?,
            grammar,
            output_logprobs: report.logprobs.clone(),
            prompt_logprobs: report.prompt_logprobs.clone(),
            prompt_logprobs_from: report.prompt_logprobs_from.min(prompt_tokens),
            entropy: report.entropy,
            hidden_states: report.hidden_states,
            embedding: report.embedding,
            unnormalized: report.unnormalized,
            priority,
            cache_salt,
            images,
            adapter: None,
        };
        let stops = stop_table(sampling.stops(), previous);
        let text = self.output_options(&settings, stops, report.text, parsing.unwrap_or_default(), constraint)?;
        Ok(Prepared { job, text, parsing, prompt_text: encoded.text.filter(|_| report.prompt), settings, report })
    }

    fn check_logprobs(&self, report: &Report) -> Result<(), ApiError> {
        for (field, wanted) in [("logprobs", &report.logprobs), ("prompt_logprobs", &report.prompt_logprobs)] {
            let Some(LogprobsWanted { top, ids }) = wanted else { continue };
            let (vocabulary, limit) = (self.model.vocab_size, self.front.args.max_logprobs.0);
            let count = if *top == Alternatives::ALL { vocabulary } else { *top };
            require!(count <= vocabulary, field, "must be at most {vocabulary}, the size of the vocabulary");
            require!(count <= limit, field, "asks for {count} alternatives, and --max-logprobs allows {limit}");
            check_ids("logprob_token_ids", ids.iter(), limits::SCORED_IDS, self.model)?;
        }
        Ok(())
    }

    fn output_options(
        &self,
        settings: &Settings,
        stops: StopTable,
        text: Text,
        parsing: Parsing,
        constraint: Option<&Constraint>,
    ) -> Result<Option<OutputOptions>, ApiError> {
        let sampling = &settings.sampling;
        match text {
            Text::Required(field) => self.front.tokenizer_for(field, self.text)?,
            _ if !sampling.stops().is_empty() => self.front.tokenizer_for("stop", self.text)?,
            Text::IfPossible if let Some(tokenizer) = self.front.tokenizer(self.text) => tokenizer,
            Text::IfPossible | Text::Unwanted => return Ok(None),
        };
        let (counts_first_space, calls_or_json) = match constraint {
            None | Some(Constraint::ToolCalls { instead: NoCall::Text, .. }) => (false, None),
            Some(Constraint::ToolCalls { instead: NoCall::Json(_), tools, .. }) => {
                (true, Some(tools.iter().map(|tool| tool.name.clone()).collect()))
            }
            Some(_) => (true, None),
        };
        Ok(Some(OutputOptions {
            keep_special: sampling.skip_special_tokens == Some(false),
            keep_first_space: counts_first_space || parsing.continues_message,
            stops,
            keep_stop: sampling.include_stop_str_in_output == Some(true),
            min_tokens: sampling.min_tokens.unwrap_or(0) as usize,
            reasoning: parsing.reasoning.filter(|_| parsing.reasoning_text != ReasoningText::InContent),
            tools: parsing.tools,
            calls_or_json,
        }))
    }
}

/// The prompts of a batch usually have equal stops, and then share one table.
fn stop_table(stops: &[String], previous: Option<&Prepared>) -> StopTable {
    let table = previous.and_then(|previous| Some(&previous.text.as_ref()?.stops));
    table.filter(|table| table.stops().eq(stops)).cloned().unwrap_or_else(|| stops.iter().collect())
}

impl Totals {
    fn add(&mut self, Prepared { job, settings, report, .. }: &Prepared, model: &ModelInfo) -> Result<(), ApiError> {
        let choices = settings.sampling.choices();
        self.sequences += choices;
        require!(self.sequences <= limits::SEQUENCES, "n", "times the prompts is more than {}", limits::SEQUENCES);

        self.copied_bytes += job.grammar.as_deref().map_or(0, str::len) + settings.sampling.copied_bytes();
        super::grammar::require_copies_fit(self.copied_bytes)?;

        self.reported_numbers += choices * report.numbers(job.prompt.len() as u32, job.max_tokens, model);
        require!(
            self.reported_numbers <= limits::REPORTED_NUMBERS,
            if job.hidden_states { "hidden_states" } else { "logprobs" },
            "the reply could hold more than {} numbers; ask for fewer, or for fewer tokens",
            limits::REPORTED_NUMBERS
        );
        Ok(())
    }
}
