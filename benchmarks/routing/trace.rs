//! Measures cache hits and balance on a trace, for four workers whose caches hold a quarter of its distinct tokens.
//!
//! A worker computes prompts one at a time, in order, and keeps pages by least recent use. Answers hold a slot but no
//! pages. The ideal is one such cache of the whole size, which sees each prompt at its arrival.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use baton_protocol::{CacheChanges, Load, StepCost};
use baton_routing::placement::{AttemptHistory, Demand, Fleet, LoadReservation, PrefixHolder, place};
use baton_routing::{Policy, WorkerId};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Deserialize;

use crate::{PAGE_TOKENS, page_name, profile, settings};

const WORKERS: usize = 4;
const BLOCK_PAGES: usize = 512 / PAGE_TOKENS;
const STEP: f64 = 0.01;
/// One network carries five gigabytes a second, and the other is too slow to be worth using.
const LINKS: [(&str, f64); 2] = [("predicted-time", 2e-10), ("predicted-time, no fetching", 1e-6)];

#[derive(Deserialize)]
struct Line {
    timestamp: f64,
    input_length: u32,
    output_length: u32,
    hash_ids: Vec<u64>,
}

struct Request {
    arrival: f64,
    demand: Demand,
}

impl Request {
    fn new(line: Line) -> Self {
        let pages = (line.input_length as usize).saturating_sub(1) / PAGE_TOKENS;
        let names = line.hash_ids.iter().flat_map(|&block| (0..BLOCK_PAGES).map(move |page| page_name(block, page)));
        let demand = Demand {
            prompt_tokens: line.input_length,
            max_tokens: line.output_length,
            choices: 1,
            names: vec![names.take(pages).collect()],
            queue_timeout: Duration::from_secs(1 << 30),
            ..Demand::default()
        };
        Self { arrival: line.timestamp / 1e3, demand }
    }

    fn names(&self) -> &Arc<[u64]> {
        &self.demand.names[0]
    }
}

#[derive(Default)]
struct Cache {
    capacity: usize,
    last_use: FxHashMap<u64, u64>,
    /// This lists every use, oldest first. Only a page's last one counts.
    uses: VecDeque<(u64, u64)>,
    clock: u64,
}

impl Cache {
    fn overlap(&self, names: &[u64]) -> usize {
        names.iter().take_while(|name| self.last_use.contains_key(name)).count()
    }

    /// Gives the evicted pages. Later pages count as older, so leaves go first.
    fn keep(&mut self, names: &[u64]) -> Vec<u64> {
        for &name in names.iter().rev() {
            self.clock += 1;
            self.last_use.insert(name, self.clock);
            self.uses.push_back((name, self.clock));
        }
        let mut evicted = Vec::new();
        while self.last_use.len() > self.capacity {
            let (name, time) = self.uses.pop_front().expect("each page has a use");
            if self.last_use.get(&name) == Some(&time) {
                self.last_use.remove(&name);
                evicted.push(name);
            }
        }
        evicted
    }
}

#[derive(Default)]
struct Worker<'a> {
    cache: Cache,
    /// The first prompt is the one being computed.
    queue: VecDeque<(&'a Request, Option<PrefixHolder>, LoadReservation)>,
    requests: u64,
    computed_tokens: u64,
}

enum Due {
    Prefill(usize),
    Answer(LoadReservation),
}

struct Replay<'a> {
    fleet: Fleet,
    cost: StepCost,
    transfer_byte: f64,
    workers: Vec<Worker<'a>>,
    /// Entries are ordered by microsecond, and then in the order of planning.
    agenda: BTreeMap<(u64, usize), Due>,
    planned: usize,
    hit_pages: usize,
    fetched_pages: usize,
    first_token_sum: f64,
}

impl<'a> Replay<'a> {
    fn run(requests: &'a [Request], policy: Policy, cost: StepCost, transfer_byte: f64, capacity: usize) -> Self {
        let mut fleet = Fleet::new(settings(policy));
        let worker = |_| {
            fleet.add(profile(capacity), Load { cost, transfer_byte: Some(transfer_byte), ..Load::default() });
            Worker { cache: Cache { capacity, ..Cache::default() }, ..Worker::default() }
        };
        let workers = (0..WORKERS).map(worker).collect();
        let agenda = BTreeMap::new();
        let mut replay = Self {
            fleet,
            cost,
            transfer_byte,
            workers,
            agenda,
            planned: 0,
            hit_pages: 0,
            fetched_pages: 0,
            first_token_sum: 0.0,
        };
        for request in requests {
            replay.advance(request.arrival);
            let placement =
                place(&replay.fleet, &request.demand, &AttemptHistory::default()).expect("queues are long enough");
            let (reservation, _) = replay.fleet.reserve(&placement, &request.demand);
            let index = placement.main.0 as usize;
            replay.workers[index].queue.push_back((request, placement.prefix_source, reservation));
            if replay.workers[index].queue.len() == 1 {
                replay.begin_prefill(index, request.arrival);
            }
        }
        replay.advance(f64::INFINITY);
        replay
    }

