//! The log line for a request that is answered with an error.

use axum::http::HeaderValue;
use baton_request::limits::REQUEST_ID_BYTES;

/// Leaves out the error's reason, which may quote the request.
pub fn log_refusal(route: &str, status: &str, request_id: Option<&HeaderValue>, key: Option<&str>) {
    let request_id = request_id.map(|id| String::from_utf8_lossy(&id.as_bytes()[..id.len().min(REQUEST_ID_BYTES)]));
    tracing::info!(request_id = request_id.as_deref(), key, route, status, "request refused");
}
