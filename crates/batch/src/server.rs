//! Sends one request, and decides whether its failure is the request's or the server's.

use std::time::{Duration, Instant};

use bytes::Bytes;
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use reqwest::{Client, Response, StatusCode};
use serde_json::value::{RawValue, to_raw_value};
use tokio::time::sleep;

use crate::reply::{LineResponse, LineResult, MAX_REPLY_BYTES, ReplyFacts, TokenTotals};
use crate::request::{LineError, LineRequest};

/// How often a request may fail on a server that is up. Refusals and outages do not count.
const ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PROBE_PAUSE: Duration = Duration::from_secs(2);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_RETRY_AFTER: Duration = Duration::from_secs(1);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
/// SGLang's bodies have their own priority, in which higher runs sooner, and its routes ignore the header.
const SGLANG_ROUTES: [&str; 3] = ["/generate", "/encode", "/classify"];

pub struct BatchEndpoint {
    /// It sends the key with every request.
    pub client: Client,
    /// The address that a route's path is appended to.
    pub base: String,
}

pub struct BatchServer {
    endpoint: BatchEndpoint,
    priority: i32,
    timeout: Duration,
}

pub struct ReadyLine {
    pub line: u64,
    pub custom_id: String,
    route: &'static str,
    pub body: Bytes,
}

pub struct LineAnswer {
    pub result: LineResult,
    pub tokens: TokenTotals,
    /// The part of the request's time that it spent in the cluster's queue, if the reply says.
    pub queued_share: Option<f64>,
}

pub enum SendOutcome {
    Answered(LineAnswer),
    /// The server is up, and has no room for the request now.
    Refused {
        retry_after: Duration,
        cause: String,
    },
    Down(String),
    /// Every other request would be denied too.
    Denied(String),
}

/// How one attempt ended. The last three mean an outage if the server turns out to be down.
enum AttemptEnd {
    Clear(SendOutcome),
    Unavailable {
        retry_after: Duration,
        cause: String,
    },
    /// A router that has just started knows no model yet.
    NotFound(LineResult),
    Failed(LineResult),
}

impl BatchServer {
    pub fn new(endpoint: BatchEndpoint, priority: i32, timeout: Duration) -> Self {
        Self { endpoint, priority, timeout }
    }

    pub fn prepare(&self, line: u64, request: LineRequest) -> ReadyLine {
        let reversed = to_raw_value(&self.priority.saturating_neg()).expect("a number is JSON");
        let LineRequest { custom_id, route, mut body } = request;
        if SGLANG_ROUTES.contains(&route) {
            body.insert("priority".to_owned(), &reversed);
        }
        ReadyLine { line, custom_id, route, body: serde_json::to_vec(&body).expect("its keys are strings").into() }
    }

    pub async fn send(&self, line: &ReadyLine) -> SendOutcome {
        let mut attempts = 0;
        loop {
            attempts += 1;
            let result = match self.attempt(line).await {
                AttemptEnd::Clear(outcome) => return outcome,
                end if !self.is_up().await => return SendOutcome::Down(end.cause()),
                AttemptEnd::Unavailable { retry_after, cause } => return SendOutcome::Refused { retry_after, cause },
                AttemptEnd::Failed(_) if attempts < ATTEMPTS => {
                    sleep(FIRST_PAUSE * 3u32.pow(attempts - 1)).await;
                    continue;
                }
                AttemptEnd::Failed(result) | AttemptEnd::NotFound(result) => result,
            };
            return SendOutcome::Answered(LineAnswer { result, tokens: TokenTotals::default(), queued_share: None });
        }
    }

    pub async fn wait_until_up(&self) {
        let mut pause = FIRST_PAUSE;
        loop {
            sleep(pause).await;
            if self.is_up().await {
                return;
            }
            pause = (pause * 2).min(LONGEST_PROBE_PAUSE);
        }
    }

    /// A proxy that does not pass `/ready` on answers 404, which counts as up.
    async fn is_up(&self) -> bool {
        let probe = self.endpoint.client.get(format!("{}/ready", self.endpoint.base)).timeout(PROBE_TIMEOUT);
        probe.send().await.is_ok_and(|response| !response.status().is_server_error())
    }

