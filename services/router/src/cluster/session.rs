//! One long-lived stream with the worker at one address, opened again whenever it breaks.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, bail, ensure};
use baton_routing::placement::{Presence, WorkerId};
use baton_wire::internal::worker_client::WorkerClient;
use baton_wire::internal::{DescribeRequest, Orders, Report, WorkerInfo};
use baton_wire::{MAX_MESSAGE_BYTES, check_pairing, check_protocol, root_cause};
use futures::StreamExt;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};
use tower::ServiceExt;

use super::adapters::Exchange;
use super::edition::Edition;
use super::member::Member;
use super::pulse::Pulse;
use super::{Pool, Shared};

const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);
/// Silence is counted in ticks, not by the clock, so that a router that was itself stalled blames no worker.
const SILENT_TICKS: u32 = 12;
/// How long an idle worker is kept after its address has left discovery, unless etcd has ever listed its id.
const UNLISTED_GRACE: Duration = Duration::from_secs(10);
/// How long a new worker is held back to load the model's adapters. Any that take longer follow while it serves.
const ADAPTER_WAIT: Duration = Duration::from_secs(2);
const ORDERS_PER_MESSAGE: usize = 64;

pub(super) async fn attend(shared: Arc<Shared>, address: String, listed: watch::Receiver<bool>) {
    let mut pause = FIRST_RETRY;
    loop {
        match open(&shared, &address).await {
            Ok((session, exchange)) => {
                shared.unreachable.lock().remove(&address);
                if shared.is_ready() {
                    shared.became_ready.cancel();
                }
                let began = Instant::now();
                session.run(&shared, exchange, &listed).await;
                if began.elapsed() > SLOWEST_RETRY {
                    pause = FIRST_RETRY;
                }
            }
            Err(error) if *listed.borrow() => {
                let error = format!("{error:#}");
                if shared.unreachable.lock().insert(address.clone(), error.clone()).as_ref() != Some(&error) {
                    tracing::warn!(address, "cannot use this worker: {error}");
                }
            }
            Err(_) => {}
        }
        sleep(pause).await;
        pause = SLOWEST_RETRY.min(pause * 2);
        if !*listed.borrow() {
            shared.unreachable.lock().remove(&address);
            return;
        }
    }
}

/// A worker's place in its pool. Dropping it resumes the worker's jobs elsewhere.
struct Session {
    pool: Arc<Pool>,
    worker: WorkerId,
    card: Arc<WorkerInfo>,
    reports: Streaming<Report>,
    pulse: Pulse,
    cache_sequence: Option<u64>,
    adapter_epoch: watch::Sender<u64>,
}

impl Drop for Session {
    fn drop(&mut self) {
        self.pool.leave(self.worker);
    }
}

