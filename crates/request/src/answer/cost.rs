//! The memory that an answer takes, from its first job to the last byte of its reply.
//!
//! A list that grows by doubling is counted at twice its length.

use baton_protocol::{Job, LogprobsWanted, ModelInfo};
use baton_text::Tokenizer;

use super::{Delivery, PROMPTS_AT_ONCE};
use crate::request::{Prepared, Report, decoded_bytes, limits};

/// For a stream's next write, and the first events that wait for it.
const FIRST_CREDIT: usize = 8 << 10;
/// The structures that follow one prompt through the router, and those of one choice.
const PROMPT_BYTES: usize = 3 << 10;
const CHOICE_BYTES: usize = 1 << 10;
/// Most answers end long before `max_tokens`. The tokens past these are paid for as they come.
const TOKENS_PAID_AHEAD: u32 = 2048;
const USUAL_TOKEN_TEXT: usize = 4;
/// What one alternative takes while the position that lists it is written.
const WRITTEN_SCORE_BYTES: usize = 128;

/// What each generated token of a prompt leaves behind until the request ends.
#[derive(Clone, Copy)]
pub(super) struct TokenCost {
    fixed: usize,
    text_copies: usize,
}

impl TokenCost {
    pub fn new(prepared: &Prepared, model: &ModelInfo, delivery: Delivery) -> Self {
        let id = 2 * size_of::<u32>();
        // The parser of tool calls holds up to three copies of a call's text.
        let parser_copies = if prepared.parsing.is_some_and(|parsing| parsing.tools.is_some()) { 6 } else { 0 };
        // Every id is kept for failover.
        let mut cost = Self { fixed: id, text_copies: parser_copies };
        if delivery == Delivery::Whole {
            let report = &prepared.report;
            let entropy = if report.entropy { size_of::<f32>() } else { 0 };
            cost.fixed += id + 2 * (scores(&report.logprobs, model) + state(report.hidden_states, model) + entropy);
            cost.text_copies += if prepared.text.is_some() { 2 } else { 0 };
        }
        cost
    }

    pub fn of(self, text_bytes: usize) -> usize {
        self.fixed + self.text_copies * text_bytes
    }
}

pub(super) struct Cost {
    /// In use from the start, or from when the prompts have been computed.
    pub kept: usize,
    /// Paid ahead for tokens and for the reply.
    pub credit: usize,
}

impl Cost {
    pub fn of(batch: &[Prepared], model: &ModelInfo, tokenizer: Option<&Tokenizer>, delivery: Delivery) -> Self {
        let sum = |bytes: &dyn Fn(&Prepared) -> usize| batch.iter().map(bytes).sum::<usize>();
        // A job is held once, and a second time for the reply. On its way to two workers it is copied and encoded.
        let mut jobs: Vec<_> = batch.iter().map(|prepared| job_bytes(&prepared.job)).collect();
        jobs.sort_unstable();
        let jobs = 2 * jobs.iter().chain(jobs.iter().rev().take(PROMPTS_AT_ONCE)).sum::<usize>();
        // These come in one message, which is decoded into growing lists. gRPC then encodes them in one again.
        let results = sum(&|prepared| prompt_results(&prepared.report, prepared.job.prompt.len(), model));
        let tokens = sum(&|prepared| {
            let each = TokenCost::new(prepared, model, delivery).of(USUAL_TOKEN_TEXT);
            prepared.job.choices.len() * tokens_paid_ahead(prepared) as usize * each
        });
        let scratch = batch.iter().map(|prepared| writing_scratch(prepared, model, tokenizer)).max().unwrap_or(0);
        let choices = sum(&choices_bytes);
        let written_at_once = if delivery == Delivery::Whole { tokens + choices } else { 0 };
        let writer = limits::WRITER_BYTES.min(written_at_once + scratch + 8 * results);
        Self {
            kept: limits::REQUEST_BYTES + jobs + choices + stop_tables(batch) + 3 * results + scratch,
            credit: FIRST_CREDIT + tokens + results * 3 / 2 + writer,
        }
    }
}

/// A request that states how many tokens it wants scored, or that rules out an early end, pays for all of them.
fn tokens_paid_ahead(Prepared { job, report, settings, .. }: &Prepared) -> u32 {
    let is_costly = (report.logprobs.is_some() || report.hidden_states) && settings.sampling.max_tokens.is_some();
    if is_costly || settings.sampling.ignore_eos == Some(true) {
        return job.max_tokens;
    }
    job.max_tokens.min(TOKENS_PAID_AHEAD.max(job.min_tokens))
}

pub(super) fn job_bytes(job: &Job) -> usize {
    let scored_ids: usize = job.output_logprobs.iter().chain(&job.prompt_logprobs).map(|it| it.ids.len()).sum();
    let biases = size_of_val(&*job.sampling.logit_bias);
    let images: usize = job.images.iter().map(|image| image.data.len()).sum();
    let texts = job.grammar.as_deref().map_or(0, str::len) + job.cache_salt.len() + job.request_id.len();
    size_of::<u32>() * (job.prompt.len() + job.stop_ids.len() + scored_ids) + biases + images + texts
}

fn choices_bytes(prepared: &Prepared) -> usize {
    let own = prepared.text.as_ref().map_or(0, |text| text.stops.bytes_for_each_choice());
    let prompt_text = prepared.prompt_text.as_ref().map_or(0, String::len);
    PROMPT_BYTES + prompt_text + prepared.settings.sampling.choices() * (CHOICE_BYTES + own)
}

fn stop_tables(batch: &[Prepared]) -> usize {
    let mut tables: Vec<_> = batch.iter().filter_map(|prepared| Some(&prepared.text.as_ref()?.stops)).collect();
    tables.dedup_by(|one, other| one.is_shared_with(other));
    tables.iter().map(|table| table.bytes()).sum()
}

/// The bytes of a prompt's scores, hidden states and embedding.
pub(super) fn prompt_results(report: &Report, prompt_tokens: usize, model: &ModelInfo) -> usize {
    let scored = prompt_tokens.saturating_sub(report.prompt_logprobs_from as usize);
    scored * scores(&report.prompt_logprobs, model)
        + prompt_tokens * state(report.hidden_states, model)
        + state(report.embedding, model)
}

fn alternatives(wanted: &LogprobsWanted, model: &ModelInfo) -> usize {
    wanted.top.min(model.vocab_size) as usize + wanted.ids.len()
}

fn scores(wanted: &Option<LogprobsWanted>, model: &ModelInfo) -> usize {
    wanted.as_ref().map_or(0, |wanted| 128 + 8 * alternatives(wanted, model))
}

fn state(is_wanted: bool, model: &ModelInfo) -> usize {
    if is_wanted { 32 + size_of::<f32>() * model.hidden_size as usize } else { 0 }
}

/// A reply is written one choice and one position at a time. This is what the largest of them needs meanwhile.
fn writing_scratch(prepared: &Prepared, model: &ModelInfo, tokenizer: Option<&Tokenizer>) -> usize {
    let Prepared { job, report, prompt_text, .. } = prepared;
    let widest = report.logprobs.iter().chain(&report.prompt_logprobs).map(|wanted| alternatives(wanted, model)).max();
    let echo = match (prompt_text, tokenizer) {
        (Some(text), _) => 2 * text.len(),
        (None, Some(tokenizer)) if report.prompt => decoded_bytes(tokenizer, &job.prompt),
        (None, _) => 0,
    };
    let offsets = if report.prompt { size_of::<usize>() * job.prompt.len() } else { 0 };
    WRITTEN_SCORE_BYTES * widest.unwrap_or(0) + echo + offsets
}
