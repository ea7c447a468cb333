//! Faults one after another under load. No answer may be wrong or fail, and no page may stay held.

use std::cell::Cell;
use std::time::Duration;

use baton_fixtures::generated::GeneratedLlama;
use baton_tests::{Answer, Ask, Cluster, Model, Router, Worker, prompt, single_worker_answers, until};
use clap::{Args, ValueEnum};
use futures::future::join_all;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;

use crate::network::Network;

const ROLES: [&str; 4] = ["prefill", "prefill", "decode", "decode"];
const CLIENTS: u64 = 8;
const WINDOW: usize = 40;
/// The router gives a silent worker up after three seconds, so some outages are noticed and some are not.
const OUTAGE_MS: std::ops::Range<u64> = 200..5000;
const CALM: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct ChaosArgs {
    /// How many faults to inject
    #[arg(long, default_value_t = 100)]
    faults: usize,
    /// Picks the faults and the requests; timing still differs between runs
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The workers' --transport
    #[arg(long, default_value = "tcp")]
    transport: String,
    /// What the model's layers keep of earlier tokens
    #[arg(long, value_enum, default_value = "full")]
    layers: Layers,
}

#[derive(Clone, Copy, ValueEnum)]
enum Layers {
    /// Full attention
    Full,
    /// A sliding window in every layer
    Windowed,
    /// A sliding window in every second layer
    Alternating,
    /// Short convolutions between layers of full attention
    Recurrent,
}

impl Layers {
    fn model(self) -> Model {
        Model::generate(match self {
            Self::Full => GeneratedLlama::tiny(1),
            Self::Windowed => GeneratedLlama::windowed(1, WINDOW),
            Self::Alternating => GeneratedLlama::alternating(1, WINDOW),
            Self::Recurrent => GeneratedLlama::recurrent(1),
        })
    }
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    Freeze,
    CutOff,
    /// A prefill and a decode worker lose each other, while the router still reaches both.
    Estrange,
    Drain,
    HangUps,
    EtcdOutage,
}

/// Dealt in shuffled rounds, so that a short run also meets every kind.
const DECK: [Fault; 10] = {
    use Fault::*;
    [Kill, Kill, Kill, Freeze, Freeze, CutOff, Estrange, Drain, HangUps, EtcdOutage]
};

pub async fn run(args: ChaosArgs) {
    Network::enter();
    let network = Network::build(ROLES.len()).await;
    let (model, asks) = (args.layers.model(), asks(args.seed));
    let expected = single_worker_answers(&model, &asks).await;

    let cluster = Cluster::start_on(Network::HUB, &model, &["--disaggregate", "always"]).await;
    let flags = ["--transport", &args.transport, "--kv-tokens", "8192"];
    let spawn = |(index, role)| Worker::spawn(network.host(index), &cluster.etcd.url, &model, role, &flags);
    let workers: Vec<Worker> = ROLES.into_iter().enumerate().map(spawn).collect();
    let scene = Scene { cluster: &cluster, network: &network, workers: &workers };
    scene.recovered().await;

    let (right, is_over, faults, progress) = Default::default();
    let load = Load { router: &cluster.router, asks, expected, right, is_over, faults, progress };
    let inject = async {
        let mut random = StdRng::seed_from_u64(args.seed);
        let mut deck = DECK;
        for number in 0..args.faults {
            if number % deck.len() == 0 {
                deck.shuffle(&mut random);
            }
            sleep(CALM).await;
            load.can_bear_a_fault().await;
            scene.inject(deck[number % deck.len()], &mut random).await;
            scene.recovered().await;
            load.faults.set(number + 1);
            println!(
                "  {} faults, {} answers, {} failovers",
                number + 1,
                load.right.get(),
                cluster.router.failovers().await
            );
        }
        load.is_over.set(true);
    };
    tokio::join!(
        inject,
        join_all((0..CLIENTS).map(|client| load.client(args.seed * CLIENTS + client, &load.progress[client as usize])))
    );

    let failovers = cluster.router.failovers().await;
    assert!(failovers > 0, "no fault met a request");
    let (faults, answers) = (args.faults, load.right.get());
    cluster.finish().await;
    println!("{faults} faults, {failovers} failovers, {answers} answers: none wrong, none failed, no page held");
}

