//! Shares out the process's open files, so that clients cannot take those that the router needs itself.

use std::sync::Arc;

use rustix::process::{Resource, getrlimit};
use tokio::sync::Semaphore;

const PORTS: usize = 2;
/// Up to this many files are kept for workers, etcd, child processes, fetched images and the process's own use.
const MOST_RESERVED: usize = 2048;
const MOST_OVERFLOW: usize = 256;

#[derive(Clone)]
pub struct OpenFiles {
    /// Holds one permit for each client connection, on whichever port.
    pub clients: Arc<Semaphore>,
    /// How many further connections each port holds, to tell them that it is full.
    pub overflow: usize,
    /// The reason that those connections are given.
    pub refusal: String,
}

impl OpenFiles {
    /// Warns if the limit of open files allows fewer than `max_connections`.
    pub fn share_out(max_connections: usize) -> Self {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1 << 30) as usize;
        let (reserved, overflow) = ((limit / 4).min(MOST_RESERVED), (limit / 16).clamp(1, MOST_OVERFLOW));
        let clients = limit.saturating_sub(reserved + PORTS * overflow);
        if clients < max_connections {
            tracing::warn!(
                "the limit of {limit} open files leaves room for {clients} client connections, fewer than \
                 --max-connections ({max_connections}); raise the hard limit (ulimit -Hn, LimitNOFILE)"
            );
        }
        let mut refusal = "the router has reached --max-connections".to_owned();
        if clients < PORTS * max_connections {
            refusal += &format!(", or the {clients} connections that its limit of open files allows");
        }
        Self { clients: Arc::new(Semaphore::new(clients)), overflow, refusal }
    }
}
