//! What both kinds do alike: compute prompts, generate tokens and count.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use baton_kv_events::{BlockEvent, EventBatch, EventPublisher, ExtraKey, PublisherSettings, ZmqEndpoint};
use baton_text::{TextFiles, Tokenizer};
use futures::StreamExt;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;
use tokio::sync::{mpsc, watch};
use tokio::task::yield_now;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_stream::wrappers::ReceiverStream;

use crate::cache::BlockCache;
use crate::{Kind, StandInArgs};

/// Answers are made of these ids, which are `a` to `z` in a tokenizer of bytes.
const FIRST_TOKEN: u32 = 97;
const TOKENS: u32 = 26;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Totals {
    pub requests: u64,
    pub running: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub computed_tokens: u64,
    pub imported_tokens: u64,
    pub generated_tokens: u64,
    /// Requests that SGLang's abort call ended.
    pub aborted: u64,
    /// Tickets that were presented again, and were answered from the wrong KV.
    pub spent_tickets: u64,
    /// The latest request, without its tokens.
    pub last_request: Value,
}

#[derive(Clone, Debug, Default)]
pub struct Faults {
    /// A stream waits once its prompt and answer have this many tokens.
    pub hold_at: Option<usize>,
    /// It answers nothing, but keeps its connections open.
    pub is_frozen: bool,
    /// So many of the next exports, or imports, fail.
    pub failing_exports: u32,
    pub failing_imports: u32,
    /// So many of the next calls that read something get a 500.
    pub failing_reads: u32,
    /// No export gets as far as its KV.
    pub holds_exports: bool,
    /// So many of the next exports are not held.
    pub unheld_exports: u32,
    /// The requests of other clients that it reports as running.
    pub other_requests: u64,
}

pub struct Server {
    pub args: StandInArgs,
    pub totals: Mutex<Totals>,
    pub faults: watch::Sender<Faults>,
    pub publisher: Option<EventPublisher>,
    pub tokenizer: Option<Tokenizer>,
    pub client: reqwest::Client,
    /// The KV that waits for a decode server, by block or by room.
    pub exports: watch::Sender<HashMap<u64, u64>>,
    /// SGLang's open requests.
    pub aborts: Mutex<HashMap<String, watch::Sender<bool>>>,
    /// It is held while a prompt is computed.
    cache: tokio::sync::Mutex<BlockCache>,
    started: Instant,
}

pub fn kv_of(tokens: &[u32]) -> u64 {
    tokens.iter().fold(0, |kv, &token| extend(kv, token))
}

