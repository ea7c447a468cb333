//! The engine thread: it feeds the core, runs the steps that the core plans, and carries out its actions.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Result, bail};
use baton_engine::{Engine, Lockstep};
use baton_protocol::{Load, Outcome, PageCounts, Report, Role};
use baton_sched::{ConnectionId, OtherRanks, WorkerAction, WorkerCore, WorkerInput, WorkerJobId};
use baton_wire::internal::AdminReply;
use baton_wire::internal::admin_request::Kind;
use rustc_hash::FxHashMap;

use crate::adapters::AdapterLoader;
use crate::admin;
use crate::grammar::GrammarThreads;
use crate::images::ImageEncoder;
use crate::inbox::{EngineInbox, EngineMessage};
use crate::metrics::LoopSnapshot;
use crate::speculate::{ChainLength, Speculator};
use crate::status::WorkerStatus;
use crate::traces::JobTraces;
use crate::training::{FollowedParts, RecordFollower};
use crate::transfers::Transfers;

/// An idle loop turns this often, which is how it shows that it is not stuck.
const IDLE_TURN: Duration = Duration::from_millis(500);
/// The most messages that are taken between two steps, so that a flood of them cannot stop the streams.
const MESSAGES_PER_TURN: usize = 1024;

pub struct EngineLoop {
    pub core: WorkerCore,
    pub engine: Box<dyn Engine>,
    /// Only a rank of `--dp-attention` has this.
    pub lockstep: Option<Lockstep>,
    pub transfers: Transfers,
    pub adapters: AdapterLoader,
    pub grammars: GrammarThreads,
    /// `None` for a model that takes no images.
    pub images: Option<ImageEncoder>,
    pub speculator: Option<Speculator>,
    /// `None` for an engine without a drafter.
    pub chains: Option<ChainLength>,
    pub traces: JobTraces,
    pub training: RecordFollower,
    pub inbox: EngineInbox,
    pub messages: mpsc::Receiver<EngineMessage>,
    pub routers: FxHashMap<ConnectionId, tokio::sync::mpsc::Sender<Report>>,
    pub status: Arc<WorkerStatus>,
    /// For each step in flight, when the engine took it, or why it refused it.
    pub submitted: VecDeque<baton_engine::Result<Duration>>,
}

impl EngineLoop {
    /// Returns after a drain, or when the engine can run no more steps.
    pub fn run(mut self) -> Result<()> {
        while !self.has_ended() {
            self.take_waiting_messages()?;
            self.grammars.end_overdue(&mut self.core);
            self.core.expire(self.inbox.now());
            self.share_state();
            self.follow_record()?;
            while self.start_step()? {}
            let step_time = if self.submitted.is_empty() { self.serve_other_ranks()? } else { self.complete_step()? };
            self.report();
            if step_time.is_some() {
                self.take_awaited_messages()?;
            }
            if !self.encode_images(step_time)? && step_time.is_none() && self.may_sleep() {
                let now = self.inbox.now();
                self.take_message(self.core.next_deadline(now).unwrap_or(Duration::MAX).min(now + IDLE_TURN))?;
            }
        }
        self.transfers.close();
        // Another rank may still be reading the last meeting's notes, and would take closed links for a failure. They close
        // with the process, which ends once every rank has stopped.
        std::mem::forget(self.lockstep.take());
        Ok(())
    }

    fn has_ended(&self) -> bool {
        self.core.has_stopped() && self.lockstep.as_ref().is_none_or(Lockstep::have_all_stopped)
    }

    fn may_sleep(&self) -> bool {
        !self.has_ended() && !self.lockstep.as_ref().is_some_and(Lockstep::is_expected)
    }

    /// Tells the core and the other ranks what each must know of the other.
    fn share_state(&mut self) {
        if let Some(lockstep) = &mut self.lockstep {
            let has_stopped = self.core.has_stopped() && self.submitted.is_empty();
            lockstep.set_state(self.core.has_streams(), self.core.cost().token, has_stopped);
            self.core.set_other_ranks(OtherRanks {
                have_streams: lockstep.others_have_streams(),
                token_seconds: lockstep.others_token_seconds(),
            });
        }
    }

    /// Runs this rank's experts in a step of other ranks, if they have one, and returns how long that took.
    fn serve_other_ranks(&mut self) -> Result<Option<Duration>> {
        let (Some(lockstep), start) = (&mut self.lockstep, self.inbox.now()) else { return Ok(None) };
        Ok(lockstep.serve_others(self.engine.as_mut())?.then(|| self.inbox.now() - start))
    }

