//! A worker's plain HTTP port: `/health`, `/ready` and `/metrics`.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;

use crate::{Lobby, next_connection};

/// So few connections leave the worker enough open files under any usual limit.
const CONNECTIONS: usize = 128;

/// What the port reports. Each answer must come at once.
pub trait Probes: Send + Sync + 'static {
    /// Whether the engine's loop is advancing. This does not depend on load, peers or etcd.
    fn healthy(&self) -> bool;
    fn ready(&self) -> bool;
    /// The metrics, as OpenMetrics text.
    fn metrics(&self) -> String;
}

type ProbeState = State<Arc<dyn Probes>>;

/// Serves until the future is dropped.
pub async fn serve_probes(listener: TcpListener, probes: Arc<dyn Probes>) {
    let routes = Router::new()
        .route("/health", get(async |State(probes): ProbeState| verdict(probes.healthy(), "the engine is stuck\n")))
        .route("/ready", get(async |State(probes): ProbeState| verdict(probes.ready(), "not ready\n")))
        .route("/metrics", get(async |State(probes): ProbeState| metrics_reply(&probes.metrics())));
    let service = TowerToHyperService::new(routes.with_state(probes));
    let mut lobby = Lobby::new(CONNECTIONS);
    loop {
        let (socket, service) = (TokioIo::new(next_connection(&listener).await), service.clone());
        lobby
            .admit(async { _ = auto::Builder::new(TokioExecutor::new()).serve_connection(socket, service).await })
            .await;
    }
}

/// Turns OpenMetrics into Prometheus's own text format, which promtool and gateways read.
/// The two differ in that a counter's `HELP` and `TYPE` lines carry its `_total`.
pub fn metrics_reply(open_metrics: &str) -> impl IntoResponse + use<> {
    let mut text = String::with_capacity(open_metrics.len());
    let mut lines = open_metrics.lines().filter(|&line| line != "# EOF").peekable();
    while let Some(line) = lines.next() {
        let counter = lines.peek().and_then(|next| next.strip_prefix("# TYPE ")?.strip_suffix(" counter"));
        match counter.and_then(|name| Some((name, line.strip_prefix("# HELP ")?.strip_prefix(name)?))) {
            Some((name, help)) => {
                text += &format!("# HELP {name}_total{help}\n# TYPE {name}_total counter\n");
                lines.next();
            }
            None => text.extend([line, "\n"]),
        }
    }
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

fn verdict(good: bool, otherwise: &'static str) -> impl IntoResponse + use<> {
    if good { (StatusCode::OK, "ok\n") } else { (StatusCode::SERVICE_UNAVAILABLE, otherwise) }
}
