//! Keeps one connection to each of the workers that this one calls.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_protocol::Peer;
use tokio::sync::OnceCell;

/// Nothing says that a peer has left, so connections that are idle this long are closed when a new peer appears.
const IDLE_LIMIT: Duration = Duration::from_secs(60);

struct KnownPeer<T> {
    address: String,
    used: Instant,
    connection: Arc<OnceCell<T>>,
}

/// Peers are known by their ids, because a later worker may have the same address.
pub struct KnownPeers<T>(HashMap<String, KnownPeer<T>>);

impl<T> Default for KnownPeers<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> KnownPeers<T> {
    /// A call holds its connection itself, so forgetting one interrupts nothing.
    pub fn to(&mut self, peer: &Peer, now: Instant) -> Arc<OnceCell<T>> {
        if !self.0.contains_key(&peer.id) {
            self.0.retain(|_, slot| slot.address != peer.address && now < slot.used + IDLE_LIMIT);
        }
        let fresh = || KnownPeer { address: peer.address.clone(), used: now, connection: Arc::default() };
        let slot = self.0.entry(peer.id.clone()).or_insert_with(fresh);
        slot.used = now;
        slot.connection.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peers_that_were_replaced_or_fell_idle_are_forgotten() {
        let (mut connections, start) = (KnownPeers::<()>::default(), Instant::now());
        let mut call = |id: &str, address: &str, second| {
            let peer = Peer { id: id.into(), address: address.into() };
            (connections.to(&peer, start + Duration::from_secs(second)), connections.0.len())
        };
        let (steady, _) = call("steady", "a:1", 0);
        let restarts = (0..300).map(|turn| call(&format!("restarted {turn}"), "b:1", 0).1);
        assert_eq!(restarts.max(), Some(2));
        for turn in 1..300 {
            assert!(Arc::ptr_eq(&call("steady", "a:1", 40 * turn).0, &steady));
            assert_eq!(call(&format!("moved {turn}"), &format!("c:{turn}"), 40 * turn).1, 3);
        }
    }
}