    /// Pauses, changes the weights and gives memory back, as a trainer has asked.
    fn follow_record(&mut self) -> Result<()> {
        let (revision, draft) = (self.training.revision(), self.speculator.as_mut().and_then(Speculator::draft_engine));
        let parts = FollowedParts {
            core: &mut self.core,
            engine: self.engine.as_mut(),
            draft,
            lockstep: self.lockstep.as_mut(),
        };
        if self.training.follow(parts, self.inbox.now())? {
            self.transfers.set_weights(&self.core.weights().digest);
            self.images.iter_mut().for_each(ImageEncoder::forget);
        }
        self.act();
        if self.training.revision() != revision || self.training.has_open_calls() {
            self.report();
            let load = self.load();
            self.training.answer_calls(&load);
        }
        Ok(())
    }

    /// Returns whether there was a step to start.
    fn start_step(&mut self) -> Result<bool> {
        if self.core.can_start_step() {
            if let Some(speculator) = &mut self.speculator {
                speculator.propose(&mut self.core);
            }
            if let Some(chains) = &mut self.chains {
                chains.choose(&mut self.core);
            }
            self.core.order_masks(self.inbox.now());
            self.act();
            self.take_awaited_messages()?;
        }
        let step = self.core.plan(self.inbox.now());
        // Offers go out now, so that their exporters work while this step runs.
        self.act();
        let Some(mut step) = step else { return Ok(false) };
        if self.core.has_news() {
            self.report();
        }
        if let Some(images) = &self.images {
            images.add_rows(&mut step);
        }
        let tokens = || step.chunks.iter().map(|chunk| chunk.tokens.len()).sum::<usize>();
        tracing::debug!(sequences = step.chunks.len(), tokens = tokens(), "step");
        if let Some(lockstep) = &mut self.lockstep {
            lockstep.announce_step(self.engine.as_ref())?;
        }
        let now = self.inbox.now();
        match self.engine.submit(step) {
            Err(error) if error.is_fatal() => return Err(error.into()),
            result => self.submitted.push_back(result.map(|()| now)),
        }
        Ok(true)
    }

    /// Waits for the oldest step, and returns how long it took. Without a step in flight it returns `None`.
    fn complete_step(&mut self) -> Result<Option<Duration>> {
        let Some(submitted) = self.submitted.pop_front() else { return Ok(None) };
        let mut time = Duration::ZERO;
        match submitted.and_then(|at| Ok((at, self.engine.complete()?))) {
            Ok((submitted, outputs)) => {
                time = self.core.record(outputs, submitted, self.inbox.now());
                self.status.metrics().step(time);
            }
            Err(error) if error.is_fatal() => return Err(error.into()),
            Err(error) => self.core.fail_step(&error.to_string()),
        }
        self.act();
        Ok(Some(time))
    }

    /// Gives the vision encoder its turn, and returns whether anything moved.
    fn encode_images(&mut self, step_time: Option<Duration>) -> Result<bool> {
        let is_quiet = self.core.pause().is_some_and(|pause| pause.is_quiet);
        let Some(images) = self.images.as_mut().filter(|_| !is_quiet) else { return Ok(false) };
        let has_moved = images.take_turn(step_time, self.engine.as_mut(), &mut self.core)?;
        self.act();
        Ok(has_moved)
    }

    fn take_waiting_messages(&mut self) -> Result<()> {
        for _ in 0..MESSAGES_PER_TURN {
            let Ok(message) = self.messages.try_recv() else { break };
            self.handle(message)?;
        }
        Ok(())
    }

    /// Takes messages for as long as the core expects one at any moment, and passes on what they bring.
    fn take_awaited_messages(&mut self) -> Result<()> {
        let mut has_waited = false;
        while let Some(deadline) = self.core.awaited_until(self.inbox.now()) {
            self.take_message(deadline)?;
            has_waited = true;
        }
        if has_waited && self.core.has_news() {
            self.report();
        }
        Ok(())
    }

    fn take_message(&mut self, deadline: Duration) -> Result<()> {
        match self.messages.recv_timeout(deadline.saturating_sub(self.inbox.now())) {
            Ok(message) => self.handle(message),
            Err(_) => Ok(()),
        }
    }

    fn handle(&mut self, message: EngineMessage) -> Result<()> {
        match message {
            EngineMessage::Input(input) => self.feed(input),
            EngineMessage::Connected(connection, reports) => {
                self.routers.insert(connection, reports);
                self.feed(WorkerInput::Connected(connection));
            }
            EngineMessage::Orders(orders, _permit) => orders.into_iter().for_each(|order| self.feed(order)),
            EngineMessage::Offered(offer, parts, call) => match self.core.take_offer(offer, self.inbox.now()) {
                Ok(transfer) => self.transfers.open(transfer, parts, call, self.inbox.now()),
                Err(reason) => _ = call.reply.send(Err(reason.into())),
            },
            EngineMessage::Withdrawn(call) => {
                if let Some(transfer) = self.transfers.of_call(call) {
                    self.feed(WorkerInput::Withdrawn(transfer));
                }
            }
            EngineMessage::Transport(event, at) => {
                let input = self.transfers.finish(event, at);
                self.feed(input);
            }
            EngineMessage::Media(news) => {
                if let Some(images) = &mut self.images {
                    images.take_news(news, &mut self.core);
                }
            }
            EngineMessage::Admin(call, reply) => {
                if let Kind::FlushCache(_) = call {
                    self.grammars.forget();
                    self.images.iter_mut().for_each(ImageEncoder::forget);
                }
                let answer = admin::carry_out(call, &mut self.core, &mut self.adapters, self.engine.as_mut());
                self.report();
                _ = reply.send(answer.map(|answer| AdminReply { load: Some(self.load().into()), ..answer }));
            }
            EngineMessage::Training(call, reply) => self.training.take_call(call, reply, self.inbox.now()),
            EngineMessage::Prepared(order, outcome) => self.training.preparer.finish(order, outcome, self.inbox.now()),
            EngineMessage::Called => {}
            EngineMessage::EngineFailed(reason) => bail!(reason),
        }
        self.act();
        Ok(())
    }

