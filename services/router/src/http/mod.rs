//! The HTTP front: the routes of OpenAI, vLLM and SGLang, and Baton's own.

mod address;
mod admin;
mod body;
mod choices;
mod constraints;
mod dialect;
mod error;
mod events;
mod health;
mod json;
mod lazy;
mod logprobs;
mod openai;
mod openapi;
mod options;
mod origins;
mod route;
mod sglang;
mod status;
mod tokenizer;
mod vllm;
mod writer;

use std::sync::{Arc, LazyLock};

use axum::http::header::{CONNECTION, CONTENT_TYPE};
use axum::http::{HeaderValue, Method};
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Extension, Router};
pub use body::Received;
use constraints::Constraints;
use dialect::handle;
pub use error::error_json;
pub use health::GenerationProbe;
use openai::{chat, completions, conversation, embeddings, models, variables};
use options::{Envelope, Scoring};
pub use route::ResponseCounts;
use route::Route;
pub use writer::Writers;

use crate::cluster::ClusterView;
use crate::front::Access::{Admin, Client, Open};
use crate::front::{ApiError, Front, FrontArgs, Identity, Kind};
use crate::request::{OneOrMany, Sampling};

/// Who is calling. Every route's guard finds that out.
type Identified = Extension<Arc<Identity>>;

const JSON: HeaderValue = HeaderValue::from_static("application/json");

const GET: &[Method] = &[Method::GET];
const POST: &[Method] = &[Method::POST];
const GET_OR_POST: &[Method] = &[Method::GET, Method::POST];
const POST_OR_PUT: &[Method] = &[Method::POST, Method::PUT];

pub fn routes(front: &Arc<Front>) -> Router {
    let mut router = Router::new();
    for route in table() {
        for path in route.paths {
            router = router.route(path, route.handler.clone());
        }
    }
    let router = router
        .fallback(async || ApiError::new(Kind::NotFound, "no such route; GET /openapi.json lists them"))
        .method_not_allowed_fallback(async || ApiError::new(Kind::WrongMethod, "this route takes another method"))
        .with_state(front.clone());
    for_every_caller(router, &front.args)
}

fn for_every_caller(routes: Router, args: &FrontArgs) -> Router {
    let routes = address::with_other_paths(routes, args.root_path.as_deref().unwrap_or_default());
    origins::with_cors(routes, &args.allow_origins)
}

/// For connections past the limit. Load must not fail a liveness probe.
pub fn overflow_routes(args: &FrontArgs, refusal: ApiError) -> Router {
    let close = [(CONNECTION, HeaderValue::from_static("close"))];
    let routes = Router::new().route("/health", get(close.clone())).fallback(async move || (close, refusal));
    for_every_caller(routes, args)
}

fn table() -> Vec<Route> {
    [openai_routes(), vllm_routes(), sglang_routes(), own_routes()].into_iter().flatten().collect()
}

fn openai_routes() -> Vec<Route> {
    let sampled =
        |route: Route| route.reads::<Sampling>().reads::<Scoring>().reads::<Constraints>().reads::<Envelope>();
    vec![
        sampled(Route::new(Client, POST, &["/v1/chat/completions"], handle::<chat::Chat>, "Answer a conversation"))
            .reads::<conversation::ConversationFields>()
            .reads::<variables::VariableFields>()
            .reads::<chat::ChatFields>()
            .streams::<chat::ChatReply>(),
        sampled(Route::new(Client, POST, &["/v1/completions"], handle::<completions::Completions>, "Continue prompts"))
            .reads::<completions::CompletionFields>()
            .streams::<completions::CompletionReply>(),
        Route::new(Client, POST, &["/v1/embeddings"], handle::<embeddings::Embeddings>, "Embed prompts")
            .reads::<embeddings::EmbeddingFields>()
            .reads::<Envelope>()
            .replies::<embeddings::EmbeddingsReply>(),
        Route::new(Client, GET, &["/v1/models"], models::list, "List models and adapters")
            .replies::<models::ModelList>(),
        Route::new(Client, GET, &["/v1/models/{*model}"], models::retrieve, "Describe a model")
            .replies::<models::ModelCard>(),
    ]
}

