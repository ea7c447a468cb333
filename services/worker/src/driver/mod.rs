//! The engine thread: take inputs, choose a step, run it, record it, report.

mod actions;
mod inputs;
mod leg;
mod masks;
mod pacing;
mod sessions;
mod steps;
mod transfers;
mod vision;

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use baton_engine::Engine;
use baton_protocol::StepCost;
use baton_sched::{JobId, Scheduler};
use baton_wire::internal::{CostProfile, Load, Pages, Role, Storage, TenantLoad};
use rustc_hash::FxHashMap;

pub use pacing::Pacing;
pub use transfers::Transfers;

use crate::adapters::Adapters;
use crate::grammar::Grammars;
use crate::images::Images;
use crate::inbox::Input;
use crate::metrics::Snapshot;
use crate::speculate::Speculator;
use crate::status::Status;
use leg::Leg;
use sessions::Sessions;
use steps::Submitted;

/// An idle loop turns this often, which is how it shows that it is not stuck.
const IDLE_TURN: Duration = Duration::from_millis(500);
/// Inputs taken between two steps, so that a flood of them cannot stop the streams.
const INPUTS_PER_TURN: usize = 1024;
/// The share of the next step's time that a commit may hold it up for.
const COMMIT_WAIT_SHARE: f64 = 0.05;
/// A draining worker stays this long after its last job, for peers that fetch the pages of moved streams.
const LINGER: Duration = Duration::from_secs(2);
/// The most that fences and storage writes may add to a stop.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Parts {
    pub scheduler: Scheduler,
    pub engine: Box<dyn Engine>,
    pub cost: StepCost,
    pub adapters: Adapters,
    pub grammars: Grammars,
    /// `None` for a model that takes no images.
    pub images: Option<Images>,
    pub speculator: Option<Speculator>,
    pub transfers: Transfers,
    pub pacing: Pacing,
    pub role: Role,
    pub inputs: mpsc::Receiver<Input>,
    pub status: Arc<Status>,
}

#[derive(Clone, Copy)]
enum Life {
    Serving,
    /// Running jobs go on until `deadline`. With none left, the worker leaves at `leave`.
    Draining {
        deadline: Duration,
        leave: Duration,
    },
    /// Waiting for fences and storage.
    Stopping {
        deadline: Duration,
    },
}

pub struct Driver {
    parts: Parts,
    born: Instant,
    life: Life,
    /// Why the engine died between steps.
    failure: Option<String>,
    role_epoch: u64,
    /// Only routers act on it, so a job that was already on its way still runs.
    cordoned: bool,
    sessions: Sessions,
    /// Every job of the scheduler, and those whose grammar is being compiled.
    legs: FxHashMap<JobId, Leg>,
    last_job: u64,
    submitted: VecDeque<Submitted>,
    last_completion: Instant,
    /// How far the vision encoder has overrun its turns.
    encoder_debt: Duration,
    reported_running: usize,
}

impl Driver {
    pub fn new(parts: Parts) -> Self {
        let mut driver = Self {
            parts,
            born: Instant::now(),
            life: Life::Serving,
            failure: None,
            role_epoch: 0,
            cordoned: false,
            sessions: Sessions::default(),
            legs: FxHashMap::default(),
            last_job: 0,
            submitted: VecDeque::new(),
            last_completion: Instant::now(),
            encoder_debt: Duration::ZERO,
            reported_running: 0,
        };
        driver.report();
        driver
    }

    /// Returns after a drain, or when the engine can run no more steps.
    pub fn run(mut self) -> Result<()> {
        while !self.is_over() {
            self.take_inputs();
            self.failure.take().map_or(Ok(()), |reason| Err(anyhow!(reason)))?;
            self.parts.scheduler.expire(self.now());
            self.end_overdue_masks();
            self.parts.adapters.sweep(self.parts.engine.as_mut());
            while let Some(step) = self.choose() {
                // Nothing is reported during a step, which may be long, and a first token may be waiting for this news.
                if self.parts.scheduler.running() > self.reported_running || self.sessions.have_news() {
                    self.report();
                }
                self.submit(step)?;
            }
            if self.submitted.is_empty() {
                self.report();
                if !self.encode_images(None)? {
                    self.wait();
                }
            } else {
                let time = self.complete()?;
                self.report();
                self.await_commits();
                self.encode_images(Some(time))?;
            }
        }
        self.report();
        self.parts.transfers.close();
        Ok(())
    }

    fn now(&self) -> Duration {
        self.born.elapsed()
    }

    fn take_inputs(&mut self) {
        for _ in 0..INPUTS_PER_TURN {
            let Ok(input) = self.parts.inputs.try_recv() else { return };
            self.handle(input);
        }
    }

