//! What the HTTP and gRPC fronts share: flags, keys, errors and connections.

mod args;
mod connection;
mod error;
mod heavy_work;
mod keys;
mod templates;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
pub use args::FrontArgs;
use baton_text::Tokenizer;
use connection::Port;
pub(crate) use error::require;
pub use error::{ApiError, Kind, log_refusal};
use heavy_work::HeavyWork;
pub use keys::Access;
use keys::Keys;
use templates::Templates;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::cluster::{Cluster, ModelText, ServedModel};
use crate::request::{ImageFetcher, limits};
use crate::{grpc, http};

const LISTEN_BACKLOG: u32 = 4096;
/// How long requests that were aborted at shutdown get to tell their clients.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// Each of these aborts is a call to every worker.
const ABORTS_BEING_PASSED_ON: usize = 256;

pub struct Front {
    pub cluster: Cluster,
    pub args: FrontArgs,
    pub keys: Keys,
    pub templates: Templates,
    pub heavy_work: HeavyWork,
    pub images: ImageFetcher,
    pub bodies: http::BodyBudget,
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
        Ok(Arc::new(Self {
            cluster,
            responses,
            keys: Keys::new(args.api_key.clone(), args.admin_key.clone()),
            templates: Templates::new(&args)?,
            heavy_work: HeavyWork::new(),
            images: ImageFetcher::new(&args.allow_image_hosts, args.max_body_bytes)?,
            bodies: http::BodyBudget::new(args.max_body_bytes),
            probe: http::GenerationProbe::default(),
            args,
            shutdown,
            aborts: Semaphore::new(ABORTS_BEING_PASSED_ON),
        }))
    }

    pub fn ready(&self) -> bool {
        self.cluster.ready() && !self.shutdown.is_cancelled()
    }

    pub fn resolve(&self, name: Option<&str>) -> Result<ServedModel, ApiError> {
        self.cluster.resolve(name).map_err(ApiError::of_model)
    }

    /// Lists an invalid request among the recent ones, although it never reached the cluster.
    pub fn note_refusal(&self, error: &ApiError, request_id: Option<&str>, model: Option<&str>) {
        if matches!(error.kind, Kind::Invalid | Kind::NotFound | Kind::TooLarge) {
            self.cluster.note_invalid(request_id.unwrap_or_default(), model);
        }
    }

    pub fn tokenizer<'a>(&self, text: &'a ModelText) -> Option<&'a Tokenizer> {
        text.tokenizer.as_ref().filter(|_| !self.args.tokens_only)
    }

    pub fn tokenizer_for<'a>(&self, field: &str, text: &'a ModelText) -> Result<&'a Tokenizer, ApiError> {
        let missing = || ApiError::invalid(field, "needs a tokenizer, and this model is served with token ids only");
        self.tokenizer(text).ok_or_else(missing)
    }

    /// Ends the requests with these ids, or with `all` every request. Returns how many prompts were running.
    pub async fn abort(&self, ids: &[String], all: bool, access: Access) -> Result<usize, ApiError> {
        access.require(if all { Access::Admin } else { Access::Client })?;
        let (limit, bytes) = (limits::PROMPTS, limits::REQUEST_ID_BYTES);
        require!(ids.len() <= limit, "request_ids", "has more than {limit} ids");
        let possible: Vec<_> = ids.iter().filter(|id| id.len() <= bytes).cloned().collect();
        let here = self.cluster.abort_here(&possible, all);
        if here.is_complete() {
            return Ok(here.prompts);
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
        let files = self.args.tls_cert.as_deref().zip(self.args.tls_key.as_deref());
        let tls = files.map(|(certificate, key)| baton_wire::front_tls(certificate, key)).transpose()?;
        let port = |routes, overflow| Port {
            routes,
            overflow,
            tls: tls.clone(),
            max_connections: self.args.max_connections,
            read_timeout: self.args.read_timeout,
            shutdown: self.shutdown.clone(),
        };
        let full = ApiError::new(Kind::Unavailable, "the router has reached --max-connections");
        let http = port(http::routes(&self), http::overflow_routes(&self.args, full.clone()));
        let grpc = port(grpc::routes(&self)?, grpc::overflow_routes(full));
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
