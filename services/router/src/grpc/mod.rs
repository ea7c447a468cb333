//! The gRPC port: `baton.v1` behind the checks of key and size, with the standard health and reflection services.

mod admin;
mod health;
mod kv_events;
mod paid_body;
mod rollout;
mod training;

use std::sync::Arc;

use admin::AdminService;
use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state, map_request_with_state};
use axum::response::Response;
use baton_dialects::{Api, InferenceService, REQUEST_ID_HEADER, RequestBody, decoded_message_bytes, grpc_status};
use baton_request::{Access, ApiError, Charge, ErrorKind};
use baton_wire::v1::admin_server::{self, AdminServer};
use baton_wire::v1::inference_server::{self, InferenceServer};
use futures::{FutureExt, StreamExt, future};
use health::HealthService;
use paid_body::charge_for_frames;
use tonic::codec::CompressionEncoding;
use tonic::service::Routes;
use tonic::{Code, Status};
use tonic_health::pb::health_server::HealthServer;

use crate::keys::add_rate_limit_headers;
use crate::refusal_log::log_refusal;
use crate::state::RouterState;

/// A message follows one byte that says whether it is compressed, and four that give its length.
const PREFIX_BYTES: usize = 5;
/// A health check needs no key, so its message is held to this size.
const SERVICE_NAME_BYTES: usize = 4096;
const LOGGED_PATH_BYTES: usize = 64;

pub fn routes(state: &Arc<RouterState>) -> anyhow::Result<Router> {
    let service = InferenceServer::new(InferenceService(state.api.clone()))
        .max_decoding_message_size(state.api.max_body_bytes)
        .accept_compressed(CompressionEncoding::Gzip);
    let admin = AdminServer::new(AdminService::new(state.clone()))
        .max_decoding_message_size(state.api.max_body_bytes)
        .accept_compressed(CompressionEncoding::Gzip);
    let guard = |routes: Routes, access: Access| {
        routes.into_axum_router().route_layer(from_fn_with_state((state.clone(), access), admit))
    };
    let guarded = guard(Routes::new(service), Access::Client)
        .merge(guard(Routes::from(Router::new()).add_service(admin), Access::Admin));
    let names = [inference_server::SERVICE_NAME, admin_server::SERVICE_NAME];
    let reflection = baton_wire::add_reflection(Routes::from(Router::new()), &names)?.into_axum_router();
    let reflection = reflection.route_layer(map_request_with_state(state.clone(), end_at_shutdown));
    Ok(Routes::from(guarded.merge(reflection).merge(health_routes(state))).prepare().into_axum_router())
}

fn health_routes(state: &Arc<RouterState>) -> Router {
    let health = HealthServer::new(HealthService(state.clone()))
        .max_decoding_message_size(SERVICE_NAME_BYTES)
        .accept_compressed(CompressionEncoding::Gzip);
    let routes = Routes::from(Router::new()).add_service(health).into_axum_router();
    routes.route_layer(map_request_with_state(state.clone(), end_in_time))
}

/// A health check whose message never comes would hold its stream for ever.
async fn end_in_time(State(state): State<Arc<RouterState>>, request: Request) -> Request {
    let end = tokio::time::timeout(state.args.read_timeout, state.shutdown.clone().cancelled_owned());
    request.map(|body| Body::from_stream(body.into_data_stream().take_until(end)))
}

/// Tools keep a reflection call open for as long as they run, and it ends only when its requests do.
async fn end_at_shutdown(State(state): State<Arc<RouterState>>, request: Request) -> Request {
    request.map(|body| Body::from_stream(body.into_data_stream().take_until(state.shutdown.clone().cancelled_owned())))
}

/// Answers the connections that are past the limit. It still serves health checks, since load must not fail a liveness
/// probe.
pub fn overflow_routes(state: &Arc<RouterState>, refusal: ApiError) -> Router {
    health_routes(state).fallback(async move || grpc_status(refusal).into_http::<Body>())
}

/// Checks the key before any message is read, and holds the message to the bounds of an HTTP body.
async fn admit(
    State((state, needed)): State<(Arc<RouterState>, Access)>,
    mut request: Request,
    next: Next,
) -> Response {
    let (uri, request_id) = (request.uri().clone(), request.headers().get(REQUEST_ID_HEADER).cloned());
    let identity = state.keys.identify(request.headers());
    let admitted = async {
        identity.access.require(needed)?;
        request.extensions_mut().insert(identity.clone());
        let memory = state.api.requests.memory.open(identity.tenant.clone());
        Ok::<_, ApiError>(charge_for_frames(call(&state.api, request, memory.clone(), next).await?, memory))
    };
    let mut response = admitted.await.unwrap_or_else(|error| grpc_status(error).into_http());
    if let Some(code) = response.headers().get(Status::GRPC_STATUS) {
        let route = &uri.path()[..uri.path().floor_char_boundary(LOGGED_PATH_BYTES)];
        log_refusal(route, &format!("{:?}", Code::from_bytes(code.as_bytes())), request_id.as_ref(), identity.name());
    }
    add_rate_limit_headers(&identity.quota, response.headers_mut());
    response
}

async fn call(api: &Api, request: Request, memory: Charge, next: Next) -> Result<Response, ApiError> {
    let (mut head, body) = request.into_parts();
    head.extensions.insert(memory.clone());
    let mut received = RequestBody::read(api, &head.headers, body, memory).await?;
    let is_gzip = head.headers.get("grpc-encoding").is_some_and(|encoding| encoding == "gzip");
    let is_packed = is_gzip && received.size() >= PREFIX_BYTES && received.starts_with(&[1]);
    if is_packed {
        // tonic would inflate the message on a thread that carries streams, and outside the budget.
        received = received.inflate(api, PREFIX_BYTES).await?;
    }
    let begun = received.process(api, move |mut bytes, memory| {
        if is_packed {
            let length = (bytes.len() - PREFIX_BYTES) as u32;
            bytes[0] = 0;
            bytes[1..PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
        }
        let method = head.uri.path().rsplit('/').next().unwrap_or_default();
        memory.add(decoded_message_bytes(method, only_message(&bytes)?))?;
        let mut call = Box::pin(future::maybe_done(next.run(Request::from_parts(head, bytes.into()))));
        // The message is all here, so the first poll decodes it.
        call.as_mut().now_or_never();
        Ok(call)
    });
    let mut call = begun.await?;
    call.as_mut().await;
    call.as_mut().take_output().ok_or_else(|| ApiError::new(ErrorKind::Internal, "the call gave no response"))
}

/// Every method takes one message. tonic would decode any that follow, and set aside as many bytes as a prefix claims.
fn only_message(body: &[u8]) -> Result<&[u8], ApiError> {
    match body.split_first_chunk::<PREFIX_BYTES>() {
        Some((&[_, length @ ..], message)) if u32::from_be_bytes(length) as usize == message.len() => Ok(message),
        _ => Err(ApiError::new(ErrorKind::Invalid, "the call must have exactly one whole message")),
    }
}