    async fn attempt(&self, line: &ReadyLine) -> AttemptEnd {
        let request = self.endpoint.client.post(format!("{}{}", self.endpoint.base, line.route));
        let request = request.header(CONTENT_TYPE, "application/json").header("x-vllm-priority", self.priority);
        let sent = Instant::now();
        let mut response = match request.timeout(self.timeout).body(line.body.clone()).send().await {
            Ok(response) => response,
            Err(error) if error.is_connect() => {
                return AttemptEnd::Unavailable { retry_after: DEFAULT_RETRY_AFTER, cause: lost(error).message };
            }
            Err(error) => return AttemptEnd::Failed(lost(error).into()),
        };
        let mut bytes = Vec::new();
        let read = read_body(&mut response, &mut bytes).await;
        // A router breaks the connection after a late error, whose body is whole all the same.
        match (serde_json::from_slice::<Box<RawValue>>(&bytes), read) {
            (Ok(body), _) => judge(&response, body, sent.elapsed()),
            (Err(_), Err(error)) => AttemptEnd::Failed(error.into()),
            (Err(_), Ok(())) if response.status().is_success() => {
                AttemptEnd::Failed(LineError::new("invalid_reply", "the reply is not JSON").into())
            }
            (Err(_), Ok(())) => judge(&response, RawValue::NULL.to_owned(), sent.elapsed()),
        }
    }
}

impl AttemptEnd {
    fn cause(self) -> String {
        match self {
            Self::Unavailable { cause, .. } => cause,
            Self::NotFound(result) | Self::Failed(result) => {
                result.error.map(|error| error.message).unwrap_or_default()
            }
            Self::Clear(_) => String::new(),
        }
    }
}

async fn read_body(response: &mut Response, bytes: &mut Vec<u8>) -> Result<(), LineError> {
    while let Some(chunk) = response.chunk().await.map_err(lost)? {
        if bytes.len() + chunk.len() > MAX_REPLY_BYTES {
            return Err(LineError::new("invalid_reply", format!("the reply is over {} MiB", MAX_REPLY_BYTES >> 20)));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(())
}

fn judge(response: &Response, body: Box<RawValue>, elapsed: Duration) -> AttemptEnd {
    let header = |name: &str| response.headers().get(name)?.to_str().ok();
    let facts = ReplyFacts::of(&body);
    let late = facts.late_error_status().filter(|_| response.status().is_success());
    let status = late.unwrap_or(response.status());
    let asked = header(RETRY_AFTER.as_str()).and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs);
    let retry_after = asked.unwrap_or(DEFAULT_RETRY_AFTER).clamp(FIRST_PAUSE, MAX_RETRY_AFTER);
    // A late 500 cannot have the header, and a router gives it to all its others.
    let may_retry = header("x-should-retry") != Some("false") && late != Some(StatusCode::INTERNAL_SERVER_ERROR);

    let cause = || facts.error_message(status);
    let request_id = header("x-request-id").unwrap_or_default().to_owned();
    let result = LineResult {
        response: Some(LineResponse { status_code: status.as_u16(), request_id, body }),
        error: (!status.is_success()).then(|| LineError::new("http_error", cause())),
    };
    match status.as_u16() {
        200 if facts.is_aborted() => AttemptEnd::Failed(LineError::new("aborted", "the request was aborted").into()),
        401 | 403 => AttemptEnd::Clear(SendOutcome::Denied(cause())),
        404 => AttemptEnd::NotFound(result),
        429 if may_retry => AttemptEnd::Clear(SendOutcome::Refused { retry_after, cause: cause() }),
        503 if may_retry => AttemptEnd::Unavailable { retry_after, cause: cause() },
        408 | 500.. if may_retry => AttemptEnd::Failed(result),
        _ => {
            let queued_share = facts.queue_time().map(|queued| queued.div_duration_f64(elapsed).min(1.0));
            AttemptEnd::Clear(SendOutcome::Answered(LineAnswer { result, tokens: facts.tokens(), queued_share }))
        }
    }
}

/// Only the innermost error says what happened, and the URL may hold a password.
fn lost(error: reqwest::Error) -> LineError {
    if error.is_timeout() && !error.is_connect() {
        return LineError::new("request_timeout", "there was no answer within --request-timeout-seconds");
    }
    LineError::new("connection_error", anyhow::Error::from(error.without_url()).root_cause().to_string())
}
