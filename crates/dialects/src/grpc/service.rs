//! The methods of `baton.v1.Inference`.

use std::sync::Arc;

use baton_request::{Answer, ApiError, Delivery, SubmitOptions, limits};
use baton_wire::v1;
use baton_wire::v1::inference_server::Inference;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use prost::Message;
use tonic::{Request, Response, Status};

use super::cost::LargeReply;
use super::error::{GrpcResult, grpc_status};
use super::reply::PieceLimit;
use super::request::{call_identity, call_memory};
use super::stream::GenerateResponses;
use super::{info, reply, request};
use crate::api::Api;
use crate::caller::version_options;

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

fn call_version<T>(call: &Request<T>) -> Result<SubmitOptions, Status> {
    version_options(call.metadata().as_ref()).map_err(grpc_status)
}

impl InferenceService {
    async fn begin(&self, call: Request<v1::GenerateRequest>, delivery: Delivery) -> Result<Answer, ApiError> {
        let (mut caller, message) = request::split(call)?;
        let bytes = message.encoded_len();
        let request = request::generation(message, delivery, &mut caller)?;
        let answer = self.0.requests.dispatch(request, &caller.identity, caller.options, bytes).await;
        answer.map_err(|error| error.respell(request::spell))
    }

    /// Gives the embeddings, and about how many bytes they take.
    async fn embed_all(&self, call: Request<v1::EmbedRequest>) -> Result<(v1::EmbedResponse, usize), Status> {
        let (mut caller, message) = request::split(call).map_err(grpc_status)?;
        let bytes = message.encoded_len();
        let embedded = async {
            let request = request::embedding(message, &mut caller)?;
            let mut answer = self.0.requests.dispatch(request, &caller.identity, caller.options, bytes).await?;
            answer.complete().await.map(|()| answer)
        };
        let spell = |field: &str| if field == "prompt" { "inputs".to_owned() } else { request::spell(field) };
        let answer = embedded.await.map_err(|error| grpc_status(error.respell(spell)))?;
        let result_bytes = answer.prompt_result_bytes();
        Ok((reply::embeddings(answer), result_bytes))
    }
}

#[tonic::async_trait]
impl Inference for InferenceService {
    type GenerateStream = GenerateResponses;
    type EmbedStreamStream = BoxStream<'static, Result<v1::EmbedResponse, Status>>;
    type GetTokenizerStream = BoxStream<'static, Result<v1::TokenizerPiece, Status>>;

    async fn generate(&self, call: Request<v1::GenerateRequest>) -> GrpcResult<GenerateResponses> {
        let unset = v1::Output::default();
        let output = call.get_ref().output.as_ref().unwrap_or(&unset);
        let (limit, has_running_usage) = (PieceLimit::of(output), output.running_usage);
        let answer = self.begin(call, Delivery::Incremental).await.map_err(grpc_status)?;
        let largest = answer.prompt_result_bytes();
        respond(GenerateResponses::new(answer, limit, has_running_usage), largest)
    }

    async fn generate_unary(&self, call: Request<v1::GenerateRequest>) -> GrpcResult<v1::GenerateUnaryResponse> {
        let mut answer = self.begin(call, Delivery::Whole).await.map_err(grpc_status)?;
        answer.complete().await.map_err(|error| grpc_status(error.respell(request::spell)))?;
        // The request has paid for all that its answer holds, so its charge bounds the reply.
        let (tenant, bytes) = (answer.memory.tenant(), answer.memory.held());
        let translate = move || Ok(reply::whole_generation(answer));
        let message = if bytes > limits::PIECE_BYTES {
            self.0.requests.heavy_work().run(&tenant, bytes, translate).await
        } else {
            translate()
        };
        respond(message.map_err(grpc_status)?, bytes)
    }

    async fn embed(&self, call: Request<v1::EmbedRequest>) -> GrpcResult<v1::EmbedResponse> {
        let (whole, bytes) = self.embed_all(call).await?;
        respond(whole, bytes)
    }

