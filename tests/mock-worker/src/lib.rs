//! A worker with no model. Each token is a hash of what precedes it, so a wrongly resumed stream shows.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use baton_kv::Namespace;
use baton_protocol::AdapterRegistry;
use baton_text::TextFiles;
use baton_wire::internal::worker_server::{Worker, WorkerServer};
use baton_wire::internal::*;
use baton_wire::{MAX_MESSAGE_BYTES, PROTOCOL, Security, SetupError};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep_until};
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};

const PAGE_TOKENS: usize = 16;
const HEARTBEAT: Duration = Duration::from_millis(100);

/// These ids are ordinary words in common vocabularies, so an answer has no special token and no broken UTF-8.
fn next_token(state: &mut u64, previous: u32) -> u32 {
    *state = (*state ^ u64::from(previous)).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(29);
    1000 + (*state % 1000) as u32
}

/// Gives the whole answer of one choice.
pub fn answer(job: &Job, choice: u32) -> impl Iterator<Item = u32> + Send + use<> {
    let mut state = job.sampling.as_ref().map_or(0, |sampling| sampling.seed) ^ u64::from(choice) << 32;
    let mut token = job.prompt.iter().fold(0, |_, &token| next_token(&mut state, token));
    (0..job.max_tokens).map(move |_| {
        token = next_token(&mut state, token);
        token
    })
}

pub fn worker_info(model: &str, role: Role) -> WorkerInfo {
    WorkerInfo {
        id: format!("{:016x}", rand::random::<u64>()),
        pid: std::process::id(),
        role: role.into(),
        device: "mock".into(),
        protocol: Some(PROTOCOL),
        training_outputs: true,
        video_and_audio: true,
        pairing: Some(Pairing {
            weights: model.into(),
            kv_type: "bf16".into(),
            page_tokens: PAGE_TOKENS as u32,
            cache_groups: Vec::new(),
            ..Default::default()
        }),
        model: Some(Model { served_name: model.into(), vocab_size: 49_152, max_length: 1 << 20, ..Default::default() }),
        kv_tokens: 1 << 24,
        page_bytes: 4096,
        max_running: 1 << 20,
        ..Default::default()
    }
}

/// What a test may see and change while the worker runs.
#[derive(Default)]
pub struct Controls {
    pub load: Load,
    /// The time that a step takes.
    pub pace: Duration,
    /// A stream stops advancing at this many tokens.
    pub hold_at: Option<usize>,
    /// Exports report nothing while this is set.
    pub hold_exports: bool,
    /// The worker sends no reports while this is set.
    pub frozen: bool,
    /// The worker reports each prompt's pages as cached.
    pub caching: bool,
    /// The next assignments end at once with these outcomes, which are taken from the back.
    pub refusals: Vec<Outcome>,
    pub registry: AdapterRegistry,
    /// No adapter can be loaded.
    pub lacks_adapter_files: bool,
    /// If present, every start order is added to it.
    pub starts: Option<Vec<Start>>,
}

pub struct Mock {
    pub info: WorkerInfo,
    pub files: TextFiles,
    pub controls: Arc<Mutex<Controls>>,
}

impl Mock {
    pub fn new(info: WorkerInfo, files: TextFiles, mut controls: Controls) -> Self {
        controls.load.role = info.role;
        Self { info, files, controls: Arc::new(Mutex::new(controls)) }
    }

    pub async fn serve(self, listener: TcpListener, security: Security) -> Result<(), SetupError> {
        let service = WorkerServer::new(self).max_decoding_message_size(MAX_MESSAGE_BYTES);
        security.serve(listener, Routes::new(service), std::future::pending()).await
    }
}

struct MockSequence {
    index: u32,
    given: usize,
    rest: Box<dyn Iterator<Item = u32> + Send>,
}

struct MockAssignment {
    start: Box<Start>,
    prefilled: bool,
    choices: Vec<MockSequence>,
}

struct MockConnection {
    info: WorkerInfo,
    controls: Arc<Mutex<Controls>>,
    orders: Streaming<Orders>,
    assignments: BTreeMap<u64, MockAssignment>,
    report: Report,
    sequence: u64,
    next_step: Instant,
}

