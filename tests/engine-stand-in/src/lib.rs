//! Stand-ins for the servers of vLLM 0.32 and SGLang 0.5.23, with their routes, handoffs, KV events and traps.
//!
//! There is no model. A prompt's KV is a hash of its tokens, and each token follows from the KV before it, so a stream
//! that was resumed wrongly, or handed the wrong KV, shows.

mod cache;
mod completions;
mod server;
mod sglang;
mod vllm;

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use clap::{Parser, ValueEnum};
use serde_json::json;
use server::Server;
pub use server::{Faults, Totals, answer};
use tokio::runtime::{Builder, Runtime};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    Vllm,
    Sglang,
}

#[derive(Clone, Parser)]
pub struct StandInArgs {
    #[arg(long)]
    pub kind: Kind,
    /// SGLang's --disaggregation-mode; vLLM's servers are all alike
    #[arg(long, default_value = "both", value_parser = ["both", "prefill", "decode"])]
    pub role: String,
    /// It listens on 127.0.0.1 only (0 picks a free port)
    #[arg(long, default_value_t = 0)]
    pub port: u16,
    #[arg(long, default_value = "test-model")]
    pub model: String,
    /// A model's folder, for prompts that are text
    #[arg(long)]
    pub tokenizer: Option<PathBuf>,
    #[arg(long, default_value_t = 16)]
    pub page_tokens: usize,
    #[arg(long, default_value_t = 1 << 20)]
    pub kv_tokens: usize,
    #[arg(long, default_value_t = 1 << 18)]
    pub context: usize,
    /// The time of a step, however many streams it serves
    #[arg(long, default_value_t = 0.0)]
    pub step_ms: f64,
    /// The time of each prompt token that is not cached
    #[arg(long, default_value_t = 0.0)]
    pub prefill_token_us: f64,
    #[arg(long)]
    pub no_events: bool,
    /// SGLang's --incremental-streaming-output
    #[arg(long)]
    pub incremental: bool,
    #[arg(long)]
    pub api_key: Option<String>,
}

/// It has a runtime of its own, so that dropping it breaks its connections as a crash would.
pub struct StandIn {
    pub url: String,
    pub port: u16,
    server: Arc<Server>,
    runtime: Option<Runtime>,
}

impl StandIn {
    pub async fn start(mut args: StandInArgs) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, args.port))?;
        listener.set_nonblocking(true)?;
        args.port = listener.local_addr()?.port();
        let (port, runtime) = (args.port, Builder::new_multi_thread().worker_threads(1).enable_all().build()?);
        let started = runtime.spawn(async move {
            let server = Arc::new(Server::new(args).await?);
            let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| _ = stream.set_nodelay(true));
            tokio::spawn(axum::serve(listener, routes(server.clone())).into_future());
            io::Result::Ok(server)
        });
        match started.await.map_err(io::Error::other).flatten() {
            Ok(server) => Ok(Self { url: format!("http://127.0.0.1:{port}"), port, server, runtime: Some(runtime) }),
            Err(error) => {
                runtime.shutdown_background();
                Err(error)
            }
        }
    }

    /// Starts one from the words of a command line.
    pub async fn with(flags: &str) -> Self {
        Self::start(StandInArgs::parse_from(["engine"].into_iter().chain(flags.split_whitespace()))).await.unwrap()
    }

    pub fn totals(&self) -> Totals {
        self.server.totals.lock().clone()
    }

    pub fn faults(&self) -> Faults {
        self.server.faults.borrow().clone()
    }

    pub fn change(&self, change: impl FnOnce(&mut Faults)) {
        self.server.faults.send_modify(change);
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        let runtime = self.runtime.take();
        // A runtime cannot be dropped inside another.
        std::thread::spawn(|| drop(runtime)).join().unwrap();
    }
}

fn routes(server: Arc<Server>) -> Router {
    let (routes, owner) = match server.args.kind {
        Kind::Vllm => (vllm::routes(), "vllm"),
        Kind::Sglang => (sglang::routes(), "sglang"),
    };
    let model = json!({
        "id": server.args.model, "object": "model", "owned_by": owner, "parent": null, "max_model_len": server.args.context
    });
    let models = Json(json!({"object": "list", "data": [model]}));
    routes
        .route("/health", get(StatusCode::OK))
        .route("/v1/models", get(models))
        .route("/v1/completions", post(completions::complete))
        .route("/stand_in", get(totals))
        .layer(from_fn_with_state(server.clone(), guard))
        .layer(DefaultBodyLimit::max(64 << 20))
        .with_state(server)
}

async fn totals(State(server): State<Arc<Server>>) -> Json<Totals> {
    Json(server.totals.lock().clone())
}

async fn guard(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    server.until(|faults| !faults.is_frozen).await;
    let given = request.headers().get("authorization").and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    if server.args.api_key.is_some()
        && request.uri().path().starts_with("/v1")
        && given != server.args.api_key.as_deref()
    {
        return (StatusCode::UNAUTHORIZED, Json(json!({"error": "Unauthorized"}))).into_response();
    }
    if request.method().is_safe() && server.fails(|faults| &mut faults.failing_reads) {
        return StatusCode::INTERNAL_SERVER_ERROR.into_response();
    }
    next.run(request).await
}
