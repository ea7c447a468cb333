//! Estimates the memory that an answer takes, from its first job to the last byte of its reply.
//!
//! A list that grows by doubling is counted at twice its length.

use baton_protocol::{Job, LogprobsWanted, ModelInfo};
use baton_text::Tokenizer;

use super::format::AnswerFormat;
use crate::batch::{JOBS_AT_ONCE, job_bytes};
use crate::limits;
use crate::memory::{Charge, Shortage};
use crate::model::ResolvedModel;
use crate::request::{Delivery, OutputsWanted};

/// Every answer starts with this much credit, for a stream's next write and the first events that wait for it.
const FIRST_CREDIT: usize = 8 << 10;
/// The router's structures take about this much for one prompt, and `CHOICE_BYTES` for each of its choices.
const PROMPT_BYTES: usize = 3 << 10;
const CHOICE_BYTES: usize = 1 << 10;
/// Most answers end long before `max_tokens`. The tokens past these are paid for as they come.
const TOKENS_PAID_AHEAD: u32 = 2048;
const USUAL_TOKEN_TEXT: usize = 4;
/// One alternative takes this much while the position that lists it is being written.
const WRITTEN_SCORE_BYTES: usize = 128;
/// One routed expert takes this much in gRPC's message and its encoding, which is more than in its growing list.
const EXPERT_BYTES: usize = 8;

/// The memory that each generated token takes until the request ends.
#[derive(Clone, Copy)]
pub(super) struct TokenCost {
    fixed: usize,
    text_copies: usize,
}

impl TokenCost {
    pub fn new(format: &AnswerFormat, model: &ModelInfo, delivery: Delivery) -> Self {
        let id = 2 * size_of::<u32>();
        // The parser of tool calls holds up to three copies of a call's text.
        let parser_copies =
            if format.parsing.is_some_and(|parsing| parsing.tools.is_some() || parsing.has_response_template) {
                6
            } else {
                0
            };
        // Every id is kept for failover.
        let mut cost =
            Self { fixed: id + EXPERT_BYTES * format.outputs.expert_width(model), text_copies: parser_copies };
        if delivery != Delivery::Incremental {
            let outputs = &format.outputs;
            let entropy = if outputs.entropy { size_of::<f32>() } else { 0 };
            cost.fixed += id + 2 * (scores(&outputs.logprobs, model) + state(outputs.hidden_states, model) + entropy);
            cost.text_copies += if format.text.is_some() { 2 } else { 0 };
        }
        cost
    }

    pub fn of(self, text_bytes: usize) -> usize {
        self.fixed + self.text_copies * text_bytes
    }
}

/// Charges the memory for the answer to these jobs, in place of the request's whole charge so far.
pub fn charge_for_answer(
    jobs: &[(Job, AnswerFormat)],
    model: &ResolvedModel,
    delivery: Delivery,
    memory: &Charge,
) -> Result<(), Shortage> {
    let (mut results, mut tokens, mut choices, mut scratch) = (0, 0, 0, 0);
    for (job, format) in jobs {
        results += prompt_results(&format.outputs, job.prompt.len(), &model.info);
        let token_bytes = TokenCost::new(format, &model.info, delivery).of(USUAL_TOKEN_TEXT);
        tokens += job.choices.len() * tokens_paid_ahead(job, format) as usize * token_bytes;
        choices += choices_bytes(format);
        scratch = scratch.max(writing_scratch(job, format, model));
    }
    let written_at_once = if delivery == Delivery::Incremental { 0 } else { tokens + choices };
    let writer = limits::WRITER_BYTES.min(written_at_once + scratch + 8 * results);
    // A prompt's results are decoded into growing lists, and gRPC encodes them again, so they count several times.
    let kept = limits::REQUEST_BYTES + jobs_bytes(jobs) + choices + stop_tables(jobs) + 3 * results + scratch;
    memory.begin_answer(kept, FIRST_CREDIT + tokens + results * 3 / 2 + writer)
}

