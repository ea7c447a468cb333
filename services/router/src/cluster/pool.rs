//! The workers of one model that can pair with each other, and the jobs on them.
//!
//! One lock guards it all. It is taken once for each report, which holds a whole step's tokens.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use baton_kv::{MediaSpan, Namespace};
use baton_routing::balance::Balancer;
use baton_routing::placement::{self, Demand, Pin, Presence, Settings, WorkerId};
use baton_routing::recovery::{Action, Attempt, Dispatcher, JobId, LegId, WORKER_GRACE};
use baton_wire::AdapterLedger;
use baton_wire::internal::{
    AdapterRecord, Cancel, Event, Load, Pairing, PrefixSource, Report, Role, Room, SetRole, WorkerInfo, event, order,
    start,
};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

use super::adapters::Ledger;
use super::edition::Edition;
use super::flight::Flight;
use super::member::{self, Member};
use super::metrics::ModelMetrics;
use super::offer::Offer;
use super::{Refusal, ServedModel, Shared, Tenant};
use crate::RoutingArgs;

pub struct Pool {
    /// The served name.
    pub name: String,
    /// The first worker's card. The others pair with it.
    pub founder: WorkerInfo,
    pub metrics: ModelMetrics,
    pub ledger: Ledger,
    pub pairing: Pairing,
    args: RoutingArgs,
    epoch: Instant,
    offer: RwLock<Arc<Offer>>,
    state: Mutex<State>,
}

struct State {
    dispatcher: Dispatcher,
    balancer: Option<Balancer>,
    members: FxHashMap<WorkerId, Member>,
    flights: FxHashMap<JobId, Box<Flight>>,
    arithmetics: Vec<String>,
}

impl Pool {
    pub(super) fn new(shared: &Shared, founder: WorkerInfo, edition: &Arc<Edition>) -> Self {
        let (args, pairing) = (&shared.args, founder.pairing.clone().unwrap_or_default());
        let settings = Settings {
            policy: args.policy.into(),
            disaggregate: args.disaggregate.into(),
            first_token_target: args.first_token_target_ms,
            token_gap_target: args.token_gap_target_ms,
            page_tokens: pairing.page_tokens,
            page_bytes: founder.page_bytes,
        };
        let state = State {
            dispatcher: Dispatcher::new(settings),
            balancer: args.balance.then(Balancer::default),
            members: FxHashMap::default(),
            flights: FxHashMap::default(),
            arithmetics: Vec::new(),
        };
        let name = edition.model.served_name.clone();
        Self {
            metrics: shared.metrics.for_model(&name),
            ledger: shared.ledgers.of(&name, &pairing.weights),
            name,
            founder,
            pairing,
            args: args.clone(),
            epoch: Instant::now(),
            offer: RwLock::new(Arc::new(Offer::new(&[], &AdapterLedger::default(), &[], edition))),
            state: Mutex::new(state),
        }
    }

    pub fn offer(&self) -> Arc<Offer> {
        self.offer.read().clone()
    }

