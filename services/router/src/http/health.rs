//! The routes that probes and scrapers call. They need no key.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::Identified;
use crate::front::{Access, ApiError, Front, Identity, Kind};
use crate::request::{Caller, Item, Prompt, Request, Sampling, Settings};

const PROBE_TIMEOUT: Duration = Duration::from_secs(20);
/// A probe's outcome is reused for this long, so that callers without a key cannot load the workers.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct GenerationProbe(Mutex<Option<(Instant, Result<(), ApiError>)>>);

#[derive(Serialize, JsonSchema)]
pub struct Version {
    version: &'static str,
}

/// Answering at all shows that the router is making progress.
pub async fn health() {}

pub async fn ready(State(front): State<Arc<Front>>) -> Result<(), ApiError> {
    if front.ready() {
        return Ok(());
    }
    let cause = if front.shutdown.is_cancelled() { "shutting down".into() } else { front.cluster.unready_cause() };
    Err(ApiError::new(Kind::Unavailable, format_args!("not ready: {cause}")))
}

pub async fn health_generate(State(front): State<Arc<Front>>) -> Result<(), ApiError> {
    let mut last = front.probe.0.lock().await;
    if let Some((_, outcome)) = last.as_ref().filter(|(ended, _)| ended.elapsed() < PROBE_INTERVAL) {
        return outcome.clone();
    }
    let outcome = match timeout(PROBE_TIMEOUT, generate_one_token(&front)).await {
        // Workers that refuse for load are alive.
        Ok(Err(error)) if error.kind != Kind::Overloaded => Err(ApiError::new(Kind::Unavailable, error)),
        Ok(_) => Ok(()),
        Err(_) => Err(ApiError::new(Kind::Unavailable, "no worker gave a token in time")),
    };
    last.insert((Instant::now(), outcome)).1.clone()
}

async fn generate_one_token(front: &Arc<Front>) -> Result<(), ApiError> {
    let sampling = Sampling { max_tokens: Some(1), ..Sampling::default() };
    let item = Item {
        id: "health_generate".to_owned(),
        prompt: Prompt::Tokens(vec![0]),
        settings: Arc::new(Settings { sampling, ..Settings::default() }),
        priority: i32::MIN,
        ..Item::default()
    };
    let model = front.cluster.models().first().map(|model| model.name().to_owned());
    // A probe must not count as demand for a model that is scaled to zero.
    if model.is_none() {
        return Err(ApiError::new(Kind::Unavailable, "no worker is available"));
    }
    let caller = Caller::from_headers(Arc::new(Identity::probe()), &HeaderMap::new())?;
    Request { model, items: vec![item] }.submit(front, caller, 0).await?.complete().await
}

/// Every team can reach this route, so a named key's series are only for itself and for admin keys.
pub async fn metrics(State(front): State<Arc<Front>>, Extension(identity): Identified) -> impl IntoResponse {
    let sees_all = !front.keys.has_file() || front.args.open_key_metrics || identity.access == Access::Admin;
    let by_key = front.cluster.usage().metrics(|key| sees_all || identity.name() == Some(key));
    baton_wire::metrics_reply(&[by_key, front.keys.metrics(), front.cluster.metrics()].concat())
}

pub async fn version() -> Json<Version> {
    Json(Version { version: env!("CARGO_PKG_VERSION") })
}
