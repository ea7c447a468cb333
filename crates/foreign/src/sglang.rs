//! SGLang's routes. The two legs of its handoff run at once, and meet in a room at the prefill server's bootstrap port.

use async_trait::async_trait;
use baton_kv_events::{EventSource, ZmqEndpoint};
use baton_protocol::{Finish, ForeignGrammar, Job, Logprobs, LogprobsMode, LogprobsWanted, Role};
use reqwest::RequestBuilder;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::api::{
    EngineApi, EngineFacts, EngineFrame, EngineGauges, HandoffPass, LegPurpose, PromptReply, last, logprobs,
    scored_tokens,
};
use crate::frames::{after, field, numbers_from};
use crate::http::{EngineFault, EngineHttp, send};
use crate::sequence::ForeignSequence;

const CACHED: &str = r#""cached_tokens":"#;

pub struct SglangApi {
    http: EngineHttp,
    bootstrap_port: u16,
    /// Each frame has only the new tokens, and not all so far.
    is_incremental: bool,
    takes_seeds: bool,
    eos_ids: Vec<u32>,
}

#[derive(Deserialize)]
struct SglangServer {
    version: String,
    max_total_num_tokens: u64,
    max_req_input_len: Option<u32>,
    disaggregation_mode: Option<String>,
    disaggregation_bootstrap_port: Option<u16>,
    disaggregation_transfer_backend: Option<String>,
    incremental_streaming_output: Option<bool>,
    enable_deterministic_inference: Option<bool>,
    kv_events: Option<SglangEvents>,
}

#[derive(Deserialize)]
struct SglangEvents {
    endpoint_port_base: u16,
    replay_endpoint_port_base: Option<u16>,
    topic: Option<String>,
}

/// There is one for each data-parallel rank.
#[derive(Deserialize)]
struct SglangLoad {
    num_running_reqs: u32,
    num_waiting_reqs: u32,
    token_usage: f64,
    max_running_requests: u32,
}

#[derive(Deserialize)]
struct SglangFinish {
    r#type: String,
    message: Option<String>,
    status_code: Option<u16>,
}

/// A logprob, its token's id, and that token's text. A token that is ruled out has no logprob.
type SglangScore = (Option<f32>, u32, IgnoredAny);

impl SglangApi {
    pub async fn meet(http: EngineHttp, eos_ids: Vec<u32>) -> anyhow::Result<(Self, EngineFacts)> {
        let (server, loads) = tokio::try_join!(http.get_json::<SglangServer>("/server_info"), loads(&http))?;
        let mode = server.disaggregation_mode.and_then(|mode| mode.parse::<Role>().ok());
        let endpoint = |port| ZmqEndpoint { host: http.address.host().to_owned(), port };
        // A server with several ranks chooses among them itself, so their events say little about where a prompt would hit.
        let events = server.kv_events.filter(|_| loads.len() == 1).map(|events| EventSource {
            endpoint: endpoint(events.endpoint_port_base),
            replay_endpoint: events.replay_endpoint_port_base.map(endpoint),
            topic: events.topic.unwrap_or_default(),
        });
        let mut facts = EngineFacts {
            version: server.version,
            role: mode.unwrap_or(Role::Both),
            whole_jobs: mode.is_none(),
            transport: mode.map(|_| server.disaggregation_transfer_backend.unwrap_or_default()),
            max_length: server.max_req_input_len,
            kv_tokens: server.max_total_num_tokens.saturating_mul(loads.len().max(1) as u64),
            slots: loads.iter().map(|load| load.max_running_requests).reduce(u32::saturating_add),
            events,
            warnings: Vec::new(),
        };
        if ![Role::Both, facts.role].contains(&http.address.role) {
            facts.warnings.push("it is listed with another role than its --disaggregation-mode, which is what counts");
        }
        let api = Self {
            http,
            bootstrap_port: server.disaggregation_bootstrap_port.unwrap_or_default(),
            is_incremental: server.incremental_streaming_output == Some(true),
            takes_seeds: server.enable_deterministic_inference == Some(true),
            eos_ids,
        };
        Ok((api, facts))
    }
}