fn asks(seed: u64) -> Vec<Ask> {
    let mut random = StdRng::seed_from_u64(seed);
    let ask = |index: u64| {
        let own = prompt(100 + index, random.random_range(1..1500));
        let ask = Ask::new([prompt(index % 3, 100), own].concat()).tokens(random.random_range(20..300));
        match index % 6 {
            0 => ask,
            1 => ask.seeded(index).penalized(),
            2 => ask.seeded(index).choices(3),
            3 => ask.seeded(index).matching("([a-m]{5}[0-9]{5}){12}"),
            4 => ask.scoring_prompt(),
            _ => ask.seeded(index).until_eos(),
        }
    };
    (0..24).map(ask).collect()
}

struct Load<'a> {
    router: &'a Router,
    asks: Vec<Ask>,
    expected: Vec<Answer>,
    right: Cell<u64>,
    is_over: Cell<bool>,
    faults: Cell<usize>,
    /// For each client, how many faults there had been when it sent its request or last got a token.
    progress: [Cell<usize>; CLIENTS as usize],
}

impl Load<'_> {
    /// A router gives a request up at its third lost worker with no token in between, since it may be what kills them. So
    /// the next fault waits while a request has met two.
    async fn can_bear_a_fault(&self) {
        let has_met_two = |progress: &Cell<usize>| self.faults.get() - progress.get() >= 2;
        until("every request to get a token", async || !self.progress.iter().any(has_met_two)).await;
    }

    async fn client(&self, seed: u64, progress: &Cell<usize>) {
        let mut random = StdRng::seed_from_u64(seed);
        while !self.is_over.get() {
            let index = random.random_range(0..self.asks.len());
            // A few salts, so that some prompts are cached and most are not.
            let ask = self.asks[index].clone().salted(&random.random_range(0..4).to_string());
            progress.set(self.faults.get());
            let mut stream = self.router.open(&ask).await;
            while stream.advance().await.unwrap() {
                if stream.so_far.token_count() > 0 {
                    progress.set(self.faults.get());
                }
            }
            stream.so_far.assert_same(&self.expected[index]);
            self.right.set(self.right.get() + 1);
        }
    }
}

struct Scene<'a> {
    cluster: &'a Cluster,
    network: &'a Network,
    workers: &'a [Worker],
}

impl Scene<'_> {
    async fn inject(&self, fault: Fault, random: &mut StdRng) {
        let Self { cluster, network, workers } = self;
        let index = random.random_range(0..workers.len());
        let (worker, outage) = (&workers[index], Duration::from_millis(random.random_range(OUTAGE_MS)));
        println!("{fault:?}: worker {index} ({}), {outage:?}", ROLES[index]);
        match fault {
            Fault::Kill => worker.respawn(),
            Fault::Freeze => {
                worker.freeze();
                sleep(outage).await;
                worker.thaw();
            }
            Fault::CutOff => {
                network.cut_off(index).await;
                sleep(outage).await;
                network.heal(index).await;
            }
            Fault::Estrange => {
                let other = (index + workers.len() / 2) % workers.len();
                tokio::join!(network.estrange(index), network.estrange(other));
                sleep(2 * outage).await;
                tokio::join!(network.heal(index), network.heal(other));
            }
            Fault::Drain => {
                worker.stop().await;
                worker.respawn();
            }
            Fault::HangUps => {
                let hang_up = async |(seed, after_ms)| {
                    let ask = Ask::new(prompt(seed, 2000)).tokens(5000);
                    let _ = tokio::time::timeout(Duration::from_millis(after_ms), cluster.router.generate(&ask)).await;
                };
                join_all((0..20).map(|_| (random.random(), random.random_range(0..500))).map(hang_up)).await;
            }
            Fault::EtcdOutage => {
                cluster.etcd.kill();
                sleep(outage).await;
                cluster.etcd.restart().await;
            }
        }
    }

    async fn recovered(&self) {
        join_all(self.workers.iter().map(|worker| self.cluster.router.sees(worker))).await;
    }
}
