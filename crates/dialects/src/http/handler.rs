//! The path that every generating route takes: parse, dispatch, then reply whole or as server-sent events.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::http::{HeaderName, HeaderValue};
use axum::response::{IntoResponse, Response};
use baton_request::{ApiError, Charge, Delivery, Identity, Request, paid_bytes};

use super::body::RequestBody;
use super::dialect::Dialect;
use super::error::error_response;
use super::events::{EventStream, failure_events};
use crate::api::Api;
use crate::caller::{Caller, REQUEST_ID_HEADER};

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
        let caller = Caller::from_headers(identity.clone(), &head.headers, memory.clone())?;
        let body = RequestBody::read_decoded(&api, &head.headers, body, memory).await?;
        let bytes = body.size();
        body.parse(&api, move |document| Ok((D::parse(document, &caller)?, caller, bytes))).await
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
    let mut response = match respond(&api, request, dialect, caller, bytes).await {
        Ok(response) => response,
        Err(error) => error_response(&error, D::error_body(&error)),
    };
    if let Some(id) = request_id {
        response.headers_mut().insert(HeaderName::from_static(REQUEST_ID_HEADER), id);
    }
    response
}

async fn respond(
    api: &Arc<Api>,
    request: Request,
    dialect: impl Dialect,
    caller: Caller,
    bytes: usize,
) -> Result<Response, ApiError> {
    let is_stream = request.delivery != Delivery::Whole;
    let respell = |error: ApiError| error.respell(|field| dialect.spell(field));
    let memory = caller.options.memory.clone();
    let mut answer =
        match api.requests.dispatch(request, &caller.identity, caller.options, bytes).await.map_err(respell) {
            Err(error) if is_stream && dialect.refuses_in_stream(&error) => {
                return Ok(stream_response(paid_bytes(failure_events(&dialect, &error), memory).into()));
            }
            dispatched => dispatched?,
        };
    answer.admitted().await.map_err(respell)?;
    if is_stream {
        return Ok(stream_response(Body::new(EventStream::new(api.clone(), dialect, answer))));
    }
    answer.complete().await.map_err(respell)?;
    api.writers.reply(&memory, move |out| dialect.write_whole(&answer, out))
}

fn stream_response(events: Body) -> Response {
    let headers = [
        (CONTENT_TYPE, HeaderValue::from_static("text/event-stream")),
        (CACHE_CONTROL, HeaderValue::from_static("no-cache")),
        (HeaderName::from_static("x-accel-buffering"), HeaderValue::from_static("no")),
    ];
    (headers, events).into_response()
}