fn vllm_routes() -> Vec<Route> {
    use vllm::generate;
    vec![
        Route::new(Client, POST, &["/inference/v1/generate"], handle::<generate::Tokens>, "Continue token ids")
            .reads::<generate::TokensFields>()
            .reads::<Envelope>()
            .streams::<generate::TokensReply>(),
        Route::new(Client, POST, &["/tokenize", "/v1/tokenize"], tokenizer::tokenize, "Turn prompts into token ids")
            .reads::<tokenizer::TokenizeFields>()
            .replies::<tokenizer::TokenizeReply>(),
        Route::new(Client, POST, &["/detokenize", "/v1/detokenize"], tokenizer::detokenize, "Turn token ids into text")
            .reads::<tokenizer::DetokenizeFields>()
            .replies::<tokenizer::DetokenizeReply>(),
        Route::new(Client, POST, &["/abort_requests"], admin::abort_requests, "End requests by id")
            .reads::<admin::AbortRequests>(),
    ]
}

fn sglang_routes() -> Vec<Route> {
    use sglang::{encode, generate, info, inputs};
    vec![
        Route::new(Client, POST_OR_PUT, &["/generate"], handle::<generate::Generate>, "Continue or score prompts")
            .reads::<inputs::InputFields>()
            .reads::<generate::GenerateFields>()
            .streams::<OneOrMany<generate::GenerateReply>>(),
        Route::new(Client, POST_OR_PUT, &["/encode"], handle::<encode::Encode>, "Embed prompts")
            .reads::<inputs::InputFields>()
            .reads::<encode::EncodeFields>()
            .replies::<OneOrMany<encode::EncodeReply>>(),
        Route::new(Client, GET, &["/model_info", "/get_model_info"], info::model_info, "Describe the model")
            .replies::<info::ModelInfo>(),
        Route::new(Client, GET, &["/server_info", "/get_server_info"], info::server_info, "Describe the server")
            .replies::<info::ServerInfo>(),
        Route::new(Client, POST, &["/abort_request"], admin::abort_request, "End one request, or all")
            .reads::<admin::AbortRequest>(),
        Route::new(Admin, GET_OR_POST, &["/flush_cache"], admin::flush_cache, "Drop the workers' cached pages"),
        Route::new(Open, GET, &["/health_generate"], health::health_generate, "Whether a worker gives a token"),
    ]
}

fn own_routes() -> Vec<Route> {
    vec![
        Route::new(Open, GET, &["/"], status::page, "The status page"),
        Route::new(Open, GET, &["/status/{file}"], status::file, "The status page's scripts and styles"),
        Route::new(Open, GET, &["/health"], health::health, "Whether the router is making progress"),
        Route::new(Open, GET, &["/ready"], health::ready, "Whether the router can serve now"),
        Route::new(Open, GET, &["/metrics"], health::metrics, "Prometheus metrics"),
        Route::new(Open, GET, &["/version"], health::version, "Baton's version").replies::<health::Version>(),
        Route::new(Open, GET, &["/openapi.json"], openapi_document, "This document"),
        Route::new(Admin, GET, &["/v1/cluster"], admin::cluster, "Every worker's state").replies::<ClusterView>(),
        Route::new(Admin, GET, &["/v1/cluster/requests"], admin::recent_requests, "The phases of recent requests")
            .replies::<admin::RecentRequests>(),
        Route::new(Admin, POST_OR_PUT, &["/v1/cluster/workers/{id}/role"], admin::set_role, "Change a worker's role")
            .reads::<admin::RoleChange>()
            .replies::<admin::RoleChange>(),
        Route::new(Admin, POST, &["/v1/cluster/workers/{id}/cordon"], admin::set_cordon::<true>, "Take a worker out")
            .replies::<admin::Cordon>(),
        Route::new(Admin, POST, &["/v1/cluster/workers/{id}/uncordon"], admin::set_cordon::<false>, "Take it back")
            .replies::<admin::Cordon>(),
        Route::new(
            Admin,
            POST,
            &["/v1/load_lora_adapter", "/load_lora_adapter"],
            admin::load_adapter,
            "Load an adapter",
        )
        .reads::<admin::LoadAdapter>()
        .replies::<admin::Success>(),
        Route::new(
            Admin,
            POST,
            &["/v1/unload_lora_adapter", "/unload_lora_adapter"],
            admin::unload_adapter,
            "Unload an adapter",
        )
        .reads::<admin::UnloadAdapter>()
        .replies::<admin::Success>(),
    ]
}

async fn openapi_document() -> impl IntoResponse {
    static DOCUMENT: LazyLock<String> = LazyLock::new(|| openapi::document(&table()).to_string());
    ([(CONTENT_TYPE, JSON)], DOCUMENT.as_str())
}
