//! The gRPC service `baton.v1.Inference`. The router reads each call's message within its limits before the service sees it.

mod cost;
mod error;
mod info;
mod reply;
mod request;
mod service;
mod stream;

pub use cost::{LargeReply, decoded_message_bytes};
pub use error::{GrpcResult, grpc_status};
pub use request::{call_identity, call_memory};
pub use service::InferenceService;
