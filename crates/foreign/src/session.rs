//! One router's connection to one engine. It takes orders and gives reports, as a worker would.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, bail};
use baton_protocol::{
    Assignment, AssignmentId, DraftStats, Event, Load, Order, Outcome, PageCounts, Prefilled, Report, Role, Route,
    TenantId,
};
use baton_wire::{continue_trace, record_phase, traceparent, tracing_enabled};
use futures::future::{AbortHandle, AbortRegistration};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::{Span, info_span};

use crate::api::{EngineFacts, EngineGauges};
use crate::assignment::{EngineAccess, ForeignAssignment, SessionNote, is_fatal};
use crate::blocks::BlockIndex;
use crate::cache::follow_events;
use crate::costs::CostLearner;
use crate::names::PAGE_TOKENS;
use crate::queue::{EngineQueue, QueueStage, QueuedWork};
use crate::rooms::Meetings;

/// The engine is asked for its load this often. Its answers are the heartbeat of an idle session.
const POLL_INTERVAL: Duration = Duration::from_millis(400);
const POLL_TIMEOUT: Duration = Duration::from_secs(10);
/// Once the engine has been silent this long the session is too, so that the router can time it out.
const SILENCE: Duration = Duration::from_secs(1);
/// Beyond this many unread notes, the legs stop reading from the engine.
const MAX_NOTES: usize = 4096;

/// What a session is made from.
pub struct SessionParts {
    pub engine: Arc<EngineAccess>,
    pub facts: Arc<EngineFacts>,
    pub meetings: Arc<Meetings>,
    pub queue: EngineQueue,
    pub costs: CostLearner,
    /// The session leaves its latest load here.
    pub shown_load: Arc<Mutex<Load>>,
}

struct SessionEntry {
    tenant: TenantId,
    /// This is taken when the assignment goes to the engine.
    unsent: Option<(ForeignAssignment, Vec<AbortRegistration>)>,
    /// Dropping it closes the assignment's connections.
    task: Option<AbortOnDropHandle<()>>,
    stops: Vec<(u32, AbortHandle)>,
    last_token: Option<Instant>,
    span: Span,
    /// When the last phase that the span shows ended.
    phase_start: SystemTime,
}

pub struct EngineSession {
    parts: SessionParts,
    orders: mpsc::UnboundedReceiver<(AssignmentId, Order)>,
    notes: mpsc::Sender<SessionNote>,
    inbox: mpsc::Receiver<SessionNote>,
    entries: FxHashMap<AssignmentId, SessionEntry>,
    report: Report,
    /// The queue or the gauges have changed since the last load.
    is_changed: bool,
    heard: Instant,
    gauges: EngineGauges,
    /// The sequences of the engine's other clients, and the most that this router has had since they were counted.
    others: u32,
    own_peak: u32,
    _tasks: JoinSet<()>,
}

impl EngineSession {
    pub fn start(parts: SessionParts, orders: mpsc::UnboundedReceiver<(AssignmentId, Order)>) -> Self {
        let (notes, inbox) = mpsc::channel(MAX_NOTES);
        let mut tasks = JoinSet::new();
        tasks.spawn(poll(parts.engine.clone(), notes.clone()));
        if let Some(source) = parts.facts.events.clone() {
            let (engine, notes) = (parts.engine.clone(), notes.clone());
            let blocks = BlockIndex::new(engine.kind, parts.facts.kv_tokens);
            // If the channel is full, a report is on its way anyhow.
            let changed = move || drop(notes.try_send(SessionNote::CacheChanged));
            tasks.spawn(async move { match follow_events(&source, blocks, &engine.cache, changed).await {} });
        }
        Self {
            parts,
            orders,
            notes,
            inbox,
            entries: FxHashMap::default(),
            report: Report::default(),
            is_changed: true,
            heard: Instant::now(),
            gauges: EngineGauges::default(),
            others: 0,
            own_peak: 0,
            _tasks: tasks,
        }
    }

    pub async fn next_report(&mut self) -> anyhow::Result<Report> {
        loop {
            let now = tokio::select! {
                biased;
                order = self.orders.recv() => {
                    let (id, order) = order.context("the router has left")?;
                    self.take_order(id, order);
                    Instant::now()
                }
                Some(note) = self.inbox.recv() => {
                    let now = Instant::now();
                    self.take_note(note, now)?;
                    now
                }
            };
            for _ in 0..MAX_NOTES {
                let Ok(note) = self.inbox.try_recv() else { break };
                self.take_note(note, now)?;
            }
            if std::mem::take(&mut self.is_changed) {
                self.admit(now);
                self.report.load = Some(self.load());
            }
            if now < self.heard + SILENCE {
                self.report.cache = self.parts.engine.cache.lock().take_changes();
                return Ok(std::mem::take(&mut self.report));
            }
        }
    }

