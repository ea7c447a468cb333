//! The path that every generating route takes: parse, submit, then reply whole or as server-sent events.

use std::io;
use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::{FromRequest, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::http::{HeaderName, HeaderValue};
use axum::response::{IntoResponse, Response};

use super::Identified;
use super::body::Received;
use super::events::EventStream;
use super::json::Document;
use super::writer::Writer;
use crate::answer::{Answer, Delivery, Update};
use crate::front::{ApiError, Front};
use crate::request::{Caller, REQUEST_ID_HEADER, Request};

/// One route's spelling of requests and replies. A value holds what its request said about the reply.
pub trait Dialect: Sized + Send + Sync + Unpin + 'static {
    fn parse(document: Document, caller: &Caller) -> Result<(Request, Self), ApiError>;

    /// This route's name for a field that validation found at fault.
    fn spell(&self, field: &str) -> String;

    fn write_whole(&self, answer: &Answer, out: &mut Writer) -> io::Result<()>;

    /// Whether the request asked for a stream.
    fn streams(&self) -> bool {
        false
    }

    fn delivery(&self) -> Delivery {
        Delivery::Whole
    }

    /// Writes the event for one update, if it has one. If that fails, the answer is left as it was.
    fn write_update(&self, _answer: &mut Answer, _update: Update, _events: &mut Writer) -> io::Result<()> {
        Ok(())
    }

    /// Writes what follows the last update.
    fn write_end(&self, _answer: &Answer, _events: &mut Writer) -> io::Result<()> {
        Ok(())
    }
}

pub async fn handle<D: Dialect>(
    State(front): State<Arc<Front>>,
    Extension(identity): Identified,
    request: axum::extract::Request,
) -> Result<Response, ApiError> {
    let stated_id = request.headers().get(REQUEST_ID_HEADER).cloned();
    let read = async {
        let mut caller = Caller::from_headers(identity.clone(), request.headers())?;
        let body = Received::from_request(request, &front).await?;
        caller.options.memory = body.memory.clone();
        let bytes = body.size();
        body.parse(&front, move |document| Ok((D::parse(document, &caller)?, caller, bytes))).await
    };
    let stated_id = stated_id.as_ref().and_then(|id| str::from_utf8(id.as_bytes()).ok());
    let ((request, dialect), caller, bytes) =
        read.await.inspect_err(|error| front.note_refusal(&identity, error, stated_id, None))?;
    let request_id = request.items.first().and_then(|item| HeaderValue::from_str(&item.id).ok());
    let mut response = reply(&front, request, dialect, caller, bytes).await.into_response();
    response.headers_mut().extend(request_id.map(|id| (HeaderName::from_static(REQUEST_ID_HEADER), id)));
    Ok(response)
}

async fn reply(
    front: &Arc<Front>,
    request: Request,
    dialect: impl Dialect,
    mut caller: Caller,
    bytes: usize,
) -> Result<Response, ApiError> {
    (caller.delivery, caller.options.gathered) = (dialect.delivery(), !dialect.streams());
    let answered = async {
        let mut answer = request.submit(front, caller, bytes).await?;
        answer.admitted().await.map(|()| answer)
    };
    let mut answer = answered.await.map_err(|error| error.respell(|field| dialect.spell(field)))?;
    Ok(if dialect.streams() {
        let headers = [
            (CONTENT_TYPE, HeaderValue::from_static("text/event-stream")),
            (CACHE_CONTROL, HeaderValue::from_static("no-cache")),
            (HeaderName::from_static("x-accel-buffering"), HeaderValue::from_static("no")),
        ];
        (headers, Body::new(EventStream::new(front, dialect, answer))).into_response()
    } else {
        answer.complete().await.map_err(|error| error.respell(|field| dialect.spell(field)))?;
        let memory = answer.memory().clone();
        front.writers.reply(&memory, move |out| dialect.write_whole(&answer, out))?
    })
}
