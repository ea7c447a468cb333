//! Streams completions from an OpenAI-compatible server, noting when each chunk comes.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::{Client, ClientBuilder, RequestBuilder, Response, Url};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{ReportedUsage, RequestTiming};

const LISTING_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_LINE_BYTES: usize = 1 << 20;
const MAX_ERROR_CHARS: usize = 200;

#[derive(Clone)]
pub(crate) struct ServerClient {
    client: Client,
    /// This ends in `/v1/`.
    base: Url,
    api_key: Option<String>,
    timeout: Duration,
    pub model: String,
    pub max_length: Option<u32>,
}

#[derive(Deserialize)]
struct StreamedChunk {
    choices: Option<Vec<StreamedChoice>>,
    usage: Option<Value>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct StreamedChoice {
    text: Option<String>,
    finish_reason: Option<String>,
}

/// A client that uses no proxy for a local server. A proxy would take an address of this machine for one of its own,
/// and would see the key.
pub fn client_for(url: &Url) -> ClientBuilder {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let is_local =
        host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified());
    if is_local { Client::builder().no_proxy() } else { Client::builder() }
}

impl ServerClient {
    pub async fn connect(url: &str, model: Option<String>, api_key: Option<String>, timeout: Duration) -> Result<Self> {
        let with_scheme = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
        let mut base = Url::parse(&with_scheme).with_context(|| format!("{url} is not a URL"))?;
        let path = base.path().trim_end_matches('/').trim_end_matches("/completions").trim_end_matches("/v1");
        base.set_path(&format!("{path}/v1/"));
        // Each request gets a fresh connection, since reusing one that the server has just closed would count as its
        // failure.
        let client = client_for(&base).connect_timeout(LISTING_TIMEOUT).pool_max_idle_per_host(0).build()?;
        let mut server = Self { client, base, api_key, timeout, model: String::new(), max_length: None };

        let listed = match server.models().await {
            Err(error) if model.is_none() => bail!("cannot list the models of {}: {error}", server.name()),
            listed => listed.unwrap_or_default(),
        };
        let first = || Some(listed.first()?["id"].as_str()?.to_owned());
        server.model = model.or_else(first).context("the server lists no model; name one with --model")?;
        let entry = listed.iter().find(|entry| entry["id"] == server.model.as_str());
        let length = |key| entry?.pointer(key)?.as_u64()?.try_into().ok();
        server.max_length = ["/max_model_len", "/meta/n_ctx", "/meta/n_ctx_train"].into_iter().find_map(length);
        Ok(server)
    }

    /// The server's address, without any password that the URL holds.
    pub fn name(&self) -> String {
        self.base.origin().ascii_serialization()
    }

    async fn models(&self) -> Result<Vec<Value>> {
        Ok(self.get("models").await?["data"].as_array().cloned().unwrap_or_default())
    }

    /// Fetches Baton's `/v1/cluster`.
    pub async fn cluster_view(&self, admin_key: Option<String>) -> Result<Value> {
        Self { api_key: admin_key, ..self.clone() }.get("cluster").await
    }

    async fn get(&self, route: &str) -> Result<Value> {
        let response = self.send(self.client.get(self.base.join(route)?).timeout(LISTING_TIMEOUT)).await?;
        response.json().await.map_err(cause)
    }

    async fn send(&self, mut request: RequestBuilder) -> Result<Response> {
        if let Some(key) = &self.api_key {
            request = request.bearer_auth(key.trim());
        }
        let mut response = request.send().await.map_err(cause)?;
        if response.status().is_success() {
            return Ok(response);
        }
        let body = response.chunk().await.ok().flatten().unwrap_or_default();
        let body = serde_json::from_slice(&body).unwrap_or_else(|_| json!(String::from_utf8_lossy(&body)));
        bail!("{}: {}", response.status(), message(&body))
    }

    /// Fills `timing` as the answer streams, so that what came is kept if this future is dropped. The prompt
    /// is text or token ids.
    pub async fn complete(
        &self,
        prompt: Value,
        max_tokens: u32,
        start: Instant,
        timing: &mut RequestTiming,
    ) -> Result<()> {
        let body = json!({
            "model": self.model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": true,
            "stream": true, "stream_options": {"include_usage": true},
        });
        let request = self.client.post(self.base.join("completions")?).timeout(self.timeout).json(&body);
        timing.sent = start.elapsed().as_secs_f64();
        let mut response = self.send(request).await?;
        let mut unread = Vec::new();
        while let Some(bytes) = response.chunk().await.map_err(cause)? {
            let now = start.elapsed().as_secs_f64();
            unread.extend_from_slice(&bytes);
            let whole = unread.iter().rposition(|byte| b"\r\n".contains(byte)).map_or(0, |at| at + 1);
            for line in unread[..whole].split(|byte| b"\r\n".contains(byte)) {
                match line.strip_prefix(b"data:").map(<[u8]>::trim_ascii) {
                    Some(b"[DONE]") if timing.chunks.is_empty() => bail!("the stream held no token"),
                    Some(b"[DONE]") => return Ok(()),
                    Some(data) => record(data, now, timing)?,
                    None => {}
                }
            }
            unread.drain(..whole);
            ensure!(unread.len() <= MAX_LINE_BYTES, "the server sent a line of more than {MAX_LINE_BYTES} bytes");
        }
        bail!("the stream ended without [DONE]")
    }
}

fn record(data: &[u8], now: f64, timing: &mut RequestTiming) -> Result<()> {
    let chunk: StreamedChunk =
        serde_json::from_slice(data).context("the server sent an event that is not a completion")?;
    if let Some(error) = chunk.error {
        bail!(message(&error));
    }
    // A closing chunk with no text is not a token, unless it is all there is.
    let is_token = |choice: &StreamedChoice| {
        choice.finish_reason.is_none()
            || choice.text.as_ref().is_some_and(|text| !text.is_empty())
            || timing.chunks.is_empty()
    };
    if chunk.choices.iter().flatten().any(is_token) {
        timing.chunks.push(now);
    }
    if let Some(usage) = chunk.usage {
        let count = |key| usage.pointer(key).and_then(Value::as_u64).unwrap_or(0);
        timing.usage = Some(ReportedUsage {
            prompt_tokens: count("/prompt_tokens"),
            cached_tokens: count("/prompt_tokens_details/cached_tokens"),
            output_tokens: count("/completion_tokens"),
        });
    }
    Ok(())
}

/// The readable part of an error body, safe to print.
fn message(body: &Value) -> String {
    let message = body.pointer("/error/message").or(body.get("message")).unwrap_or(body);
    let text = message.as_str().map_or_else(|| message.to_string(), str::to_owned);
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_ERROR_CHARS).collect()
}

/// Only the innermost error says what happened.
fn cause(error: reqwest::Error) -> anyhow::Error {
    anyhow!("{}", anyhow::Error::from(error.without_url()).root_cause())
}
