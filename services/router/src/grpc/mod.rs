//! The gRPC front: `baton.v1`, with standard health and reflection.

mod reply;
mod request;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::middleware::{Next, from_fn_with_state};
use baton_wire::v1;
use baton_wire::v1::inference_server::{Inference, InferenceServer, SERVICE_NAME};
use prost::Message;
use reply::Responses;
use tonic::service::Routes;
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::front::{Access, ApiError, Front};
use crate::request::{Prompt, with_preparer};

const READINESS_INTERVAL: Duration = Duration::from_millis(250);

pub async fn routes(front: &Arc<Front>) -> anyhow::Result<Router> {
    let service = InferenceServer::new(Service(front.clone())).max_decoding_message_size(front.args.max_body_bytes);
    let guarded = Routes::new(service).into_axum_router().route_layer(from_fn_with_state(front.clone(), admit));
    let (routes, health) = baton_wire::add_health_and_reflection(guarded.into(), SERVICE_NAME).await?;
    tokio::spawn(report_readiness(front.clone(), health));
    Ok(routes.prepare().into_axum_router())
}

/// For connections past the limit.
pub fn overflow_routes(refusal: ApiError) -> Router {
    Router::new().fallback(async move || Status::from(refusal).into_http::<Body>())
}

/// The server as a whole is healthy while it runs; the named service follows `/ready`.
async fn report_readiness(front: Arc<Front>, health: HealthReporter) {
    let mut reported = None;
    loop {
        let status = if front.ready() { ServingStatus::Serving } else { ServingStatus::NotServing };
        if reported.replace(status) != Some(status) {
            health.set_service_status(SERVICE_NAME, status).await;
        }
        if front.shutdown.is_cancelled() {
            return;
        }
        front.shutdown.run_until_cancelled(tokio::time::sleep(READINESS_INTERVAL)).await;
    }
}

/// Checks the key before any message is read, and holds the message to the bounds of an HTTP body.
async fn admit(
    State(front): State<Arc<Front>>,
    request: axum::extract::Request,
    next: Next,
) -> axum::response::Response {
    let admitted = async {
        front.keys.access(request.headers()).require(Access::Client)?;
        let (head, body) = request.into_parts();
        let mut received = crate::http::Received::read(&front, body).await?;
        Ok::<_, ApiError>(next.run(axum::extract::Request::from_parts(head, received.take().into())).await)
    };
    admitted.await.unwrap_or_else(|error| Status::from(error).into_http())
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
        let answer = request::generation(message, &mut caller)?.submit(&self.0, caller, bytes).await;
        Ok(Response::new(Responses::new(answer.map_err(|error| error.respell(request::spell))?)))
    }

    async fn embed(&self, call: Request<v1::EmbedRequest>) -> Reply<v1::EmbedResponse> {
        let (mut caller, message) = request::split(call)?;
        let bytes = message.encoded_len();
        let embedded = async {
            let mut answer = request::embedding(message, &mut caller)?.submit(&self.0, caller, bytes).await?;
            answer.complete().await?;
            Ok::<_, ApiError>(reply::embeddings(&answer))
        };
        let spell = |field: &str| if field == "prompt" { "inputs".to_owned() } else { request::spell(field) };
        Ok(Response::new(embedded.await.map_err(|error| error.respell(spell))?))
    }

    async fn abort(&self, call: Request<v1::AbortRequest>) -> Reply<v1::AbortResponse> {
        let access = self.0.keys.access(call.metadata().as_ref());
        let aborted = self.0.abort(&call.get_ref().request_ids, call.get_ref().all, access)?;
        Ok(Response::new(v1::AbortResponse { aborted: aborted as u32 }))
    }

    async fn get_model_info(&self, call: Request<v1::GetModelInfoRequest>) -> Reply<v1::ModelInfo> {
        Ok(Response::new(reply::model_info(&self.0, &self.0.resolve(Some(&call.get_ref().model))?)))
    }

    async fn list_models(&self, _: Request<v1::ListModelsRequest>) -> Reply<v1::ListModelsResponse> {
        let models = self.0.cluster.models().iter().map(|model| reply::model_info(&self.0, model)).collect();
        Ok(Response::new(v1::ListModelsResponse { models }))
    }

    async fn tokenize(&self, call: Request<v1::TokenizeRequest>) -> Reply<v1::TokenizeResponse> {
        let v1::TokenizeRequest { text, model, add_special_tokens } = call.into_inner();
        let model = self.0.resolve(Some(&model))?;
        let ids = with_preparer(&self.0, &model, true, move |preparer| {
            preparer.tokenize(Prompt::Text(text), add_special_tokens).map_err(|error| error.respell(|_| "text".into()))
        });
        Ok(Response::new(v1::TokenizeResponse { token_ids: ids.await? }))
    }

    async fn detokenize(&self, call: Request<v1::DetokenizeRequest>) -> Reply<v1::DetokenizeResponse> {
        let v1::DetokenizeRequest { token_ids, model, skip_special_tokens } = call.into_inner();
        let model = self.0.resolve(Some(&model))?;
        let text = with_preparer(&self.0, &model, true, move |preparer| {
            preparer.detokenize("token_ids", &token_ids, skip_special_tokens)
        });
        Ok(Response::new(v1::DetokenizeResponse { text: text.await? }))
    }
}