impl MockConnection {
    async fn next_report(&mut self) -> Option<Report> {
        loop {
            tokio::select! {
                biased;
                orders = self.orders.message() => {
                    for order in orders.ok()??.orders {
                        self.take_order(order);
                    }
                    let now = Instant::now();
                    self.next_step = self.next_step.min(now + self.controls.lock().pace);
                    continue;
                }
                () = wait_until(self.next_step) => {}
            }
            let controls = self.controls.clone();
            let mut controls = controls.lock();
            self.next_step = Instant::now() + HEARTBEAT;
            if controls.frozen {
                continue;
            }
            self.step(&controls);
            if !self.report.events.is_empty() && !self.assignments.is_empty() {
                self.next_step = Instant::now() + controls.pace;
            }
            controls.load.running = self.assignments.len() as u32;
            self.report.load = Some(controls.load.clone());
            return Some(std::mem::take(&mut self.report));
        }
    }

    fn take_order(&mut self, order: Order) {
        let outcome = match order.kind {
            Some(order::Kind::Start(start)) => {
                let mut controls = self.controls.lock();
                if let Some(starts) = &mut controls.starts {
                    starts.push((*start).clone());
                }
                let refusal = controls.refusals.pop().or(controls.load.draining.then_some(Outcome::Draining));
                if refusal.is_none() {
                    self.assignments
                        .insert(order.assignment, MockAssignment { start, prefilled: false, choices: Vec::new() });
                }
                refusal
            }
            Some(order::Kind::Cancel(Cancel { choice: Some(index) })) => {
                if let Some(assignment) = self.assignments.get_mut(&order.assignment) {
                    assignment.choices.retain(|choice| choice.index != index);
                }
                None
            }
            _ => self.assignments.remove(&order.assignment).map(|_| Outcome::Cancelled),
        };
        if let Some(outcome) = outcome {
            self.report.events.push(Event { assignment: order.assignment, kind: Some(ended(outcome)) });
        }
    }

    fn step(&mut self, controls: &Controls) {
        let (events, mut added) = (&mut self.report.events, Vec::new());
        self.assignments.retain(|&id, assignment| {
            let mut emit = |kind| events.push(Event { assignment: id, kind: Some(kind) });
            let Some(job) = &assignment.start.job else { return false };
            let exports = matches!(assignment.start.route, Some(start::Route::Export(_)));
            if exports && controls.hold_exports {
                return true;
            }
            if !std::mem::replace(&mut assignment.prefilled, true) {
                emit(event::Kind::Prefilled(prefilled(job, assignment.start.route.as_ref())));
                let resume = |choice: &Choice| {
                    let given = choice.generated.len();
                    let mut rest = answer(job, choice.index);
                    assert!(rest.by_ref().take(given).eq(choice.generated.iter().copied()), "a wrong replay");
                    MockSequence { index: choice.index, given, rest: Box::new(rest) }
                };
                if !exports {
                    assignment.choices.extend(job.choices.iter().map(resume));
                }
                if controls.caching {
                    added.extend(page_names(&self.info, job));
                }
            }
            assignment.choices.retain_mut(|choice| {
                if controls.hold_at.is_some_and(|limit| choice.given >= limit) {
                    return true;
                }
                let Some(id) = choice.rest.next() else { return false };
                choice.given += 1;
                let last = choice.given == job.max_tokens as usize;
                let finish = if last { Finish::Length } else { Finish::Unspecified }.into();
                let logprobs = job.output_logprobs.as_ref().map(|wanted| Box::new(scores(-1.0, wanted)));
                emit(event::Kind::Token(Token { choice: choice.index, id, finish, logprobs, ..Default::default() }));
                !last
            });
            if assignment.choices.is_empty() {
                emit(ended(Outcome::Done));
            }
            !assignment.choices.is_empty()
        });
        if self.sequence == 0 || !added.is_empty() {
            self.report.cache =
                Some(CacheChanges { sequence: self.sequence, reset: self.sequence == 0, added, removed: Vec::new() });
            self.sequence += 1;
        }
    }
}

/// This avoids a timer if the time has come, because that would round an instant step up to a millisecond.
async fn wait_until(time: Instant) {
    if time > Instant::now() { sleep_until(time).await } else { tokio::task::yield_now().await }
}

fn ended(outcome: Outcome) -> event::Kind {
    let message = if outcome == Outcome::Done { String::new() } else { outcome.as_str_name().into() };
    event::Kind::Ended(Ended { outcome: outcome.into(), message, ..Default::default() })
}

