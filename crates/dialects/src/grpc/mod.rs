//! The `baton.v1` gRPC service. The router reads each call's message within its limits before the service sees it.

mod cost;
mod error;
mod reply;
mod request;
mod service;

pub use cost::{LargeReply, decoded_message_bytes};
pub use error::{GrpcResult, grpc_status};
pub use service::InferenceService;
