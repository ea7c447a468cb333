//! The public APIs: OpenAI's, Anthropic's, vLLM's and SGLang's over HTTP, and `baton.v1` over gRPC.
//!
//! Each is a thin translation to one [`baton_request::Request`] and from one [`baton_request::Answer`]. A generating
//! HTTP route is a [`Dialect`] and a row in [`routes`]. Listening and checking keys are the router's job: it calls a
//! route with the caller's [`baton_request::Identity`] and [`baton_request::Charge`] in the request's extensions.

mod anthropic;
mod api;
mod blocks;
mod caller;
mod grpc;
mod http;
mod json;
mod openai;
mod routed_experts;
mod sglang;
mod shared_path;
mod table;
mod usage;
mod vllm;
mod writer;

pub use api::Api;
pub use caller::{Caller, REQUEST_ID_HEADER, VERSION_HEADER};
pub use grpc::{
    GrpcResult, InferenceService, LargeReply, call_identity, call_memory, decoded_message_bytes, grpc_status,
};
pub use http::{
    Dialect, HttpError, HttpResult, HttpRoute, Identified, RequestBody, RouteSpec, error_json, named_model,
    openapi_document, read_fields, without_body,
};
pub use json::JsonDocument;
pub use table::routes;
pub use writer::ReplyWriter;
