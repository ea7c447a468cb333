//! The `usage` and `timings` objects of a reply: what an answer cost in tokens and in time.

use std::time::Duration;

use baton_request::PromptAnswer;
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, Serialize, JsonSchema)]
pub struct Usage {
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
    pub total_tokens: u64,
    pub prompt_tokens_details: PromptDetails,
    pub completion_tokens_details: CompletionDetails,
}

#[derive(Clone, Copy, Debug, Default, Serialize, JsonSchema)]
pub struct PromptDetails {
    /// Prompt tokens that no worker had to compute for this request.
    pub cached_tokens: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, JsonSchema)]
pub struct CompletionDetails {
    pub reasoning_tokens: u64,
    /// Speculative decoding: the steps that checked draft tokens. Known once the prompt's choices have ended.
    pub verify_steps: u64,
    /// The draft tokens that those steps accepted.
    pub accepted_draft_tokens: u64,
}

impl Usage {
    pub fn of(prompts: &[PromptAnswer]) -> Self {
        let mut usage = Self::default();
        for prompt in prompts {
            usage.prompt_tokens += u64::from(prompt.token_count);
            usage.prompt_tokens_details.cached_tokens += u64::from(prompt.result.cached_tokens);
            if let Some(summary) = &prompt.summary {
                usage.completion_tokens_details.verify_steps += u64::from(summary.verify_steps);
                usage.completion_tokens_details.accepted_draft_tokens += u64::from(summary.accepted_tokens);
            }
            for choice in &prompt.choices {
                usage.completion_tokens += u64::from(choice.generated);
                usage.completion_tokens_details.reasoning_tokens += u64::from(choice.reasoning_tokens());
            }
        }
        usage.total_tokens = usage.prompt_tokens + usage.completion_tokens;
        usage
    }
}

/// Where the time went. The first four add up to `first_token_ms`. A batch has those of its slowest prompt, and the
/// longest `decode_ms`.
#[derive(Clone, Copy, Debug, Default, Serialize, JsonSchema)]
#[schemars(rename = "Timings")]
pub struct TimingsMs {
    /// Waiting before the prompt began to be computed.
    pub queue_ms: f64,
    pub prefill_ms: f64,
    /// The part of the KV transfer that prefill did not hide.
    pub transfer_ms: f64,
    /// The rest, such as the decode worker's first step and attempts that failed.
    pub other_ms: f64,
    /// From the end of validation to the first token.
    pub first_token_ms: f64,
    /// From the first token to the last.
    pub decode_ms: f64,
}

impl TimingsMs {
    pub fn of(prompts: &[PromptAnswer]) -> Self {
        let all = || prompts.iter().filter_map(|prompt| Some(prompt.summary.as_ref()?.timings));
        let slowest = all().max_by_key(|it| it.queue + it.prefill + it.transfer + it.other).unwrap_or_default();
        let millis = |time: Duration| time.as_micros() as f64 / 1e3;
        Self {
            queue_ms: millis(slowest.queue),
            prefill_ms: millis(slowest.prefill),
            transfer_ms: millis(slowest.transfer),
            other_ms: millis(slowest.other),
            first_token_ms: millis(slowest.first_token),
            decode_ms: millis(all().map(|timings| timings.decode).max().unwrap_or_default()),
        }
    }
}
