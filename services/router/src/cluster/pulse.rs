//! Signs of life from a worker whose reports are too large, or whose link is too slow, to arrive in time.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame};

use crate::blocking::poll_aside;

/// Decoding a report of more than this many bytes would hold up the thread's other tasks.
const LARGE_REPORT_BYTES: usize = 256 << 10;

/// Set by any piece of a report. Clones share it.
#[derive(Clone, Default)]
pub(super) struct Pulse(Arc<Signs>);

#[derive(Default)]
struct Signs {
    has_beaten: AtomicBool,
    bytes_since_report: AtomicUsize,
}

impl Pulse {
    pub fn watch<B>(&self, body: B) -> Watched<B> {
        Watched { body, pulse: self.clone() }
    }

    /// Whether bytes have come since the last call.
    pub fn take(&self) -> bool {
        self.0.has_beaten.swap(false, Ordering::Relaxed)
    }

    /// Waits for `report`, which reads from the watched body and is decoded in the poll that brings its last bytes.
    pub async fn receive<T>(&self, report: impl Future<Output = T>) -> T {
        let (mut report, bytes) = (pin!(report), &self.0.bytes_since_report);
        let is_large = || bytes.load(Ordering::Relaxed) > LARGE_REPORT_BYTES;
        let report = poll_fn(|context| poll_aside(is_large(), || report.as_mut().poll(context))).await;
        bytes.store(0, Ordering::Relaxed);
        report
    }
}

pub(super) struct Watched<B> {
    body: B,
    pulse: Pulse,
}

impl<B: Body<Data = Bytes> + Unpin> Body for Watched<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let frame = Pin::new(&mut self.body).poll_frame(context);
        if frame.is_ready() {
            self.pulse.0.has_beaten.store(true, Ordering::Relaxed);
        }
        if let Poll::Ready(Some(Ok(frame))) = &frame {
            self.pulse.0.bytes_since_report.fetch_add(frame.data_ref().map_or(0, Bytes::len), Ordering::Relaxed);
        }
        frame
    }
}
