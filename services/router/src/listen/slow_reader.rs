//! Notices a client that does not take its reply, in the same way on HTTP/1 and on each stream of HTTP/2.
//!
//! Only the reply's own bytes count, because a client can keep its socket busy with pings and other streams.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::Body;
use bytes::{Buf, Bytes};
use futures::task::AtomicWaker;
use hyper::body::{Frame, SizeHint};
use tokio_util::sync::CancellationToken;

/// A client must take this much in each period, if that much is waiting. One byte a minute would otherwise hold any
/// reply.
const LEAST_BYTES: u64 = 64 << 10;
/// A period is counted in ticks, so that a pause of the router itself is not held against its clients.
const TICKS: u32 = 8;

tokio::task_local! {
    static STREAM: Arc<ReplyProgress>;
}

/// How far a client is with the replies of one HTTP/1 connection, or with that of one HTTP/2 stream.
#[derive(Default)]
pub struct ReplyProgress {
    queued: AtomicU64,
    taken: AtomicU64,
    piece_sent: AtomicWaker,
}

impl ReplyProgress {
    /// Resolves when the client has taken too little for a whole `period`.
    pub async fn stalled(&self, period: Duration) {
        let (mut goal, mut ticks) = (0, 0);
        while ticks < TICKS {
            tokio::time::sleep(period / TICKS).await;
            let taken = self.taken.load(Ordering::Acquire);
            if taken >= goal {
                (goal, ticks) = (self.queued.load(Ordering::Acquire).min(taken + LEAST_BYTES), 0);
            } else {
                ticks += 1;
            }
        }
        tracing::info!("dropping a client that did not take its reply within --write-timeout-seconds");
    }

    fn poll_all_taken(&self, context: &Context) -> Poll<()> {
        self.piece_sent.register(context.waker());
        let is_behind = self.taken.load(Ordering::Acquire) < self.queued.load(Ordering::Acquire);
        if is_behind { Poll::Pending } else { Poll::Ready(()) }
    }
}

/// Bytes of a reply that report when the connection sends them.
pub struct TrackedBytes {
    bytes: Bytes,
    progress: Arc<ReplyProgress>,
}

impl Buf for TrackedBytes {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
        self.progress.taken.fetch_add(count as u64, Ordering::Release);
    }
}

impl Drop for TrackedBytes {
    fn drop(&mut self) {
        self.advance(self.remaining());
        self.progress.piece_sent.wake();
    }
}

/// A reply's body that keeps a [`ReplyProgress`] up to date.
pub struct TrackedBody {
    body: Body,
    progress: Arc<ReplyProgress>,
    end: BodyEnd,
}

enum BodyEnd {
    /// The connection outlives the body, and stays watched.
    AtOnce,
    /// An HTTP/2 stream that has queued its end can no longer be reset, so the end waits for all that is before it.
    OnceTaken,
    /// The body is over, but for its trailers if it has any.
    Waiting(Option<Box<Frame<TrackedBytes>>>),
}

impl TrackedBody {
    pub fn on_connection(body: Body, progress: Arc<ReplyProgress>) -> Self {
        Self { body, progress, end: BodyEnd::AtOnce }
    }

    /// Must be called from a task that [`WatchedStreams`] has started.
    pub fn on_this_stream(body: Body) -> Self {
        let end = if hyper::body::Body::is_end_stream(&body) { BodyEnd::AtOnce } else { BodyEnd::OnceTaken };
        Self { body, progress: STREAM.get(), end }
    }
}

impl hyper::body::Body for TrackedBody {
    type Data = TrackedBytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<TrackedBytes>, axum::Error>>> {
        let Self { body, progress, end } = self.get_mut();
        loop {
            if let BodyEnd::Waiting(trailers) = end {
                return progress.poll_all_taken(context).map(|()| trailers.take().map(|frame| Ok(*frame)));
            }
            let frame = ready!(Pin::new(&mut *body).poll_frame(context)).transpose()?.map(|frame| {
                frame.map_data(|bytes| {
                    progress.queued.fetch_add(bytes.len() as u64, Ordering::Release);
                    TrackedBytes { bytes, progress: progress.clone() }
                })
            });
            if matches!(end, BodyEnd::AtOnce) || frame.as_ref().is_some_and(Frame::is_data) {
                return Poll::Ready(frame.map(Ok));
            }
            *end = BodyEnd::Waiting(frame.map(Box::new));
        }
    }

    fn is_end_stream(&self) -> bool {
        matches!(self.end, BodyEnd::AtOnce) && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// Runs the streams of one HTTP/2 connection, and resets those whose client stalls.
#[derive(Clone)]
pub struct WatchedStreams {
    period: Duration,
    open: Arc<AtomicUsize>,
    close: CancellationToken,
}

impl WatchedStreams {
    /// It will cancel `close` whenever it resets the connection's only stream.
    pub fn new(period: Duration, close: CancellationToken) -> Self {
        Self { period, open: Arc::default(), close }
    }
}

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for WatchedStreams {
    fn execute(&self, stream: F) {
        let (Self { period, open, close }, progress) = (self.clone(), Arc::<ReplyProgress>::default());
        let stream = Box::pin(STREAM.scope(progress.clone(), stream));
        open.fetch_add(1, Ordering::Relaxed);
        tokio::spawn(async move {
            let has_stalled = tokio::select! {
                biased;
                () = stream => false,
                () = progress.stalled(period) => true,
            };
            if open.fetch_sub(1, Ordering::Relaxed) == 1 && has_stalled {
                close.cancel();
            }
        });
    }
}
