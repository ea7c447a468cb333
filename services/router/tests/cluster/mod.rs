//! The router's cluster against mock workers, over real gRPC.

mod absence;
mod admin;
mod cache_events;
mod failover;
mod link;
mod rollout;
mod serving;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use baton_mock_worker::{self as mock, Controls, Mock};
use baton_protocol::{Job, JobChoice, LogprobsWanted};
use baton_request::SubmitOptions;
use baton_router::cluster::{ServedModel, SubmittedJob};
use baton_router::{Cluster, Discovery, RoutingArgs, StaticWorkers};
use baton_routing::{JobEvent, JobSummary, PromptResult, Refusal};
use baton_text::TextFiles;
use baton_wire::Security;
use baton_wire::internal::{Role, Start, WorkerInfo};
use clap::Parser;
use futures::StreamExt;
use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Runtime;
use tokio::time::{sleep, timeout};

const TIMEOUT: Duration = Duration::from_secs(60);
const ALWAYS: &[&str] = &["--disaggregate", "always"];

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    routing: RoutingArgs,
}

/// It has a runtime of its own, so that dropping it breaks its connections as a crash would.
struct Worker {
    id: String,
    address: SocketAddr,
    controls: Arc<Mutex<Controls>>,
    runtime: Option<Runtime>,
}

impl Worker {
    fn start(info: WorkerInfo, address: &str) -> Self {
        Self::with_files(info, TextFiles::from_pieces([]), address)
    }

    fn with_files(info: WorkerInfo, files: TextFiles, address: &str) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = std::net::TcpListener::bind(address).unwrap();
        listener.set_nonblocking(true).unwrap();
        let (id, address) = (info.id.clone(), listener.local_addr().unwrap());
        let controls = Controls { starts: Some(Vec::new()), ..Controls::default() };
        let mock = Mock::new(info, files, controls);
        let controls = mock.controls.clone();
        runtime.spawn(async { mock.serve(listener.try_into().unwrap(), Security::default()).await });
        Self { id, address, controls, runtime: Some(runtime) }
    }

    fn controls(&self) -> MutexGuard<'_, Controls> {
        self.controls.lock()
    }

    fn starts(&self) -> Vec<Start> {
        self.controls().starts.clone().unwrap()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let runtime = self.runtime.take();
        // A runtime cannot be dropped inside another.
        std::thread::spawn(|| drop(runtime)).join().unwrap();
    }
}

fn routing_args(flags: &[&str]) -> RoutingArgs {
    // A loaded machine must not make a worker look frozen.
    let lenient = if flags.contains(&"--worker-timeout-ms") { &[][..] } else { &["--worker-timeout-ms", "30000"] };
    Flags::parse_from([&["router"], lenient, flags].concat()).routing
}

struct Router {
    cluster: Cluster,
    listed: StaticWorkers,
}

impl Router {
    fn start(flags: &[&str]) -> Self {
        let listed = StaticWorkers::new(1);
        Self {
            cluster: Cluster::start(&routing_args(flags), Security::default(), Discovery::Static(listed.clone())),
            listed,
        }
    }

    async fn add(&self, role: Role) -> Worker {
        self.connect(Worker::start(mock::worker_info("m", role), "127.0.0.1:0")).await
    }

    async fn connect(&self, worker: Worker) -> Worker {
        self.listed.add(worker.address);
        eventually(async || self.state_of(&worker).await.is_some()).await;
        worker
    }

    async fn state_of(&self, worker: &Worker) -> Option<String> {
        self.cluster.view().await.workers.into_iter().find(|view| view.id == worker.id).map(|view| view.state)
    }

    fn try_submit(&self, job: &Job, options: SubmitOptions) -> Result<Reader, Refusal> {
        self.submit_to(&self.cluster.resolve(None)?, job, options)
    }

    fn submit_to(&self, model: &ServedModel, job: &Job, options: SubmitOptions) -> Result<Reader, Refusal> {
        let submitted = self.cluster.submit(model, job.clone(), options)?;
        Ok(Reader { submitted, job: job.clone(), prompt: None, tokens: vec![Vec::new(); job.choices.len()] })
    }

    fn submit(&self, job: &Job) -> Reader {
        self.try_submit(job, SubmitOptions::default()).unwrap()
    }

    fn abort(&self, request_id: &str) -> usize {
        self.cluster.abort_here(&[request_id.into()], false, None).prompts
    }

    async fn shows(&self, line: &str) {
        eventually(async || self.cluster.metrics().lines().any(|other| other == line)).await;
    }

    fn assert_metric(&self, line: &str) {
        let metrics = self.cluster.metrics();
        assert!(metrics.lines().any(|other| other == line), "no `{line}` in:\n{metrics}");
    }
}

struct Reader {
    submitted: SubmittedJob,
    job: Job,
    prompt: Option<Box<PromptResult>>,
    tokens: Vec<Vec<u32>>,
}

impl Reader {
    async fn step(&mut self) -> Option<Result<JobSummary, Refusal>> {
        match timeout(TIMEOUT, self.submitted.next()).await.unwrap().unwrap() {
            JobEvent::Prompt(prompt) => assert!(self.prompt.replace(prompt).is_none(), "a second prompt"),
            JobEvent::Token(token) => {
                assert!(self.prompt.is_some(), "a token before the prompt");
                self.tokens[token.choice as usize].push(token.id);
            }
            JobEvent::Weights(_) => {}
            JobEvent::Done(summary) => return Some(Ok(*summary)),
            JobEvent::Failed(refusal) => return Some(Err(refusal)),
        }
        None
    }

    async fn read(&mut self, count: usize) {
        while self.tokens.iter().any(|tokens| tokens.len() < count) {
            assert!(self.step().await.is_none(), "it ended early");
        }
    }

    async fn end(&mut self) -> Result<JobSummary, Refusal> {
        loop {
            if let Some(end) = self.step().await {
                return end;
            }
        }
    }

    /// Reads to the end, and checks that the answer is the undisturbed one.
    async fn finish(&mut self) -> JobSummary {
        let summary = self.end().await.unwrap();
        for (choice, tokens) in (0..).zip(&self.tokens) {
            assert_eq!(*tokens, mock::answer(&self.job.clone().into(), choice).collect::<Vec<_>>());
        }
        summary
    }
}

fn job(prompt_tokens: u32, choices: u32, max_tokens: u32) -> Job {
    let choices = (0..choices).map(|index| JobChoice { index, generated: Vec::new() }).collect();
    Job { request_id: "r".into(), prompt: (0..prompt_tokens).collect(), choices, max_tokens, ..Job::default() }
}

async fn eventually(condition: impl AsyncFn() -> bool) {
    let poll = async {
        while !condition().await {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(TIMEOUT, poll).await.expect("the condition never held");
}
