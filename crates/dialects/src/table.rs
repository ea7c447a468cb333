//! The routes of OpenAI, Anthropic, vLLM and SGLang. The router adds its own to these.

use std::sync::Arc;

use axum::http::Method;
use baton_request::Access::Client;
use baton_request::{OneOrMany, SamplingOptions};

use crate::api::Api;
use crate::http::{HttpRoute, RouteSpec};
use crate::openai::{
    chat, completions, constraints, conversation, embeddings, models, options, pooled, responses, variables,
};
use crate::routed_experts::ExpertFields;
use crate::shared_path::SharedPath;
use crate::{anthropic, sglang, vllm};

pub fn routes(api: &Arc<Api>) -> Vec<HttpRoute> {
    [openai_routes(api), anthropic_routes(api), vllm_routes(api), retrieval_routes(api), sglang_routes(api)]
        .into_iter()
        .flatten()
        .collect()
}

fn openai_routes(api: &Arc<Api>) -> Vec<HttpRoute> {
    let sampled = |route: RouteSpec| {
        let route = route.reads::<SamplingOptions>().reads::<options::ScoringFields>();
        route.reads::<constraints::Constraints>().reads::<ExpertFields>().reads::<options::Envelope>()
    };
    vec![
        sampled(RouteSpec::post(Client, &["/v1/chat/completions"], "Answer a conversation"))
            .reads::<conversation::ConversationFields>()
            .reads::<variables::VariableFields>()
            .reads::<chat::ChatFields>()
            .streams::<chat::ChatReply>()
            .to_dialect::<chat::ChatCompletions>(api),
        RouteSpec::post(Client, &["/v1/responses"], "Answer a conversation of items")
            .reads::<SamplingOptions>()
            .reads::<options::Envelope>()
            .reads::<variables::VariableFields>()
            .reads::<responses::ResponsesFields>()
            .streams::<responses::ResponseObject>()
            .to_dialect::<responses::Responses>(api),
        sampled(RouteSpec::post(Client, &["/v1/completions"], "Continue prompts"))
            .reads::<completions::CompletionFields>()
            .streams::<completions::CompletionReply>()
            .to_dialect::<completions::Completions>(api),
        RouteSpec::post(Client, &["/v1/embeddings"], "Embed prompts")
            .reads::<embeddings::EmbeddingFields>()
            .reads::<pooled::PooledFields>()
            .reads::<options::Envelope>()
            .replies::<embeddings::EmbeddingsReply>()
            .to_dialect::<embeddings::Embeddings>(api),
        RouteSpec::get(Client, &["/v1/models"], "List models and adapters")
            .replies::<models::ModelList>()
            .to(models::list, api),
        RouteSpec::get(Client, &["/v1/models/{*model}"], "Describe a model")
            .replies::<models::ModelEntry>()
            .to(models::retrieve, api),
    ]
}

fn anthropic_routes(api: &Arc<Api>) -> Vec<HttpRoute> {
    use anthropic::{conversation, count_tokens, error, messages, reply};
    let route = |paths: &'static [&'static str], summary: &'static str| {
        RouteSpec::post(Client, paths, summary)
            .reads::<conversation::MessagesPromptFields>()
            .fails::<error::MessagesError>()
    };
    vec![
        route(&["/v1/messages"], "Answer a conversation in content blocks")
            .reads::<messages::MessagesFields>()
            .reads::<SamplingOptions>()
            .reads::<options::Envelope>()
            .streams::<reply::MessagesReply>()
            .to_dialect::<messages::Messages>(api),
        route(&["/v1/messages/count_tokens"], "Count the tokens of a conversation in content blocks")
            .reads::<count_tokens::CountTokensFields>()
            .replies::<count_tokens::CountTokensReply>()
            .to(count_tokens::count_tokens, api)
            .with_errors_of::<messages::Messages>(),
    ]
}

fn vllm_routes(api: &Arc<Api>) -> Vec<HttpRoute> {
    use vllm::{abort, generate, tokenizer};
    vec![
        RouteSpec::post(Client, &["/inference/v1/generate"], "Continue token ids")
            .reads::<generate::TokensFields>()
            .reads::<options::Envelope>()
            .streams::<generate::TokensReply>()
            .to_dialect::<generate::VllmGenerate>(api),
        RouteSpec::post(Client, &["/tokenize", "/v1/tokenize"], "Turn prompts into token ids")
            .reads::<tokenizer::TokenizeFields>()
            .replies::<tokenizer::TokenizeReply>()
            .to(tokenizer::tokenize, api),
        RouteSpec::post(Client, &["/detokenize", "/v1/detokenize"], "Turn token ids into text")
            .reads::<tokenizer::DetokenizeFields>()
            .replies::<tokenizer::DetokenizeReply>()
            .to(tokenizer::detokenize, api),
        RouteSpec::post(Client, &["/abort_requests"], "End requests by id")
            .reads::<abort::AbortRequests>()
            .to(abort::abort_requests, api),
    ]
}

fn retrieval_routes(api: &Arc<Api>) -> Vec<HttpRoute> {
    use vllm::{classify, rerank, score};
    let route = |paths: &'static [&'static str], summary: &'static str| {
        RouteSpec::post(Client, paths, summary).reads::<pooled::PooledFields>().reads::<options::Envelope>()
    };
    vec![
        route(&["/v1/rerank", "/rerank", "/v2/rerank"], "Sort documents by their relevance to a query")
            .reads::<rerank::RerankFields>()
            .replies::<rerank::RerankReply>()
            .to_dialect::<rerank::Rerank>(api),
        route(&["/v1/score", "/score"], "Score pairs of texts. A body with `query` is read as SGLang reads it")
            .reads::<score::ScoreFields>()
            .replies::<score::ScoreReply>()
            .to_dialect::<SharedPath<score::Score, sglang::score::ScoreItems>>(api),
        route(&["/classify", "/v1/classify"], "Classify prompts. A body with `text` or `input_ids` is as for /encode")
            .reads::<classify::ClassifyFields>()
            .replies::<classify::ClassifyReply>()
            .to_dialect::<SharedPath<classify::Classify, sglang::encode::Encode>>(api),
    ]
}

fn sglang_routes(api: &Arc<Api>) -> Vec<HttpRoute> {
    use sglang::{abort, encode, generate, info, inputs};
    vec![
        RouteSpec::post(Client, &["/generate"], "Continue or score prompts")
            .methods(&[Method::POST, Method::PUT])
            .reads::<inputs::InputFields>()
            .reads::<generate::GenerateFields>()
            .reads::<ExpertFields>()
            .streams::<OneOrMany<generate::GenerateReply>>()
            .to_dialect::<generate::Generate>(api),
        RouteSpec::post(Client, &["/encode"], "Embed prompts")
            .methods(&[Method::POST, Method::PUT])
            .reads::<inputs::InputFields>()
            .reads::<encode::EncodeFields>()
            .replies::<OneOrMany<encode::EncodeReply>>()
            .to_dialect::<encode::Encode>(api),
        RouteSpec::get(Client, &["/model_info", "/get_model_info"], "Describe the model")
            .replies::<info::SglangModelInfo>()
            .to(info::model_info, api),
        RouteSpec::get(Client, &["/server_info", "/get_server_info"], "Describe the server")
            .replies::<info::ServerInfo>()
            .to(info::server_info, api),
        RouteSpec::post(Client, &["/abort_request"], "End one request, or all")
            .reads::<abort::AbortRequest>()
            .to(abort::abort_request, api),
    ]
}
