//! Makes a gRPC reply pay for its frames, and keeps the encoding of large ones from stalling other streams.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::body::Body;
use axum::response::Response;
use baton_dialects::{LargeReply, grpc_status};
use baton_request::{Charge, paid_bytes};
use bytes::Bytes;
use hyper::body::Frame;

use crate::blocking::poll_aside;

/// Charges each frame of `response` to the request's memory until its client has taken it.
pub fn charge_for_frames(response: Response, memory: Charge) -> Response {
    let is_large = response.extensions().get::<LargeReply>().is_some();
    response.map(|body| Body::new(PaidBody { body, memory, is_large }))
}

struct PaidBody {
    body: Body,
    memory: Charge,
    is_large: bool,
}

impl hyper::body::Body for PaidBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let Self { body, memory, is_large } = self.get_mut();
        // tonic encodes a message while its body is polled.
        let frame = ready!(poll_aside(*is_large, || Pin::new(&mut *body).poll_frame(context)));
        let pay = |frame: Frame<Bytes>| match memory.spend_until_dropped(frame.data_ref().map_or(0, Bytes::len)) {
            Ok(payment) => frame.map_data(|data| paid_bytes(data, payment)),
            Err(shortage) => {
                *body = Body::empty();
                let refusal = grpc_status(shortage.into()).into_http::<Body>();
                Frame::trailers(refusal.into_parts().0.headers)
            }
        };
        Poll::Ready(frame.map(|frame| frame.map(pay)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