/// A position's score is minus the position.
fn prefilled(job: &Job, route: Option<&start::Route>) -> Box<Prefilled> {
    let length = job.prompt.len() as u32;
    let (rows, prefill_us) = match route {
        Some(start::Route::Export(room)) => (0..room.tokens, 700),
        Some(start::Route::Import(room)) => (room.tokens..length, 0),
        None => (0..length, 700),
    };
    let scored = rows.map(|row| row + 1).filter(|position| (job.prompt_logprobs_from..length).contains(position));
    let scores = scored.filter_map(|position| Some(scores(-(position as f32), job.prompt_logprobs.as_ref()?)));
    Box::new(Prefilled { prompt_logprobs: scores.collect(), prefill_us, ..Default::default() })
}

fn scores(logprob: f32, wanted: &LogprobsWanted) -> Logprobs {
    let top_ids: Vec<_> = (100..).take(wanted.top.min(1000) as usize).collect();
    let top_logprobs = top_ids.iter().map(|&id| id as f32 / -7.0).collect();
    Logprobs { logprob, rank: 1, top_ids, top_logprobs, id_logprobs: vec![logprob; wanted.ids.len()] }
}

fn page_names(info: &WorkerInfo, job: &Job) -> Vec<u64> {
    let pairing = info.pairing.clone().unwrap_or_default();
    let (weights, kv_type) = (&pairing.weights, &pairing.kv_type);
    let namespace = Namespace { weights, kv_type, arithmetic: &info.arithmetic, adapter: &[], salt: &job.cache_salt };
    namespace.root().chain(&job.prompt, PAGE_TOKENS, &[]).iter().map(|name| name.short()).collect()
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Worker for Mock {
    type TextFilesStream = BoxStream<'static, Result<FilePiece, Status>>;
    type SessionStream = BoxStream<'static, Result<Report, Status>>;

    async fn describe(&self, _: Request<DescribeRequest>) -> Reply<WorkerInfo> {
        Ok(Response::new(self.info.clone()))
    }

    async fn text_files(&self, _: Request<TextFilesRequest>) -> Reply<Self::TextFilesStream> {
        let pieces: Vec<_> =
            self.files.files().map(|(name, data)| Ok(FilePiece { name: name.into(), data: data.into() })).collect();
        Ok(Response::new(stream::iter(pieces).boxed()))
    }

    async fn session(&self, request: Request<Streaming<Orders>>) -> Reply<Self::SessionStream> {
        let connection = MockConnection {
            info: self.info.clone(),
            controls: self.controls.clone(),
            orders: request.into_inner(),
            assignments: BTreeMap::new(),
            report: Report::default(),
            sequence: 0,
            next_step: Instant::now(),
        };
        let reports =
            stream::unfold(connection, async |mut connection| Some((Ok(connection.next_report().await?), connection)));
        Ok(Response::new(reports.boxed()))
    }

    async fn inspect(&self, _: Request<InspectRequest>) -> Reply<Load> {
        Ok(Response::new(self.controls.lock().load.clone()))
    }

    async fn administer(&self, request: Request<AdminRequest>) -> Reply<AdminReply> {
        let mut controls = self.controls.lock();
        let Controls { load, registry, lacks_adapter_files, .. } = &mut *controls;
        match request.into_inner().kind {
            Some(admin_request::Kind::SetRole(SetRole { role, if_epoch })) => {
                if if_epoch.is_some_and(|epoch| epoch != load.role_epoch) {
                    return Err(Status::aborted("the role has changed"));
                }
                (load.role, load.role_epoch) = (role, load.role_epoch + 1);
            }
            Some(admin_request::Kind::SetAdapter(record)) if registry.is_news(&record.clone().into()) => {
                if *lacks_adapter_files && record.path.is_some() {
                    return Err(Status::invalid_argument("no such folder"));
                }
                // An adapter's contents are its path.
                registry.insert(AdapterRecord { digest: record.path().into(), ..record }.into());
                let loaded = registry.records().filter(|record| record.path.is_some());
                load.adapters = loaded.map(|it| Adapter { name: it.name.clone(), digest: it.digest.clone() }).collect();
                load.adapter_epoch += 1;
            }
            _ => {}
        }
        let adapter_records = registry.records().cloned().map(Into::into).collect();
        Ok(Response::new(AdminReply { load: Some(load.clone()), adapter_records, ..Default::default() }))
    }

    async fn offer(&self, _: Request<PageOffer>) -> Reply<OfferReply> {
        Err(Status::unimplemented("a mock worker has no pages"))
    }

    async fn probe(&self, _: Request<ProbeRequest>) -> Reply<ProbeReply> {
        Err(Status::unimplemented("a mock worker has no transport"))
    }
}