fn extend(kv: u64, token: u32) -> u64 {
    (kv ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

/// Gives the greedy answer to a prompt.
pub fn answer(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut stream = Generation { kv: kv_of(prompt), max_tokens: count, ..Generation::default() };
    (0..count).map(|_| stream.sample().0).collect()
}

/// The logprob that the stand-ins give to a token of a prompt or an answer.
pub fn logprob(token: u32) -> f64 {
    -f64::from(token) / 128.0
}

#[derive(Default)]
pub struct Generation {
    pub kv: u64,
    pub prompt_tokens: usize,
    pub seed: u64,
    pub min_tokens: usize,
    pub max_tokens: usize,
    pub stop_ids: Vec<u32>,
    /// The stop ids are still banned below `min_tokens`, but end nothing.
    pub ignores_stops: bool,
    pub count: usize,
}

impl Generation {
    /// Gives the next token, and the finish reason if it is the last.
    pub fn sample(&mut self) -> (u32, Option<&'static str>) {
        let first = (extend(self.kv, 0) ^ self.seed) % u64::from(TOKENS);
        let mut candidates = (0..TOKENS).map(|step| FIRST_TOKEN + (first as u32 + step) % TOKENS);
        let token = candidates.find(|id| self.count >= self.min_tokens || !self.stop_ids.contains(id)).unwrap_or(0);
        self.kv = extend(self.kv, token);
        self.count += 1;
        let stop = (!self.ignores_stops && self.stop_ids.contains(&token)).then_some("stop");
        (token, stop.or((self.count >= self.max_tokens).then_some("length")))
    }
}

/// Counts a request as running while it lives.
pub struct Running(Arc<Server>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.totals.lock().running -= 1;
    }
}

impl Server {
    pub async fn new(args: StandInArgs) -> io::Result<Self> {
        let endpoint = ZmqEndpoint { host: "127.0.0.1".into(), port: 0 };
        let (replay_endpoint, topic) = (Some(endpoint.clone()), String::new());
        let settings = PublisherSettings { endpoint, binds: true, replay_endpoint, topic, buffer_steps: 10_000 };
        let publisher = if args.no_events { None } else { Some(EventPublisher::start(settings).await?) };
        let tokenizer = args.tokenizer.as_ref().map(|folder| TextFiles::read(folder)?.tokenizer());
        Ok(Self {
            tokenizer: tokenizer.transpose().map_err(io::Error::other)?,
            client: reqwest::Client::builder().no_proxy().tls_certs_only([]).build().map_err(io::Error::other)?,
            args,
            publisher,
            totals: Mutex::default(),
            faults: watch::Sender::default(),
            exports: watch::Sender::default(),
            aborts: Mutex::default(),
            cache: tokio::sync::Mutex::default(),
            started: Instant::now(),
        })
    }

    pub fn begin(self: &Arc<Self>, request: &Value) -> Running {
        let mut totals = self.totals.lock();
        totals.requests += 1;
        totals.running += 1;
        totals.last_request = request.clone();
        Running(self.clone())
    }

    pub fn running(&self) -> u64 {
        self.totals.lock().running + self.faults.borrow().other_requests
    }

    pub async fn until(&self, condition: impl Fn(&Faults) -> bool + Send + Sync) {
        if !condition(&self.faults.borrow()) {
            let _ = self.faults.subscribe().wait_for(&condition).await;
        }
    }

    /// Says whether a failure is due, and counts it.
    pub fn fails(&self, count: impl FnOnce(&mut Faults) -> &mut u32) -> bool {
        self.faults.send_if_modified(|faults| {
            let count = count(faults);
            let left = count.saturating_sub(1);
            std::mem::replace(count, left) > 0
        })
    }

    /// Waits while exports are held, and says whether this one fails.
    pub async fn export_fails(&self) -> bool {
        let is_unheld = self.fails(|faults| &mut faults.unheld_exports);
        self.until(|faults| is_unheld || !faults.holds_exports).await;
        self.fails(|faults| &mut faults.failing_exports)
    }

    /// Computes a prompt, and gives how many of its tokens were cached.
    pub async fn prefill(&self, prompt: &[u32], salt: Option<&str>) -> usize {
        let (mut cache, size) = (self.cache.lock().await, self.args.page_tokens);
        let (cached, events) = cache.store(prompt, salt, size, self.args.kv_tokens / size);
        // Publishing comes before the wait, in which the request may be dropped.
        self.publish(events);
        let computed = prompt.len() - cached;
        if self.args.prefill_token_us > 0.0 {
            sleep(Duration::from_secs_f64(computed as f64 * self.args.prefill_token_us / 1e6)).await;
        }
        let mut totals = self.totals.lock();
        totals.prompt_tokens += prompt.len() as u64;
        totals.cached_tokens += cached as u64;
        totals.computed_tokens += computed as u64;
        cached
    }

    pub async fn flush(&self) {
        let mut cache = self.cache.lock().await;
        *cache = BlockCache::default();
        self.publish(vec![BlockEvent::AllBlocksCleared]);
    }

    /// Gives the KV that another stand-in has at `path`, unless the transfer fails.
    pub async fn import(&self, host: &Value, port: &Value, path: &str, tokens: usize) -> Option<u64> {
        if self.fails(|faults| &mut faults.failing_imports) || *host != "127.0.0.1" {
            return None;
        }
        let url = format!("http://127.0.0.1:{}/stand_in/{path}", port.as_u64()?);
        let kv = self.client.get(url).send().await.ok()?.json().await.ok()?;
        self.totals.lock().imported_tokens += tokens as u64;
        Some(kv)
    }

    /// Waits for the next step, and samples in it.
    pub async fn step(&self, generation: &mut Generation) -> (u32, Option<&'static str>) {
        let length = generation.prompt_tokens + generation.count;
        self.until(|faults| !faults.is_frozen && faults.hold_at.is_none_or(|limit| length < limit)).await;
        if self.args.step_ms > 0.0 {
            let step = Duration::from_secs_f64(self.args.step_ms / 1e3);
            sleep_until(self.started + step.mul_f64(self.started.elapsed().div_duration_f64(step).floor() + 1.0)).await;
        } else {
            yield_now().await;
        }
        self.totals.lock().generated_tokens += 1;
        generation.sample()
    }

    pub fn encode(&self, text: &str) -> Option<Vec<u32>> {
        self.tokenizer.as_ref()?.encode(text, true, usize::MAX).ok()
    }

    /// Gives a token's text as the inside of a JSON string.
    pub fn text(&self, token: u32) -> String {
        let text = self
            .tokenizer
            .as_ref()
            .map_or_else(|| char::from(token as u8).into(), |it| it.token_text(token).into_owned());
        let quoted = Value::String(text).to_string();
        quoted[1..quoted.len() - 1].to_owned()
    }

    fn publish(&self, mut events: Vec<BlockEvent>) {
        for event in &mut events {
            let (Kind::Vllm, BlockEvent::BlockStored(stored)) = (self.args.kind, event) else { continue };
            // vLLM gives the salt only with a prompt's first block.
            let mut keys = vec![None; stored.block_hashes.len()];
            let salt = stored.cache_salt.take().filter(|_| stored.parent_block_hash.is_none());
            keys[0] = salt.map(|salt| vec![ExtraKey::Text(salt)]);
            stored.extra_keys = Some(keys);
        }
        if let Some(publisher) = self.publisher.as_ref().filter(|_| !events.is_empty()) {
            publisher.publish(&EventBatch { time: 0.0, events, dp_rank: Some(0) });
        }
    }
}

/// Runs `produce` as a task, and gives its frames as server-sent events with a status of 200, whatever they say.
pub fn event_stream<F>(produce: impl FnOnce(mpsc::Sender<String>) -> F) -> Response
where
    F: Future<Output = ()> + Send + 'static,
{
    let (frames, queue) = mpsc::channel(16);
    tokio::spawn(produce(frames));
    let events = ReceiverStream::new(queue).chain(futures::stream::iter(["[DONE]".to_owned()]));
    let body = Body::from_stream(events.map(|frame| Ok::<_, Infallible>(format!("data: {frame}\n\n"))));
    ([(CONTENT_TYPE, "text/event-stream")], body).into_response()
}

pub fn number(value: &Value, default: usize) -> usize {
    value.as_u64().map_or(default, |number| number as usize)
}

pub fn ids(value: &Value) -> Vec<u32> {
    value.as_array().into_iter().flatten().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}
