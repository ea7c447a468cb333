//! The gRPC front: `baton.v1`, with standard health and reflection.

mod cost;
mod health;
mod reply;
mod request;

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::middleware::{Next, from_fn_with_state, map_request_with_state};
use baton_wire::v1;
use baton_wire::v1::inference_server::{Inference, InferenceServer, SERVICE_NAME};
use futures::{FutureExt, StreamExt, future};
use health::Health;
use prost::Message;
use reply::Responses;
use tonic::codec::CompressionEncoding;
use tonic::service::Routes;
use tonic::{Code, Request, Response, Status};
use tonic_health::pb::health_server::HealthServer;

use crate::front::{Access, ApiError, Front, Kind, add_rate_limit_headers, log_refusal};
use crate::http::Received;
use crate::memory::Charge;
use crate::request::{
    Preparation, Prompt, REQUEST_ID_HEADER, TOKEN_BYTES, admit_tokenizing, limits, pay_for_tokenizing,
};

/// A message follows one byte that says whether it is compressed, and four that give its length.
const PREFIX_BYTES: usize = 5;
/// The largest message of a health check, which needs no key.
const SERVICE_NAME_BYTES: usize = 4096;
const LOGGED_PATH_BYTES: usize = 64;

pub fn routes(front: &Arc<Front>) -> anyhow::Result<Router> {
    let service = InferenceServer::new(Service(front.clone()))
        .max_decoding_message_size(front.args.max_body_bytes)
        .accept_compressed(CompressionEncoding::Gzip);
    let guarded = Routes::new(service).into_axum_router().route_layer(from_fn_with_state(front.clone(), admit));
    let reflection = baton_wire::add_reflection(Routes::from(Router::new()), SERVICE_NAME)?.into_axum_router();
    let reflection = reflection.route_layer(map_request_with_state(front.clone(), end_at_shutdown));
    Ok(Routes::from(guarded.merge(reflection).merge(health_routes(front))).prepare().into_axum_router())
}

fn health_routes(front: &Arc<Front>) -> Router {
    let health = HealthServer::new(Health(front.clone()))
        .max_decoding_message_size(SERVICE_NAME_BYTES)
        .accept_compressed(CompressionEncoding::Gzip);
    let routes = Routes::from(Router::new()).add_service(health).into_axum_router();
    routes.route_layer(map_request_with_state(front.clone(), end_in_time))
}

/// A health check whose message never comes would hold its stream for ever.
async fn end_in_time(State(front): State<Arc<Front>>, request: axum::extract::Request) -> axum::extract::Request {
    let end = tokio::time::timeout(front.args.read_timeout, front.shutdown.clone().cancelled_owned());
    request.map(|body| Body::from_stream(body.into_data_stream().take_until(end)))
}

/// Tools keep a reflection call open for as long as they run, and it ends only when its requests do.
async fn end_at_shutdown(State(front): State<Arc<Front>>, request: axum::extract::Request) -> axum::extract::Request {
    request.map(|body| Body::from_stream(body.into_data_stream().take_until(front.shutdown.clone().cancelled_owned())))
}

/// For connections past the limit. Load must not fail a liveness probe.
pub fn overflow_routes(front: &Arc<Front>, refusal: ApiError) -> Router {
    health_routes(front).fallback(async move || Status::from(refusal).into_http::<Body>())
}

/// Checks the key before any message is read, and holds the message to the bounds of an HTTP body.
async fn admit(
    State(front): State<Arc<Front>>,
    mut request: axum::extract::Request,
    next: Next,
) -> axum::response::Response {
    let (uri, request_id) = (request.uri().clone(), request.headers().get(REQUEST_ID_HEADER).cloned());
    let identity = front.keys.identify(request.headers());
    let admitted = async {
        identity.access.require(Access::Client)?;
        request.extensions_mut().insert(identity.clone());
        let memory = front.memory.open(identity.tenant.clone());
        Ok::<_, ApiError>(cost::metered(call(&front, request, memory.clone(), next).await?, memory))
    };
    let mut response = admitted.await.unwrap_or_else(|error| Status::from(error).into_http());
    if let Some(code) = response.headers().get(Status::GRPC_STATUS) {
        let route = &uri.path()[..uri.path().floor_char_boundary(LOGGED_PATH_BYTES)];
        log_refusal(route, &format!("{:?}", Code::from_bytes(code.as_bytes())), request_id.as_ref(), identity.name());
    }
    add_rate_limit_headers(&identity.quota, response.headers_mut());
    response
}

