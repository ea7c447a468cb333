//! The routes that probes and scrapers call. They need no key.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use baton_dialects::{HttpError, HttpResult, Identified};
use baton_protocol::ModelTask;
use baton_request::{
    Access, ApiError, Delivery, ErrorKind, GenerationSettings, Identity, OutputsWanted, PooledOutput, Prompt, Request,
    RequestItem, SamplingOptions, SubmitOptions,
};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::state::RouterState;

const PROBE_TIMEOUT: Duration = Duration::from_secs(20);
/// A probe's outcome is reused for this long, so that callers without a key cannot load the workers.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

pub struct GenerationProbe {
    state: Arc<RouterState>,
    /// When the last probe ended, and how.
    last: Mutex<Option<(Instant, HttpResult<()>)>>,
}

impl GenerationProbe {
    pub fn new(state: Arc<RouterState>) -> Self {
        Self { state, last: Mutex::default() }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Version {
    version: &'static str,
}

/// Answering at all shows that the router is making progress.
pub async fn health() {}

pub async fn ready(State(state): State<Arc<RouterState>>) -> HttpResult<()> {
    if state.ready() {
        return Ok(());
    }
    let cause = if state.shutdown.is_cancelled() { "shutting down".into() } else { state.cluster.unready_cause() };
    Err(HttpError::new(ErrorKind::Unavailable, format_args!("not ready: {cause}")))
}

pub async fn health_generate(State(probe): State<Arc<GenerationProbe>>) -> HttpResult<()> {
    let mut last = probe.last.lock().await;
    if let Some((_, outcome)) = last.as_ref().filter(|(ended, _)| ended.elapsed() < PROBE_INTERVAL) {
        return outcome.clone();
    }
    let outcome = match timeout(PROBE_TIMEOUT, generate_one_token(&probe.state)).await {
        // Workers that refuse for load are alive.
        Ok(Err(error)) if error.kind != ErrorKind::Overloaded => Err(HttpError::new(ErrorKind::Unavailable, error)),
        Ok(_) => Ok(()),
        Err(_) => Err(HttpError::new(ErrorKind::Unavailable, "no worker gave a token in time")),
    };
    last.insert((Instant::now(), outcome)).1.clone()
}

async fn generate_one_token(state: &RouterState) -> Result<(), ApiError> {
    let requests = &state.api.requests;
    let sampling = SamplingOptions { max_tokens: Some(1), ..SamplingOptions::default() };
    // A probe must not count as demand for a model that is scaled to zero.
    let Some(model) = requests.cluster.models().into_iter().next() else {
        return Err(ApiError::new(ErrorKind::Unavailable, "no worker is available"));
    };
    // A probe that failed here would have the server restarted in the middle of a trainer's step.
    if state.cluster.training(Some(&model.name)).is_ok_and(|model| model.is_suspended()) {
        return Ok(());
    }
    let pooled = (model.info.task != ModelTask::Generate).then_some(PooledOutput::Either);
    let item = RequestItem {
        id: "health_generate".to_owned(),
        prompt: Prompt::Tokens(vec![0]),
        settings: Arc::new(GenerationSettings { sampling, ..GenerationSettings::default() }),
        outputs: Arc::new(OutputsWanted { pooled, ..OutputsWanted::default() }),
        priority: i32::MIN,
        ..RequestItem::default()
    };
    let identity = Identity::probe();
    let options = SubmitOptions { tenant: identity.tenant.clone(), ..SubmitOptions::default() };
    let request = Request { model: Some(model.name), items: vec![item], delivery: Delivery::Whole };
    requests.dispatch(request, &identity, options, 0).await?.complete().await
}

/// Every team can reach this route, so a named key's series are shown only to that key and to admin keys.
pub async fn metrics(State(state): State<Arc<RouterState>>, Extension(identity): Identified) -> impl IntoResponse {
    let sees_all = !state.keys.has_file() || state.args.open_key_metrics || identity.access == Access::Admin;
    let by_key = state.cluster.usage().metrics(|key| sees_all || identity.name() == Some(key));
    baton_wire::metrics_reply(&[by_key, state.keys.metrics(), state.cluster.metrics()].concat())
}

pub async fn version() -> Json<Version> {
    Json(Version { version: env!("CARGO_PKG_VERSION") })
}
