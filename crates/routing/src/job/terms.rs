//! What a shell says of a job besides what is to be computed.

use std::time::Duration;

use baton_protocol::{Peer, RoomId, Tenant};

use crate::placement::VersionKey;

/// Whose a job is, and how long it may wait. All times are on the dispatcher's clock.
#[derive(Clone, Debug, Default)]
pub struct JobTerms {
    pub tenant: Tenant,
    pub version: VersionKey,
    /// The ids of at most two workers to use, whatever their version. A failover may leave them.
    pub pins: Vec<String>,
    /// The job's timeouts and timings count from here.
    pub arrived: Duration,
    /// How long the job may wait before it first runs.
    pub queue_timeout: Duration,
    /// How long it may wait while no worker can take it.
    pub worker_wait: Duration,
    /// When its caller will hang up, if that is known.
    pub deadline: Option<Duration>,
    /// These two are passed on in each [`Assignment`](baton_protocol::Assignment).
    pub traceparent: String,
    pub request_key: u64,
    /// Set if another router runs the other half of the job's handoff.
    pub half: Option<HandoffHalf>,
}

/// Makes a job's first attempt one half of a handoff whose other half another router runs. Later attempts are ordinary.
#[derive(Clone, Debug)]
pub enum HandoffHalf {
    /// The job must have no choices.
    Export(RoomId),
    Import(RoomId, Peer),
}
