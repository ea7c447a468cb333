//! Makes gRPC clients and servers for Baton's own components, with limits, keepalives, the cluster secret and mutual
//! TLS.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use futures::{StreamExt, stream};
use hyper_util::rt::TokioIo;
use subtle::ConstantTimeEq;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tonic::metadata::{BinaryMetadataValue, MetadataValue};
use tonic::service::interceptor::InterceptedService;
use tonic::service::{Interceptor, InterceptorLayer, Routes};
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Status};

use crate::internal::worker_client::WorkerClient;
use crate::internal::worker_server::SERVICE_NAME;
use crate::tls::MutualTls;
use crate::{DESCRIPTORS, SetupError, next_connection};

/// The largest internal message. Hidden states of a long prompt are the biggest thing that travels.
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;

const SECRET_HEADER: &str = "baton-secret-bin";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
const STREAM_WINDOW: u32 = 8 << 20;
const CONNECTION_WINDOW: u32 = 32 << 20;
/// Each room is a stream, and a burst of cancels resets many at once.
const MAX_STREAMS: u32 = 65_536;
const HANDSHAKES_AT_ONCE: usize = 4096;
const REFLECTION_REQUEST_BYTES: usize = 4096;

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Security between components")]
pub struct SecurityArgs {
    /// A secret that every router and worker of the cluster must present
    #[arg(long, env = "BATON_CLUSTER_SECRET", hide_env_values = true, value_name = "SECRET")]
    pub cluster_secret: Option<String>,
    /// Turn on mutual TLS between components, trusting this authority (PEM)
    #[arg(long, env = "BATON_CLUSTER_CA", value_name = "FILE", requires_all = ["cluster_cert", "cluster_key"])]
    pub cluster_ca: Option<PathBuf>,
    /// This component's certificate (PEM)
    #[arg(long, env = "BATON_CLUSTER_CERT", value_name = "FILE", requires = "cluster_ca")]
    pub cluster_cert: Option<PathBuf>,
    /// This component's private key (PEM)
    #[arg(long, env = "BATON_CLUSTER_KEY", value_name = "FILE", requires = "cluster_ca")]
    pub cluster_key: Option<PathBuf>,
    /// The name that workers' certificates carry [default: baton]
    #[arg(long, env = "BATON_CLUSTER_TLS_NAME", value_name = "NAME", requires = "cluster_ca")]
    pub cluster_tls_name: Option<String>,
}

impl std::fmt::Debug for SecurityArgs {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("SecurityArgs").field("cluster_ca", &self.cluster_ca).finish_non_exhaustive()
    }
}

/// A connection to a worker, which presents the cluster secret. It is cheap to clone.
pub type Link = InterceptedService<Channel, SecretInterceptor>;

/// Adds the secret to each call.
#[derive(Clone)]
pub struct SecretInterceptor(Option<BinaryMetadataValue>);

impl Interceptor for SecretInterceptor {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(secret) = &self.0 {
            request.metadata_mut().insert_bin(SECRET_HEADER, secret.clone());
        }
        Ok(request)
    }
}

/// Loaded credentials, from which clients and servers are made. The default has none.
#[derive(Clone, Default)]
pub struct Security {
    secret: Option<BinaryMetadataValue>,
    tls: Option<MutualTls>,
}

impl Security {
    pub fn load(args: &SecurityArgs) -> Result<Self, SetupError> {
        if args.cluster_secret.as_deref() == Some("") {
            return Err(SetupError("--cluster-secret is empty".into()));
        }
        let secret = args.cluster_secret.as_ref().map(|secret| {
            let mut value = MetadataValue::from_bytes(secret.as_bytes());
            value.set_sensitive(true);
            value
        });
        let (Some(ca), Some(cert), Some(key)) = (&args.cluster_ca, &args.cluster_cert, &args.cluster_key) else {
            return Ok(Self { secret, tls: None });
        };
        // Workers' addresses change at every start, so certificates carry one name for the cluster.
        let name = args.cluster_tls_name.as_deref().unwrap_or("baton");
        Ok(Self { secret, tls: Some(MutualTls::load(ca, cert, key, name)?) })
    }

    pub fn secret(&self) -> Option<Vec<u8>> {
        Some(self.secret.as_ref()?.to_bytes().ok()?.into())
    }

    /// Credentials for calling an address that is not known to be the cluster's.
    pub fn without_secret(&self) -> Self {
        Self { secret: None, tls: self.tls.clone() }
    }

