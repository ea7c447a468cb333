//! The path that every generating route takes: parse, dispatch, then reply whole or as server-sent events.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::http::{HeaderName, HeaderValue};
use axum::response::{IntoResponse, Response};
use baton_request::{Answer, ApiError, Charge, Delivery, HandoffLeg, Identity, Request, paid_bytes};
use tokio::time::timeout;

use super::body::RequestBody;
use super::dialect::Dialect;
use super::error::error_response;
use super::events::{EventStream, failure_events};
use super::handoff::{TICKET_FIELD, TransferParams, read_handoff};
use super::keep_alive::{COMMENT, WHITESPACE, broken_off, fill_until};
use crate::api::Api;
use crate::caller::{Caller, REQUEST_ID_HEADER, VERSION_HEADER};
use crate::json::JsonDocument;

/// Tells nginx to pass each write on at once.
const UNBUFFERED: [(&str, &str); 1] = [("x-accel-buffering", "no")];

/// Extracts who is calling, which the router has found out before it calls a route.
pub type Identified = Extension<Arc<Identity>>;

pub async fn handle<D: Dialect>(
    State(api): State<Arc<Api>>,
    Extension(identity): Identified,
    Extension(memory): Extension<Charge>,
    http: axum::extract::Request,
) -> Response {
    let (head, body) = http.into_parts();
    let stated_id = head.headers.get(REQUEST_ID_HEADER).cloned();
    let parsed = async {
        let mut caller = Caller::from_headers(identity.clone(), &head.headers, memory.clone())?;
        let body = RequestBody::read_decoded(&api, &head.headers, body, memory).await?;
        let (bytes, accepts_handoffs) = (body.size(), api.requests.handoffs.is_some());
        let parse = move |document: JsonDocument| {
            let (request, dialect) = D::parse(document, &caller)?;
            caller.options.handoff = read_handoff(document, request.delivery, accepts_handoffs)?.map(Box::new);
            Ok(((request, dialect), caller, bytes))
        };
        body.parse(&api, parse).await
    };
    let parsed = parsed.await;
    // The headers keep the connection's read buffer alive, so they must not stay for as long as the answer takes.
    drop(head);
    let ((request, dialect), caller, bytes) = match parsed {
        Ok(parsed) => parsed,
        Err(error) => {
            let stated_id = stated_id.as_ref().and_then(|id| str::from_utf8(id.as_bytes()).ok());
            api.requests.count_rejection(&identity, &error, stated_id, None);
            return error_response(&error, D::error_body(&error));
        }
    };

    let request_id = request.items.first().and_then(|item| HeaderValue::from_str(&item.id).ok());
    let mut response = respond(api, request, dialect, caller, bytes).await;
    if let Some(id) = request_id {
        response.headers_mut().insert(HeaderName::from_static(REQUEST_ID_HEADER), id);
    }
    response
}

/// With early keep-alives, this holds the status back for one interval at most. After that it is 200, and only the body
/// can tell of an error.
async fn respond<D: Dialect>(api: Arc<Api>, request: Request, dialect: D, caller: Caller, bytes: usize) -> Response {
    let (is_stream, memory) = (request.delivery != Delivery::Whole, caller.options.memory.clone());
    let mut outcome = Box::pin(wait_for_answer(api.clone(), request, caller, bytes));
    let early_interval = api.keep_alive.filter(|_| D::KEEPS_ALIVE_EARLY || api.keeps_alive_early);
    let Some(interval) = early_interval else { return reply(&api, dialect, outcome.await, is_stream, memory) };
    if let Ok(outcome) = timeout(interval, &mut outcome).await {
        return reply(&api, dialect, outcome, is_stream, memory);
    }
    if is_stream {
        let events = async move {
            let outcome = outcome.await.map_err(|error| respell(&dialect, error));
            events(&api, dialect, outcome, memory)
        };
        return stream_response(fill_until(COMMENT, interval, events));
    }
    let body = async move {
        let outcome = outcome.await.map_err(|error| respell(&dialect, error));
        whole(&api, dialect, outcome).map_or_else(|error| broken_off(D::error_body(&error)), Response::into_body)
    };
    ([(CONTENT_TYPE, "application/json")], UNBUFFERED, fill_until(WHITESPACE, interval, body)).into_response()
}

/// Waits until a stream can begin, or a whole answer has ended.
async fn wait_for_answer(api: Arc<Api>, request: Request, caller: Caller, bytes: usize) -> Result<Answer, ApiError> {
    let delivery = request.delivery;
    let mut answer = api.requests.dispatch(request, &caller.identity, caller.options, bytes).await?;
    answer.admitted().await?;
    if delivery == Delivery::Whole {
        answer.complete().await?;
    }
    Ok(answer)
}

fn reply<D: Dialect>(
    api: &Arc<Api>,
    dialect: D,
    outcome: Result<Answer, ApiError>,
    is_stream: bool,
    memory: Charge,
) -> Response {
    let refuse = |error: ApiError| error_response(&error, D::error_body(&error));
    let version = outcome.as_ref().ok().and_then(|answer| HeaderValue::from_bytes(answer.version.as_bytes()).ok());
    let mut response = match outcome.map_err(|error| respell(&dialect, error)) {
        outcome if !is_stream => whole(api, dialect, outcome).unwrap_or_else(refuse),
        Err(error) if !dialect.refuses_in_stream(&error) => refuse(error),
        outcome => stream_response(events(api, dialect, outcome, memory)),
    };
    if let Some(version) = version {
        response.headers_mut().insert(HeaderName::from_static(VERSION_HEADER), version);
    }
    response
}

fn respell(dialect: &impl Dialect, error: ApiError) -> ApiError {
    error.respell(|field| dialect.spell(field))
}

fn whole(api: &Api, dialect: impl Dialect, outcome: Result<Answer, ApiError>) -> Result<Response, ApiError> {
    let answer = outcome?;
    let memory = answer.memory.clone();
    api.writers.reply(&memory, move |out| {
        dialect.write_whole(&answer, out)?;
        let ticket = answer.handoff.as_ref().and_then(HandoffLeg::ticket);
        ticket.map_or(Ok(()), |ticket| out.add_field(TICKET_FIELD, &TransferParams::from(ticket)))
    })
}

fn events(api: &Arc<Api>, dialect: impl Dialect, outcome: Result<Answer, ApiError>, memory: Charge) -> Body {
    match outcome {
        Ok(answer) => Body::new(EventStream::new(api.clone(), dialect, answer)),
        Err(error) => paid_bytes(failure_events(&dialect, &error), memory).into(),
    }
}

fn stream_response(events: Body) -> Response {
    ([(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")], UNBUFFERED, events).into_response()
}
