//! Follows one publisher, and fills the gaps from its replay.

use std::convert::Infallible;
use std::io;

use bytes::Bytes;
use tokio::time::{sleep, timeout};

use crate::endpoint::ZmqEndpoint;
use crate::format::EventBatch;
use crate::socket::{END_OF_REPLAY, PATIENCE, RECONNECT_PAUSE, SUBSCRIBE, SocketType, ZmqSocket, read_sequence};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EventSource {
    pub endpoint: ZmqEndpoint,
    pub replay_endpoint: Option<ZmqEndpoint>,
    /// A prefix of the topics to take.
    pub topic: String,
}

#[derive(Debug, PartialEq)]
pub enum Followed {
    /// Forget what was known, since the publisher may be a new process. All that it has kept comes next.
    Connected,
    /// Batches come once each, and in order.
    Batch(EventBatch),
    /// Batches were missed for good, or could not be read, so what is known may be out of date.
    Lost(String),
    /// An attempt to connect failed, or the connection broke. The next attempt follows in 250 ms.
    Disconnected(String),
}

/// Runs until it is dropped.
pub async fn follow(source: &EventSource, mut take: impl FnMut(Followed)) -> Infallible {
    loop {
        let Err(error) = Follower { source, take: &mut take, next: 0 }.run().await;
        take(Followed::Disconnected(format!("{}: {error}", source.endpoint)));
        sleep(RECONNECT_PAUSE).await;
    }
}

struct Follower<'a, F> {
    source: &'a EventSource,
    take: &'a mut F,
    next: u64,
}

impl<F: FnMut(Followed)> Follower<'_, F> {
    async fn run(mut self) -> io::Result<Infallible> {
        let mut socket = ZmqSocket::connect(&self.source.endpoint, SocketType::Sub).await?;
        socket.send(&[&[&[SUBSCRIBE][..], self.source.topic.as_bytes()].concat()]).await?;
        (self.take)(Followed::Connected);
        self.catch_up().await;
        loop {
            let (sequence, payload) = numbered(socket.receive().await?)?;
            if sequence > self.next {
                self.catch_up().await;
            }
            self.deliver(sequence, &payload);
        }
    }

    /// If the replay fails, the next batch's number shows what was lost.
    async fn catch_up(&mut self) {
        let Some(endpoint) = &self.source.replay_endpoint else { return };
        if let Err(error) = self.replay(endpoint).await {
            tracing::warn!(%endpoint, %error, "cannot replay KV events");
        }
    }

    async fn replay(&mut self, endpoint: &ZmqEndpoint) -> io::Result<()> {
        let mut socket = ZmqSocket::connect(endpoint, SocketType::Dealer).await?;
        socket.send(&[b"", &self.next.to_be_bytes()]).await?;
        loop {
            match numbered(timeout(PATIENCE, socket.receive()).await??)? {
                (END_OF_REPLAY, _) => return Ok(()),
                (sequence, payload) => self.deliver(sequence, &payload),
            }
        }
    }

    fn deliver(&mut self, sequence: u64, payload: &[u8]) {
        if sequence < self.next {
            return;
        }
        if sequence > self.next {
            (self.take)(Followed::Lost(format!("batches {} to {} were missed", self.next, sequence - 1)));
        }
        self.next = sequence.saturating_add(1);
        (self.take)(EventBatch::decode(payload).map_or_else(Followed::Lost, Followed::Batch));
    }
}

/// Every message ends with these two frames. Earlier engines put no topic before them in a replay.
fn numbered(frames: Vec<Bytes>) -> io::Result<(u64, Bytes)> {
    let [sequence, payload] = frames.last_chunk().ok_or_else(|| io::Error::other("a message lacks a frame"))?;
    Ok((read_sequence(sequence)?, payload.clone()))
}
