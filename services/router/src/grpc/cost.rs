//! Keeping large gRPC messages within the budget, and their coding away from the threads that carry streams.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use hyper::body::Frame;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use tonic::Status;

use crate::blocking::poll_aside;
use crate::front::ApiError;
use crate::memory::{Charge, paid_bytes};

/// An entry of a repeated field, in a list that has grown by doubling.
const FIELD_BYTES: usize = 48;
/// An entry takes at least two bytes on the wire.
const MOST_GROWTH: usize = FIELD_BYTES / 2;

/// What the request `message` of `method` may take once decoded.
pub fn decoded_bytes(method: &str, mut message: &[u8]) -> usize {
    let mut bytes = 0;
    while !message.is_empty() {
        let before = message.len();
        let skipped = decode_key(&mut message)
            .and_then(|(tag, kind)| skip_field(kind, tag, &mut message, DecodeContext::default()).map(|()| tag));
        // Decoding fails here too.
        let Ok(tag) = skipped else { break };
        let growth = match (method, tag) {
            // Images and text.
            ("Generate", 8) | ("Tokenize", 1) => 1,
            // Token ids, which may be one byte each.
            ("Generate" | "Embed" | "Detokenize", 1) => 2 * size_of::<u32>(),
            _ => MOST_GROWTH,
        };
        bytes += FIELD_BYTES + growth * (before - message.len());
    }
    bytes
}

/// Marks a response that has a message which takes long to build and encode.
#[derive(Clone, Copy)]
pub struct LargeReply;

/// Makes the request pay for each frame of `response` until its client has taken it.
pub fn metered(response: Response, memory: Charge) -> Response {
    let is_large = response.extensions().get::<LargeReply>().is_some();
    response.map(|body| Body::new(Metered { body, memory, is_large }))
}

struct Metered {
    body: Body,
    memory: Charge,
    is_large: bool,
}

impl hyper::body::Body for Metered {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let Self { body, memory, is_large } = self.get_mut();
        // tonic encodes a message while its body is polled.
        let frame = ready!(poll_aside(*is_large, || Pin::new(&mut *body).poll_frame(context)));
        let pay = |frame: Frame<Bytes>| match memory.lend(frame.data_ref().map_or(0, Bytes::len)) {
            Ok(loan) => frame.map_data(|data| paid_bytes(data, loan)),
            Err(shortage) => {
                *body = Body::empty();
                let refusal = Status::from(ApiError::from(shortage)).into_http::<Body>();
                Frame::trailers(refusal.into_parts().0.headers)
            }
        };
        Poll::Ready(frame.map(|frame| frame.map(pay)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
