//! Sends a load on time, and collects the timing of each request.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::future::join_all;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::time::{sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::client::ServerClient;
use crate::words::prompt_text;
use crate::{Clients, LoadRequest, PromptBlock, RequestTiming, Workload};

/// Keeps a client from spinning on a server that refuses at once.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);
const PROGRESS_PERIOD: Duration = Duration::from_millis(250);

struct LoadRun<'a> {
    server: &'a ServerClient,
    load: &'a Workload,
    salt: u64,
    start: Instant,
    /// Cuts every open request short.
    stop: CancellationToken,
    next_request: AtomicU32,
    ended: AtomicU32,
    failed: AtomicU32,
}

/// Returns the timings, and the seconds from the start that are to be measured.
pub(crate) async fn drive(
    server: &ServerClient,
    load: &Workload,
    salt: u64,
) -> Result<(Vec<RequestTiming>, Range<f64>)> {
    warm_up(server, load).await.with_context(|| format!("a first request to {} failed", server.name()))?;
    let [next_request, ended, failed] = Default::default();
    let run = LoadRun {
        server,
        load,
        salt,
        start: Instant::now(),
        stop: CancellationToken::new(),
        next_request,
        ended,
        failed,
    };
    let clients = load.clients.iter().flat_map(|clients| (0..clients.count).map(|_| run.client(clients)));
    let work = futures::future::join(run.arrivals(), join_all(clients));
    let bar = run.progress_bar()?;
    let (mut timings, by_client) = tokio::select! {
        timings = work => timings,
        never = run.watch(&bar) => never,
    };
    bar.finish_and_clear();
    timings.extend(by_client.into_iter().flatten());
    let elapsed = run.start.elapsed();
    let window = load.window.clone().unwrap_or(Duration::ZERO..elapsed);
    Ok((timings, window.start.min(elapsed).as_secs_f64()..window.end.min(elapsed).as_secs_f64()))
}

/// Sends one unmeasured request of the load's size, which shares no prefix with it.
async fn warm_up(server: &ServerClient, load: &Workload) -> Result<()> {
    let first = load.representative_requests().next().context("the load holds no request")?;
    let prompt = prompt_text(&[PromptBlock { id: 0, tokens: first.prompt_tokens().min(1024) }], rand::random());
    server.complete(prompt.into(), first.output_tokens.min(4), Instant::now(), &mut RequestTiming::default()).await
}

impl LoadRun<'_> {
    /// Each stream is read by a task of its own, so that its times do not include the reading of the others.
    async fn send(&self, request: &LoadRequest, background: bool) -> RequestTiming {
        let (server, stop, request) = (self.server.clone(), self.stop.clone(), request.clone());
        let (salt, start) = (self.salt, self.start);
        let reading = tokio::spawn(async move {
            let mut timing = RequestTiming { background, ..RequestTiming::default() };
            let prompt = prompt_text(&request.prompt, salt);
            let completing = server.complete(prompt.into(), request.output_tokens, start, &mut timing);
            timing.outcome = stop.run_until_cancelled(completing).await.map(|end| end.map_err(|e| e.to_string()));
            timing
        });
        let timing = reading.await.expect("reading a stream does not panic");
        self.ended.fetch_add(1, Ordering::Relaxed);
        self.failed.fetch_add(matches!(timing.outcome, Some(Err(_))).into(), Ordering::Relaxed);
        timing
    }

    /// Waits until `time`. Returns false if the run was stopped first.
    async fn reach(&self, time: Duration) -> bool {
        self.stop.run_until_cancelled(sleep_until((self.start + time).into())).await.is_some()
    }

    async fn arrivals(&self) -> Vec<RequestTiming> {
        // The future is boxed, so that a request takes memory only once its time has come.
        let sending = self.load.arrivals.iter().map(async |arrival| {
            if self.reach(arrival.at).await { Some(Box::pin(self.send(&arrival.request, false)).await) } else { None }
        });
        let timings = join_all(sending).await.into_iter().flatten().collect();
        if let Some(window) = &self.load.window {
            self.reach(window.end).await;
            self.stop.cancel();
        }
        timings
    }

    async fn client(&self, clients: &Clients) -> Vec<RequestTiming> {
        let mut timings = Vec::new();
        while !self.stop.is_cancelled() && clients.until.is_none_or(|until| self.start.elapsed() < until) {
            let index = self.next_request.fetch_add(1, Ordering::Relaxed);
            if clients.requests.is_some_and(|requests| index >= requests) {
                break;
            }
            let timing = self.send(&clients.request(index), self.load.window.is_some()).await;
            if matches!(timing.outcome, Some(Err(_))) {
                sleep(PAUSE_AFTER_FAILURE).await;
            }
            timings.push(timing);
        }
        timings
    }

    fn progress_bar(&self) -> Result<ProgressBar> {
        Ok(ProgressBar::new(100).with_style(ProgressStyle::with_template("{bar:40} {percent}% {elapsed}  {msg}")?))
    }

    /// Moves the bar, and stops the run on an interrupt.
    async fn watch<T>(&self, bar: &ProgressBar) -> T {
        let clients = self.load.clients.as_ref();
        let requests = clients.map_or(Some(self.load.arrivals.len() as u32), |clients| clients.requests);
        let end = self.load.window.as_ref().map(|window| window.end).or(clients.and_then(|clients| clients.until));
        loop {
            let (ended, failed) = (self.ended.load(Ordering::Relaxed), self.failed.load(Ordering::Relaxed));
            let by_count = requests.map_or(0.0, |requests| f64::from(ended) / f64::from(requests));
            let by_time = end.map_or(0.0, |end| self.start.elapsed().div_duration_f64(end));
            bar.set_position((100.0 * by_count.max(by_time).min(1.0)) as u64);
            bar.set_message(format!("{ended} requests ended, {failed} failed"));
            if let Ok(Ok(())) = tokio::time::timeout(PROGRESS_PERIOD, tokio::signal::ctrl_c()).await {
                self.stop.cancel();
            }
        }
    }
}