    /// A connection to `address` (`host:port`, IPv6 in brackets). It connects on first use, and again after a break.
    pub fn connect(&self, address: &str) -> Result<Link, SetupError> {
        let endpoint = endpoint(address)?;
        let channel = match self.tls.clone() {
            None => endpoint.connect_lazy(),
            // tonic's own TLS would keep the certificates that it was first given.
            Some(tls) => {
                let address = address.to_owned();
                endpoint.connect_with_connector_lazy(tower::service_fn(move |_| {
                    let (tls, address) = (tls.clone(), address.clone());
                    async move {
                        let socket = TcpStream::connect(address).await?;
                        socket.set_nodelay(true)?;
                        tls.connect(socket).await.map(TokioIo::new)
                    }
                }))
            }
        };
        Ok(InterceptedService::new(channel, SecretInterceptor(self.secret.clone())))
    }

    /// Connects as [`connect`](Self::connect) does, and returns a client of the worker service.
    pub fn worker_client(&self, address: &str) -> Result<WorkerClient<Link>, SetupError> {
        Ok(WorkerClient::new(self.connect(address)?).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    /// Serves `routes` behind the secret, with open health and reflection, until `shutdown` resolves and
    /// the open streams have ended. Give each service `.max_decoding_message_size(MAX_MESSAGE_BYTES)`.
    pub async fn serve(
        &self,
        listener: TcpListener,
        routes: Routes,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), SetupError> {
        let (reporter, health) = tonic_health::server::health_reporter();
        reporter.set_service_status(SERVICE_NAME, tonic_health::ServingStatus::Serving).await;
        let routes = add_reflection(self.guard(routes).add_service(health), &[SERVICE_NAME])?;
        self.listen(listener, routes, shutdown).await
    }

    /// Puts `routes` behind the secret. Services that are added to the result are open.
    pub fn guard(&self, routes: Routes) -> Routes {
        let secret = self.secret.clone();
        let check = move |request: Request<()>| match (&secret, request.metadata().get_bin(SECRET_HEADER)) {
            (None, _) => Ok(request),
            (Some(ours), Some(theirs)) if ours.as_encoded_bytes().ct_eq(theirs.as_encoded_bytes()).into() => {
                Ok(request)
            }
            _ => Err(Status::unauthenticated("the cluster secret is missing or wrong")),
        };
        Routes::from(routes.into_axum_router().layer(InterceptorLayer::new(check)))
    }

    /// Serves `routes` as they are, over mutual TLS if that is on.
    pub async fn listen(
        &self,
        listener: TcpListener,
        routes: Routes,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), SetupError> {
        let router = server().add_routes(routes);
        let sockets = stream::unfold(listener, async |listener| Some((next_connection(&listener).await, listener)));
        let served = match self.tls.clone() {
            None => router.serve_with_incoming_shutdown(sockets.map(io::Result::Ok).boxed(), shutdown).await,
            Some(tls) => {
                let handshakes = sockets.map(move |socket| timeout(CONNECT_TIMEOUT, tls.accept(socket)));
                let outcomes = handshakes.buffer_unordered(HANDSHAKES_AT_ONCE);
                let secured = outcomes.filter_map(|outcome| std::future::ready(outcome.ok().filter(Result::is_ok)));
                router.serve_with_incoming_shutdown(secured.boxed(), shutdown).await
            }
        };
        served.map_err(|error| SetupError::new("gRPC", &error))
    }
}

fn server() -> Server {
    Server::builder()
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_concurrent_streams(MAX_STREAMS)
        .http2_max_pending_accept_reset_streams(Some(MAX_STREAMS as usize))
        .http2_max_local_error_reset_streams(Some(usize::MAX))
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
}

fn endpoint(address: &str) -> Result<Endpoint, SetupError> {
    Ok(Endpoint::from_shared(format!("http://{address}"))
        .map_err(|error| SetupError::new(&format!("worker address {address:?}"), &error))?
        .connect_timeout(CONNECT_TIMEOUT)
        .tcp_nodelay(true)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .http2_max_local_error_reset_streams(None)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT))
}

/// Adds reflection that lists `services` and the standard health service.
pub fn add_reflection(routes: Routes, services: &[&str]) -> Result<Routes, SetupError> {
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .with_service_name("grpc.health.v1.Health");
        services.iter().fold(builder, |builder, &service| builder.with_service_name(service))
    };
    let failed = |error| SetupError::new("gRPC reflection", &error);
    let current = reflection().build_v1().map_err(failed)?.max_decoding_message_size(REFLECTION_REQUEST_BYTES);
    let older = reflection().build_v1alpha().map_err(failed)?.max_decoding_message_size(REFLECTION_REQUEST_BYTES);
    Ok(routes.add_service(current).add_service(older))
}
