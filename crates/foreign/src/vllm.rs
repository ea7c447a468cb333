//! vLLM's routes. Its handoff has two legs in turn: the prefill server answers with a ticket, by which the decode server
//! then pulls the blocks over NIXL.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use async_trait::async_trait;
use baton_kv_events::{EventSource, ZmqEndpoint};
use baton_protocol::{Finish, ForeignGrammar, Job, LogprobsMode, Role};
use reqwest::RequestBuilder;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::api::{
    EngineApi, EngineFacts, EngineFrame, EngineGauges, HandoffPass, LegPurpose, PromptReply, last, logprobs,
    scored_tokens,
};
use crate::frames::{after, field, numbers_from};
use crate::http::{EngineFault, EngineHttp, send, whole_body};
use crate::sequence::ForeignSequence;

const GENERATE: &str = "/inference/v1/generate";
const TICKET: &str = "kv_transfer_params";
const CACHED: &str = r#""cached_tokens":"#;
/// The default of vLLM's `--max-logprobs`.
const MOST_LOGPROBS: u32 = 20;

pub struct VllmApi(EngineHttp);

#[derive(Deserialize)]
struct VllmScore {
    #[serde(default)]
    token_id: u32,
    logprob: f32,
    rank: Option<u32>,
    #[serde(default)]
    top_logprobs: Vec<VllmScore>,
}

impl VllmApi {
    pub async fn meet(http: EngineHttp) -> anyhow::Result<(Self, EngineFacts)> {
        let (route, version, metrics, sources) = tokio::join!(
            http.get(GENERATE),
            http.get_json::<Value>("/version"),
            http.get("/metrics"),
            http.get_json::<BTreeMap<String, Value>>("/kv_event_sources")
        );
        let is_missing = matches!(route, Err(EngineFault::Refused { status: 404, .. }));
        ensure!(!is_missing, "it has no {GENERATE}: start vLLM with --enable-scale-out");
        let metrics = String::from_utf8(metrics.context("/metrics")?)?;
        let pools = series(&metrics, "vllm:cache_config_info");
        let pool = |labels: &str| {
            let in_blocks = || label(labels, "num_gpu_blocks")?.checked_mul(label(labels, "block_size")?);
            label(labels, "kv_cache_size_tokens").or_else(in_blocks)
        };
        let kv_tokens: u64 = pools.filter_map(|(labels, _)| pool(labels)).sum();
        ensure!(kv_tokens > 0, "its metrics do not give its KV pool: start vLLM without --disable-log-stats");

        let mut facts = EngineFacts {
            version: version?["version"].as_str().unwrap_or_default().to_owned(),
            role: http.address.role,
            whole_jobs: true,
            transport: metrics.contains("vllm:nixl_").then(|| "nixl".into()),
            kv_tokens,
            events: sources.ok().and_then(|sources| event_source(&sources, http.address.host())),
            ..EngineFacts::default()
        };
        if facts.transport.is_none() && facts.role != Role::Both {
            facts.warnings.push("it takes no part in handoffs, since its --kv-transfer-config names no NixlConnector");
        }
        Ok((Self(http), facts))
    }
}

/// A server with several ranks chooses among them itself, so their events say little about where a prompt would hit.
fn event_source(sources: &BTreeMap<String, Value>, host: &str) -> Option<EventSource> {
    let source = sources.values().next().filter(|_| sources.len() == 1)?;
    let endpoint = |key: &str| {
        let ZmqEndpoint { port, .. } = source[key].as_str()?.parse().ok()?;
        Some(ZmqEndpoint { host: host.to_owned(), port })
    };
    let topic = source["topic"].as_str().unwrap_or_default().to_owned();
    Some(EventSource { endpoint: endpoint("endpoint")?, replay_endpoint: endpoint("replay_endpoint"), topic })
}

/// Gives the labels and the value of each sample of one metric.
fn series<'a>(metrics: &'a str, name: &'a str) -> impl Iterator<Item = (&'a str, f64)> {
    metrics.lines().filter_map(move |line| {
        let (labels, value) = line.strip_prefix(name).filter(|rest| rest.starts_with(['{', ' ']))?.rsplit_once(' ')?;
        Some((labels, value.parse().ok()?))
    })
}

fn label(labels: &str, name: &str) -> Option<u64> {
    let value = labels.split(['{', ',', '}']).find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))?;
    value.trim_matches('"').parse().ok()
}

#[async_trait]
impl EngineApi for VllmApi {
    fn token_route(&self) -> (&'static str, &'static str) {
        (GENERATE, "token_ids")
    }

