//! Every timeout and retry limit of the router's core.

use std::time::Duration;

/// [`Dispatcher::tick`](crate::Dispatcher::tick) should be called this often.
pub const TICK: Duration = Duration::from_millis(100);

// Waiting.

/// A job waits at least this long for a worker, since a model that just lost its last one may be about to get another.
pub const WORKER_GRACE: Duration = Duration::from_secs(2);
/// A stream that has begun may wait this long in another worker's queue.
pub const RESUME_TIMEOUT: Duration = Duration::from_secs(120);
/// A job with nothing ahead of it gets at least this queue timeout. A worker counts the wait until the job has its
/// pages and the two ends of its handoff have met, which takes a moment even with no queue.
pub const START_ALLOWANCE: Duration = Duration::from_secs(2);
/// Any other job gets at least this queue timeout, because a worker reads zero as no timeout.
pub const MIN_QUEUE_TIMEOUT: Duration = Duration::from_millis(1);
/// An overloaded router tells clients to come back after the predicted wait, but within these bounds.
pub const MIN_RETRY_AFTER: Duration = Duration::from_secs(1);
pub const MAX_RETRY_AFTER: Duration = Duration::from_secs(30);

// Pauses.

/// A job waits this long for a pause to end. Its other timeouts start again afterwards.
pub const PAUSE_WAIT: Duration = Duration::from_secs(600);
/// Workers pause and resume at slightly different moments. While some are paused, a job that waits for them is tried
/// only this long after the last change, so that the first worker to resume is not given all the jobs.
pub const PAUSE_SPREAD: Duration = Duration::from_millis(250);

// Retrying.

/// The pause before a repeated retry is long enough to notice the other workers of a host that went down.
pub const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// A job may be what kills its workers, so it is given up once this many die or fail with no token in between.
pub const MAX_FAILURES_IN_A_ROW: u32 = 3;
/// It is also given up after this many over its whole life, however it advances.
pub const MAX_FAILURES: u32 = 8;
/// After this many failed handoffs, one worker does the whole job.
pub const MAX_ROOM_FAILURES: u32 = 2;
/// This bounds the attempts that end for any reason, such as draining workers and full queues.
pub const MAX_ATTEMPTS: u16 = 1000;
/// A withdrawn job's failures are counted afresh, so it stays once more workers than this have died or failed under it.
pub const MAX_FAILURES_TO_MOVE: u32 = 3;

// Pairs of workers that cannot reach each other.

/// A handoff that fails sooner than this costs little, and most likely met a refusal or a damaged page.
pub const SLOW_HANDOFF_FAILURE: Duration = Duration::from_secs(2);
/// After this many slow failures in a row, two workers are no longer paired.
pub const MAX_PAIR_FAILURES: u32 = 3;
/// A pair's failures are forgotten this long after the last one.
pub const PAIR_FAILURE_MEMORY: Duration = Duration::from_secs(30);

// Balancing roles.

/// The demand for each role is averaged over this time.
pub const DEMAND_SMOOTHING: Duration = Duration::from_secs(2);
/// A role change must be called for this long without a break.
pub const ROLE_CHANGE_DELAY: Duration = Duration::from_millis(1500);
/// After any role change the balancer waits this long for its effect to show.
pub const ROLE_CHANGE_PAUSE: Duration = Duration::from_secs(3);
/// It waits this long before a change in the opposite direction.
pub const ROLE_REVERSAL_PAUSE: Duration = Duration::from_secs(10);
