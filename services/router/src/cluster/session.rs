//! One long-lived stream with the worker at one address, opened again whenever it breaks.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use baton_sched::placement::{Presence, WorkerId};
use baton_text::TextFiles;
use baton_wire::internal::worker_client::WorkerClient;
use baton_wire::internal::{Card, DescribeRequest, Orders, Report, TextFilesRequest};
use baton_wire::{Link, check_pairing, check_protocol, root_cause};
use futures::StreamExt;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};

use super::adapters::Exchange;
use super::member::Member;
use super::{ModelText, Pool, Shared};

const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);
/// Silence is counted in ticks, not by the clock, so that a router that was itself stalled blames no worker.
const SILENT_TICKS: u32 = 12;
/// How long an idle worker is kept after leaving discovery. A wiped etcd lists nobody for a moment.
const UNLISTED_GRACE: Duration = Duration::from_secs(10);
/// How long a new worker is held back to load the model's adapters. Any that take longer follow while it serves.
const ADAPTER_WAIT: Duration = Duration::from_secs(2);
const ORDERS_PER_MESSAGE: usize = 64;
const MAX_TEXT_BYTES: usize = 256 << 20;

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
    card: Arc<Card>,
    reports: Streaming<Report>,
    cache_sequence: Option<u64>,
    adapter_epoch: watch::Sender<u64>,
}

impl Drop for Session {
    fn drop(&mut self) {
        self.pool.leave(self.worker);
    }
}

async fn open(shared: &Shared, address: &str) -> anyhow::Result<(Session, Exchange)> {
    let mut client = shared.security.worker_client(address)?;
    let mut card = call(client.describe(DescribeRequest {})).await?.into_inner();
    check_protocol(card.protocol)?;
    ensure!(card.pairing.as_ref().is_some_and(|pairing| pairing.page_tokens > 0), "its card has no page size");
    if card.address.is_empty() {
        address.clone_into(&mut card.address);
    }
    let pool = pool_for(shared, &card, &mut client).await?;
    let exchange = Exchange { pool: pool.clone(), worker: card.id.clone(), client: client.clone() };
    let _ = timeout(ADAPTER_WAIT, exchange.once()).await;

    // The queue holds two orders for each open leg at most, and admission bounds the legs.
    let (orders, queue) = mpsc::unbounded_channel();
    let batches = UnboundedReceiverStream::new(queue).ready_chunks(ORDERS_PER_MESSAGE).map(|orders| Orders { orders });
    let mut reports = call(client.session(batches)).await?.into_inner();
    let mut first = call(reports.message()).await?.context("it closed the session")?;
    let load = first.load.take().context("its first report has no load")?;
    ensure!(call(client.describe(DescribeRequest {})).await?.get_ref().id == card.id, "it restarted");

    let card = Arc::new(card);
    let (role, model) = (load.role().name(), &pool.model.served_name);
    let worker = pool.join(Member { card: card.clone(), client, orders, load })?;
    tracing::info!(worker = card.id, address, role, model, "worker joined");
    let mut session =
        Session { pool, worker, card, reports, cache_sequence: None, adapter_epoch: watch::Sender::default() };
    session.apply(first)?;
    Ok((session, exchange))
}

impl Session {
    async fn run(mut self, shared: &Shared, exchange: Exchange, listed: &watch::Receiver<bool>) {
        let Err(error) = tokio::select! {
            never = exchange.repeat(self.adapter_epoch.subscribe()) => Ok(never),
            ended = self.listen(shared.args.worker_timeout_ms, listed) => ended,
        };
        let (worker, address) = (&self.card.id, &self.card.address);
        if self.pool.is_draining(self.worker) {
            tracing::info!(worker, address, "worker left");
        } else {
            tracing::warn!(worker, address, "worker lost: {error}");
        }
    }

    async fn listen(&mut self, patience: Duration, listed: &watch::Receiver<bool>) -> anyhow::Result<Infallible> {
        let mut ticks = interval(patience / SILENT_TICKS);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut silent_ticks, mut presence, mut last_listed) = (0, Presence::Present, Instant::now());
        loop {
            tokio::select! {
                report = self.reports.message() => {
                    let report = report.map_err(|status| anyhow!(root_cause(&status)))?;
                    self.apply(report.context("it closed the session")?)?;
                    silent_ticks = 0;
                }
                now = ticks.tick() => {
                    silent_ticks += 1;
                    ensure!(silent_ticks <= SILENT_TICKS, "it was silent for {patience:?}");
                    if *listed.borrow() {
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
async fn pool_for(shared: &Shared, card: &Card, client: &mut WorkerClient<Link>) -> anyhow::Result<Arc<Pool>> {
    let model = card.model.clone().context("its card has no model")?;
    let namesakes = || {
        let pools = shared.pools.read();
        pools.iter().filter(|pool| pool.model.served_name == model.served_name).cloned().collect::<Vec<_>>()
    };
    let fits = |pool: &Arc<Pool>| {
        check_pairing(&pool.founder, card).is_ok() && (pool.offer().workers > 0 || pool.model == model)
    };
    if let Some(pool) = namesakes().into_iter().find(fits) {
        return Ok(pool);
    }
    let _founding = shared.founding.lock().await;
    if let Some(pool) = namesakes().into_iter().find(fits) {
        return Ok(pool);
    }
    for pool in namesakes().iter().filter(|pool| pool.offer().workers > 0) {
        if let Err(mismatch) = check_pairing(&pool.founder, card) {
            tracing::warn!(worker = card.id, "cannot pair with the other workers of {}: {mismatch}", model.served_name);
        }
    }
    let files = fetch_text_files(client).await.context("cannot fetch its text files")?;
    let text = tokio::task::spawn_blocking({
        let model = model.clone();
        move || ModelText::new(files, &model)
    });
    let pool = Arc::new(Pool::new(shared, card.clone(), model, text.await??));
    let mut pools = shared.pools.write();
    // An empty pool stays until now so that its model is known, and gets a 503 rather than a 404.
    // Every session and every request holds its own pool.
    pools.retain(|pool| Arc::strong_count(pool) > 1);
    pools.push(pool.clone());
    Ok(pool)
}

async fn fetch_text_files(client: &mut WorkerClient<Link>) -> anyhow::Result<TextFiles> {
    let mut stream = call(client.text_files(TextFilesRequest {})).await?.into_inner();
    let (mut pieces, mut bytes) = (Vec::new(), 0);
    while let Some(piece) = call(stream.message()).await? {
        bytes += piece.name.len() + piece.data.len() + 1;
        ensure!(bytes <= MAX_TEXT_BYTES, "they are larger than {MAX_TEXT_BYTES} bytes");
        pieces.push((piece.name, piece.data));
    }
    Ok(TextFiles::from_pieces(pieces))
}

async fn call<T>(reply: impl Future<Output = Result<T, Status>>) -> anyhow::Result<T> {
    timeout(CALL_TIMEOUT, reply).await.context("it does not answer")?.map_err(|status| anyhow!(root_cause(&status)))
}
