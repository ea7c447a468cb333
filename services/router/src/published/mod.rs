//! Publishes the workers' cached pages as vLLM's KV events, by which gateways choose between servers.

mod announcer;
mod config;

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use announcer::SeenSequence;
use anyhow::Context as _;
use baton_kv_events::{EventPublisher, PublisherSettings};
use baton_protocol::Job;
use baton_request::{JobStream, SubmitOptions};
use baton_routing::{JobEvent, Refusal};
pub use config::KvEventsConfig;
use futures::{Stream, StreamExt};
use prometheus_client::metrics::counter::Counter;
use tokio::sync::{Semaphore, mpsc};

use crate::cluster::{Cluster, ServedModel, SubmittedJob};

/// Past this many tokens that wait to be announced, sequences are skipped. A later request announces their pages.
const QUEUED_TOKENS: usize = 1 << 23;
/// What a sequence is charged besides its tokens.
const SEQUENCE_TOKENS: usize = 64;

pub struct CachePublisher {
    /// It has the ports that were chosen in place of 0.
    pub settings: PublisherSettings,
    sequences: mpsc::UnboundedSender<SeenSequence>,
    queued_tokens: Arc<Semaphore>,
    skipped: Counter,
}

impl CachePublisher {
    pub async fn start(settings: PublisherSettings, cluster: &Cluster) -> anyhow::Result<Arc<Self>> {
        let publisher = EventPublisher::start(settings).await.context("--kv-events-config")?;
        let settings = publisher.settings().clone();
        tracing::info!(endpoint = %settings.endpoint, topic = settings.topic, "publishing KV events");
        let (sequences, queue) = mpsc::unbounded_channel();
        tokio::spawn(announcer::announce(publisher, queue));
        let (skipped, help) =
            (Counter::default(), "Sequences left out of the KV events, because too many were waiting");
        cluster.register_metrics(|registry| registry.register("kv_events_skipped", help, skipped.clone()));
        Ok(Arc::new(Self { settings, sequences, queued_tokens: Arc::new(Semaphore::new(QUEUED_TOKENS)), skipped }))
    }

    /// Submits the job, and announces its pages when its prompt has been computed and again when it ends.
    pub fn submit(
        self: &Arc<Self>,
        cluster: &Cluster,
        model: &ServedModel,
        job: Job,
        options: SubmitOptions,
    ) -> Result<Box<dyn JobStream>, Refusal> {
        // llm-d's topics end with the one model that they are about.
        let topic_model = self.settings.topic.splitn(3, '@').nth(2).and_then(|name| cluster.base_of(Some(name)));
        // A salt asks that others learn nothing of the prompt.
        let is_shown = job.cache_salt.is_empty() && topic_model.is_none_or(|name| name == model.info().served_name);
        let prompt = job.prompt.clone();
        let job = cluster.submit(model, job, options)?;
        let (publisher, model) = (self.clone(), model.clone());
        Ok(Box::new(AnnouncedJob { job, publisher, model, prompt, is_shown, generated: BTreeMap::new() }))
    }
}

struct AnnouncedJob {
    job: SubmittedJob,
    publisher: Arc<CachePublisher>,
    model: ServedModel,
    prompt: Arc<[u32]>,
    is_shown: bool,
    generated: BTreeMap<u32, Vec<u32>>,
}

impl AnnouncedJob {
    fn announce(&self, generated: Vec<u32>) {
        if !self.is_shown {
            return;
        }
        let tokens = u32::try_from(SEQUENCE_TOKENS + self.prompt.len() + generated.len()).unwrap_or(u32::MAX);
        let Ok(_queued_tokens) = self.publisher.queued_tokens.clone().try_acquire_many_owned(tokens) else {
            self.publisher.skipped.inc();
            return;
        };
        let (model, prompt) = (self.model.clone(), self.prompt.clone());
        _ = self.publisher.sequences.send(SeenSequence { model, prompt, generated, _queued_tokens });
    }
}

impl Stream for AnnouncedJob {
    type Item = JobEvent;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<JobEvent>> {
        let event = ready!(self.job.poll_next_unpin(context));
        match &event {
            Some(JobEvent::Prompt(_)) => self.announce(Vec::new()),
            Some(JobEvent::Token(token)) => self.generated.entry(token.choice).or_default().push(token.id),
            _ => {}
        }
        Poll::Ready(event)
    }
}

impl JobStream for AnnouncedJob {
    fn cancel_choice(&self, choice: u32) {
        self.job.cancel_choice(choice);
    }
}

impl Drop for AnnouncedJob {
    fn drop(&mut self) {
        let page_tokens = self.model.page_tokens() as usize;
        for generated in std::mem::take(&mut self.generated).into_values() {
            if self.prompt.len() % page_tokens + generated.len() >= page_tokens {
                self.announce(generated);
            }
        }
    }
}
