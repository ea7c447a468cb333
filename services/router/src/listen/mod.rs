//! What the HTTP and gRPC fronts share: flags, keys, errors and connections.

mod args;
mod connection;
mod error;
mod heavy_work;
mod keys;
mod lanes;
mod open_files;
mod slow_reader;
mod templates;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
pub use args::FrontArgs;
use baton_text::Tokenizer;
use connection::Port;
pub(crate) use error::require;
pub use error::{ApiError, Kind, MAX_REASON_BYTES, log_refusal};
pub use heavy_work::BRIEF_BYTES;
use heavy_work::HeavyWork;
use keys::Keys;
pub use keys::{Access, Identity, RATE_LIMIT_HEADERS, add_rate_limit_headers};
pub use lanes::{Lane, Lanes};
use open_files::OpenFiles;
use templates::Templates;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::cluster::{Cluster, ModelText, Refused, ServedModel};
use crate::memory::Budget;
use crate::request::{ImageFetcher, Memos, limits};
use crate::sandbox::Sandbox;
use crate::{grpc, http};

const LISTEN_BACKLOG: u32 = 4096;
/// How long requests that were aborted at shutdown get to tell their clients.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// How long an abort that has found all its ids waits for other routers' requests with the same ones.
const TWINS_WAIT: Duration = Duration::from_secs(1);
/// Each of these aborts is a call to every worker.
const ABORTS_BEING_PASSED_ON: usize = 256;

pub struct Front {
    pub cluster: Cluster,
    pub args: FrontArgs,
    pub keys: Keys,
    pub templates: Templates,
    pub heavy_work: HeavyWork,
    pub sandbox: Sandbox,
    pub memos: Memos,
    pub images: ImageFetcher,
    pub memory: Arc<Budget>,
    pub view_memory: Arc<Budget>,
    pub writers: http::Writers,
    pub probe: http::GenerationProbe,
    pub responses: http::ResponseCounts,
    pub shutdown: CancellationToken,
    aborts: Semaphore,
}

impl Front {
    pub fn new(cluster: Cluster, args: FrontArgs, shutdown: CancellationToken) -> anyhow::Result<Arc<Self>> {
        let responses = http::ResponseCounts::default();
        cluster.register_metrics(|registry| {
            registry.register("http_responses", "Replies by route and status", responses.clone())
        });
        let memory = Budget::new(args.request_memory_bytes());
        cluster.register_metrics(|registry| memory.register(registry));
        Ok(Arc::new(Self {
            keys: Keys::new(&args, cluster.usage().clone())?,
            sandbox: Sandbox::new(&args.sandbox, &memory, &cluster),
            memos: Memos::default(),
            cluster,
            responses,
            templates: Templates::new(&args)?,
            heavy_work: HeavyWork::new(),
            images: ImageFetcher::new(&args.allow_image_hosts, args.max_body_bytes)?,
            memory,
            view_memory: Budget::new(limits::VIEW_BYTES),
            writers: http::Writers::new(),
            probe: http::GenerationProbe::default(),
            args,
            shutdown,
            aborts: Semaphore::new(ABORTS_BEING_PASSED_ON),
        }))
    }

    pub fn ready(&self) -> bool {
        self.cluster.ready() && !self.shutdown.is_cancelled()
    }

    /// Among the models that the caller may use.
    pub fn resolve(&self, identity: &Identity, name: Option<&str>) -> Result<ServedModel, ApiError> {
        identity.models.resolve(&self.cluster, name)
    }

    /// Accounts for a request that is invalid or past its key's limits, although it never reached the cluster.
    pub fn note_refusal(&self, identity: &Identity, error: &ApiError, request_id: Option<&str>, model: Option<&str>) {
        let outcome = match error.kind {
            Kind::Invalid | Kind::Forbidden | Kind::NotFound | Kind::TooLarge => "invalid",
            Kind::RateLimited => "rate_limited",
            _ => return,
        };
        let base = identity.models.base_of(&self.cluster, model);
        self.cluster.note_refusal(Refused {
            request_id: request_id.unwrap_or_default(),
            key: &identity.tenant.name,
            model,
            base: base.as_deref(),
            outcome,
            tokens: error.refused_tokens,
        });
    }

