//! Faults and changes of weights, one after another, under load through two routers. No answer may be wrong or fail, or
//! mix versions unasked, and no page may stay held.

mod changes;
mod load;
mod references;
mod scene;

use std::time::Duration;

use baton_fixtures::generated::GeneratedLlama;
use baton_tests::{Ask, Cluster, Model, prompt};
use clap::{Args, ValueEnum};
use futures::future::join_all;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;
use tokio::time::sleep;

use crate::network::Network;
use changes::{CHANGES, ChangeHistory, VERSIONS};
use load::{CLIENTS, DrillLoad};
use references::References;
use scene::{FAULTS, ROLES, SECRET, Scene};

const WINDOW: usize = 40;
const CALM: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct ChaosArgs {
    /// How many faults to inject
    #[arg(long, default_value_t = 100)]
    faults: usize,
    /// How many changes of weights to make between the faults, at most one for each
    #[arg(long, default_value_t = 60)]
    changes: usize,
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
    fn shape(self, seed: u64) -> GeneratedLlama {
        match self {
            Self::Full => GeneratedLlama::tiny(seed),
            Self::Windowed => GeneratedLlama::windowed(seed, WINDOW),
            Self::Alternating => GeneratedLlama::alternating(seed, WINDOW),
            Self::Recurrent => GeneratedLlama::recurrent(seed),
        }
    }
}

pub async fn run(args: ChaosArgs) {
    Network::enter();
    let (network, scratch) = (Network::build(ROLES.len()).await, TempDir::new().unwrap());
    let models = [0, 1].map(|version| {
        let folder = scratch.path().join(VERSIONS[version]);
        std::fs::create_dir(&folder).unwrap();
        args.layers.shape(1 + version as u64).write(&folder).unwrap();
        Model::at(folder)
    });
    let references = References::new(&models, asks(args.seed)).await;

    let flags = ["--disaggregate=always", SECRET];
    let cluster = Cluster::start_on(Network::HUB, &models[0], &flags).await;
    let second = cluster.another_router(&flags).await;
    let (routers, history) = ([&cluster.router, &second], ChangeHistory::default());
    let mut scene = Scene::start(&cluster.etcd, routers, &network, &models, scratch.path(), &args.transport).await;
    let load = DrillLoad::new(routers, references, &history);
    let failovers = async || cluster.router.failovers().await + second.failovers().await;

    let changes = args.changes.min(args.faults);
    let inject = async {
        let mut random = StdRng::seed_from_u64(args.seed);
        let (mut fault_deck, mut change_deck) = (FAULTS, CHANGES);
        for number in 0..args.faults {
            let [made, due] = [number, number + 1].map(|faults| faults * changes / args.faults);
            if due > made {
                let change = deal(&mut change_deck, made, &mut random);
                load.bear(history.make(change, &mut scene, &mut random)).await;
            } else {
                sleep(CALM).await;
            }
            load.bear(scene.inject(deal(&mut fault_deck, number, &mut random), &mut random)).await;
            println!("  {} faults, {} failovers, {}", number + 1, failovers().await, load.tally());
        }
        load.stop();
    };
    tokio::join!(inject, join_all((0..CLIENTS).map(|client| load.client(client, args.seed))));

    let (faults, failovers, tally) = (args.faults, failovers().await, load.tally());
    assert!(failovers > 0, "no fault met a request");
    second.settle().await;
    cluster.finish().await;
    println!("{faults} faults, {changes} changes of weights, {failovers} failovers, {tally}");
    println!("None was wrong, none failed, none mixed versions unasked, and no page is held");
}

/// Deals in shuffled rounds, so that a short run also meets every kind.
fn deal<T: Copy>(deck: &mut [T], number: usize, random: &mut StdRng) -> T {
    if number.is_multiple_of(deck.len()) {
        deck.shuffle(random);
    }
    deck[number % deck.len()]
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
