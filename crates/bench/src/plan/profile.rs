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

/// The version of a saved profile. The second adds `groups`, and only a profile that has them takes it.
const FORMAT: u32 = 1;
const FORMAT_WITH_GROUPS: u32 = 2;
const MOST_RANKS: u32 = 256;
const STREAMS: u32 = 16;
const OUTPUT_TOKENS: u32 = 48;
pub(super) const PAGE_TOKENS: u32 = 16;

/// Seconds that a step gains for each token, and for each position that a token attends to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Rates {
    pub token: f64,
    pub attention: f64,
}

/// One role's workers as they were measured.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MeasuredGroup {
    /// Its name shows the group's shape, such as `cpu/avx2/tp4/ep/spare2`.
    pub device: String,
    /// This many ranks have their own sequences and pool. The costs are each one's while all are equally busy.
    pub ranks: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MeasuredGroups {
    pub prefill: MeasuredGroup,
    /// Workers that do both have this shape too.
    pub decode: MeasuredGroup,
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
    /// This is absent unless some worker's ranks hold whole experts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub groups: Option<MeasuredGroups>,
}

impl CostProfile {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&crate::files::read_text(path)?)
            .with_context(|| format!("{} is not a usable profile", path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let profile: Self = serde_json::from_str(text)?;
        let format = profile.format;
        ensure!(
            (FORMAT..=FORMAT_WITH_GROUPS).contains(&format),
            "its format is {format}, and this version reads up to {FORMAT_WITH_GROUPS}"
        );
        ensure!(
            profile.ranks().iter().all(|ranks| (1..=MOST_RANKS).contains(ranks)),
            "ranks must be from 1 to {MOST_RANKS}"
        );
        let Self { step, prefill, decode, kv_tokens, .. } = profile;
        let costs = [step, prefill.token, prefill.attention, decode.token, decode.attention];
        ensure!(costs.iter().all(|cost| (0.0..=60.0).contains(cost)), "each cost must be from 0 to 60 seconds");
        ensure!(step > 0.0 && prefill.token > 0.0, "step and prefill.token must be above 0");
        ensure!((PAGE_TOKENS..=1 << 26).contains(&kv_tokens), "kv_tokens must be from 16 to 67108864");
        Ok(profile)
    }

    /// How many ranks of a prefill and of a decode worker have their own sequences.
    pub(super) fn ranks(&self) -> [u32; 2] {
        ranks(self.groups.as_ref())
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
        let (kv_tokens, groups) =
            read_view(&server.cluster_view(admin_key).await.context("cannot read the cluster view")?)?;
        // A rank also runs experts for the others, so its costs show only when they all have as much to do.
        let [prefill_ranks, decode_ranks] = ranks(groups.as_ref());
        let max_length = server.max_length.context("the server does not say how long a sequence may be")?;
        let long = 1024.min(max_length.min(kv_tokens).saturating_sub(OUTPUT_TOKENS));
        let context = long.min(2 * (kv_tokens / STREAMS).saturating_sub(OUTPUT_TOKENS + 3 * PAGE_TOKENS)) / 2;
        ensure!(context >= 64, "the worker's context or pool is too small to measure");

        let bar =
            ProgressBar::new(5).with_style(ProgressStyle::with_template("{bar:40} {elapsed}  measuring a worker")?);
        bar.enable_steady_tick(Duration::from_millis(250));
        let mut gaps = Vec::new();
        for (streams, prompt_tokens) in [(1, 16), (STREAMS, 16), (STREAMS, context)] {
            gaps.push(gap(&server, streams * decode_ranks, prompt_tokens).await?);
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
            *each = (first_token(&server, prefill_ranks, *length as u32).await? - steps).max(1e-6) / *length;
            bar.inc(1);
        }
        bar.finish_and_clear();
        let attention = (2.0 * (points[1].1 - points[0].1) / (points[1].0 - points[0].0)).max(0.0);
        let prefill = Rates { token: (points[1].1 - attention * points[1].0 / 2.0).max(1e-9), attention };
        let format = if groups.is_some() { FORMAT_WITH_GROUPS } else { FORMAT };
        Ok(Self { format, model: server.model, max_length, kv_tokens, step, prefill, decode, groups })
    }
}

fn ranks(groups: Option<&MeasuredGroups>) -> [u32; 2] {
    groups.map_or([1, 1], |groups| [groups.prefill.ranks, groups.decode.ranks])
}

/// Finds the cluster's one decoding worker or group, and gives the tokens of its smallest pool and the roles' shapes.
fn read_view(view: &Value) -> Result<(u32, Option<MeasuredGroups>)> {
    let workers = view["workers"].as_array().into_iter().flatten();
    let decoding: Vec<&Value> = workers.clone().filter(|it| it["role"] == "decode" || it["role"] == "both").collect();
    let count = decoding.iter().filter(|it| it["group"]["rank"].as_u64().is_none_or(|rank| rank == 0)).count();
    ensure!(count == 1, "measuring takes a cluster with one worker or group that decodes, not {count}");
    let pages = decoding.iter().map(|it| it["pages"]["total"].as_u64()).min().flatten();
    let pages = pages.context("the cluster view has no page count")?;

    let prefilling = workers.clone().find(|it| it["role"] == "prefill").unwrap_or(decoding[0]);
    let [prefill, decode] = [prefilling, decoding[0]].map(|worker| MeasuredGroup {
        device: worker["device"].as_str().unwrap_or_default().into(),
        ranks: worker["group"]["ranks"].as_u64().map_or(1, |ranks| ranks.min(MOST_RANKS.into()) as u32),
    });
    let has_whole_experts = |group: &MeasuredGroup| group.ranks > 1 || group.device.split('/').any(|part| part == "ep");
    let groups =
        (has_whole_experts(&prefill) || has_whole_experts(&decode)).then_some(MeasuredGroups { prefill, decode });
    Ok(((pages * u64::from(PAGE_TOKENS)).min(1 << 26) as u32, groups))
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

/// The median TTFT of so many prompts at once.
async fn first_token(server: &ServerClient, prompts: u32, prompt_tokens: u32) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..3 {
        let timings = send(server, &Vec::from_iter((0..prompts).map(|_| fresh_prompt(prompt_tokens))), 2).await?;
        times.extend(timings.iter().filter_map(|timing| Some(timing.chunks.first()? - timing.sent)));
    }
    median(times)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_ranks_of_one_group_count_as_one_decoding_worker() {
        let rank = |rank: u32, pages: u32| json!({"role": "decode", "device": "cpu/dp2", "pages": {"total": pages}, "group": {"rank": rank, "ranks": 2}});
        let single = |role: &str, device: &str| json!({"role": role, "device": device, "pages": {"total": 7}});
        let read = |workers: Value| read_view(&json!({"workers": workers}));
        let group = |device: &str, ranks| MeasuredGroup { device: device.into(), ranks };

        let groups = MeasuredGroups { prefill: group("cpu/tp4/ep", 1), decode: group("cpu/dp2", 2) };
        let split = json!([rank(1, 9), single("prefill", "cpu/tp4/ep"), single("encoder", "cpu"), rank(0, 10)]);
        assert_eq!(read(split).unwrap(), (9 * PAGE_TOKENS, Some(groups)));
        assert_eq!(read(json!([single("both", "cpu/tp2")])).unwrap(), (7 * PAGE_TOKENS, None));
        assert!(read(json!([single("both", "cpu/tp2/ep")])).unwrap().1.is_some());
        assert!(read(json!([rank(0, 9), rank(1, 9), single("both", "cpu")])).is_err());
    }
}