async fn call(
    front: &Front,
    request: axum::extract::Request,
    memory: Charge,
    next: Next,
) -> Result<axum::response::Response, ApiError> {
    let (mut head, body) = request.into_parts();
    head.extensions.insert(memory.clone());
    let mut received = Received::read(front, &head.headers, body, memory).await?;
    let is_gzip = head.headers.get("grpc-encoding").is_some_and(|encoding| encoding == "gzip");
    let is_packed = is_gzip && received.size() >= PREFIX_BYTES && received.starts_with(&[1]);
    if is_packed {
        // tonic would do this among the streams, and outside the budget.
        received = received.inflate(front, PREFIX_BYTES).await?;
    }
    let begun = received.process(front, move |mut bytes, memory| {
        if is_packed {
            let length = (bytes.len() - PREFIX_BYTES) as u32;
            bytes[0] = 0;
            bytes[1..PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
        }
        let method = head.uri.path().rsplit('/').next().unwrap_or_default();
        memory.add(cost::decoded_bytes(method, only_message(&bytes)?))?;
        let mut call = Box::pin(future::maybe_done(next.run(axum::extract::Request::from_parts(head, bytes.into()))));
        // The message is all here, so the first poll decodes it.
        call.as_mut().now_or_never();
        Ok(call)
    });
    let mut call = begun.await?;
    call.as_mut().await;
    call.as_mut().take_output().ok_or_else(|| ApiError::new(Kind::Internal, "the call gave no response"))
}

/// Every method takes one message. tonic would decode any that follow, and set aside as many bytes as a prefix claims.
fn only_message(body: &[u8]) -> Result<&[u8], ApiError> {
    match body.split_first_chunk::<PREFIX_BYTES>() {
        Some((&[_, length @ ..], message)) if u32::from_be_bytes(length) as usize == message.len() => Ok(message),
        _ => Err(ApiError::new(Kind::Invalid, "the call must have exactly one whole message")),
    }
}

/// A response with about `bytes` in one message.
fn respond<T>(message: T, bytes: usize) -> Reply<T> {
    let mut response = Response::new(message);
    if bytes > limits::PIECE_BYTES {
        response.extensions_mut().insert(cost::LargeReply);
    }
    Ok(response)
}

impl From<ApiError> for Status {
    fn from(error: ApiError) -> Self {
        let mut status = Status::new(error.kind.codes().2, error.to_string());
        if let Some(seconds) = error.retry_after {
            status.metadata_mut().insert("retry-after", seconds.into());
        }
        status
    }
}

struct Service(Arc<Front>);

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Inference for Service {
    type GenerateStream = Responses;

    async fn generate(&self, call: Request<v1::GenerateRequest>) -> Reply<Responses> {
        let (mut caller, message) = request::split(call)?;
        let bytes = message.encoded_len();
        let piece = message.output.as_ref().map_or(0, |output| output.prompt_positions_per_message);
        let answer = request::generation(message, &mut caller)?.submit(&self.0, caller, bytes).await;
        let answer = answer.map_err(|error| error.respell(request::spell))?;
        let largest = answer.prompt_result_bytes();
        respond(Responses::new(answer, piece), largest)
    }

    async fn embed(&self, call: Request<v1::EmbedRequest>) -> Reply<v1::EmbedResponse> {
        let (mut caller, message) = request::split(call)?;
        let bytes = message.encoded_len();
        let embedded = async {
            let mut answer = request::embedding(message, &mut caller)?.submit(&self.0, caller, bytes).await?;
            answer.complete().await?;
            Ok::<_, ApiError>((answer.prompt_result_bytes(), reply::embeddings(answer)))
        };
        let spell = |field: &str| if field == "prompt" { "inputs".to_owned() } else { request::spell(field) };
        let (bytes, embeddings) = embedded.await.map_err(|error| error.respell(spell))?;
        respond(embeddings, bytes)
    }

    async fn abort(&self, call: Request<v1::AbortRequest>) -> Reply<v1::AbortResponse> {
        let identity = request::identity(&call);
        let aborted = self.0.abort(&call.get_ref().request_ids, call.get_ref().all, &identity).await?;
        Ok(Response::new(v1::AbortResponse { aborted: aborted as u32 }))
    }

    async fn get_model_info(&self, call: Request<v1::GetModelInfoRequest>) -> Reply<v1::ModelInfo> {
        let model = self.0.resolve(&request::identity(&call), Some(&call.get_ref().model))?;
        Ok(Response::new(reply::model_info(&self.0, &model)))
    }

    async fn list_models(&self, call: Request<v1::ListModelsRequest>) -> Reply<v1::ListModelsResponse> {
        let served = request::identity(&call).models.served(&self.0.cluster);
        let models = served.iter().map(|model| reply::model_info(&self.0, model)).collect();
        Ok(Response::new(v1::ListModelsResponse { models }))
    }

    async fn tokenize(&self, call: Request<v1::TokenizeRequest>) -> Reply<v1::TokenizeResponse> {
        let (identity, memory) = (request::identity(&call), request::memory(&call));
        let v1::TokenizeRequest { text, model, add_special_tokens } = call.into_inner();
        let (model, _open) = admit_tokenizing(&self.0, &identity, Some(&model), 1)?;
        let (bytes, prompt) = (text.len(), Prompt::Text(text));
        pay_for_tokenizing([&prompt], &memory).map_err(ApiError::from)?;
        let preparation =
            Preparation { front: &self.0, model: &model, tenant: &identity.tenant, memory: &memory, bytes };
        let ids = preparation.tokenize(vec![prompt], add_special_tokens).await;
        let token_ids = ids.map_err(|error| error.respell(|_| "text".into()))?.remove(0);
        Ok(Response::new(v1::TokenizeResponse { token_ids }))
    }

    async fn detokenize(&self, call: Request<v1::DetokenizeRequest>) -> Reply<v1::DetokenizeResponse> {
        let (identity, memory) = (request::identity(&call), request::memory(&call));
        let v1::DetokenizeRequest { token_ids, model, skip_special_tokens } = call.into_inner();
        let (model, _open) = admit_tokenizing(&self.0, &identity, Some(&model), 1)?;
        let (bytes, payer) = (TOKEN_BYTES * token_ids.len(), memory.clone());
        let preparation =
            Preparation { front: &self.0, model: &model, tenant: &identity.tenant, memory: &memory, bytes };
        let text = preparation
            .run(bytes, move |preparer| preparer.detokenize("token_ids", &token_ids, skip_special_tokens, &payer));
        Ok(Response::new(v1::DetokenizeResponse { text: text.await? }))
    }
}