    async fn embed_stream(&self, call: Request<v1::EmbedRequest>) -> GrpcResult<Self::EmbedStreamStream> {
        let (whole, bytes) = self.embed_all(call).await?;
        respond(stream::iter(reply::embedding_pieces(whole)).map(Ok).boxed(), bytes)
    }

    async fn abort(&self, call: Request<v1::AbortRequest>) -> GrpcResult<v1::AbortResponse> {
        let (identity, message) = (call_identity(&call), call.get_ref());
        let aborted = self.0.requests.abort(&message.request_ids, message.all, &identity).await.map_err(grpc_status)?;
        Ok(Response::new(v1::AbortResponse { aborted: aborted as u32 }))
    }

    async fn get_model_info(&self, call: Request<v1::GetModelInfoRequest>) -> GrpcResult<v1::ModelInfo> {
        let model = self.0.requests.resolve(&call_identity(&call), Some(&call.get_ref().model), &call_version(&call)?);
        Ok(Response::new(info::model_info(&model.map_err(grpc_status)?)))
    }

    async fn list_models(&self, call: Request<v1::ListModelsRequest>) -> GrpcResult<v1::ListModelsResponse> {
        let served = call_identity(&call).models.served(&*self.0.requests.cluster);
        Ok(Response::new(v1::ListModelsResponse { models: served.iter().map(info::model_info).collect() }))
    }

    async fn tokenize(&self, call: Request<v1::TokenizeRequest>) -> GrpcResult<v1::TokenizeResponse> {
        let (identity, memory, options) = (call_identity(&call), call_memory(&call), call_version(&call)?);
        let mut message = call.into_inner();
        let (bytes, is_chat) = (message.encoded_len(), !message.chat.is_empty());
        let prompt = request::tokenizable(&mut message, &memory).map_err(grpc_status)?;
        let conversion = self.0.requests.begin_conversion(&identity, Some(&message.model), &options, 1, &memory);
        let conversion = conversion.map_err(grpc_status)?;
        let ids = conversion.tokenize(vec![prompt], message.add_special_tokens, bytes).await;
        let spell =
            |error: ApiError| if is_chat { request::spell_in_chat(error) } else { error.respell(|_| "text".into()) };
        let token_ids = ids.map_err(spell).map_err(grpc_status)?.remove(0);
        Ok(Response::new(v1::TokenizeResponse { token_ids }))
    }

    async fn detokenize(&self, call: Request<v1::DetokenizeRequest>) -> GrpcResult<v1::DetokenizeResponse> {
        let (identity, memory, options) = (call_identity(&call), call_memory(&call), call_version(&call)?);
        let v1::DetokenizeRequest { token_ids, model, skip_special_tokens } = call.into_inner();
        let conversion =
            self.0.requests.begin_conversion(&identity, Some(&model), &options, 1, &memory).map_err(grpc_status)?;
        let text =
            conversion.detokenize(token_ids.len(), move |it| it.decode("token_ids", &token_ids, skip_special_tokens));
        Ok(Response::new(v1::DetokenizeResponse { text: text.await.map_err(grpc_status)? }))
    }

    async fn get_tokenizer(&self, call: Request<v1::GetTokenizerRequest>) -> GrpcResult<Self::GetTokenizerStream> {
        let (identity, memory, options) = (call_identity(&call), call_memory(&call), call_version(&call)?);
        let conversion = self.0.requests.begin_conversion(&identity, Some(&call.get_ref().model), &options, 1, &memory);
        // The files are given even under `--tokens-only`, whose clients need them most.
        let files = conversion.map_err(grpc_status)?.model.text.files.clone();
        if !files.has_tokenizer() {
            return Err(grpc_status(ApiError::invalid("model", "has no tokenizer")));
        }
        Ok(Response::new(stream::iter(info::tokenizer_pieces(files)).map(Ok).boxed()))
    }

    async fn get_server_info(&self, call: Request<v1::GetServerInfoRequest>) -> GrpcResult<v1::ServerInfo> {
        Ok(Response::new(info::server_info(&self.0, &call_identity(&call))))
    }
}
