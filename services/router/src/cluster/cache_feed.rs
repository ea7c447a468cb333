//! The changes to the caches of one worker set, as its subscribers get them. The sender never waits for a subscriber.

use std::sync::Arc;

use baton_routing::WorkerId;
use tokio::sync::broadcast;

/// A subscriber may be this many messages behind. With `NAMES_PER_MESSAGE` that bounds a feed at 32 MiB.
const UNREAD_MESSAGES: usize = 4096;
const NAMES_PER_MESSAGE: usize = 1024;

/// A change to one worker's cache, with pages known by their short names. The fields apply in their order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PageChanges {
    pub worker_id: String,
    pub reset: bool,
    pub removed: Vec<u64>,
    pub added: Vec<u64>,
}

impl PageChanges {
    /// Cuts a change of any size into messages.
    pub(super) fn pieces(worker_id: &str, reset: bool, removed: &[u64], added: &[u64]) -> Vec<Self> {
        let empty = || Self { worker_id: worker_id.to_owned(), ..Self::default() };
        let removals = removed.chunks(NAMES_PER_MESSAGE).map(|names| Self { removed: names.into(), ..empty() });
        let additions = added.chunks(NAMES_PER_MESSAGE).map(|names| Self { added: names.into(), ..empty() });
        let mut pieces = Vec::from_iter(removals.chain(additions));
        match pieces.first_mut() {
            Some(first) => first.reset = reset,
            None if reset => pieces.push(Self { reset, ..empty() }),
            None => {}
        }
        pieces
    }
}

#[derive(Clone)]
pub struct FeedMessage {
    /// How many messages came before it.
    pub position: u64,
    pub worker: WorkerId,
    pub changes: Arc<PageChanges>,
}

pub struct CacheFeed {
    sender: broadcast::Sender<FeedMessage>,
    position: u64,
}

impl Default for CacheFeed {
    fn default() -> Self {
        Self { sender: broadcast::Sender::new(UNREAD_MESSAGES), position: 0 }
    }
}

impl CacheFeed {
    pub fn subscribe(&self) -> broadcast::Receiver<FeedMessage> {
        self.sender.subscribe()
    }

    /// The position that the next message will have.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// `pieces` is called only if there is a subscriber.
    pub fn publish(&mut self, worker: WorkerId, pieces: impl FnOnce() -> Vec<PageChanges>) {
        if self.sender.receiver_count() == 0 {
            return;
        }
        for changes in pieces() {
            let _ = self.sender.send(FeedMessage { position: self.position, worker, changes: Arc::new(changes) });
            self.position += 1;
        }
    }
}
