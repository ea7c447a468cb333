//! Asks an encoder for some tiles of a job's media.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use baton_engine::{EngineInfo, TileEmbeddings};
use baton_protocol::{Assignment, Job, Media, Peer, ServedWeights};
use baton_sched::JobSpec;
use baton_wire::internal::EncodeRequest;
use baton_wire::internal::encoder_client::EncoderClient as EncoderStub;
use baton_wire::{Link, Security, root_cause};
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::pieces::{TileAssembly, TileShape};
use crate::known_peers::KnownPeers;
use crate::metrics::WorkerMetrics;

/// An encoder that has said nothing for this long is frozen, stuck or cut off.
const SILENCE: Duration = Duration::from_secs(3);
/// Its first word may be later by the time that the file takes at this rate, in bytes a second.
const SLOWEST_UPLOAD: f64 = 2e6;

/// The tiles in the order asked for, or why the encoder did not give them.
pub type FetchedTiles = Result<Vec<Arc<TileEmbeddings>>, String>;

pub struct TileOrder {
    pub encoder: Peer,
    pub spec: Arc<JobSpec>,
    /// An index into the job's media.
    pub item: usize,
    pub tiles: Vec<usize>,
    pub tile_tokens: usize,
    /// The encoder takes turns between requests, and knows this job's calls as one by this number.
    pub request_key: u64,
}

#[derive(Clone)]
pub struct EncoderClient {
    arithmetic: String,
    hidden: usize,
    fed_layers: usize,
    security: Security,
    connections: Arc<Mutex<KnownPeers<Link>>>,
    metrics: WorkerMetrics,
}

impl EncoderClient {
    pub fn new(info: &EngineInfo, fed_layers: usize, security: Security, metrics: WorkerMetrics) -> Self {
        let (arithmetic, hidden) = (info.arithmetic.clone(), info.hidden_size);
        Self { arithmetic, hidden, fed_layers, security, connections: Arc::default(), metrics }
    }

    /// Makes the call in the background, for the weights with this digest. Dropping the result stops the encoder's work.
    pub fn ask(
        &self,
        order: TileOrder,
        digest: &str,
        on_end: impl FnOnce(FetchedTiles) + Send + 'static,
    ) -> AbortOnDropHandle<()> {
        let (client, digest) = (self.clone(), digest.to_owned());
        AbortOnDropHandle::new(tokio::spawn(async move {
            on_end(client.call(&order, digest).await.map_err(|error| error.to_string()));
        }))
    }

    async fn call(&self, order: &TileOrder, digest: String) -> Result<Vec<Arc<TileEmbeddings>>> {
        let slot = self.connections.lock().to(&order.encoder, Instant::now());
        let link = slot.get_or_try_init(|| std::future::ready(self.security.connect(&order.encoder.address))).await?;
        let request = EncodeRequest {
            start: Some(assignment(order, digest).into()),
            arithmetic: self.arithmetic.clone(),
            tiles: order.tiles.iter().map(|&tile| tile as u32).collect(),
        };
        let upload = Duration::from_secs_f64(order.spec.job().media[order.item].data.len() as f64 / SLOWEST_UPLOAD);
        let mut stub = EncoderStub::new(link.clone());
        let mut pieces = heard_within(SILENCE + upload, stub.encode(request)).await?.into_inner();

        let shape = TileShape { tokens: order.tile_tokens, hidden: self.hidden, fed_layers: self.fed_layers };
        let mut assembly = TileAssembly::new(shape, order.tiles.len());
        while let Some(piece) = heard_within(SILENCE, pieces.message()).await? {
            self.metrics.embeddings_moved("received", piece.values.len());
            assembly.take(&piece).map_err(anyhow::Error::msg)?;
        }
        assembly.finish().map_err(anyhow::Error::msg)
    }
}

/// The encoder sees one item and its own tokens, and nothing of the prompt's text.
fn assignment(order: &TileOrder, digest: String) -> Assignment {
    let (whole, job) = (&order.spec.assignment, order.spec.job());
    let item = &job.media[order.item];
    Assignment {
        job: Job {
            request_id: job.request_id.clone(),
            prompt: job.prompt[item.start as usize..][..item.length as usize].into(),
            cache_salt: job.cache_salt.clone(),
            // Neither its place in the prompt nor its time in a video changes its embeddings.
            media: vec![Media { start: 0, time: None, ..item.clone() }],
            ..Job::default()
        },
        tenant: whole.tenant.clone(),
        request_key: order.request_key,
        weights: Some(Arc::new(ServedWeights { digest, ..ServedWeights::default() })),
        traceparent: whole.traceparent.clone(),
        ..Assignment::default()
    }
}

async fn heard_within<T>(limit: Duration, reply: impl Future<Output = Result<T, Status>>) -> Result<T> {
    let reply = timeout(limit, reply).await.map_err(|_| anyhow!("it was silent for {limit:.0?}"))?;
    reply.map_err(|status| anyhow!(root_cause(&status)))
}
