//! The path that every generating route takes: parse, submit, then reply whole or as server-sent events.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::http::{HeaderName, HeaderValue};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use hyper::body::Frame;
use serde::Serialize;

use super::body::Received;
use super::json::Document;
use super::{Identified, JSON, error_json};
use crate::answer::{Answer, Update};
use crate::front::{ApiError, Front};
use crate::request::{Caller, REQUEST_ID_HEADER, Request};

/// Events that are ready together go out in one write, up to this size.
const WRITE_BYTES: usize = 16 << 10;
/// A whole reply with more numbers than this is written where it stalls no stream.
const LIGHT_REPLY_NUMBERS: usize = 16 << 10;

/// One route's spelling of requests and replies. A value holds what its request said about the reply.
pub trait Dialect: Sized + Send + Sync + Unpin + 'static {
    fn parse(document: Document, caller: &Caller) -> Result<(Request, Self), ApiError>;

    /// This route's name for a field that validation found at fault.
    fn spell(&self, field: &str) -> String;

    fn write_whole(&self, answer: &Answer, out: &mut Vec<u8>);

    /// Whether the request asked for a stream.
    fn streams(&self) -> bool {
        false
    }

    /// Writes the event for one update, if it has one.
    fn write_update(&self, _answer: &mut Answer, _update: Update, _events: &mut Events) {}

    /// Writes what follows the last update.
    fn write_end(&self, _answer: &Answer, _events: &mut Events) {}
}

/// Server-sent events that are about to be sent.
#[derive(Default)]
pub struct Events(Vec<u8>);

impl Events {
    pub fn push(&mut self, data: &impl Serialize) {
        self.0.reserve(512);
        self.0.extend_from_slice(b"data: ");
        write_json(&mut self.0, data);
        self.0.extend_from_slice(b"\n\n");
    }

    fn push_text(&mut self, data: &str) {
        self.0.extend(["data: ", data, "\n\n"].into_iter().flat_map(str::bytes));
    }
}

pub fn write_json(out: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(out, value).expect("replies have only string and integer keys");
}

pub async fn handle<D: Dialect>(
    State(front): State<Arc<Front>>,
    Extension(identity): Identified,
    request: axum::extract::Request,
) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let read = async {
        let caller = Caller::from_headers(identity.clone(), &head.headers)?;
        let mut body = Received::read(&front, body).await?;
        let bytes = body.size();
        let parse = move |document: Document| Ok((D::parse(document, &caller)?, caller));
        Ok::<_, ApiError>((body.parse(&front, parse).await?, body, bytes))
    };
    let stated_id = head.headers.get(REQUEST_ID_HEADER).and_then(|id| str::from_utf8(id.as_bytes()).ok());
    let (((request, dialect), caller), body, bytes) =
        read.await.inspect_err(|error| front.note_refusal(&identity, error, stated_id, None))?;
    let request_id = request.items.first().and_then(|item| HeaderValue::from_str(&item.id).ok());
    let mut response = reply(&front, request, dialect, caller, body, bytes).await.into_response();
    response.headers_mut().extend(request_id.map(|id| (HeaderName::from_static(REQUEST_ID_HEADER), id)));
    Ok(response)
}

async fn reply(
    front: &Arc<Front>,
    request: Request,
    dialect: impl Dialect,
    caller: Caller,
    body: Received,
    bytes: usize,
) -> Result<Response, ApiError> {
    let answered = async {
        let mut answer = request.submit(front, caller, bytes).await?;
        drop(body);
        answer.admitted().await.map(|()| answer)
    };
    let mut answer = answered.await.map_err(|error| error.respell(|field| dialect.spell(field)))?;
    Ok(if dialect.streams() {
        let headers = [
            (CONTENT_TYPE, HeaderValue::from_static("text/event-stream")),
            (CACHE_CONTROL, HeaderValue::from_static("no-cache")),
            (HeaderName::from_static("x-accel-buffering"), HeaderValue::from_static("no")),
        ];
        (headers, Body::new(EventStream { dialect, answer: Some(answer) })).into_response()
    } else {
        answer.complete().await.map_err(|error| error.respell(|field| dialect.spell(field)))?;
        ([(CONTENT_TYPE, JSON)], whole_reply(front, dialect, answer).await?).into_response()
    })
}

async fn whole_reply(front: &Front, dialect: impl Dialect, answer: Answer) -> Result<Vec<u8>, ApiError> {
    let is_light = answer.reported_numbers() <= LIGHT_REPLY_NUMBERS;
    let write = move || {
        let mut out = Vec::with_capacity(1024);
        dialect.write_whole(&answer, &mut out);
        Ok(out)
    };
    if is_light { write() } else { front.heavy_work.run(write).await }
}

/// The connection pulls events as it can send them, so a stream has no task and no buffer of its own.
struct EventStream<D> {
    dialect: D,
    answer: Option<Answer>,
}

impl<D: Dialect> hyper::body::Body for EventStream<D> {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let Self { dialect, answer: open } = self.get_mut();
        let Some(answer) = open else { return Poll::Ready(None) };
        let mut events = Events::default();
        while events.0.len() < WRITE_BYTES {
            match answer.poll_update(context) {
                Poll::Pending if events.0.is_empty() => return Poll::Pending,
                Poll::Pending => break,
                Poll::Ready(Some(Ok(update))) => dialect.write_update(answer, update, &mut events),
                Poll::Ready(last) => {
                    match last {
                        Some(Err(error)) => events.push_text(&error_json(&error.respell(|field| dialect.spell(field)))),
                        _ => dialect.write_end(answer, &mut events),
                    }
                    events.push_text("[DONE]");
                    *open = None;
                    break;
                }
            }
        }
        Poll::Ready(Some(Ok(Frame::data(events.0.into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.answer.is_none()
    }
}
