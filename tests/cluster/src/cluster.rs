//! Routers and workers, alone and together.

use std::net::SocketAddr;
use std::ops::Deref;
use std::thread;

use baton_wire::v1::inference_client::InferenceClient;
use futures::future::join_all;
use serde_json::Value;
use tokio::time::{Instant, sleep};
use tonic::Status;
use tonic::transport::{Channel, Endpoint};

use crate::{Answer, Ask, Client, Etcd, Host, Model, Port, Process, Program, Stream, TIMEOUT, within};

/// etcd and one router. Workers are handles of their own, which must live until [`finish`](Self::finish).
pub struct Cluster {
    pub router: Router,
    pub etcd: Etcd,
    pub model: Model,
    host: Host,
    checked: bool,
}

impl Cluster {
    pub async fn start(model: &Model, router_flags: &[&str]) -> Self {
        Self::start_on(Host::LOOPBACK, model, router_flags).await
    }

    /// A cluster that sends every prompt through a prefill worker while it has one.
    pub async fn split(model: &Model) -> Self {
        Self::start(model, &["--disaggregate", "always"]).await
    }

    pub async fn start_on(host: Host, model: &Model, router_flags: &[&str]) -> Self {
        let etcd = Etcd::start(host).await;
        let router = Router::start(host, &etcd.url, router_flags).await;
        Self { router, etcd, model: model.clone(), host, checked: false }
    }

    pub async fn another_router(&self, flags: &[&str]) -> Router {
        Router::start(self.host, &self.etcd.url, flags).await
    }

    /// Starts a worker, and waits until the router can use it.
    pub async fn worker(&self, role: &str, flags: &[&str]) -> Worker {
        let worker = Worker::spawn(self.host, &self.etcd.url, &self.model, role, flags);
        self.router.sees(&worker).await;
        worker
    }

    /// A prefill and a decode worker.
    pub async fn pair(&self, flags: &[&str]) -> (Worker, Worker) {
        tokio::join!(self.worker("prefill", flags), self.worker("decode", flags))
    }

    /// Starts the worker again on the same port, killing it first if need be.
    pub async fn restart(&self, worker: &Worker) {
        worker.respawn();
        self.router.sees(worker).await;
    }

    /// Every test ends with this: no worker may be left holding a page or a request.
    pub async fn finish(mut self) {
        self.checked = true;
        self.router.settle().await;
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        assert!(self.checked || thread::panicking(), "the test must end with Cluster::finish");
    }
}

/// A `baton router` or a `baton serve`. It is also its own HTTP [`Client`].
pub struct Router {
    pub process: Process,
    pub client: Client,
    pub grpc: InferenceClient<Channel>,
    pub http_address: SocketAddr,
    pub grpc_address: SocketAddr,
    _ports: [Port; 2],
}

impl Router {
    pub async fn start(host: Host, etcd_url: &str, flags: &[&str]) -> Self {
        let router = Self::spawn(host, Program::baton("router").flag("--etcd", etcd_url).args(flags));
        router.answers("/health").await;
        router
    }

    /// `baton serve`, once all its workers are up.
    pub async fn serve(model: &Model, flags: &[&str]) -> Self {
        let router = Self::spawn(Host::LOOPBACK, model.served_by("serve").args(flags));
        router.answers("/ready").await;
        router
    }

    /// Runs `program` on fresh ports, without waiting for it.
    pub fn spawn(host: Host, program: Program) -> Self {
        let (http, grpc) = (Port::reserve(), Port::reserve());
        let program = program.flag("--host", host.ip).flag("--port", &http).flag("--grpc-port", &grpc);
        let channel = Endpoint::new(host.url(&grpc)).unwrap().initial_connection_window_size(1 << 30).connect_lazy();
        Self {
            process: program.on(host).start("router"),
            client: Client::new(&host.url(&http)),
            grpc: InferenceClient::new(channel),
            http_address: host.address(&http),
            grpc_address: host.address(&grpc),
            _ports: [http, grpc],
        }
    }

    /// Waits until `path` gives 200.
    pub async fn answers(&self, path: &str) {
        self.process.until(&format!("to answer {path}"), async || self.status(path).await == Some(200)).await;
    }

    pub async fn try_open(&self, ask: &Ask) -> Result<Stream, Status> {
        let response = within("admission", self.grpc.clone().generate(ask.0.clone())).await?;
        Ok(Stream::new(response.into_inner()))
    }

    pub async fn try_generate(&self, ask: &Ask) -> Result<Answer, Status> {
        self.try_open(ask).await?.try_finish().await
    }

    pub async fn open(&self, ask: &Ask) -> Stream {
        self.try_open(ask).await.unwrap()
    }

    pub async fn generate(&self, ask: &Ask) -> Answer {
        self.try_generate(ask).await.unwrap()
    }

    /// Sends them all at once.
    pub async fn generate_all(&self, asks: &[Ask]) -> Vec<Answer> {
        join_all(asks.iter().map(|ask| self.generate(ask))).await
    }

    /// Sends them one at a time, each with a salt of its own so that nothing is cached.
    pub async fn generate_each_alone(&self, asks: &[Ask]) -> Vec<Answer> {
        let mut answers = Vec::new();
        for (index, ask) in asks.iter().enumerate() {
            answers.push(self.generate(&ask.clone().salted(&format!("alone {index}"))).await);
        }
        self.settle().await;
        answers
    }

