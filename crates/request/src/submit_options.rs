//! What the cluster is told about a job besides the job itself: whose it is, how long it may wait, and who pays for it.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_protocol::Tenant;
use baton_routing::HandoffHalf;

use crate::handoff_asked::HandoffAsked;
use crate::memory::Charge;
use crate::quota::QuotaReservation;
use crate::unsubmitted::UnsubmittedPrompts;

/// A caller counts its deadline from before the call arrived, so it hangs up a little early by this router's clock.
const DEADLINE_SLACK: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, Default)]
pub struct SubmitOptions {
    pub tenant: Tenant,
    /// The request's share of its key's limits. A job holds it until it ends, and counts its tokens against it.
    pub reservation: Option<Arc<QuotaReservation>>,
    /// The ids of workers to use: at most one for prefill and one for decode. Failover may move the job off them.
    pub pin: Vec<String>,
    /// The name or id of the only version that may answer.
    pub version: Option<String>,
    /// Requests that share this number get the same version. The caller may set it, and otherwise admission does.
    pub affinity: Option<u64>,
    /// The request can be prepared again, so its job ends early instead of moving to a version with other settings.
    pub has_spare: bool,
    /// How long the job may wait before it first runs, including any wait for a worker to start.
    pub queue_timeout: Option<Duration>,
    /// The time from a gRPC call's arrival to its deadline, if it has one.
    pub call: Option<Range<Instant>>,
    /// How long the request has already waited for a worker.
    pub held: Duration,
    /// The caller's W3C trace context, or empty if it sent none.
    pub traceparent: String,
    /// The request's memory account. Tokens that wait for the client are paid from it.
    pub memory: Charge,
    /// Tells workers which jobs belong to one request. It is 0 for a job on its own.
    pub request_key: u64,
    /// Set if the router gathers the tokens for a whole reply, so that a backlog of them is not the client's fault.
    pub gathered: bool,
    pub handoff: Option<Box<HandoffAsked>>,
    /// The job is half of a handoff between two routers.
    pub half: Option<HandoffHalf>,
    /// The cluster sets this when it admits the request.
    pub unsubmitted: Option<Arc<UnsubmittedPrompts>>,
    /// While a clone of this lives, the router does not evict the request's adapter.
    pub adapter_use: Option<Arc<()>>,
}

impl SubmitOptions {
    /// The request's own queue timeout, capped by the router's.
    pub fn queue_timeout_within(&self, cap: Duration) -> Duration {
        self.queue_timeout.map_or(cap, |timeout| timeout.min(cap))
    }

    /// How long the request may wait while no worker can take it. One that states a queue timeout always may.
    pub fn worker_wait(&self, cap: Duration, waits_by_default: bool) -> Duration {
        if waits_by_default || self.queue_timeout.is_some() { self.queue_timeout_within(cap) } else { Duration::ZERO }
    }

    /// The outcome label of a request whose caller hangs up now.
    pub fn cancellation(&self, now: Instant) -> &'static str {
        // gRPC rounds a timeout up to three digits, which can add a hundredth to it.
        let is_over = |call: &Range<Instant>| now + DEADLINE_SLACK + (call.end - call.start) / 100 >= call.end;
        if self.call.as_ref().is_some_and(is_over) { "timed_out" } else { "cancelled" }
    }
}