/// Each job is paid for twice: once as it is, and once for what the reply may repeat of it. The jobs that are in the
/// cluster at one time are paid for twice more, since each is encoded for two workers.
fn jobs_bytes(jobs: &[(Job, AnswerFormat)]) -> usize {
    let mut sizes: Vec<_> = jobs.iter().map(|(job, _)| job_bytes(job)).collect();
    sizes.sort_unstable();
    let largest_window = sizes.iter().rev().take(JOBS_AT_ONCE);
    2 * sizes.iter().chain(largest_window).sum::<usize>()
}

/// A request that states how many tokens it wants scored, or that rules out an early end, pays for all of them.
fn tokens_paid_ahead(job: &Job, AnswerFormat { outputs, settings, .. }: &AnswerFormat) -> u32 {
    let is_costly = (outputs.logprobs.is_some() || outputs.hidden_states || outputs.routed_experts.are_given())
        && settings.sampling.max_tokens.is_some();
    if is_costly || settings.sampling.ignore_eos == Some(true) {
        return job.max_tokens;
    }
    job.max_tokens.min(TOKENS_PAID_AHEAD.max(job.min_tokens))
}

fn choices_bytes(format: &AnswerFormat) -> usize {
    let stop_state = format.text.as_ref().map_or(0, |text| text.stops.bytes_for_each_choice());
    let prefix =
        format.text.as_ref().and_then(|text| text.response.as_ref()).map_or(0, |it| it.bytes_for_each_choice());
    let tool_types = format.text.as_ref().map_or(0, |text| text.tool_types.bytes());
    let prompt_text = format.prompt_text.as_ref().map_or(0, String::len);
    let kept = prompt_text + format.outputs.kept_bytes;
    PROMPT_BYTES + kept + tool_types + format.settings.sampling.choices() * (CHOICE_BYTES + stop_state + prefix)
}

fn stop_tables(jobs: &[(Job, AnswerFormat)]) -> usize {
    let mut tables: Vec<_> = jobs.iter().filter_map(|(_, format)| Some(&format.text.as_ref()?.stops)).collect();
    tables.dedup_by(|one, other| one.is_shared_with(other));
    tables.iter().map(|table| table.bytes()).sum()
}

/// Estimates the bytes of a prompt's scores, hidden states, routed experts, and embedding or labels.
pub(super) fn prompt_results(outputs: &OutputsWanted, prompt_tokens: usize, model: &ModelInfo) -> usize {
    let scored = prompt_tokens.saturating_sub(outputs.prompt_logprobs_from as usize);
    scored * scores(&outputs.prompt_logprobs, model)
        + prompt_tokens * state(outputs.hidden_states, model)
        + size_of::<u16>() * outputs.experts(prompt_tokens, model)
        + state(outputs.pooled.is_some(), model)
        + model.task.classifier().map_or(0, |classifier| size_of_val(&classifier.labels[..]))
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

/// A reply is written one choice and one position at a time. This estimates what the largest of them needs meanwhile.
fn writing_scratch(job: &Job, format: &AnswerFormat, model: &ResolvedModel) -> usize {
    let AnswerFormat { outputs, prompt_text, .. } = format;
    let widest = outputs.logprobs.iter().chain(&outputs.prompt_logprobs).map(|it| alternatives(it, &model.info)).max();
    let echo = match (prompt_text, &model.tokenizer) {
        (Some(text), _) => 2 * text.len(),
        (None, Some(tokenizer)) if outputs.prompt => decoded_bytes(tokenizer, &job.prompt),
        (None, _) => 0,
    };
    let offsets = if outputs.prompt { size_of::<usize>() * job.prompt.len() } else { 0 };
    WRITTEN_SCORE_BYTES * widest.unwrap_or(0) + echo + offsets
}

/// Estimates what decoding `ids` takes: their bytes in a growing list, and again as valid UTF-8.
pub fn decoded_bytes(tokenizer: &Tokenizer, ids: &[u32]) -> usize {
    ids.iter().map(|&id| 3 * (tokenizer.token_bytes(id).len() + 1)).sum()
}
