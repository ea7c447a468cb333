//! What the leader and the ranks of a group in lockstep say to each other.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::EngineInfo;

/// What a rank's worker would show on a port of its own.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RankStatus {
    /// Routers reach it here, once it serves.
    pub address: Option<SocketAddr>,
    pub is_stuck: bool,
    pub is_ready: bool,
    pub metrics: String,
}

#[derive(Serialize, Deserialize)]
pub enum LockstepCommand {
    /// The ranks agree with each other, and the group has this id.
    Begin(String),
    /// The sum of the ranks' progress counters.
    Heartbeat(u64),
    /// A rank waits for the meeting with this number, counted from 1.
    Call(u64),
    Drain,
}

#[derive(Serialize, Deserialize)]
pub enum LockstepReply {
    Loaded {
        rank: usize,
        info: Box<EngineInfo>,
    },
    /// This is also the rank's heartbeat.
    Status {
        rank: usize,
        progress: u64,
        status: RankStatus,
    },
    Call(u64),
    /// The rank was told to stop, so all of them must.
    Drain,
    Stopped,
}
