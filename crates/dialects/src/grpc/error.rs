//! How an error is told over gRPC.

use baton_request::{ApiError, ErrorKind};
use tonic::{Code, Response, Status};

pub type GrpcResult<T> = Result<Response<T>, Status>;

pub fn grpc_status(error: ApiError) -> Status {
    let code = match error.kind {
        ErrorKind::Invalid | ErrorKind::TooLarge => Code::InvalidArgument,
        ErrorKind::Unauthenticated => Code::Unauthenticated,
        ErrorKind::Forbidden => Code::PermissionDenied,
        ErrorKind::NotFound => Code::NotFound,
        ErrorKind::WrongMethod | ErrorKind::UnknownEncoding => Code::Unimplemented,
        ErrorKind::SlowClient => Code::DeadlineExceeded,
        ErrorKind::Overloaded | ErrorKind::RateLimited => Code::ResourceExhausted,
        ErrorKind::Internal => Code::Internal,
        ErrorKind::Unavailable => Code::Unavailable,
    };
    let mut status = Status::new(code, error.to_string());
    if let Some(seconds) = error.retry_after {
        status.metadata_mut().insert("retry-after", seconds.into());
    }
    status
}
