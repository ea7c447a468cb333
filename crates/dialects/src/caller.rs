//! Reads what a request's headers say about its id, its priority and its scheduling. gRPC metadata are headers too.

use std::sync::Arc;
use std::time::Duration;

use axum::http::HeaderMap;
use baton_request::{ApiError, Charge, Identity, SubmitOptions, limits, require, session_affinity};

pub const REQUEST_ID_HEADER: &str = "x-request-id";
/// A request names the only version that may answer it with this, and a reply the version that did.
pub const VERSION_HEADER: &str = "x-baton-version";
const SESSION_HEADER: &str = "x-baton-session";
const WORKER_HEADER: &str = "x-baton-worker";
const QUEUE_TIMEOUT_HEADER: &str = "x-baton-queue-timeout-ms";
const PRIORITY_HEADER: &str = "x-vllm-priority";
const MAX_TRACEPARENT_BYTES: usize = 256;

#[derive(Clone, Debug)]
pub struct Caller {
    pub identity: Arc<Identity>,
    request_id: Option<String>,
    /// A priority in the header overrides the one in the body, as in vLLM.
    priority: Option<i32>,
    pub options: SubmitOptions,
}

fn header_text<'a>(headers: &'a HeaderMap, name: &'static str) -> Result<Option<&'a str>, ApiError> {
    let value = headers.get(name).map(|value| str::from_utf8(value.as_bytes()));
    value.transpose().map_err(|_| ApiError::invalid(name, "is not UTF-8"))
}

/// Reads only the headers that decide which version of a model a call gets.
pub fn version_options(headers: &HeaderMap) -> Result<SubmitOptions, ApiError> {
    let workers = header_text(headers, WORKER_HEADER)?.unwrap_or_default().split(',').map(str::trim);
    let version = header_text(headers, VERSION_HEADER)?.filter(|name| !name.is_empty());
    let limit = limits::REQUEST_ID_BYTES;
    require!(version.is_none_or(|name| name.len() <= limit), VERSION_HEADER, "is longer than {limit} bytes");
    Ok(SubmitOptions {
        pin: workers.filter(|id| !id.is_empty()).map(String::from).collect(),
        version: version.map(String::from),
        affinity: header_text(headers, SESSION_HEADER)?.filter(|name| !name.is_empty()).map(session_affinity),
        ..SubmitOptions::default()
    })
}

impl Caller {
    pub fn from_headers(identity: Arc<Identity>, headers: &HeaderMap, memory: Charge) -> Result<Self, ApiError> {
        let text = |name| header_text(headers, name);
        let not_millis = |_| ApiError::invalid(QUEUE_TIMEOUT_HEADER, "must be a whole number of milliseconds");
        let millis = text(QUEUE_TIMEOUT_HEADER)?.map(str::parse::<u32>).transpose().map_err(not_millis)?;
        let not_priority = |_| ApiError::invalid(PRIORITY_HEADER, "must be a whole number that fits in 32 bits");
        let priority = text(PRIORITY_HEADER)?.map(str::parse).transpose().map_err(not_priority)?;
        identity.priority(PRIORITY_HEADER, priority)?;
        // The W3C standard says to ignore a malformed trace context.
        let traceparent = text("traceparent").ok().flatten().filter(|value| value.len() <= MAX_TRACEPARENT_BYTES);
        Ok(Self {
            request_id: text(REQUEST_ID_HEADER)?.map(String::from),
            priority,
            options: SubmitOptions {
                tenant: identity.tenant.clone(),
                queue_timeout: millis.map(|millis| Duration::from_millis(millis.into())),
                traceparent: traceparent.unwrap_or_default().to_owned(),
                memory,
                request_key: rand::random(),
                ..version_options(headers)?
            },
            identity,
        })
    }

    /// Decides the priority of a request whose body states `stated`, on the routes of OpenAI and vLLM.
    pub fn priority(&self, stated: Option<i32>) -> Result<i32, ApiError> {
        self.identity.priority("priority", self.priority.or(stated))
    }

    /// Picks the id from the body, or else from the header, or else makes a random one that starts with `prefix`.
    pub fn request_id(&self, stated: Option<String>, prefix: &str) -> Result<String, ApiError> {
        let given = |id: &String| !id.is_empty();
        let Some(id) = stated.filter(given).or_else(|| self.request_id.clone().filter(given)) else {
            return Ok(format!("{prefix}{:032x}", rand::random::<u128>()));
        };
        let limit = limits::REQUEST_ID_BYTES;
        require!(id.len() <= limit, "request_id", "is longer than {limit} bytes");
        require!(!id.contains(char::is_control), "request_id", "must not hold control characters");
        Ok(id)
    }
}