    fn wait(&mut self) {
        let turn = match self.life {
            Life::Serving => IDLE_TURN,
            Life::Draining { .. } | Life::Stopping { .. } => Duration::from_millis(10),
        };
        let until_deadline = self.parts.scheduler.next_deadline().map(|at| at.saturating_sub(self.now()));
        if let Ok(input) = self.parts.inputs.recv_timeout(until_deadline.map_or(turn, |time| time.min(turn))) {
            self.handle(input);
        }
    }

    /// A request's first token is held until its export is reported, and nothing is reported during a step. So
    /// before a long one, a commit gets a moment to be acknowledged.
    fn await_commits(&mut self) {
        let next_step = self.parts.scheduler.next_prefill_tokens() as f64 * self.parts.cost.token;
        let moment = Duration::from_secs_f64(COMMIT_WAIT_SHARE * next_step);
        let Some(deadline) = self.parts.transfers.awaited_commit(moment).map(|at| at + moment) else { return };
        while self.submitted.is_empty() && self.parts.transfers.awaited_commit(moment).is_some() {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else { break };
            let Ok(input) = self.parts.inputs.recv_timeout(left) else { break };
            self.handle(input);
        }
        self.report();
    }

    fn begin_drain(&mut self) {
        let now = self.now();
        self.parts.scheduler.drain();
        self.life = Life::Draining { deadline: now + self.parts.pacing.drain, leave: now };
        tracing::info!(running = self.parts.scheduler.jobs(), "draining");
    }

    /// Moves a drain along.
    fn is_over(&mut self) -> bool {
        let now = self.now();
        match &mut self.life {
            Life::Serving => {}
            Life::Draining { deadline, leave } if now < *deadline && !self.legs.is_empty() => *leave = now + LINGER,
            Life::Draining { deadline, leave } if now < *deadline && now < *leave => {}
            Life::Draining { .. } => {
                self.parts.scheduler.stop();
                self.act(None);
                self.life = Life::Stopping { deadline: now + STOP_TIMEOUT };
            }
            Life::Stopping { deadline } => return self.parts.scheduler.is_idle() || now >= *deadline,
        }
        false
    }

    fn load(&self) -> Load {
        let Parts { scheduler, cost, transfers, adapters, role, .. } = &self.parts;
        let (counts, running) = (scheduler.pool().counts(), scheduler.running());
        let (running_exports, waiting_exports) = scheduler.exports();
        let tenants = scheduler.tenant_loads().into_iter().map(|load| TenantLoad {
            id: load.tenant.id.0,
            weight: load.tenant.weight(),
            jobs: load.jobs,
            prefill_backlog: load.prefill_backlog,
        });
        Load {
            role: (*role).into(),
            role_epoch: self.role_epoch,
            draining: scheduler.is_draining() || self.cordoned,
            cordoned: self.cordoned && !scheduler.is_draining(),
            running: running as u32,
            waiting: (self.legs.len() - running) as u32,
            queued: scheduler.queued() as u32,
            running_exports: running_exports as u32,
            waiting_exports: waiting_exports as u32,
            prefill_backlog: scheduler.prefill_backlog() as u64,
            pages: Some(Pages {
                total: counts.total as u32,
                free: counts.free as u32,
                cached: counts.cached as u32,
                in_use: counts.in_use as u32,
                quarantined: counts.quarantined as u32,
            }),
            transfer: Some(transfers.totals()),
            storage: transfers.has_storage().then(|| transfers.storage()).map(|counters| Storage {
                pages_loaded: counters.hits,
                pages_written: counters.written,
                pages_dropped: scheduler.counters().dropped_pages,
                failures: counters.errors + counters.late,
            }),
            cost: Some(CostProfile {
                step: cost.step,
                token: cost.token,
                attention: cost.attention,
                transfer_byte: transfers.seconds_per_byte(),
            }),
            adapters: adapters.list(),
            adapter_epoch: adapters.epoch(),
            tenants: tenants.collect(),
        }
    }

    /// Shows the turn's outcome to probes, then to routers, so that no client hears of it before a probe could.
    fn report(&mut self) {
        let Parts { scheduler, transfers, status, .. } = &self.parts;
        let load = self.load();
        self.reported_running = load.running as usize;
        status.publish(Snapshot { load: load.clone(), counters: scheduler.counters(), storage: transfers.storage() });
        for session in self.sessions.flush(load, scheduler.pool()) {
            tracing::warn!("dropping a router that has gone or stopped reading");
            self.close_session(session);
        }
    }
}