    fn take_order(&mut self, id: AssignmentId, order: Order) {
        match order {
            Order::Start(assignment) => self.begin(id, *assignment),
            Order::Cancel { choice: None } => self.end(id, Outcome::Cancelled),
            Order::Cancel { choice: Some(choice) } => {
                let stops = self.entries.get(&id).into_iter().flat_map(|entry| &entry.stops);
                stops.filter(|(index, _)| *index == choice).for_each(|(_, stop)| stop.abort());
            }
        }
    }

    fn begin(&mut self, id: AssignmentId, order: Assignment) {
        let (job, now, tenant) = (&order.job, Instant::now(), order.tenant.weighted());
        let (room, name, is_export) = match &order.route {
            Route::Local => (None, "worker", false),
            Route::Export(room, _) => (Some(room.id), "prefill worker", true),
            Route::Import(room, _) => (Some(room.id), "decode worker", false),
        };
        let replayed = job.choices.iter().map(|choice| choice.generated.len()).max().unwrap_or(0);
        let context_tokens = (job.prompt.len() + replayed) as u32;
        let is_import = room.is_some() && !is_export;
        let work = QueuedWork {
            tenant,
            priority: job.priority,
            deadline: now.checked_add(order.queue_timeout).filter(|_| !order.queue_timeout.is_zero()),
            sequences: job.choices.len().max(1) as u32,
            context_tokens,
            new_tokens: if is_import { 0 } else { context_tokens.saturating_sub(order.expected_cached).max(1) },
            is_export,
            stage: if is_export { QueueStage::Unoffered } else { QueueStage::Waiting },
        };
        let mut span = Span::none();
        if tracing_enabled() {
            let (request_id, engine) = (&job.request_id, self.parts.engine.http.address.base());
            span = info_span!(parent: None, "engine", otel.name = name, otel.kind = "client", request_id, engine);
            continue_trace(&span, &order.traceparent);
        }
        let indexes = (0..work.sequences as usize).map(|place| job.choices.get(place).map_or(0, |choice| choice.index));
        let (stops, registrations) = indexes
            .map(|index| (index, AbortHandle::new_pair()))
            .map(|(index, (stop, registration))| ((index, stop), registration))
            .unzip();
        let assignment = ForeignAssignment {
            id,
            engine: self.parts.engine.clone(),
            notes: self.notes.clone(),
            job: Arc::new(order.job),
            route: order.route,
            meeting: room.map(|room| self.parts.meetings.enter(room)),
            expected_cached: order.expected_cached,
            traceparent: if span.is_none() { order.traceparent } else { traceparent(&span) },
            arrived: now,
            sent: OnceLock::new(),
            has_prefilled: false.into(),
        };
        if let Some(outcome) = assignment.refusal() {
            self.report.events.push((id, Event::Ended(outcome, DraftStats::default())));
            return;
        }
        let task = assignment.meeting.clone().filter(|_| is_export).map(|meeting| {
            let notes = self.notes.clone();
            AbortOnDropHandle::new(tokio::spawn(async move {
                meeting.importer_ready().await;
                let _ = notes.send(SessionNote::Offered(id)).await;
            }))
        });
        let (unsent, phase_start) = (Some((assignment, registrations)), SystemTime::now());
        self.entries
            .insert(id, SessionEntry { tenant: tenant.id, unsent, task, stops, last_token: None, span, phase_start });
        self.parts.queue.add(id, work);
        self.parts.queue.charge(tenant.id, order.decoded_tokens);
        self.is_changed = true;
    }

    fn take_note(&mut self, note: SessionNote, now: Instant) -> anyhow::Result<()> {
        match note {
            SessionNote::Event(id, Event::Ended(outcome, _)) => self.end(id, outcome),
            SessionNote::Event(id, event) => {
                let Some(entry) = self.entries.get_mut(&id) else { return Ok(()) };
                self.heard = now;
                if let Event::Prefilled(prefilled) = &event {
                    self.prefilled(id, prefilled, now);
                } else {
                    let SessionParts { queue, costs, .. } = &mut self.parts;
                    queue.charge(entry.tenant, 1);
                    if let Some(previous) = entry.last_token.replace(now).filter(|_| entry.stops.len() == 1) {
                        costs.token_gap(previous, now, || queue.batch());
                    }
                }
                self.report.events.push((id, event));
            }
            SessionNote::Offered(id) => {
                self.parts.queue.advance(id, QueueStage::Unoffered, QueueStage::Waiting);
                self.is_changed = true;
            }
            SessionNote::Gauges(gauges) => {
                // The count is a moment old, so it may include sequences of this router's that have ended since.
                let own = std::mem::replace(&mut self.own_peak, self.parts.queue.sent_sequences());
                self.others = gauges.running.saturating_add(gauges.waiting).saturating_sub(own);
                (self.gauges, self.heard, self.is_changed) = (gauges, now, true);
            }
            SessionNote::CacheChanged => {}
            SessionNote::Gone(reason) => bail!(reason),
        }
        Ok(())
    }