async fn open(shared: &Shared, address: &str) -> anyhow::Result<(Session, Exchange)> {
    let link = shared.security.connect(address)?;
    let mut client = WorkerClient::new(link.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let mut card = call(client.describe(DescribeRequest {})).await?.into_inner();
    check_protocol(card.protocol)?;
    ensure!(card.pairing.as_ref().is_some_and(|pairing| pairing.page_tokens > 0), "its card has no page size");
    if card.address.is_empty() {
        address.clone_into(&mut card.address);
    }
    let edition = shared.editions.of(&card, &mut client).await?;
    let pool = pool_for(shared, &card, &edition);
    let exchange = Exchange { pool: pool.clone(), worker: card.id.clone(), client: client.clone() };
    let _ = timeout(ADAPTER_WAIT, exchange.once()).await;

    // The queue holds two orders for each open leg at most, and admission bounds the legs.
    let (orders, queue) = mpsc::unbounded_channel();
    let batches = UnboundedReceiverStream::new(queue).ready_chunks(ORDERS_PER_MESSAGE).map(|orders| Orders { orders });
    let pulse = Pulse::default();
    let watched = link.map_response({
        let pulse = pulse.clone();
        move |response: hyper::Response<_>| response.map(|body| pulse.watch(body))
    });
    let mut reporter = WorkerClient::new(watched).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let mut reports = call(reporter.session(batches)).await?.into_inner();
    let mut first = call(reports.message()).await?.context("it closed the session")?;
    let load = first.load.take().context("its first report has no load")?;
    ensure!(call(client.describe(DescribeRequest {})).await?.get_ref().id == card.id, "it restarted");

    let card = Arc::new(card);
    let (role, model) = (load.role().name(), &pool.name);
    let worker = pool.join(Member { card: card.clone(), edition, client, orders, load })?;
    tracing::info!(worker = card.id, address, role, model, "worker joined");
    let mut session =
        Session { pool, worker, card, reports, pulse, cache_sequence: None, adapter_epoch: watch::Sender::default() };
    session.apply(first)?;
    Ok((session, exchange))
}

impl Session {
    async fn run(mut self, shared: &Shared, exchange: Exchange, listed: &watch::Receiver<bool>) {
        let Err(error) = tokio::select! {
            never = exchange.repeat(self.adapter_epoch.subscribe()) => Ok(never),
            ended = self.listen(shared, listed) => ended,
        };
        let (worker, address) = (&self.card.id, &self.card.address);
        if self.pool.is_stopping(self.worker) {
            tracing::info!(worker, address, "worker left");
        } else {
            tracing::warn!(worker, address, "worker lost: {error}");
        }
    }

    async fn listen(&mut self, shared: &Shared, listed: &watch::Receiver<bool>) -> anyhow::Result<Infallible> {
        let patience = shared.args.worker_timeout_ms;
        // A worker that registered and still reports has only lost etcd. Any other may have taken over the address of one.
        let mut has_registered = false;
        let mut ticks = interval(patience / SILENT_TICKS);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut silent_ticks, mut presence, mut last_listed) = (0, Presence::Present, Instant::now());
        loop {
            has_registered = has_registered || shared.registered.lock().contains(&self.card.id);
            tokio::select! {
                report = self.pulse.receive(self.reports.message()) => {
                    let report = report.map_err(|status| anyhow!(root_cause(&status)))?;
                    self.apply(report.context("it closed the session")?)?;
                    self.pulse.take();
                    silent_ticks = 0;
                }
                now = ticks.tick() => {
                    silent_ticks = if self.pulse.take() { 0 } else { silent_ticks + 1 };
                    ensure!(silent_ticks <= SILENT_TICKS, "it was silent for {patience:?}");
                    if has_registered || *listed.borrow() {
                        last_listed = now;
                    } else if now > last_listed + UNLISTED_GRACE && self.pool.is_idle(self.worker) {
                        bail!("discovery no longer lists it");
                    }
                }
            }
            let current = match *listed.borrow() {
                _ if silent_ticks > SILENT_TICKS / 2 => Presence::Quiet,
                true => Presence::Present,
                false => Presence::Unlisted,
            };
            if std::mem::replace(&mut presence, current) != current {
                self.pool.set_presence(self.worker, current);
            }
        }
    }

    fn apply(&mut self, report: Report) -> anyhow::Result<()> {
        if let Some(changes) = &report.cache {
            let follows = self
                .cache_sequence
                .replace(changes.sequence)
                .is_none_or(|last| last.wrapping_add(1) == changes.sequence);
            // A new session starts with a snapshot.
            ensure!(follows || changes.reset, "a report of its cache is missing");
        }
        if let Some(load) = &report.load {
            self.adapter_epoch.send_if_modified(|epoch| std::mem::replace(epoch, load.adapter_epoch) != *epoch);
        }
        self.pool.apply(self.worker, report);
        Ok(())
    }
}

/// The pool of the workers that `card` pairs with, founded if there is none.
fn pool_for(shared: &Shared, card: &WorkerInfo, edition: &Arc<Edition>) -> Arc<Pool> {
    let name = &edition.model.served_name;
    shared.remember(name, SystemTime::now());
    let mut pools = shared.pools.write();
    let namesakes = || pools.iter().filter(|pool| pool.name == *name);
    if let Some(pool) = namesakes().find(|pool| check_pairing(&pool.founder, card).is_ok()) {
        return pool.clone();
    }
    for pool in namesakes().filter(|pool| pool.offer().workers > 0) {
        if let Err(mismatch) = check_pairing(&pool.founder, card) {
            tracing::warn!(worker = card.id, "cannot pair with the other workers of {name}: {mismatch}");
        }
    }
    let pool = Arc::new(Pool::new(shared, card.clone(), edition));
    // Every session and every request holds its own pool, and the catalog keeps the names of those that go.
    pools.retain(|pool| Arc::strong_count(pool) > 1);
    pools.push(pool.clone());
    pool
}

pub(super) async fn call<T>(reply: impl Future<Output = Result<T, Status>>) -> anyhow::Result<T> {
    timeout(CALL_TIMEOUT, reply).await.context("it does not answer")?.map_err(|status| anyhow!(root_cause(&status)))
}