async fn loads(http: &EngineHttp) -> Result<Vec<SglangLoad>, EngineFault> {
    field(&http.get("/v1/loads").await?, r#""loads":"#)?.ok_or_else(EngineFault::unreadable)
}

/// A request that fails after its stream has begun still ends with a finish reason, of the type `abort`.
fn read_finish(json: &[u8]) -> Result<Option<Finish>, EngineFault> {
    let Some(finish) = field::<SglangFinish>(json, r#""finish_reason":"#)? else { return Ok(None) };
    match finish.r#type.as_str() {
        "stop" => Ok(Some(Finish::Stop)),
        "length" => Ok(Some(Finish::Length)),
        other => {
            Err(EngineFault::refused(finish.status_code.unwrap_or(500), finish.message.as_deref().unwrap_or(other)))
        }
    }
}

/// Reads the last `count` scores of the `input` or the `output`.
fn read_scores(json: &[u8], side: &str, count: usize, wanted: &LogprobsWanted) -> Result<Vec<Logprobs>, EngineFault> {
    let list = |name: &str| field::<Vec<&RawValue>>(json, &format!(r#""{side}_{name}_logprobs":"#));
    let (own, tops) = (list("token")?.unwrap_or_default(), list("top")?.unwrap_or_default());
    let mut tops = if wanted.top == 0 { [].iter() } else { last(&tops, count)?.iter() };
    let number = |logprob: Option<f32>| logprob.unwrap_or(f32::NEG_INFINITY);
    let mut scores = Vec::with_capacity(count);
    for own in last(&own, count)? {
        let (logprob, ..): SglangScore = serde_json::from_str(own.get())?;
        let top: Vec<SglangScore> = serde_json::from_str(tops.next().map_or("[]", |top| top.get()))?;
        let top = top.into_iter().map(|(logprob, id, _)| (id, number(logprob))).collect();
        scores.push(logprobs(number(logprob), None, top, wanted));
    }
    Ok(scores)
}

#[async_trait]
impl EngineApi for SglangApi {
    fn token_route(&self) -> (&'static str, &'static str) {
        ("/generate", "input_ids")
    }

    fn refusal(&self, job: &Job) -> Option<&'static str> {
        let params = &*job.sampling;
        let has_seed = job.foreign.as_ref().is_some_and(|terms| terms.has_seed);
        if has_seed && params.temperature > 0.0 && !self.takes_seeds {
            return Some("seed: SGLang ignores it unless it is started with --enable-deterministic-inference");
        }
        let is_masked = job.grammar.is_some() || job.min_tokens > 0;
        let is_adjusted = is_masked || !params.logit_bias.is_empty() || params.needs_generated_tokens();
        let wants_raw = job.output_logprobs.is_some() && params.logprobs_mode == LogprobsMode::Raw;
        (wants_raw && !job.choices.is_empty() && (is_adjusted || ![0.0, 1.0].contains(&params.temperature))).then_some(
            "logprobs: SGLang gives them only after masks, penalties and temperature; the router's --logprobs-mode \
             can accept that",
        )
    }

    /// Both legs of a handoff get the same options, since the prefill server samples the first token.
    fn fields(&self, sequence: ForeignSequence, purpose: LegPurpose, id: &str) -> Value {
        let (job, mut sampling) = (sequence.job, sequence.sampling());
        let only_scores = matches!(purpose, LegPurpose::Prompt { exports: false, .. });
        sampling["max_new_tokens"] = if only_scores { 1 } else { sequence.max_tokens() }.into();
        sampling["min_new_tokens"] = if only_scores { 0 } else { sequence.min_tokens() }.into();
        // With this SGLang also passes over `stop_token_ids`, and the router ends the choice at those.
        sampling["ignore_eos"] = (!self.eos_ids.iter().all(|id| job.stop_ids.contains(id))).into();
        if let Some(seed) = sequence.seed() {
            sampling["sampling_seed"] = seed.into();
        }
        if let Some(grammar) = sequence.grammar() {
            let (name, text) = match grammar {
                ForeignGrammar::JsonSchema(schema) => ("json_schema", schema),
                ForeignGrammar::Regex(pattern) => ("regex", pattern),
                ForeignGrammar::Ebnf(grammar) => ("ebnf", grammar),
                ForeignGrammar::StructuralTag(tag) => ("structural_tag", tag),
            };
            sampling[name] = text.as_str().into();
        }
        let mut fields = json!({"rid": id, "stream": purpose == LegPurpose::Stream, "sampling_params": sampling});
        if let Some(top) = [&job.output_logprobs, &job.prompt_logprobs].into_iter().flatten().map(|it| it.top).max() {
            let scores = matches!(purpose, LegPurpose::Prompt { scores: true, .. });
            fields["return_logprob"] = true.into();
            fields["top_logprobs_num"] = top.into();
            // The position at which it starts gets no score.
            let start = job.prompt.len() - scored_tokens(job).len() - 1;
            fields["logprob_start_len"] = if scores { start.into() } else { (-1).into() };
        }
        fields
    }

    fn pass_ahead(&self) -> Option<HandoffPass> {
        // SGLang does not check that the two prompts in a room are equal, so rooms must never collide.
        Some(HandoffPass(Map::from_iter([
            ("bootstrap_host".to_owned(), self.http.address.host().into()),
            ("bootstrap_port".to_owned(), self.bootstrap_port.into()),
            ("bootstrap_room".to_owned(), (rand::random::<u64>() >> 1).into()),
        ])))
    }

    fn read_prompt(&self, reply: &[u8], job: &Job, scores: bool) -> Result<PromptReply, EngineFault> {
        read_finish(reply)?.ok_or_else(EngineFault::unreadable)?;
        let logprobs = match job.prompt_logprobs.as_ref().filter(|_| scores) {
            Some(wanted) => read_scores(reply, "input", scored_tokens(job).len(), wanted)?,
            None => Vec::new(),
        };
        Ok(PromptReply { cached_tokens: field(reply, CACHED)?.unwrap_or(0), logprobs, pass: None })
    }

    fn read_frame(&self, json: &[u8], job: &Job, frame: &mut EngineFrame) -> Result<(), EngineFault> {
        let ids = after(json, r#""output_ids":"#).ok_or_else(|| EngineFault::of_body(500, json))?;
        let skipped = if self.is_incremental { 0 } else { frame.id_bytes };
        frame.id_bytes = numbers_from(ids, skipped, &mut frame.tokens).ok_or_else(EngineFault::unreadable)?;
        frame.finish = read_finish(json)?;
        if frame.cached_tokens.is_none() {
            frame.cached_tokens = field(json, CACHED)?;
        }
        if let Some(wanted) = &job.output_logprobs {
            frame.logprobs = read_scores(json, "output", frame.tokens.len(), wanted)?;
        }
        Ok(())
    }

    /// SGLang takes seconds to notice a closed connection. It aborts every request whose id starts with this one.
    fn abort(&self, id: &str) -> Option<RequestBuilder> {
        Some(self.http.post("/abort_request", json!({"rid": id}).to_string().into()))
    }

    async fn gauges(&self) -> Result<EngineGauges, EngineFault> {
        let loads = loads(&self.http).await?;
        Ok(EngineGauges {
            running: loads.iter().map(|load| load.num_running_reqs).fold(0, u32::saturating_add),
            waiting: loads.iter().map(|load| load.num_waiting_reqs).fold(0, u32::saturating_add),
            usage: loads.iter().map(|load| load.token_usage / loads.len() as f64).sum(),
            bytes_received: 0,
        })
    }

    async fn flush_cache(&self) -> Result<(), EngineFault> {
        match send(self.http.post("/flush_cache", Vec::new())).await {
            Err(EngineFault::Refused { status: 400, .. }) => {
                Err(EngineFault::refused(400, "SGLang flushes its cache only while it is idle"))
            }
            response => response.map(drop),
        }
    }
}
