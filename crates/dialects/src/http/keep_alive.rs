//! Sends bytes that mean nothing while a reply has nothing to say, so that no proxy takes its connection for idle.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures::{FutureExt, StreamExt, stream};
use tokio::time::{Instant, Sleep, sleep};

/// Every reader of server-sent events skips a comment.
pub const COMMENT: &str = ": keep-alive\n\n";
/// JSON may begin with whitespace.
pub const WHITESPACE: &str = " ";
/// Breaking off a reply discards what has not been sent, so its last words get this long to leave.
const LAST_WORDS: Duration = Duration::from_millis(100);

/// Measures how long a body has been silent.
pub struct SilenceTimer {
    interval: Duration,
    end: Pin<Box<Sleep>>,
}

impl SilenceTimer {
    pub fn new(interval: Duration) -> Self {
        Self { interval, end: Box::pin(sleep(interval)) }
    }

    pub fn restart(&mut self) {
        self.end.as_mut().reset(Instant::now() + self.interval);
    }

    /// Gives `filler` after each interval in which the timer was not restarted.
    pub fn poll_filler(&mut self, context: &mut Context, filler: &'static str) -> Poll<Bytes> {
        ready!(self.end.poll_unpin(context));
        self.restart();
        Poll::Ready(Bytes::from_static(filler.as_bytes()))
    }
}

/// Makes a body that sends `filler` at once and after each `interval`, until `body` is there to take over.
pub fn fill_until(filler: &'static str, interval: Duration, body: impl Future<Output = Body> + Send + 'static) -> Body {
    let (mut timer, mut awaited) = (SilenceTimer::new(interval), Some(Box::pin(body)));
    let later = stream::poll_fn(move |context| {
        let Some(body) = &mut awaited else { return Poll::Ready(None) };
        if let Poll::Ready(body) = body.poll_unpin(context) {
            awaited = None;
            return Poll::Ready(Some(body));
        }
        timer.poll_filler(context, filler).map(|bytes| Some(bytes.into()))
    });
    Body::from_stream(stream::iter([Body::from(filler)]).chain(later).flat_map(Body::into_data_stream))
}

/// Makes a body that gives `error` and then breaks off. Its status has gone out as 200, and a client that saw the body
/// end well would take it for an answer.
pub fn broken_off(error: String) -> Body {
    let failure = async {
        sleep(LAST_WORDS).await;
        Err(io::Error::other("the request failed after its status was sent"))
    };
    Body::from_stream(stream::iter([Ok(error)]).chain(failure.into_stream()))
}
