//! The methods of `baton.v1.Inference`.

use std::sync::Arc;

use baton_request::{Prompt, limits};
use baton_wire::v1;
use baton_wire::v1::inference_server::Inference;
use prost::Message;
use tonic::{Request, Response};

use super::cost::LargeReply;
use super::error::{GrpcResult, grpc_status};
use super::reply::GenerateResponses;
use super::{reply, request};
use crate::api::Api;

/// Each call's extensions must hold the caller's `Arc<Identity>` and a `Charge`.
pub struct InferenceService(pub Arc<Api>);

/// Makes a response whose largest message has about `bytes` bytes.
fn respond<T>(message: T, bytes: usize) -> GrpcResult<T> {
    let mut response = Response::new(message);
    if bytes > limits::PIECE_BYTES {
        response.extensions_mut().insert(LargeReply);
    }
    Ok(response)
}

#[tonic::async_trait]
impl Inference for InferenceService {
    type GenerateStream = GenerateResponses;

    async fn generate(&self, call: Request<v1::GenerateRequest>) -> GrpcResult<GenerateResponses> {
        let (mut caller, message) = request::split(call).map_err(grpc_status)?;
        let bytes = message.encoded_len();
        let piece = message.output.as_ref().map_or(0, |output| output.prompt_positions_per_message);
        let request = request::generation(message, &mut caller).map_err(grpc_status)?;
        let answer = self.0.requests.dispatch(request, &caller.identity, caller.options, bytes).await;
        let answer = answer.map_err(|error| grpc_status(error.respell(request::spell)))?;
        let largest = answer.prompt_result_bytes();
        respond(GenerateResponses::new(answer, piece), largest)
    }

    async fn embed(&self, call: Request<v1::EmbedRequest>) -> GrpcResult<v1::EmbedResponse> {
        let (mut caller, message) = request::split(call).map_err(grpc_status)?;
        let bytes = message.encoded_len();
        let embedded = async {
            let request = request::embedding(message, &mut caller)?;
            let mut answer = self.0.requests.dispatch(request, &caller.identity, caller.options, bytes).await?;
            answer.complete().await.map(|()| answer)
        };
        let spell = |field: &str| if field == "prompt" { "inputs".to_owned() } else { request::spell(field) };
        let answer = embedded.await.map_err(|error| grpc_status(error.respell(spell)))?;
        let largest = answer.prompt_result_bytes();
        respond(reply::embeddings(answer), largest)
    }

    async fn abort(&self, call: Request<v1::AbortRequest>) -> GrpcResult<v1::AbortResponse> {
        let (identity, message) = (request::identity(&call), call.get_ref());
        let aborted = self.0.requests.abort(&message.request_ids, message.all, &identity).await.map_err(grpc_status)?;
        Ok(Response::new(v1::AbortResponse { aborted: aborted as u32 }))
    }

    async fn get_model_info(&self, call: Request<v1::GetModelInfoRequest>) -> GrpcResult<v1::ModelInfo> {
        let model = self.0.requests.resolve(&request::identity(&call), Some(&call.get_ref().model));
        Ok(Response::new(reply::model_info(&model.map_err(grpc_status)?)))
    }

    async fn list_models(&self, call: Request<v1::ListModelsRequest>) -> GrpcResult<v1::ListModelsResponse> {
        let served = request::identity(&call).models.served(&*self.0.requests.cluster);
        Ok(Response::new(v1::ListModelsResponse { models: served.iter().map(reply::model_info).collect() }))
    }

    async fn tokenize(&self, call: Request<v1::TokenizeRequest>) -> GrpcResult<v1::TokenizeResponse> {
        let (identity, memory) = (request::identity(&call), request::memory(&call));
        let v1::TokenizeRequest { text, model, add_special_tokens } = call.into_inner();
        let conversion = self.0.requests.begin_conversion(&identity, Some(&model), 1, &memory).map_err(grpc_status)?;
        let bytes = text.len();
        let ids = conversion.tokenize(vec![Prompt::Text(text)], add_special_tokens, bytes).await;
        let token_ids = ids.map_err(|error| grpc_status(error.respell(|_| "text".into())))?.remove(0);
        Ok(Response::new(v1::TokenizeResponse { token_ids }))
    }

    async fn detokenize(&self, call: Request<v1::DetokenizeRequest>) -> GrpcResult<v1::DetokenizeResponse> {
        let (identity, memory) = (request::identity(&call), request::memory(&call));
        let v1::DetokenizeRequest { token_ids, model, skip_special_tokens } = call.into_inner();
        let conversion = self.0.requests.begin_conversion(&identity, Some(&model), 1, &memory).map_err(grpc_status)?;
        let text =
            conversion.detokenize(token_ids.len(), move |it| it.decode("token_ids", &token_ids, skip_special_tokens));
        Ok(Response::new(v1::DetokenizeResponse { text: text.await.map_err(grpc_status)? }))
    }
}
