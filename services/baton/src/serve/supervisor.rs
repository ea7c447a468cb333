//! Keeps one worker of `serve` running.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use baton_router::StaticWorkers;
use baton_worker::HeldWeights;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::child::{WorkerLaunch, WorkerProcess};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// Also how long a worker must live for its earlier deaths to be forgotten.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// With no stream left, a worker only has its queued cache writes to finish.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Supervisor<'a> {
    launch: &'a WorkerLaunch,
    role: &'a str,
    workers: &'a StaticWorkers,
    weights: &'a Arc<HeldWeights>,
    child: WorkerProcess,
    addresses: Vec<SocketAddr>,
}

impl<'a> Supervisor<'a> {
    /// Starts the worker and hands it to the router.
    pub async fn start(
        launch: &'a WorkerLaunch,
        role: &'a str,
        workers: &'a StaticWorkers,
        weights: &'a Arc<HeldWeights>,
    ) -> Result<Self> {
        let mut child = WorkerProcess::start(launch, role)?;
        let addresses = child.ready().await?;
        let held = weights.clone();
        tokio::task::spawn_blocking(move || held.renew()).await?;
        addresses.iter().for_each(|&address| workers.add(address));
        Ok(Self { launch, role, workers, weights, child, addresses })
    }

    /// Restarts the worker whenever it ends before `draining`, and stops it on `stop`.
    pub async fn run(mut self, draining: &CancellationToken, stop: &CancellationToken) {
        let mut backoff = Backoff::default();
        loop {
            let started = Instant::now();
            let Some(end) = stop.run_until_cancelled(self.child.ended()).await else { break };
            self.addresses.iter().for_each(|&address| self.workers.remove(address));
            self.child.kill().await;
            let cause = end.map_or_else(|error| format!("{error:#}"), |status| status.to_string());
            tracing::warn!(role = self.role, cause, "a worker ended");
            backoff.lived(started.elapsed());
            match draining.run_until_cancelled(self.successor(&mut backoff)).await {
                Some(successor) => self = successor,
                None => return,
            }
        }
        self.child.terminate();
        if timeout(STOP_TIMEOUT, self.child.ended()).await.is_err() {
            tracing::warn!(role = self.role, "killing a worker that did not stop");
        }
    }

    async fn successor(&self, backoff: &mut Backoff) -> Self {
        loop {
            sleep(backoff.next_pause()).await;
            match Self::start(self.launch, self.role, self.workers, self.weights).await {
                Ok(successor) => return successor,
                Err(error) => tracing::error!(role = self.role, "cannot restart a worker: {error:#}"),
            }
        }
    }
}

#[derive(Default)]
struct Backoff {
    last_pause: Duration,
}

impl Backoff {
    fn lived(&mut self, lifetime: Duration) {
        if lifetime >= LONGEST_PAUSE {
            *self = Self::default();
        }
    }

    fn next_pause(&mut self) -> Duration {
        self.last_pause = (self.last_pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.last_pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit_until_a_worker_lasts() {
        let mut backoff = Backoff::default();
        let pauses: Vec<u128> = (0..11).map(|_| backoff.next_pause().as_millis()).collect();
        assert_eq!(pauses, [100, 200, 400, 800, 1600, 3200, 6400, 12_800, 25_600, 30_000, 30_000]);
        backoff.lived(Duration::from_secs(1));
        assert_eq!(backoff.next_pause(), LONGEST_PAUSE);
        backoff.lived(Duration::from_secs(30));
        assert_eq!(backoff.next_pause(), FIRST_PAUSE);
    }
}
