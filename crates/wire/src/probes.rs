//! A worker's plain HTTP port: `/health`, `/ready` and `/metrics`.

use std::io;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use tokio::net::TcpListener;

pub const METRICS_CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// What the port reports. Each answer must come at once.
pub trait Probes: Send + Sync + 'static {
    /// The engine loop is advancing. Load, peers and etcd have no say.
    fn healthy(&self) -> bool;
    fn ready(&self) -> bool;
    /// OpenMetrics text.
    fn metrics(&self) -> String;
}

type Shared = State<Arc<dyn Probes>>;

/// Serves until the future is dropped.
pub async fn serve_probes(listener: TcpListener, probes: Arc<dyn Probes>) -> io::Result<()> {
    let routes = Router::new()
        .route("/health", get(async |State(probes): Shared| verdict(probes.healthy(), "the engine is stuck\n")))
        .route("/ready", get(async |State(probes): Shared| verdict(probes.ready(), "not ready\n")))
        .route(
            "/metrics",
            get(async |State(probes): Shared| ([(header::CONTENT_TYPE, METRICS_CONTENT_TYPE)], probes.metrics())),
        );
    axum::serve(listener, routes.with_state(probes)).await
}

fn verdict(good: bool, otherwise: &'static str) -> impl IntoResponse + use<> {
    if good { (StatusCode::OK, "ok\n") } else { (StatusCode::SERVICE_UNAVAILABLE, otherwise) }
}
