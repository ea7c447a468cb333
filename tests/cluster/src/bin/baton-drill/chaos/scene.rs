//! The drill's cluster, and the faults that break it.

use std::path::Path;
use std::time::Duration;

use baton_tests::{Ask, Etcd, Model, Router, Worker, prompt};
use futures::future::join_all;
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use tokio::time::sleep;

use crate::network::Network;

pub const ROLES: [&str; 4] = ["prefill", "prefill", "decode", "decode"];
pub const SECRET: &str = "--cluster-secret=drill";
/// The router gives a silent worker up after three seconds, so some outages are noticed and some are not.
const OUTAGE_MS: std::ops::Range<u64> = 200..5000;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill,
    Freeze,
    CutOff,
    /// A prefill and a decode worker lose each other, while the routers still reach both.
    Estrange,
    Drain,
    HangUps,
    EtcdOutage,
}

pub const FAULTS: [Fault; 10] = {
    use Fault::*;
    [Kill, Kill, Kill, Freeze, Freeze, CutOff, Estrange, Drain, HangUps, EtcdOutage]
};

pub struct Scene<'a> {
    pub routers: [&'a Router; 2],
    etcd: &'a Etcd,
    network: &'a Network,
    /// Each model's folder has the name of its version.
    models: &'a [Model; 2],
    flags: Vec<String>,
    workers: Vec<Worker>,
}

impl<'a> Scene<'a> {
    /// Starts the workers on the first of the models, whose folders are in `scratch`.
    pub async fn start(
        etcd: &'a Etcd,
        routers: [&'a Router; 2],
        network: &'a Network,
        models: &'a [Model; 2],
        scratch: &Path,
        transport: &str,
    ) -> Self {
        let flags = vec![
            format!("--transport={transport}"),
            format!("--weights-dir={}", scratch.display()),
            format!("--weights-spool={}", scratch.join("spool").display()),
        ];
        let mut scene = Self { routers, etcd, network, models, flags, workers: Vec::new() };
        scene.workers = (0..ROLES.len()).map(|index| scene.spawn(index, 0)).collect();
        scene.recovered().await;
        scene
    }

    fn spawn(&self, index: usize, version: usize) -> Worker {
        let model = &self.models[version];
        let label = model.folder.file_name().unwrap().to_str().unwrap();
        let mut flags = vec![SECRET, "--kv-tokens=8192", "--weight-version", label];
        flags.extend(self.flags.iter().map(String::as_str));
        Worker::spawn(self.network.host(index), &self.etcd.url, model, ROLES[index], &flags)
    }

    /// Replaces half of the workers and then the others, so that both versions serve meanwhile.
    pub async fn roll(&mut self, version: usize, random: &mut StdRng) {
        let mut order = [0, 1, 2, 3];
        order.shuffle(random);
        for half in order.chunks(ROLES.len() / 2) {
            join_all(half.iter().map(|&index| self.workers[index].stop())).await;
            for &index in half {
                self.workers[index] = self.spawn(index, version);
            }
            self.recovered().await;
        }
    }

    pub async fn inject(&self, fault: Fault, random: &mut StdRng) {
        let Self { routers, etcd, network, workers, .. } = self;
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
                let router = routers[index % routers.len()];
                let hang_up = async |(seed, after_ms)| {
                    let ask = Ask::new(prompt(seed, 2000)).tokens(5000);
                    let _ = tokio::time::timeout(Duration::from_millis(after_ms), router.generate(&ask)).await;
                };
                join_all((0..20).map(|_| (random.random(), random.random_range(0..500))).map(hang_up)).await;
            }
            Fault::EtcdOutage => {
                etcd.kill();
                sleep(outage).await;
                etcd.restart().await;
            }
        }
        self.recovered().await;
    }

    async fn recovered(&self) {
        join_all(self.routers.iter().flat_map(|router| self.workers.iter().map(|worker| router.sees(worker)))).await;
    }
}