    fn refusal(&self, job: &Job) -> Option<&'static str> {
        (job.sampling.logprobs_mode != LogprobsMode::Raw).then_some("logprobs_mode: vLLM gives only raw_logprobs")
    }

    fn fields(&self, sequence: ForeignSequence, purpose: LegPurpose, id: &str) -> Value {
        let (job, mut sampling) = (sequence.job, sequence.sampling());
        // The job's stop ids include those of the model's that count.
        sampling["ignore_eos"] = true.into();
        sampling["detokenize"] = false.into();
        let mut fields = json!({"request_id": id});
        match purpose {
            // A streamed reply would carry no ticket, and `min_tokens` above 1 would be refused.
            LegPurpose::Prompt { exports, scores } => {
                sampling = json!({"max_tokens": 1, "temperature": 0, "ignore_eos": true, "detokenize": false});
                if let Some(wanted) = job.prompt_logprobs.as_ref().filter(|_| scores) {
                    sampling["prompt_logprobs"] = wanted.top.into();
                }
                if exports {
                    fields[TICKET] = json!({"do_remote_decode": true});
                }
            }
            LegPurpose::Stream => {
                fields["stream"] = true.into();
                fields["stream_options"] = json!({"include_usage": true});
                sampling["max_tokens"] = sequence.max_tokens().into();
                sampling["min_tokens"] = sequence.min_tokens().into();
                sampling["seed"] = sequence.seed().into();
                // The sampled token takes one place among the alternatives, even if it is not one of the likeliest.
                let places = |top: u32| if matches!(top, 0 | MOST_LOGPROBS) { top } else { top.saturating_add(1) };
                sampling["logprobs"] = job.output_logprobs.as_ref().map(|wanted| places(wanted.top)).into();
                sampling["structured_outputs"] = match sequence.grammar() {
                    None => Value::Null,
                    Some(ForeignGrammar::JsonSchema(schema)) => json!({"json": schema}),
                    Some(ForeignGrammar::Regex(pattern)) => json!({"regex": pattern}),
                    Some(ForeignGrammar::Ebnf(grammar)) => json!({"grammar": grammar}),
                    Some(ForeignGrammar::StructuralTag(tag)) => json!({"structural_tag": tag}),
                };
                // A server with a reasoning parser would otherwise leave the answer free until it saw reasoning end.
                fields["reasoning_ended"] = sequence.grammar().map(|_| true).into();
            }
        }
        fields["sampling_params"] = sampling;
        fields
    }

    fn pass_ahead(&self) -> Option<HandoffPass> {
        None
    }

    fn read_prompt(&self, reply: &[u8], job: &Job, scores: bool) -> Result<PromptReply, EngineFault> {
        let ticket: Option<Value> = field(reply, r#""kv_transfer_params":"#)?;
        let pass = ticket.map(|ticket| HandoffPass(Map::from_iter([(TICKET.to_owned(), ticket)])));
        let mut read = PromptReply { cached_tokens: field(reply, CACHED)?.unwrap_or(0), logprobs: Vec::new(), pass };
        if let Some(wanted) = job.prompt_logprobs.as_ref().filter(|_| scores) {
            let positions: Vec<Option<BTreeMap<u32, VllmScore>>> =
                field(reply, r#""prompt_logprobs":"#)?.unwrap_or_default();
            let tokens = scored_tokens(job);
            for (id, scores) in tokens.iter().zip(last(&positions, tokens.len())?) {
                let own = scores.as_ref().and_then(|scores| scores.get(id)).ok_or_else(EngineFault::unreadable)?;
                let top = scores.iter().flatten().map(|(&id, score)| (id, score.logprob)).collect();
                read.logprobs.push(logprobs(own.logprob, own.rank, top, wanted));
            }
        }
        Ok(read)
    }

    fn read_frame(&self, json: &[u8], job: &Job, frame: &mut EngineFrame) -> Result<(), EngineFault> {
        let Some(ids) = after(json, r#""token_ids":"#) else {
            if after(json, r#""error":"#).is_some() {
                return Err(EngineFault::of_body(500, json));
            }
            // This is the usage, which comes last.
            frame.cached_tokens = Some(field(json, CACHED)?.unwrap_or(0));
            return Ok(());
        };
        numbers_from(ids, 0, &mut frame.tokens).ok_or_else(EngineFault::unreadable)?;
        frame.finish = match field::<&str>(json, r#""finish_reason":"#)? {
            None => None,
            Some("stop") => Some(Finish::Stop),
            Some("length") => Some(Finish::Length),
            Some(other) => return Err(EngineFault::refused(500, &format!("it ended the request with `{other}`"))),
        };
        if let Some(wanted) = &job.output_logprobs {
            for score in field::<Vec<VllmScore>>(json, r#""content":"#)?.unwrap_or_default() {
                let top = score.top_logprobs.iter().map(|other| (other.token_id, other.logprob)).collect();
                frame.logprobs.push(logprobs(score.logprob, score.rank, top, wanted));
            }
        }
        Ok(())
    }

    fn abort(&self, _: &str) -> Option<RequestBuilder> {
        None
    }

    async fn gauges(&self) -> Result<EngineGauges, EngineFault> {
        // The server goes on giving metrics after its engine has died, and only this route shows that.
        self.0.get("/health").await?;
        let metrics = self.0.get("/metrics").await?;
        let metrics = String::from_utf8_lossy(&metrics);
        let sum = |name| series(&metrics, name).map(|(_, value)| value).sum::<f64>();
        let ranks = series(&metrics, "vllm:kv_cache_usage_perc").count().max(1);
        Ok(EngineGauges {
            running: sum("vllm:num_requests_running") as u32,
            waiting: sum("vllm:num_requests_waiting") as u32,
            usage: sum("vllm:kv_cache_usage_perc") / ranks as f64,
            bytes_received: sum("vllm:nixl_bytes_transferred_sum") as u64,
        })
    }

    async fn flush_cache(&self) -> Result<(), EngineFault> {
        let response = match send(self.0.post("/reset_prefix_cache", Vec::new())).await {
            Err(EngineFault::Refused { status: 404, .. }) => {
                return Err(EngineFault::refused(404, "vLLM flushes its cache only with VLLM_SERVER_DEV_MODE=1"));
            }
            response => response?,
        };
        match field(&whole_body(response).await?, r#""success":"#)? {
            Some(false) => Err(EngineFault::refused(400, "vLLM flushes its cache only while it is idle")),
            _ => Ok(()),
        }
    }
}
