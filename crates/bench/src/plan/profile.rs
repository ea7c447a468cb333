//! A worker's costs, measured from outside by a few timed requests.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use indicatif::{ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::client::ServerClient;
use crate::{LoadRequest, RequestTiming, Workload};

/// The version of a saved profile.
const FORMAT: u32 = 1;
const STREAMS: u32 = 16;
const OUTPUT_TOKENS: u32 = 48;
pub(super) const PAGE_TOKENS: u32 = 16;

/// Seconds that a step gains for each token, and for each position that a token attends to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Rates {
    pub token: f64,
    pub attention: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CostProfile {
    pub format: u32,
    pub model: String,
    pub max_length: u32,
    pub kv_tokens: u32,
    /// Seconds that every step takes.
    pub step: f64,
    /// These include the handoff, since they are taken from TTFT.
    pub prefill: Rates,
    pub decode: Rates,
}

impl CostProfile {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&crate::files::read_text(path)?)
            .with_context(|| format!("{} is not a usable profile", path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let profile: Self = serde_json::from_str(text)?;
        ensure!(profile.format == FORMAT, "its format is {}, and this version reads {FORMAT}", profile.format);
        let Self { step, prefill, decode, kv_tokens, .. } = profile;
        let costs = [step, prefill.token, prefill.attention, decode.token, decode.attention];
        ensure!(costs.iter().all(|cost| (0.0..=60.0).contains(cost)), "each cost must be from 0 to 60 seconds");
        ensure!(step > 0.0 && prefill.token > 0.0, "step and prefill.token must be above 0");
        ensure!((PAGE_TOKENS..=1 << 26).contains(&kv_tokens), "kv_tokens must be from 16 to 67108864");
        Ok(profile)
    }

    /// How long a request takes on an idle worker, attention aside.
    pub(super) fn lone_seconds(&self, request: &LoadRequest) -> f64 {
        f64::from(request.prompt_tokens()) * self.prefill.token
            + f64::from(request.output_tokens) * (self.step + self.decode.token)
    }

    pub(super) fn check_fits(&self, load: &Workload) -> Result<()> {
        let lengths = load.representative_requests().map(|request| request.prompt_tokens() + request.output_tokens);
        let longest = lengths.max().context("the load is empty")?;
        let most = self.max_length.min(self.kv_tokens / PAGE_TOKENS * PAGE_TOKENS);
        ensure!(longest <= most, "the load has a request of {longest} tokens, and a worker takes {most}");
        Ok(())
    }

    pub async fn measure(url: &str, api_key: Option<String>, admin_key: Option<String>) -> Result<Self> {
        let server = ServerClient::connect(url, None, api_key, Duration::from_secs(600)).await?;
        let kv_tokens = pool_tokens(&server.cluster_view(admin_key).await.context("cannot read the cluster view")?)?;
        let max_length = server.max_length.context("the server does not say how long a sequence may be")?;
        let long = 1024.min(max_length.min(kv_tokens).saturating_sub(OUTPUT_TOKENS));
        let context = long.min(2 * (kv_tokens / STREAMS).saturating_sub(OUTPUT_TOKENS + 3 * PAGE_TOKENS)) / 2;
        ensure!(context >= 64, "the worker's context or pool is too small to measure");

        let bar =
            ProgressBar::new(5).with_style(ProgressStyle::with_template("{bar:40} {elapsed}  measuring a worker")?);
        bar.enable_steady_tick(Duration::from_millis(250));
        let mut gaps = Vec::new();
        for (streams, prompt_tokens) in [(1, 16), (STREAMS, 16), (STREAMS, context)] {
            gaps.push(gap(&server, streams, prompt_tokens).await?);
            bar.inc(1);
        }
        let (streams, short) = (f64::from(STREAMS), f64::from(16 + OUTPUT_TOKENS / 2));
        let attention = (gaps[2] - gaps[1]).max(0.0) / (streams * f64::from(context - 16));
        let each = ((gaps[1] - gaps[0]) / (streams - 1.0)).clamp(0.0, 0.9 * gaps[0]);
        let (step, decode) = (gaps[0] - each, Rates { token: (each - attention * short).max(0.0), attention });

        // For each token of a prompt of n, the time is `token + attention * n / 2`.
        let mut points = [(f64::from(long / 4), 0.0), (f64::from(long), 0.0)];
        for (length, each) in &mut points {
            let steps = (*length / 512.0).ceil() * step + gaps[0];
            *each = (first_token(&server, *length as u32).await? - steps).max(1e-6) / *length;
            bar.inc(1);
        }
        bar.finish_and_clear();
        let attention = (2.0 * (points[1].1 - points[0].1) / (points[1].0 - points[0].0)).max(0.0);
        let prefill = Rates { token: (points[1].1 - attention * points[1].0 / 2.0).max(1e-9), attention };
        Ok(Self { format: FORMAT, model: server.model, max_length, kv_tokens, step, prefill, decode })
    }
}

/// The size in tokens of the page pool of the cluster's one decoding worker.
fn pool_tokens(view: &Value) -> Result<u32> {
    let decoding: Vec<&Value> =
        view["workers"].as_array().into_iter().flatten().filter(|it| it["role"] != "prefill").collect();
    ensure!(decoding.len() == 1, "measuring takes a cluster with one worker that decodes, not {}", decoding.len());
    let pages = decoding[0]["pages"]["total"].as_u64().context("the cluster view has no page count")?;
    Ok((pages * u64::from(PAGE_TOKENS)).min(1 << 26) as u32)
}

async fn send(server: &ServerClient, prompts: &[Value], output_tokens: u32) -> Result<Vec<RequestTiming>> {
    let start = Instant::now();
    let one = async |prompt: &Value| {
        let mut timing = RequestTiming::default();
        server.complete(prompt.clone(), output_tokens, start, &mut timing).await.map(|()| timing)
    };
    try_join_all(prompts.iter().map(one)).await.context("a measuring request failed")
}

/// A random prompt of token ids, since the length of a text depends on the tokenizer. Every vocabulary has these ids,
/// and none marks an image.
fn fresh_prompt(tokens: u32) -> Value {
    (0..tokens).map(|_| rand::random_range(64..128)).collect::<Vec<u32>>().into()
}

fn median(mut values: Vec<f64>) -> Result<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().context("the server streamed too little to measure")
}

/// The median ITL of so many streams at once.
async fn gap(server: &ServerClient, streams: u32, prompt_tokens: u32) -> Result<f64> {
    let prompts: Vec<Value> = (0..streams).map(|_| fresh_prompt(prompt_tokens)).collect();
    // With their prompts cached, the streams then start together.
    send(server, &prompts, 2).await?;
    let timings = send(server, &prompts, OUTPUT_TOKENS).await?;
    Ok(median(timings.iter().flat_map(|timing| timing.chunks.windows(2)).map(|pair| pair[1] - pair[0]).collect())?
        .max(1e-6))
}

async fn first_token(server: &ServerClient, prompt_tokens: u32) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..3 {
        let timing = send(server, &[fresh_prompt(prompt_tokens)], 2).await?.remove(0);
        times.extend(timing.chunks.first().map(|first| first - timing.sent));
    }
    median(times)
}
