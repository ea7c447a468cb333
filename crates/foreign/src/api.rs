//! What each kind of engine does in its own way.

use async_trait::async_trait;
use baton_kv_events::EventSource;
use baton_protocol::{Finish, Job, Logprobs, LogprobsWanted, Role};
use reqwest::RequestBuilder;
use serde_json::{Map, Value};

use crate::http::EngineFault;
use crate::sequence::ForeignSequence;

/// The fields of a request by which a decode server finds one sequence's KV: vLLM's ticket, or SGLang's room. It cannot
/// be cloned, because a second use would read blocks that hold another prompt by then.
pub struct HandoffPass(pub Map<String, Value>);

/// What an engine says of itself once.
#[derive(Default)]
pub struct EngineFacts {
    pub version: String,
    pub role: Role,
    pub whole_jobs: bool,
    /// The name of what moves its KV. It is `None` if it takes no part in handoffs.
    pub transport: Option<String>,
    pub max_length: Option<u32>,
    pub kv_tokens: u64,
    pub slots: Option<u32>,
    pub events: Option<EventSource>,
    pub warnings: Vec<&'static str>,
}

/// An engine's load, from all of its clients.
#[derive(Clone, Copy, Debug, Default)]
pub struct EngineGauges {
    pub running: u32,
    pub waiting: u32,
    /// The share of its KV pool that is in use.
    pub usage: f64,
    pub bytes_received: u64,
}

/// One request to an engine is a leg.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LegPurpose {
    /// It streams the sequence's tokens.
    Stream,
    /// It computes the prompt, and is answered in one piece.
    Prompt { exports: bool, scores: bool },
}

#[derive(Default)]
pub struct PromptReply {
    pub cached_tokens: u32,
    /// The scores that the job asks for.
    pub logprobs: Vec<Logprobs>,
    pub pass: Option<HandoffPass>,
}

/// The latest frame of a stream. One value serves for all of them.
#[derive(Default)]
pub struct EngineFrame {
    /// Only the new tokens are here, each with its logprobs if the job wants them.
    pub tokens: Vec<u32>,
    pub logprobs: Vec<Logprobs>,
    pub finish: Option<Finish>,
    pub cached_tokens: Option<u32>,
    /// How long a cumulative stream's list of ids was, in bytes.
    pub id_bytes: usize,
}

#[async_trait]
pub trait EngineApi: Send + Sync {
    /// The route that takes tokens, and the field that holds them.
    fn token_route(&self) -> (&'static str, &'static str);

    /// Names what the job asks for that this engine would ignore, and says why.
    fn refusal(&self, job: &Job) -> Option<&'static str>;

    /// Gives a leg's fields, but for its tokens, its salt and its pass. `id` has a fixed length.
    fn fields(&self, sequence: ForeignSequence, purpose: LegPurpose, id: &str) -> Value;

    /// If the two legs of a handoff run at once, this gives a fresh pass for both. Otherwise the first one's reply does.
    fn pass_ahead(&self) -> Option<HandoffPass>;

    fn read_prompt(&self, reply: &[u8], job: &Job, scores: bool) -> Result<PromptReply, EngineFault>;

    fn read_frame(&self, json: &[u8], job: &Job, frame: &mut EngineFrame) -> Result<(), EngineFault>;

    /// Gives the call that ends a leg, unless closing its connection does that at once.
    fn abort(&self, id: &str) -> Option<RequestBuilder>;

    async fn gauges(&self) -> Result<EngineGauges, EngineFault>;

    async fn flush_cache(&self) -> Result<(), EngineFault>;
}

/// Orders an engine's alternatives as Baton does. Without the engine's rank, one beyond the alternatives is 0.
pub fn logprobs(logprob: f32, rank: Option<u32>, mut top: Vec<(u32, f32)>, wanted: &LogprobsWanted) -> Logprobs {
    top.sort_by(|one, other| other.1.total_cmp(&one.1).then(one.0.cmp(&other.0)));
    let rank = rank.or_else(|| Some(top.iter().position(|&(_, other)| other <= logprob)? as u32 + 1));
    top.truncate(wanted.top as usize);
    Logprobs { logprob, rank: rank.unwrap_or(0), top, ids: Vec::new() }
}

/// The tokens at the prompt's end that the job wants scored.
pub fn scored_tokens(job: &Job) -> &[u32] {
    job.prompt.get(job.prompt_logprobs_from.max(1) as usize..).unwrap_or_default()
}

/// Gives the last `count` of an engine's entries.
pub fn last<T>(entries: &[T], count: usize) -> Result<&[T], EngineFault> {
    entries.len().checked_sub(count).map(|start| &entries[start..]).ok_or_else(EngineFault::unreadable)
}