    /// Enters adapter calls in the ledger, and offers only what it then allows.
    pub(super) fn record<'a>(&self, records: impl IntoIterator<Item = &'a AdapterRecord>) {
        for record in records {
            self.ledger.send_if_modified(|ledger| ledger.insert(record.clone()));
        }
        self.publish_offer(&self.state.lock());
    }

    /// In the order in which they joined.
    pub fn members(&self) -> Vec<(Member, Presence)> {
        let state = self.state.lock();
        let workers = state.dispatcher.fleet.workers().iter();
        workers.filter_map(|worker| Some((state.members.get(&worker.id)?.clone(), worker.presence))).collect()
    }

    pub fn load_of(&self, id: &str) -> Option<Load> {
        self.state.lock().members.values().find(|member| member.card.id == id).map(|member| member.load.clone())
    }

    pub fn open_jobs(&self) -> usize {
        self.state.lock().dispatcher.open_jobs()
    }

    pub fn unplaced_jobs(&self) -> usize {
        self.state.lock().dispatcher.unplaced().count()
    }

    pub fn indexed_pages(&self) -> usize {
        self.state.lock().dispatcher.fleet.workers().iter().map(|worker| worker.cache.pages()).sum()
    }

    pub fn join(&self, member: Member) -> anyhow::Result<WorkerId> {
        let mut state = self.state.lock();
        ensure!(state.find(&member.card.id).is_none(), "it is already connected under another address");
        let known = state.arithmetics.iter().position(|known| *known == member.card.arithmetic);
        let arithmetic = known.unwrap_or_else(|| {
            state.arithmetics.push(member.card.arithmetic.clone());
            state.arithmetics.len() - 1
        });
        let page_tokens = self.pairing.page_tokens;
        let pages = u64::max(
            member.card.kv_tokens / u64::from(page_tokens),
            member.load.pages.unwrap_or_default().total.into(),
        );
        let id = state.dispatcher.fleet.add(member.profile(arithmetic), member.status(page_tokens), pages as usize);
        state.members.insert(id, member);
        self.publish_offer(&state);
        Ok(id)
    }

    pub fn leave(&self, worker: WorkerId) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        state.members.remove(&worker);
        state.dispatcher.lose_worker(worker, now - self.epoch);
        self.publish_offer(&state);
        self.act(&mut state, now);
    }

    pub fn set_presence(&self, worker: WorkerId, presence: Presence) {
        if let Some(worker) = self.state.lock().dispatcher.fleet.get_mut(worker) {
            worker.presence = presence;
        }
    }

    pub fn is_idle(&self, worker: WorkerId) -> bool {
        self.state.lock().dispatcher.fleet.get(worker).is_none_or(|worker| !worker.has_bookings())
    }

    pub fn is_stopping(&self, worker: WorkerId) -> bool {
        self.state.lock().members.get(&worker).is_some_and(|member| member.load.draining && !member.load.cordoned)
    }

    pub fn apply(&self, worker: WorkerId, report: Report) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        // The cache first: a client that gets its last token may send the next turn at once.
        if let (Some(changes), Some(worker)) = (&report.cache, state.dispatcher.fleet.get_mut(worker)) {
            worker.cache.apply(changes.reset, &changes.removed, &changes.added);
        }
        let mut tokens = 0;
        for event in report.events {
            tokens += u64::from(self.take_event(&mut state, event, now));
            self.act(&mut state, now);
        }
        self.metrics.generated_tokens.inc_by(tokens);
        if let Some(load) = report.load {
            self.take_load(&mut state, worker, load);
        }
    }

    /// Lets time pass, and gives the role changes that the balancer wants.
    pub fn tick(&self) -> Vec<(Member, SetRole)> {
        let (state, now) = (&mut *self.state.lock(), Instant::now());
        state.dispatcher.tick(now - self.epoch);
        self.act(state, now);
        let changes =
            state.balancer.as_mut().map(|balancer| balancer.observe(&state.dispatcher.fleet, now - self.epoch));
        let requests = changes.into_iter().flatten().filter_map(|change| {
            let role = if change.role == placement::Role::Prefill { Role::Prefill } else { Role::Decode };
            Some((
                state.members.get(&change.worker)?.clone(),
                SetRole { role: role.into(), if_epoch: Some(change.if_epoch) },
            ))
        });
        requests.collect()
    }

    /// Gives up the jobs that found no worker here, if `serving` can run them.
    pub fn hand_over(&self, serving: &Arc<Pool>) {
        let state = &mut *self.state.lock();
        for id in Vec::from_iter(state.dispatcher.unplaced()) {
            let flight = state.flights.get(&id).filter(|flight| flight.may_move());
            let successor = flight.and_then(|it| ServedModel::successor(self, it.job.adapter.as_ref(), serving));
            if let Some(successor) = successor
                && let Some(flight) = state.flights.remove(&id)
            {
                state.dispatcher.withdraw(id);
                flight.redirect(successor);
            }
        }
    }

    /// A refused flight has been told so, like any other that ends.
    pub fn submit(&self, flight: Box<Flight>) -> Result<JobId, Refusal> {
        let mut demand = self.demand(&flight);
        let choices: Vec<u32> = flight.job.choices.iter().map(|choice| choice.index).collect();
        let (mut state, now) = (self.state.lock(), Instant::now());
        let placed = state.pin(&flight.options.pin).and_then(|pin| {
            demand.pin = pin;
            Ok(state.dispatcher.submit(demand, &choices, now - self.epoch)?)
        });
        match &placed {
            Ok(id) => {
                state.flights.insert(*id, flight);
                self.act(&mut state, now);
            }
            Err(refusal) => flight.fail(refusal.clone(), now),
        }
        placed
    }

    pub fn cancel(&self, job: JobId, choice: Option<u32>) {
        let mut state = self.state.lock();
        match choice {
            Some(choice) => state.dispatcher.cancel_choice(job, choice),
            None => state.dispatcher.cancel(job),
        }
        self.act(&mut state, Instant::now());
    }

    pub fn abort(&self, matches: impl Fn(&Tenant, &str) -> bool) -> usize {
        let state = &mut *self.state.lock();
        let mut count = 0;
        for (&id, flight) in state.flights.iter_mut().filter(|(_, it)| matches(&it.options.tenant, &it.job.request_id))
        {
            flight.mark_aborted();
            state.dispatcher.cancel(id);
            count += 1;
        }
        self.act(state, Instant::now());
        count
    }

    fn demand(&self, flight: &Flight) -> Demand {
        let (job, options, now) = (&flight.job, &flight.options, Instant::now());
        let waited = now - flight.arrived;
        let until_deadline = options.call.as_ref().map_or(Duration::MAX, |call| call.end - now);
        // The model had a worker a moment ago, so another may be about to take its place.
        let worker_wait = options
            .worker_wait(self.args.queue_timeout_ms, self.args.wait_for_workers)
            .saturating_sub(waited)
            .max(WORKER_GRACE);
        // The last token is always run, and so is each one whose successor is scored or whose state is wanted.
        let mut reusable = if job.hidden_states { 0 } else { job.prompt.len().saturating_sub(1) };
        if job.prompt_logprobs.is_some() {
            reusable = reusable.min(job.prompt_logprobs_from.saturating_sub(1) as usize);
        }
        let spans =
            job.images.iter().map(|image| MediaSpan::new(image.start as usize, image.length as usize, &image.data));
        let media: Vec<_> = spans.collect();
        let names = |arithmetic: &String| {
            let namespace = Namespace {
                weights: &self.pairing.weights,
                kv_type: &self.pairing.kv_type,
                arithmetic,
                adapter: job.adapter.as_ref().map_or(&[], |adapter| &adapter.digest),
                salt: &job.cache_salt,
            };
            let chain = namespace.root().chain(&job.prompt[..reusable], self.pairing.page_tokens as usize, &media);
            chain.iter().map(|name| name.short()).collect()
        };
        Demand {
            prompt_tokens: job.prompt.len() as u32,
            max_tokens: job.max_tokens,
            open_ended: job.open_ended,
            choices: job.choices.len() as u32,
            names: self.offer().arithmetics.iter().map(names).collect(),
            reads_prompt: job.prompt_logprobs.is_some() || job.hidden_states,
            adapter: job.adapter.as_ref().map(member::adapter_key),
            pin: Pin::default(),
            tenant: options.tenant.weighted(),
            priority: job.priority,
            patience: options
                .queue_timeout_within(self.args.queue_timeout_ms)
                .saturating_sub(waited)
                .min(until_deadline),
            worker_wait: if options.pin.is_empty() { worker_wait } else { Duration::ZERO },
        }
    }

    /// Says whether the event was a token of an answer.
    fn take_event(&self, state: &mut State, event: Event, now: Instant) -> bool {
        let (leg, dispatcher) = (LegId(event.assignment), &mut state.dispatcher);
        let Some(flight) = state.flights.get_mut(&leg.job()) else { return false };
        match event.kind {
            Some(event::Kind::Token(token)) if dispatcher.token(leg, token.choice, token.id, token.finish != 0) => {
                if flight.token(token.into(), now, &self.metrics).is_err() {
                    dispatcher.cancel(leg.job());
                }
                return true;
            }
            Some(event::Kind::PromptOutputs(mut readings)) if dispatcher.is_live(leg) => {
                flight.prompt_readings(leg, &mut readings);
            }
            Some(event::Kind::Prefilled(prefilled)) if dispatcher.is_live(leg) => {
                flight.prefilled(leg, prefilled);
                dispatcher.prefilled(leg);
            }
            Some(event::Kind::Ended(ended)) if dispatcher.is_live(leg) => {
                dispatcher.ended(leg, member::outcome(&ended), now - self.epoch);
                flight.ended(ended);
            }
            Some(event::Kind::Aborted(_)) => {
                flight.mark_aborted();
                dispatcher.cancel(leg.job());
            }
            _ => {}
        }
        false
    }

    fn take_load(&self, state: &mut State, id: WorkerId, load: Load) {
        let (Some(member), Some(worker)) = (state.members.get_mut(&id), state.dispatcher.fleet.get_mut(id)) else {
            return;
        };
        let old = std::mem::replace(&mut member.load, load);
        worker.report(member.status(self.pairing.page_tokens));
        let standing = |load: &Load| (load.role, load.draining, load.cordoned);
        if standing(&old) != standing(&member.load) || old.adapters != member.load.adapters {
            self.publish_offer(state);
        }
    }

    fn publish_offer(&self, state: &State) {
        let (members, last) = (Vec::from_iter(state.members.values()), self.offer().edition.clone());
        let offer = Offer::new(&members, &self.ledger.borrow(), &state.arithmetics, &last);
        if offer.edition.key != last.key {
            tracing::info!(model = self.name, "now using another chat template or other generation settings");
        }
        *self.offer.write() = Arc::new(offer);
    }

    /// Carries out what the dispatcher has decided.
    fn act(&self, state: &mut State, now: Instant) {
        while let Some(action) = state.dispatcher.next_action() {
            match action {
                Action::Start(attempt) => self.start(state, attempt, now),
                Action::Cancel { worker, leg, choice } => {
                    if let Some(member) = state.members.get(&worker) {
                        member.send(leg, order::Kind::Cancel(Cancel { choice }));
                    }
                }
                Action::Open(job) => state.flights.get_mut(&job).into_iter().for_each(|flight| flight.open(now)),
                Action::Retry(job, cause, culprit) => {
                    if let Some(flight) = state.flights.get_mut(&job) {
                        flight.retry(cause, culprit, now, &self.metrics);
                    }
                }
                Action::End(job, end) => state.flights.remove(&job).into_iter().for_each(|flight| flight.end(end, now)),
            }
        }
    }

    fn start(&self, state: &mut State, attempt: Attempt, now: Instant) {
        let Attempt { leg, plan, room_tokens: tokens, decoded_tokens, .. } = attempt;
        let (Some(flight), Some(main)) = (state.flights.get_mut(&leg.job()), state.members.get(&plan.main)) else {
            return;
        };
        let exporter = plan.exporter.and_then(|id| state.members.get(&id));
        let donor = plan.donor.and_then(|donor| {
            let card = &state.members.get(&donor.worker)?.card;
            Some(PrefixSource { id: card.id.clone(), address: card.address.clone(), tokens: donor.tokens })
        });
        self.metrics.count_attempt(exporter.is_some(), donor.is_some());
        let mut start = flight.start(attempt, &exporter.unwrap_or(main).card, &main.card, now);
        let Some(exporter) = exporter else {
            start.prefix_source = donor;
            return main.send(leg, order::Kind::Start(start));
        };
        let id: [u8; 16] = rand::random();
        let room = |peer: &WorkerInfo| Room {
            id: id.into(),
            peer_id: peer.id.clone(),
            peer_address: peer.address.clone(),
            tokens,
        };
        let mut export = start.clone();
        (export.route, export.prefix_source) = (Some(start::Route::Export(room(&main.card))), donor);
        export.decoded_tokens = decoded_tokens;
        start.route = Some(start::Route::Import(room(&exporter.card)));
        main.send(leg, order::Kind::Start(start));
        exporter.send(leg.export(), order::Kind::Start(export));
    }
}

impl State {
    fn find(&self, id: &str) -> Option<(WorkerId, Role)> {
        self.members.iter().find(|(_, member)| member.card.id == id).map(|(&id, member)| (id, member.load.role()))
    }

    /// A worker is pinned in its own role. Of two that are alike, the first computes the prompt.
    fn pin(&self, ids: &[String]) -> Result<Pin, Refusal> {
        let invalid = |message| Refusal::Invalid { field: Some("worker"), message };
        let find =
            |id: &String| self.find(id).ok_or_else(|| invalid(format!("no worker `{id:.64}` serves this model")));
        let (prefill, decode) = match ids.iter().map(find).collect::<Result<Vec<_>, _>>()?[..] {
            [] => (None, None),
            [(id, Role::Prefill)] => (Some(id), None),
            [(id, _)] => (None, Some(id)),
            [(decode, Role::Decode), (prefill, Role::Prefill | Role::Both)]
            | [(decode, Role::Both), (prefill, Role::Prefill)] => (Some(prefill), Some(decode)),
            [(prefill, _), (decode, _)] => (Some(prefill), Some(decode)),
            _ => return Err(invalid("a request can pin two workers at most".into())),
        };
        Ok(Pin { prefill, decode })
    }
}