    pub fn tokenizer<'a>(&self, text: &'a ModelText) -> Option<&'a Tokenizer> {
        text.tokenizer.as_ref().filter(|_| !self.args.tokens_only)
    }

    pub fn tokenizer_for<'a>(&self, field: &str, text: &'a ModelText) -> Result<&'a Tokenizer, ApiError> {
        let missing = || ApiError::invalid(field, "needs a tokenizer, and this model is served with token ids only");
        self.tokenizer(text).ok_or_else(missing)
    }

    /// Ends the requests with these ids, or with `all` every request. Returns how many prompts were running.
    ///
    /// Only an admin key reaches the requests of other keys.
    pub async fn abort(&self, ids: &[String], all: bool, identity: &Identity) -> Result<usize, ApiError> {
        identity.access.require(if all { Access::Admin } else { Access::Client })?;
        let (limit, bytes) = (limits::PROMPTS, limits::REQUEST_ID_BYTES);
        require!(ids.len() <= limit, "request_ids", "has more than {limit} ids");
        let possible: Vec<_> = ids.iter().filter(|id| id.len() <= bytes).cloned().collect();
        let owner = identity.name().filter(|_| self.keys.has_file() && identity.access < Access::Admin);
        let here = self.cluster.abort_here(&possible, all, owner);
        if here.found_all {
            // Another router seldom has the same ids, so neither a slow worker nor other aborts fail this one.
            let Ok(_turn) = self.aborts.try_acquire() else { return Ok(here.prompts) };
            let elsewhere = tokio::time::timeout(TWINS_WAIT, self.cluster.abort_elsewhere(&here)).await;
            return Ok(here.prompts + elsewhere.unwrap_or(0));
        }
        let busy = |_| ApiError::new(Kind::Overloaded, "too many aborts are being passed on to other routers");
        let _turn = self.aborts.try_acquire().map_err(busy)?;
        Ok(here.prompts + self.cluster.abort_elsewhere(&here).await)
    }

    /// Serves both ports until shutdown, then gives open requests `--shutdown-timeout-seconds` to finish.
    pub async fn serve(
        self: Arc<Self>,
        listeners: Listeners,
        on_listening: impl FnOnce(SocketAddr, SocketAddr),
    ) -> anyhow::Result<()> {
        let pem = self.args.tls_cert.as_deref().zip(self.args.tls_key.as_deref());
        let tls = pem.map(|(certificate, key)| baton_wire::front_tls(certificate, key)).transpose()?;
        let files = OpenFiles::share_out(self.args.max_connections);
        let port = |routes, overflow| Port {
            routes,
            overflow,
            tls: tls.clone(),
            max_connections: self.args.max_connections,
            files: files.clone(),
            read_timeout: self.args.read_timeout,
            write_timeout: self.args.write_timeout,
            shutdown: self.shutdown.clone(),
        };
        let full = ApiError::new(Kind::Unavailable, &files.refusal);
        let http = port(http::routes(&self), http::overflow_routes(&self.args, full.clone()));
        let grpc = port(grpc::routes(&self)?, grpc::overflow_routes(&self, full));
        on_listening(listeners.http.local_addr()?, listeners.grpc.local_addr()?);

        let connections = TaskTracker::new();
        tokio::join!(http.accept(listeners.http, &connections), grpc.accept(listeners.grpc, &connections));
        connections.close();
        if timeout(self.args.shutdown_timeout, connections.wait()).await.is_err() {
            tracing::warn!(
                requests = self.cluster.abort_all(),
                "aborting what is still open after --shutdown-timeout-seconds"
            );
            let _ = timeout(LAST_WORDS, connections.wait()).await;
        }
        Ok(())
    }
}

pub struct Listeners {
    http: TcpListener,
    grpc: TcpListener,
}

impl Listeners {
    pub fn bind(args: &FrontArgs) -> anyhow::Result<Self> {
        let listen = |port, flag| {
            let address = SocketAddr::new(args.host, port);
            listen(address).with_context(|| format!("cannot listen on {address} ({flag})"))
        };
        Ok(Self { http: listen(args.port, "--port")?, grpc: listen(args.grpc_port, "--grpc-port")? })
    }
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(LISTEN_BACKLOG)
}
