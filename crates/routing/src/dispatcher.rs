//! The state machine of the workers that serve one model together, and of the jobs on them.

use std::time::Duration;

use baton_protocol::{Event, Load, PauseMode, Peer, Report, WorkerInfo};
use rand::rngs::StdRng;
use rustc_hash::FxHashMap;

use crate::action::RouterAction;
use crate::balance::Balancer;
use crate::client::Refusal;
use crate::ids::{JobId, WorkerId};
use crate::job::{JobEnvironment, JobStatus, RoutedJob};
use crate::limits::{MIN_RETRY_AFTER, PAUSE_SPREAD};
use crate::page_names::PageNamer;
use crate::placement::{Fleet, Presence, WorkerProfile, WorkerState};
use crate::record::Ending;
use crate::settings::RoutingSettings;

/// Its shell feeds it jobs, cancels, workers, reports and the time, and after each input takes
/// [actions](Self::next_action) until there are none. Times count from any fixed moment.
#[derive(Debug)]
pub struct Dispatcher {
    env: JobEnvironment,
    namer: PageNamer,
    balancer: Option<Balancer>,
    jobs: FxHashMap<JobId, Box<RoutedJob>>,
    /// The jobs between attempts, each with the time at which it may try again. Some may have ended since.
    parked: Vec<(Duration, JobId)>,
    next_job: u64,
}

impl Dispatcher {
    /// Room ids come from `rng`. They are secrets, so outside a test it must have an unpredictable seed.
    pub fn new(settings: RoutingSettings, balancer: Option<Balancer>, rng: StdRng) -> Self {
        Self {
            env: JobEnvironment::new(Fleet::new(settings), rng),
            namer: PageNamer::new(settings.page_tokens()),
            balancer,
            jobs: FxHashMap::default(),
            parked: Vec::new(),
            next_job: 0,
        }
    }

    pub fn next_action(&mut self) -> Option<RouterAction> {
        self.env.actions.pop_front()
    }

    pub fn fleet(&self) -> &Fleet {
        &self.env.fleet
    }

    /// It changes only when a worker is added.
    pub fn page_namer(&self) -> &PageNamer {
        &self.namer
    }

    /// Gives the worker of the job's main assignment, unless the job is between attempts or has ended.
    pub fn worker_of(&self, id: JobId) -> Option<Peer> {
        Some(self.fleet().get(self.jobs.get(&id)?.main_worker()?)?.profile().peer.clone())
    }

    pub fn job_count(&self) -> usize {
        self.jobs.len()
    }

    /// Counts the jobs that lack a worker, and have given their clients nothing yet.
    pub fn unplaced_jobs(&self) -> usize {
        self.parked_jobs().filter(|job| !job.is_open() && !job.is_paused()).count()
    }

    /// Counts the jobs that wait here for a pause to end.
    pub fn paused_jobs(&self) -> usize {
        self.parked_jobs().filter(|job| job.is_paused()).count()
    }

    fn parked_jobs(&self) -> impl Iterator<Item = &RoutedJob> {
        self.parked.iter().filter_map(|(_, id)| self.jobs.get(id).map(|job| &**job))
    }

    /// `settings` is the key of the worker's template and generation settings.
    pub fn add_worker(&mut self, info: &WorkerInfo, load: Load, settings: [u8; 32]) -> WorkerId {
        let profile = WorkerProfile::new(info, settings, self.namer.add(info));
        self.env.fleet.add(profile, load)
    }

    /// The worker has stopped, died, frozen or been cut off. Its jobs resume elsewhere.
    pub fn remove_worker(&mut self, worker: WorkerId, now: Duration) {
        self.env.fleet.remove(worker);
        let mut lost: Vec<_> = self.jobs.values().filter_map(|job| job.assignment_on(worker)).collect();
        // The oldest jobs get the first pick of the workers that are left.
        lost.sort_unstable();
        for assignment in lost {
            self.update(JobId::of(assignment), now, |job, env| job.assignment_ended(assignment, None, env, now));
        }
    }

    pub fn set_presence(&mut self, worker: WorkerId, presence: Presence) {
        self.env.fleet.set_presence(worker, presence);
    }

    /// Takes a worker's report, and says how many of its tokens were part of an answer.
    pub fn report(&mut self, worker: WorkerId, report: Report, now: Duration) -> u64 {
        if let Some(changes) = &report.cache {
            self.env.fleet.update_cache(worker, changes);
        }
        let mut tokens = 0;
        for (from, event) in report.events {
            let id = JobId::of(from);
            if let Event::Token(token) = event {
                let Some(job) = self.jobs.get_mut(&id) else { continue };
                tokens += u64::from(job.token(from, token, &mut self.env, now));
            } else {
                self.update(id, now, |job, env| job.event(from, event, env, now));
            }
        }
        // The load is from after the events, so it must be compared with the reservations that they leave.
        if let Some(load) = report.load {
            self.update_load(worker, load, now);
        }
        tokens
    }

    fn update_load(&mut self, worker: WorkerId, load: Load, now: Duration) {
        let mode = |load: &Load| load.pause.map(|pause| pause.mode);
        let (Some(state), new_mode) = (self.fleet().get(worker), mode(&load)) else { return };
        let weights_at_change = (mode(state.load()) != new_mode).then(|| state.weights().clone());
        self.env.fleet.update_load(worker, load);
        let Some(weights) = weights_at_change else { return };
        if new_mode == Some(PauseMode::Abort) {
            // The streams that an earlier pause sent back here are as much meant as those on the workers.
            self.abort(|job| job.is_open() && job.is_paused() && *job.version().weights == weights.digest, now);
        }
        let is_over = !self.fleet().workers().iter().any(WorkerState::is_paused);
        for (time, id) in &mut self.parked {
            if self.jobs.get(id).is_some_and(|job| job.is_paused()) {
                *time = if is_over { now } else { now + PAUSE_SPREAD };
            }
        }
        if is_over {
            self.start_parked(now);
        }
    }