    fn prefilled(&mut self, id: AssignmentId, prefilled: &Prefilled, now: Instant) {
        let SessionParts { queue, costs, .. } = &mut self.parts;
        let Some(work) = queue.advance(id, QueueStage::Sent, QueueStage::Streaming) else { return };
        let is_import = work.new_tokens == 0;
        if is_import {
            costs.handed_off(work.context_tokens, prefilled.transfer);
        } else {
            let computed = work.context_tokens.saturating_sub(prefilled.cached_tokens);
            costs.prompt_ended(Some((prefilled.cached_tokens as usize, computed as usize)), now);
        }
        if let Some(SessionEntry { span, phase_start, .. }) = self.entries.get_mut(&id) {
            record_phase(span, "queue", *phase_start, prefilled.queue);
            let (sent, name) = (*phase_start + prefilled.queue, if is_import { "import" } else { "prefill" });
            record_phase(span, name, sent, sent.elapsed().unwrap_or_default());
            *phase_start = SystemTime::now();
        }
        self.is_changed = true;
    }

    fn end(&mut self, id: AssignmentId, outcome: Outcome) {
        let (Some(entry), Some(work)) = (self.entries.remove(&id), self.parts.queue.remove(id)) else { return };
        if work.stage == QueueStage::Sent && work.new_tokens > 0 {
            self.parts.costs.prompt_ended(None, Instant::now());
        }
        if entry.last_token.is_some() {
            record_phase(&entry.span, "decode", entry.phase_start, entry.phase_start.elapsed().unwrap_or_default());
        }
        self.report.events.push((id, Event::Ended(outcome, DraftStats::default())));
        self.is_changed = true;
    }

    fn admit(&mut self, now: Instant) {
        for (id, work) in self.parts.queue.admit() {
            let Some(entry) = self.entries.get_mut(&id) else { continue };
            let Some((assignment, stops)) = entry.unsent.take() else { continue };
            if work.new_tokens > 0 {
                self.parts.costs.prompt_began(now);
            } else if let Some(meeting) = &assignment.meeting {
                meeting.admit_importer();
            }
            entry.task = Some(AbortOnDropHandle::new(tokio::spawn(assignment.run(stops))));
        }
        self.own_peak = self.own_peak.max(self.parts.queue.sent_sequences());
        while let Some((id, reason)) = self.parts.queue.overdue(now) {
            self.end(id, Outcome::Overloaded(reason.into()));
        }
    }

    fn load(&self) -> Load {
        let SessionParts { engine, facts, queue, costs, shown_load, .. } = &self.parts;
        let mut load =
            Load { role: facts.role, cost: costs.cost(), transfer_byte: costs.handoff_token(), ..queue.load() };
        let waiting = self.others.min(self.gauges.waiting);
        load.running = load.running.saturating_add(self.others - waiting);
        load.waiting = load.waiting.saturating_add(waiting);
        if facts.role == Role::Prefill {
            load.running_exports = load.running_exports.saturating_add(self.others - waiting);
            load.waiting_exports = load.waiting_exports.saturating_add(waiting);
        }
        let total = facts.kv_tokens as usize / PAGE_TOKENS;
        let in_use = ((self.gauges.usage * total as f64).ceil() as usize).min(total);
        let cached = engine.cache.lock().pages().min(total - in_use);
        load.pages = PageCounts { total, in_use, cached, free: total - in_use - cached, quarantined: 0 };
        load.transfer.transport = facts.transport.clone().unwrap_or_else(|| "none".into());
        load.transfer.bytes_received = self.gauges.bytes_received;
        shown_load.lock().clone_from(&load);
        load
    }
}

async fn poll(engine: Arc<EngineAccess>, notes: mpsc::Sender<SessionNote>) {
    loop {
        let (answer, ()) = tokio::join!(
            async {
                let note = match timeout(POLL_TIMEOUT, engine.api.gauges()).await {
                    Ok(Ok(gauges)) => SessionNote::Gauges(gauges),
                    Ok(Err(fault)) if is_fatal(&fault) => SessionNote::Gone(fault.to_string()),
                    _ => return Ok(()),
                };
                notes.send(note).await.map_err(drop)
            },
            sleep(POLL_INTERVAL)
        );
        if answer.is_err() {
            return;
        }
    }
}
