//! The simulated shell around a router's core.

use std::collections::BTreeMap;
use std::time::Duration;

use baton_protocol::{Job, Report, WorkerInfo};
use baton_routing::{
    Balancer, Dispatcher, JobId, JobTerms, LiveVersion, Release, RoleChange, RoutedJob, RouterAction, VersionKey,
    WorkerId, WorkerState, choose_version,
};
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::clients::ClientRecord;
use crate::config::SimConfig;
use crate::links::SimLinks;
use crate::model::weights_number;
use crate::network::{NodeMessage, SimNetwork};

pub struct SimRouter {
    core: Dispatcher,
    queue_timeout: Duration,
    /// The link to each worker that has sent its first report.
    links: BTreeMap<WorkerId, usize>,
    /// The request of each open job.
    requests: BTreeMap<JobId, usize>,
}

impl SimRouter {
    pub fn new(config: &SimConfig, seed: u64) -> Self {
        let core = Dispatcher::new(config.routing, config.balance.then(Balancer::default), StdRng::seed_from_u64(seed));
        Self { core, queue_timeout: config.queue_timeout, links: BTreeMap::new(), requests: BTreeMap::new() }
    }

    pub fn worker_count(&self) -> usize {
        self.links.len()
    }

    pub fn has_leftovers(&self) -> bool {
        self.core.job_count() > 0 || self.core.fleet().workers().iter().any(|worker| worker.has_reservations())
    }

    pub fn submit(&mut self, request: usize, record: &ClientRecord, now: Duration) {
        let terms = JobTerms {
            tenant: record.tenant.clone(),
            version: self.version_for(request, &record.job),
            arrived: now,
            queue_timeout: self.queue_timeout,
            ..JobTerms::default()
        };
        let job = RoutedJob::new(record.job.clone(), terms, self.core.page_namer());
        self.requests.insert(self.core.submit(job, now), request);
    }

    /// Chooses among the weights that could serve the job, as a router does when no admin has set their shares.
    fn version_for(&self, request: usize, job: &Job) -> VersionKey {
        let has_adapter = |worker: &WorkerState| job.adapter.iter().all(|it| worker.load().adapters.contains(it));
        let mut versions = BTreeMap::new();
        for worker in self.core.fleet().workers().iter().filter(|it| !it.is_draining() && has_adapter(it)) {
            let id = worker.weights().digest.as_str();
            let version = versions.entry(id).or_insert(LiveVersion { id, is_paused: true, ..LiveVersion::default() });
            version.accepting += 1;
            version.is_paused &= worker.is_paused();
        }
        let live = Vec::from_iter(versions.into_values());
        let chosen = choose_version(&Release::default(), &live, request as u64);
        chosen.map_or_else(VersionKey::default, |index| VersionKey { weights: live[index].id.into(), settings: None })
    }

    /// The client hangs up, or a stop string ends one of its choices.
    pub fn cancel(&mut self, request: usize, choice: Option<u32>, record: &mut ClientRecord, now: Duration) {
        let Some((&job, _)) = self.requests.iter().find(|(_, open)| **open == request) else { return };
        match choice {
            None => self.core.cancel(job, now),
            // A stop string needs text, and there is none yet.
            Some(_) if record.prompt.is_none() => {}
            Some(choice) => {
                self.core.cancel_choice(job, choice, now);
                record.stopped.push(choice);
            }
        }
    }

    /// A job whose version has lost its workers before the job began may have any other.
    pub fn tick(&mut self, now: Duration) {
        for (id, mut job) in self.core.withdraw(|job| job.is_stranded() && *job.version() != VersionKey::default()) {
            let (request, adapter) = (self.requests.remove(&id).expect("it is open"), job.adapter().cloned());
            job.redirect(adapter, VersionKey::default(), self.core.page_namer());
            self.requests.insert(self.core.submit(job, now), request);
        }
        self.core.tick(now);
    }

    fn worker_at(&self, link: usize) -> Option<WorkerId> {
        self.links.iter().find(|(_, known)| **known == link).map(|(&worker, _)| worker)
    }

    /// A worker joins with its first report, for which `describe` is called.
    pub fn take_report(&mut self, link: usize, report: Report, describe: impl FnOnce() -> WorkerInfo, now: Duration) {
        let worker = self.worker_at(link).unwrap_or_else(|| {
            let load = report.load.clone().expect("a first report has the load");
            let worker = self.core.add_worker(&describe(), load, [0; 32]);
            self.links.insert(worker, link);
            worker
        });
        self.core.report(worker, report, now);
    }

    pub fn lose_link(&mut self, link: usize, now: Duration) {
        if let Some(worker) = self.worker_at(link) {
            self.links.remove(&worker);
            self.core.remove_worker(worker, now);
        }
    }

    /// Carries out what the core has decided, and gives the requests that have ended.
    pub fn act(&mut self, records: &mut [ClientRecord], links: &mut SimLinks, network: &mut SimNetwork) -> Vec<usize> {
        let mut ended = Vec::new();
        while let Some(action) = self.core.next_action() {
            match action {
                RouterAction::Order { worker, assignment, order } => {
                    let Some(&link) = self.links.get(&worker) else { continue };
                    if network.happens(network.hazards.duplicate) {
                        links.send(link, NodeMessage::Order { link, assignment, order: order.clone() }, network);
                    }
                    links.send(link, NodeMessage::Order { link, assignment, order }, network);
                }
                RouterAction::SetRole(RoleChange { worker, role, if_epoch }) => {
                    network
                        .post(links[self.links[&worker]].node, NodeMessage::SetRole { role, if_epoch: Some(if_epoch) });
                }
                RouterAction::Prompt(job, prompt) => {
                    let record = &mut records[self.requests[&job]];
                    record.weights = Some(weights_number(&prompt.weights));
                    let earlier = record.prompt.replace(prompt);
                    assert!(earlier.is_none(), "a client got its prompt's results twice");
                }
                RouterAction::Token { job, token, .. } => {
                    let record = &mut records[self.requests[&job]];
                    assert!(record.prompt.is_some(), "a client got a token before its prompt's results");
                    record.tokens[token.choice as usize].push((token.id, network.now()));
                    record.token_weights[token.choice as usize].extend(record.weights);
                }
                RouterAction::Weights(job, weights) => {
                    records[self.requests[&job]].weights = Some(weights_number(&weights));
                }
                RouterAction::Failover { job, failover, detail, .. } => {
                    records[self.requests[&job]].failovers.push((failover.cause, detail))
                }
                RouterAction::End(job, ending, _) => {
                    let request = self.requests.remove(&job).expect("a request ended twice");
                    records[request].ending = Some(ending);
                    ended.push(request);
                }
            }
        }
        ended
    }
}
