//! The split clusters that the requests go to.

use std::fs;
use std::time::Duration;

use baton_fixtures::generated::GeneratedLlama;
use baton_tests::{Cluster, Model, Process, Worker};
use serde_json::Value;
use tempfile::TempDir;
use tokio::time::sleep;

use super::CostlyArgs;
use super::usage::Family;

pub const WRITE_TIMEOUT: Duration = Duration::from_secs(2);
/// Gauges of the router that are zero when it holds nothing.
const HOLDINGS: [&str; 2] = ["baton_requests_open", "baton_request_memory_bytes"];

#[derive(Clone, Copy)]
pub struct Shape {
    pub context: usize,
    pub vocabulary: usize,
}

pub struct Stage {
    pub cluster: Cluster,
    pub shape: Shape,
    pub router: Family,
    /// What the router had resident before any request.
    pub idle_mib: u64,
    pub workers: [Family; 2],
    processes: [Worker; 2],
    _folder: Option<TempDir>,
}

impl Stage {
    /// A tiny Llama, with enough ids and context to reach every limit.
    pub async fn for_text(args: &CostlyArgs) -> Self {
        let shape = Shape { context: 65_536, vocabulary: 4096 };
        let llama = GeneratedLlama { vocab: shape.vocabulary, max_length: shape.context, ..GeneratedLlama::tiny(1) };
        Self::start(args, &Model::generate(llama), shape, args.tp).await
    }

    /// The `idefics3` fixture, with room for the most images that a request may have.
    pub async fn for_images(args: &CostlyArgs) -> Self {
        let (shape, folder) = (Shape { context: 8192, vocabulary: 272 }, TempDir::new().unwrap());
        for file in fs::read_dir(baton_fixtures::path("fixtures/idefics3")).unwrap().flatten() {
            fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
        }
        let path = folder.path().join("config.json");
        let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        config["text_config"]["max_position_embeddings"] = shape.context.into();
        fs::write(path, config.to_string()).unwrap();
        let stage = Self::start(args, &Model::at(folder.path()), shape, 1).await;
        Self { _folder: Some(folder), ..stage }
    }

    async fn start(args: &CostlyArgs, model: &Model, shape: Shape, tp: usize) -> Self {
        // A busy machine must not pass for a dead worker.
        let (timeout, budget) = (WRITE_TIMEOUT.as_secs(), args.budget_mib << 20);
        let flags = format!(
            "--disaggregate always --trust-request-chat-template --worker-timeout-ms 60000 \
             --write-timeout-seconds {timeout} --request-memory-bytes {budget}"
        );
        let cluster = Cluster::start(model, &flags.split(' ').collect::<Vec<_>>()).await;
        let flags = ["--kv-tokens", &(4 * shape.context).to_string(), "--tp", &tp.to_string()];
        let processes: [Worker; 2] = cluster.pair(&flags).await.into();
        let (router, workers) = (Family(cluster.router.process.pid()), processes.each_ref().map(|it| Family(it.pid())));
        [router].iter().chain(&workers).for_each(|family| family.cap_memory(args.cap_mib));
        Self { cluster, shape, router, idle_mib: router.take_peak_mib(), workers, processes, _folder: None }
    }

    /// The processor time of the router and the workers together.
    pub fn seconds(&self) -> f64 {
        self.router.seconds() + self.workers.iter().map(|worker| worker.seconds()).sum::<f64>()
    }

    /// Resolves when [`seconds`](Self::seconds) reaches `mark`.
    pub async fn passes(&self, mark: f64) {
        while self.seconds() < mark {
            sleep(Duration::from_millis(50)).await;
        }
    }

    pub fn is_intact(&self) -> bool {
        let is_well = |process: &Process| process.is_running() && !process.log().contains("panicked at");
        is_well(&self.cluster.router.process) && self.processes.iter().all(|worker| is_well(worker))
    }

    /// Waits until no thread has been at work for a few looks in a row.
    pub async fn falls_quiet(&self) {
        let mut quiet_looks = 0;
        while quiet_looks < 3 {
            sleep(Duration::from_millis(20)).await;
            let is_working = self.router.is_working() || self.workers.iter().any(|worker| worker.is_working());
            quiet_looks = if is_working { 0 } else { quiet_looks + 1 };
        }
    }

    /// Panics if a request, a byte of the budget or a page stays held.
    pub async fn releases_everything(&self) {
        let router = &self.cluster.router;
        for gauge in HOLDINGS {
            router.process.until(&format!("to bring {gauge} to 0"), async || router.metric(gauge).await == 0.0).await;
        }
        router.settle().await;
    }
}
