//! Publishes batches to subscribers, and replays the latest ones to those who missed some.

use std::collections::HashSet;
use std::io;

use bytes::Bytes;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::endpoint::ZmqEndpoint;
use crate::format::EventBatch;
use crate::history::BatchHistory;
use crate::socket::{END_OF_REPLAY, RECONNECT_PAUSE, SUBSCRIBE, SocketType, ZmqSocket, read_sequence};

/// For each port. Further connections are closed at once.
const MOST_CONNECTIONS: usize = 256;

#[derive(Clone, Debug)]
pub struct PublisherSettings {
    pub endpoint: ZmqEndpoint,
    /// Listen at `endpoint`. Otherwise a subscriber listens there.
    pub binds: bool,
    pub replay_endpoint: Option<ZmqEndpoint>,
    pub topic: String,
    /// How many batches are kept.
    pub buffer_steps: usize,
}

/// Dropping it closes its ports and connections.
pub struct EventPublisher {
    settings: PublisherSettings,
    history: watch::Sender<BatchHistory>,
    _tasks: JoinSet<()>,
}

impl EventPublisher {
    pub async fn start(mut settings: PublisherSettings) -> io::Result<Self> {
        let (history, reader) = watch::channel(BatchHistory::new(settings.buffer_steps));
        let outlet = Outlet { topic: settings.topic.clone().into(), history: reader };
        let mut tasks = JoinSet::new();
        if let Some(endpoint) = &mut settings.replay_endpoint {
            tasks.spawn(accept(listen(endpoint).await?, SocketType::Router, outlet.clone()));
        }
        if settings.binds {
            tasks.spawn(accept(listen(&mut settings.endpoint).await?, SocketType::Pub, outlet));
        } else {
            tasks.spawn(stay_connected(settings.endpoint.clone(), outlet));
        }
        Ok(Self { settings, history, _tasks: tasks })
    }

    /// The settings, with the ports that were chosen in place of 0.
    pub fn settings(&self) -> &PublisherSettings {
        &self.settings
    }

    /// This never waits for a subscriber.
    pub fn publish(&self, batch: &EventBatch) {
        self.publish_encoded(batch.encode());
    }

    pub fn publish_encoded(&self, payload: Vec<u8>) {
        self.history.send_modify(|history| history.push(payload.into_boxed_slice().into()));
    }
}

async fn listen(endpoint: &mut ZmqEndpoint) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(endpoint.address()).await;
    let listener = listener.map_err(|error| io::Error::other(format!("cannot listen at {endpoint}: {error}")))?;
    endpoint.port = listener.local_addr()?.port();
    Ok(listener)
}

async fn accept(listener: TcpListener, kind: SocketType, outlet: Outlet) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(RECONNECT_PAUSE).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        if connections.len() >= MOST_CONNECTIONS {
            continue;
        }
        let outlet = outlet.clone();
        connections.spawn(async move {
            let ended = match ZmqSocket::greet(stream, kind).await {
                Ok(socket) if kind == SocketType::Pub => outlet.feed(socket).await,
                Ok(socket) => outlet.replay(socket).await,
                Err(error) => Err(error),
            };
            tracing::debug!(%peer, ?ended, "a reader of KV events has left");
        });
    }
}

async fn stay_connected(endpoint: ZmqEndpoint, outlet: Outlet) {
    let mut has_warned = false;
    loop {
        let ended = match ZmqSocket::connect(&endpoint, SocketType::Pub).await {
            Ok(socket) => {
                has_warned = false;
                outlet.clone().feed(socket).await
            }
            Err(error) => Err(error),
        };
        if let (Err(error), false) = (ended, has_warned) {
            tracing::warn!(%endpoint, %error, "cannot reach the subscriber of KV events; still trying");
            has_warned = true;
        }
        sleep(RECONNECT_PAUSE).await;
    }
}

#[derive(Clone)]
struct Outlet {
    topic: Bytes,
    history: watch::Receiver<BatchHistory>,
}

impl Outlet {
    /// A subscriber that falls behind the history misses batches, and sees that in their numbers.
    async fn feed(mut self, mut socket: ZmqSocket) -> io::Result<()> {
        // Only the prefixes of the one topic matter, so their lengths stand for them.
        let mut prefixes = HashSet::new();
        let mut next = self.history.borrow().end();
        loop {
            let batch = self.history.borrow_and_update().at_or_after(next).filter(|_| !prefixes.is_empty());
            if let Some((sequence, payload)) = batch {
                socket.send(&[&self.topic, &sequence.to_be_bytes(), &payload]).await?;
                next = sequence + 1;
                continue;
            }
            let message = tokio::select! {
                message = socket.receive() => message?,
                changed = self.history.changed() => {
                    changed.map_err(io::Error::other)?;
                    continue;
                }
            };
            match message[0].split_first().filter(|(_, prefix)| self.topic.starts_with(prefix)) {
                Some((&SUBSCRIBE, prefix)) => prefixes.insert(prefix.len()),
                Some((_, prefix)) => prefixes.remove(&prefix.len()),
                None => continue,
            };
        }
    }

    async fn replay(self, mut socket: ZmqSocket) -> io::Result<()> {
        loop {
            let request = socket.receive().await?;
            let mut next = read_sequence(&request[request.len() - 1])?;
            let end = self.history.borrow().end();
            while let Some((sequence, payload)) = self.kept(next).filter(|(sequence, _)| *sequence < end) {
                socket.send(&[b"", &self.topic, &sequence.to_be_bytes(), &payload]).await?;
                next = sequence + 1;
            }
            socket.send(&[b"", b"", &END_OF_REPLAY.to_be_bytes(), b""]).await?;
        }
    }

    fn kept(&self, sequence: u64) -> Option<(u64, Bytes)> {
        self.history.borrow().at_or_after(sequence)
    }
}
