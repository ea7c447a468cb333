//! Another client, whose small requests must not wait for the costly one.
//!
//! A wait is the processor time that a process and its children used while the small request was open, or the time on
//! the clock if that is less. Both are upper bounds of the work that it waited for, and other programs on the machine
//! lengthen only the clock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use baton_tests::{Client, Reply};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::stage::Stage;
use super::usage::Family;

const PAUSE: Duration = Duration::from_millis(40);

/// The longest waits, in seconds.
#[derive(Default)]
pub struct Waits {
    pub router: f64,
    pub worker: f64,
    pub failure: Option<String>,
}

pub struct Bystander {
    is_done: Arc<AtomicBool>,
    thread: JoinHandle<Waits>,
}

impl Bystander {
    /// It has a thread of its own, so that reading a large reply does not count as its wait.
    pub fn start(stage: &Stage) -> Self {
        let is_done = Arc::new(AtomicBool::new(false));
        let (url, router, workers) = (stage.cluster.router.url.clone(), stage.router, stage.workers);
        let asker = Asker { client: Client::new(&url), router, workers, is_done: is_done.clone() };
        let thread = tokio::task::spawn_blocking(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            let (generating, tokenizing) = runtime.block_on(async { tokio::join!(asker.generate(), asker.tokenize()) });
            let failure = generating.failure.or(tokenizing.failure);
            Waits { router: generating.router.max(tokenizing.router), worker: generating.worker, failure }
        });
        Self { is_done, thread }
    }

    pub async fn stop(mut self) -> Waits {
        self.is_done.store(true, Ordering::Relaxed);
        (&mut self.thread).await.unwrap()
    }
}

impl Drop for Bystander {
    fn drop(&mut self) {
        self.is_done.store(true, Ordering::Relaxed);
    }
}

struct Asker {
    client: Client,
    router: Family,
    workers: [Family; 2],
    is_done: Arc<AtomicBool>,
}

impl Asker {
    /// Two-token requests, every other one under a small grammar that no cache has.
    async fn generate(&self) -> Waits {
        self.repeat("/v1/completions", |turn| {
            let regex = (turn % 2 == 1).then(|| format!("yes|no|{}", rand::random::<u32>()));
            json!({"prompt": "hello", "max_tokens": 2, "guided_regex": regex})
        })
        .await
    }

    /// These need no worker, so they also show a stall of the router while the others are with one.
    async fn tokenize(&self) -> Waits {
        self.repeat("/tokenize", |_| json!({"messages": [{"role": "user", "content": "hello"}]})).await
    }

    async fn repeat(&self, path: &str, body: impl Fn(usize) -> Value) -> Waits {
        let (mut worst, mut turn) = (Waits::default(), 0);
        while !self.is_done.load(Ordering::Relaxed) && worst.failure.is_none() {
            let (router, workers, sent) = (self.router.seconds(), self.workers.map(Family::seconds), Instant::now());
            let reply = match self.client.request(Method::POST, path).json(&body(turn)).send().await {
                Ok(reply) => Reply::read(reply).await,
                Err(error) => return Waits { failure: Some(format!("a small request failed: {error:?}")), ..worst },
            };
            let (clock, timings) = (sent.elapsed().as_secs_f64(), &reply.json()["timings"]);
            let placed: f64 = ["first_token_ms", "decode_ms"].iter().filter_map(|key| timings[key].as_f64()).sum();
            worst.router = worst.router.max((self.router.seconds() - router).min(clock - placed / 1000.0));
            for (worker, before) in self.workers.iter().zip(workers) {
                worst.worker = worst.worker.max((worker.seconds() - before).min(placed / 1000.0));
            }
            worst.failure = (reply.status != 200).then(|| format!("a small request got {}", reply.text));
            turn += 1;
            sleep(PAUSE).await;
        }
        worst
    }
}