    /// How often a request has been moved to another worker.
    pub async fn failovers(&self) -> u64 {
        self.metric("baton_failovers_total").await as u64
    }

    /// The entries of `/v1/cluster`.
    pub async fn workers(&self) -> Vec<Value> {
        self.get("/v1/cluster").await.ok()["workers"].as_array().unwrap().clone()
    }

    /// The worker's entry in `/v1/cluster`, or null.
    pub async fn view(&self, worker: &Worker) -> Value {
        self.workers().await.into_iter().find(|entry| entry["pid"] == worker.pid()).unwrap_or_default()
    }

    /// A number in the worker's entry, such as `/transfer/bytes_sent`.
    pub async fn figure(&self, worker: &Worker, pointer: &str) -> u64 {
        let view = self.view(worker).await;
        view.pointer(pointer).and_then(Value::as_u64).unwrap_or_else(|| panic!("no {pointer} in {view}"))
    }

    pub async fn id_of(&self, worker: &Worker) -> String {
        self.view(worker).await["id"].as_str().expect("the router does not know the worker").to_owned()
    }

    /// Waits until the worker is ready in this router's view.
    pub async fn sees(&self, worker: &Worker) {
        worker.until("to join", async || self.view(worker).await["state"] == "ready").await;
    }

    /// Waits until that many ranks of `--dp-attention` on these hosts are ready, and gives their entries in order.
    pub async fn sees_ranks(&self, hosts: &[&Process], count: usize) -> Vec<Value> {
        let mut ranks = Vec::new();
        let are_ready = async || {
            let pids = Vec::from_iter(hosts.iter().flat_map(|host| host.children()));
            ranks = self.workers().await;
            ranks.retain(|rank| rank["state"] == "ready" && pids.iter().any(|&pid| rank["pid"] == pid));
            ranks.len() == count
        };
        hosts[0].until("to join with all its ranks", are_ready).await;
        ranks.sort_by_key(|rank| rank["group"]["rank"].as_u64());
        ranks
    }

    pub async fn holds_pages(&self, worker: &Worker) {
        worker.until("to take pages", async || self.view(worker).await["pages"]["in_use"].as_u64() > Some(0)).await;
    }

    /// Waits until every live worker runs nothing and holds no page, and checks that its pages add up.
    pub async fn settle(&self) {
        let deadline = Instant::now() + TIMEOUT / 2;
        loop {
            let mut workers = self.workers().await;
            workers.retain(|worker| is_alive(&worker["pid"]));
            if workers.iter().all(is_idle) {
                return;
            }
            assert!(Instant::now() < deadline, "the cluster did not become idle: {:#}", Value::from(workers));
            sleep(TIMEOUT / 2000).await;
        }
    }
}

/// A killed worker stays in the view until its lease ends.
fn is_alive(pid: &Value) -> bool {
    pid.as_u64().is_some_and(|pid| std::path::Path::new(&format!("/proc/{pid}")).exists())
}

fn is_idle(worker: &Value) -> bool {
    let pages = &worker["pages"];
    let (Some(free), Some(cached)) = (pages["free"].as_u64(), pages["cached"].as_u64()) else { return false };
    let held = [&worker["running"], &worker["waiting"], &pages["in_use"], &pages["quarantined"]];
    held.iter().all(|&count| *count == 0) && pages["total"] == free + cached
}

impl Deref for Router {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

/// A `baton worker`. It is also its own [`Process`].
pub struct Worker {
    process: Process,
    pub address: SocketAddr,
    /// For `/health`, `/ready` and `/metrics`.
    pub probes: Client,
    _ports: [Port; 2],
}

impl Worker {
    /// Starts it without waiting for it.
    pub fn spawn(host: Host, etcd_url: &str, model: &Model, role: &str, flags: &[&str]) -> Self {
        let (port, probes) = (Port::reserve(), Port::reserve());
        let program = model.served_by("worker").flag("--role", role).flag("--etcd", etcd_url).args(flags);
        // Such ranks would take the ports after the reserved one.
        let grpc = if flags.contains(&"--dp-attention") { 0 } else { port.number };
        let program = program.flag("--host", host.ip).flag("--port", grpc).flag("--metrics-port", &probes);
        Self {
            process: program.on(host).start(&format!("{role} worker")),
            address: host.address(&port),
            probes: Client::new(&host.url(&probes)),
            _ports: [port, probes],
        }
    }

    /// How many of `grammar`, `image` or `tile` it has prepared.
    pub async fn prepared(&self, kind: &str) -> u64 {
        self.probes.metric(&format!("baton_worker_prepared_total{{kind=\"{kind}\"}}")).await as u64
    }
}

impl Deref for Worker {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

pub async fn single_worker(model: &Model) -> Router {
    Router::serve(model, &["--prefill", "0", "--decode", "0", "--both", "1"]).await
}

/// What every other way of serving must equal: one worker, one request at a time, nothing cached.
pub async fn single_worker_answers(model: &Model, asks: &[Ask]) -> Vec<Answer> {
    single_worker(model).await.generate_each_alone(asks).await
}