    /// A job that is refused at once ends like any other, with a [`RouterAction::End`].
    pub fn submit(&mut self, job: Box<RoutedJob>, now: Duration) -> JobId {
        let id = JobId(self.next_job);
        self.next_job += 1;
        self.jobs.insert(id, job);
        self.update(id, now, |job, env| job.enter(id, env, now));
        if self.jobs.get(&id).is_some_and(|job| job.is_paused()) && self.parked.len() > self.fleet().places() {
            let refusal = Refusal::overloaded("the model is paused, and the queue is full", MIN_RETRY_AFTER);
            self.end(id, Ending::Failed(refusal), now);
            self.parked.pop();
        }
        id
    }

    /// This does nothing to a job that has ended.
    pub fn cancel(&mut self, id: JobId, now: Duration) {
        self.end(id, Ending::Cancelled, now);
    }

    /// Ends one choice, as a stop string does. The job is done when its last choice is.
    pub fn cancel_choice(&mut self, id: JobId, choice: u32, now: Duration) {
        self.update(id, now, |job, env| job.stop_choice(choice, env));
    }

    pub fn abort_one(&mut self, id: JobId, now: Duration) {
        self.end(id, Ending::Aborted, now);
    }

    /// Aborts the jobs that match, and says how many there were.
    pub fn abort(&mut self, mut matches: impl FnMut(&RoutedJob) -> bool, now: Duration) -> usize {
        let ids: Vec<_> = self.jobs.iter().filter(|(_, job)| matches(job)).map(|(&id, _)| id).collect();
        for &id in &ids {
            self.end(id, Ending::Aborted, now);
        }
        ids.len()
    }

    /// Removes and returns the unplaced jobs that match, with no action, so that they can be submitted anew.
    pub fn withdraw(&mut self, matches: impl Fn(&RoutedJob) -> bool) -> Vec<(JobId, Box<RoutedJob>)> {
        let mut withdrawn = Vec::new();
        for (_, id) in &self.parked {
            if self.jobs.get(id).is_some_and(|job| job.may_be_withdrawn() && matches(job)) {
                withdrawn.extend(self.jobs.remove_entry(id));
            }
        }
        withdrawn
    }

    /// Tries parked jobs again, moves streams off draining workers, and lets the balancer look at the load.
    pub fn tick(&mut self, now: Duration) {
        self.env.fleet.unreachable_pairs.expire(now);
        self.start_parked(now);
        if self.fleet().workers().iter().any(|worker| worker.is_draining() && worker.has_reservations()) {
            self.evacuate();
        }
        if let Some(balancer) = &mut self.balancer {
            let changes = balancer.observe(&self.env.fleet, now);
            self.env.actions.extend(changes.into_iter().map(RouterAction::SetRole));
        }
    }

    /// The oldest jobs go first.
    fn start_parked(&mut self, now: Duration) {
        let mut due: Vec<_> = self.parked.extract_if(.., |(time, _)| *time <= now).map(|(_, id)| id).collect();
        due.sort_unstable();
        for id in due {
            self.update(id, now, |job, env| job.start(id, env, now));
        }
    }

    /// Moves the oldest streams off draining workers, but no more of them than the other workers with their weights have
    /// free slots. So the last holder of some weights keeps its streams.
    fn evacuate(&mut self) {
        let fleet = &self.env.fleet;
        let mut free_slots = FxHashMap::<String, u32>::default();
        for worker in fleet.workers().iter().filter(|worker| worker.is_ready()) {
            let free = free_slots.entry(worker.weights().digest.clone()).or_default();
            *free = free.saturating_add(worker.free_slots());
        }
        let is_draining = |worker| fleet.get(worker).is_some_and(WorkerState::is_draining);
        let mut streams: Vec<_> =
            self.jobs.iter_mut().filter(|(_, job)| job.streaming_worker().is_some_and(is_draining)).collect();
        streams.sort_unstable_by_key(|(id, _)| **id);
        for (_, job) in streams {
            if let Some(free @ 1..) = free_slots.get_mut(&*job.version().weights) {
                *free -= 1;
                job.try_to_move(&mut self.env);
            }
        }
    }

    /// Gives an input to a job, unless it has ended, and then parks or ends the job if it says so.
    fn update(
        &mut self,
        id: JobId,
        now: Duration,
        input: impl FnOnce(&mut RoutedJob, &mut JobEnvironment) -> JobStatus,
    ) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        match input(job, &mut self.env) {
            JobStatus::Running => {}
            JobStatus::Parked(until) => self.parked.push((until, id)),
            JobStatus::Ended(ending) => self.end(id, ending, now),
        }
    }

    /// Every job ends here, so no path can leave an assignment running or a reservation behind.
    fn end(&mut self, id: JobId, ending: Ending, now: Duration) {
        let Some(mut job) = self.jobs.remove(&id) else { return };
        job.abandon_attempt(&mut self.env);
        let record = job.into_record(&ending, now);
        self.env.actions.push_back(RouterAction::End(id, ending, record));
    }
}