    fn feed(&mut self, input: WorkerInput) {
        match input {
            WorkerInput::Disconnected(connection) => _ = self.routers.remove(&connection),
            WorkerInput::Drain => tracing::info!(running = self.core.job_count(), "draining"),
            _ => {}
        }
        self.core.handle(input, self.inbox.now());
    }

    fn act(&mut self) {
        while let Some(action) = self.core.next_action() {
            match action {
                WorkerAction::Started { job, spec, received } => {
                    self.traces.start(job, &spec, self.inbox.now().saturating_sub(received));
                    self.grammars.add(job, &spec);
                    if let Some(images) = &mut self.images {
                        images.add(job, &spec, &mut self.core);
                    }
                }
                WorkerAction::Prefilled { job, queue, prefill, transfer } => {
                    self.traces.prefilled(job, queue, prefill, transfer)
                }
                WorkerAction::Ended { job, spec, outcome, has_generated } => {
                    log_end(&spec.job().request_id, &outcome);
                    self.traces.end(job, has_generated);
                    self.release(job, outcome);
                }
                WorkerAction::MakeMasks(job, requests) => self.grammars.make_masks(job, requests),
                WorkerAction::UnloadAdapter(adapter) => self.engine.unload_adapter(adapter),
                WorkerAction::Receive { transfer, pages, peer, offer } => {
                    self.transfers.receive(transfer, pages, peer, offer);
                }
                WorkerAction::Send { transfer, pages } => self.transfers.send(transfer, pages, self.inbox.now()),
                WorkerAction::Commit { transfer } => self.transfers.commit(transfer),
                WorkerAction::Cancel { transfer, reason } => self.transfers.cancel(transfer, reason),
                WorkerAction::Find { transfer, names, tokens } => {
                    self.transfers.find(transfer, names, self.time_to_compute(tokens))
                }
                WorkerAction::Copy { transfer, pages } => self.transfers.copy(transfer, pages),
                WorkerAction::Load { transfer, pages, tokens } => {
                    self.transfers.load(transfer, pages, self.time_to_compute(tokens));
                }
                WorkerAction::Save { transfer, pages } => self.transfers.save(transfer, pages),
                WorkerAction::Touch { transfer, names } => self.transfers.touch(transfer, names),
            }
        }
    }

    fn time_to_compute(&self, tokens: usize) -> Duration {
        Duration::from_secs_f64(self.core.cost().predict((tokens as f64, 0.0)))
    }

    fn release(&mut self, job: WorkerJobId, outcome: Outcome) {
        self.grammars.remove(job);
        if let Some(images) = &mut self.images {
            images.remove(job, outcome);
        }
        if let Some(speculator) = &mut self.speculator {
            speculator.remove(job);
        }
    }

    fn load(&self) -> Load {
        let load = Load { training: self.training.load(), ..self.core.load() };
        if load.role == Role::Encoder {
            return Load { pages: PageCounts::default(), transfer: self.status.metrics().encoder_transfers(), ..load };
        }
        self.transfers.complete_load(load, self.core.counters().dropped_pages)
    }

    /// Shows the turn's outcome to probes and then to routers, so that no client hears of it before a probe could.
    pub fn report(&mut self) {
        let load = self.load();
        self.status.publish(LoopSnapshot {
            load: load.clone(),
            counters: self.core.counters(),
            storage: self.transfers.storage(),
        });
        for (connection, report) in self.core.reports(load) {
            if self.routers.get(&connection).is_none_or(|router| router.try_send(report).is_err()) {
                tracing::warn!("dropping a router that has gone or stopped reading");
                self.feed(WorkerInput::Disconnected(connection));
            }
        }
        self.act();
    }
}

fn log_end(request_id: &str, outcome: &Outcome) {
    match outcome {
        Outcome::RoomFailed(_) | Outcome::Failed(_) => tracing::warn!(request_id, %outcome, "a job failed"),
        _ => tracing::debug!(request_id, %outcome, "a job ended"),
    }
}