    fn plan(&mut self, time: f64, due: Due) {
        self.planned += 1;
        self.agenda.insert(((time * 1e6) as u64, self.planned), due);
    }

    fn advance(&mut self, until: f64) {
        while let Some(entry) = self.agenda.first_entry().filter(|entry| entry.key().0 as f64 <= until * 1e6) {
            match entry.remove_entry() {
                ((micros, _), Due::Prefill(index)) => self.end_prefill(index, micros as f64 / 1e6),
                (_, Due::Answer(reservation)) => self.fleet.release(reservation),
            }
        }
    }

    fn begin_prefill(&mut self, index: usize, now: f64) {
        let Some(&(request, source, _)) = self.workers[index].queue.front() else { return };
        let own = self.workers[index].cache.overlap(request.names());
        let offered = |source: PrefixHolder| &request.names()[..source.tokens as usize / PAGE_TOKENS];
        let held =
            source.map_or(own, |source| own.max(self.workers[source.worker.0 as usize].cache.overlap(offered(source))));
        self.hit_pages += held;
        self.fetched_pages += held - own;
        let (from, to) = ((held * PAGE_TOKENS) as u32, request.demand.prompt_tokens);
        self.workers[index].requests += 1;
        self.workers[index].computed_tokens += u64::from(to - from);
        let fetch = (held - own) as f64 * self.fleet.settings().page_bytes as f64 * self.transfer_byte;
        self.plan(now + STEP + fetch + self.cost.prefill(from, to), Due::Prefill(index));
    }

    fn end_prefill(&mut self, index: usize, now: f64) {
        let (request, _, mut reservation) = self.workers[index].queue.pop_front().expect("it was computing one");
        let evicted = self.workers[index].cache.keep(request.names());
        let kept = &request.names()[..self.workers[index].cache.overlap(request.names())];
        let changes = CacheChanges { removed: evicted, added: kept.to_vec(), ..CacheChanges::default() };
        self.fleet.update_cache(WorkerId(index as u64), &changes);
        self.fleet.prefilled(&mut reservation);
        self.first_token_sum += now - request.arrival;
        self.plan(now + STEP * f64::from(request.demand.max_tokens), Due::Answer(reservation));
        self.begin_prefill(index, now);
    }

    fn peak_over_mean(&self, load: impl Fn(&Worker) -> u64) -> f64 {
        let loads = || self.workers.iter().map(&load);
        loads().max().unwrap_or(0) as f64 * WORKERS as f64 / loads().sum::<u64>() as f64
    }
}

pub fn run(trace: &str) -> serde_json::Result<()> {
    let requests =
        trace.lines().map(|line| serde_json::from_str(line).map(Request::new)).collect::<Result<Vec<_>, _>>()?;
    let all_pages = || requests.iter().flat_map(|request| request.names().iter());
    let (pages, capacity) = (all_pages().count(), all_pages().collect::<FxHashSet<_>>().len() / 4 / WORKERS);
    let mut ideal = Cache { capacity: capacity * WORKERS, ..Cache::default() };
    let mut ideal_hits = 0;
    for request in &requests {
        ideal_hits += ideal.overlap(request.names());
        ideal.keep(request.names());
    }
    let percent = |part: usize, whole: usize| 100.0 * part as f64 / whole as f64;
    println!(
        "{} requests, {capacity} pages a worker; the ideal cache hits {:.1}%\n",
        requests.len(),
        percent(ideal_hits, pages)
    );
    println!(
        "| Utilization | Policy | Hits, of ideal | Fetched, of hits | Peak/mean tokens | Peak/mean requests | First token |"
    );
    println!("|---|---|---|---|---|---|---|");

    let span = requests.last().map_or(0.0, |request| request.arrival);
    for utilization in [0.1, 0.5, 0.8] {
        // At this speed the workers would be this busy if nothing were cached.
        let token = utilization * span * WORKERS as f64 / (pages * PAGE_TOKENS) as f64;
        let predicted = LINKS.map(|(name, link)| (name, Policy::PredictedTime, link));
        for (name, policy, transfer_byte) in
            predicted.into_iter().chain([("round-robin", Policy::RoundRobin, LINKS[0].1)])
        {
            let replay =
                Replay::run(&requests, policy, StepCost { step: STEP, token, attention: 0.0 }, transfer_byte, capacity);
            println!(
                "| {:.0}% | {name} | {:.1}% | {:.1}% | {:.2} | {:.2} | {:.2} s |",
                100.0 * utilization,
                percent(replay.hit_pages, ideal_hits),
                percent(replay.fetched_pages, replay.hit_pages),
                replay.peak_over_mean(|worker| worker.computed_tokens),
                replay.peak_over_mean(|worker| worker.requests),
                replay.first_token_sum / requests.len() as f64,
            );
        }
    }
    Ok(())
}
