//! Every time limit of the worker's core. Those that an operator sets are in `WorkerLimits`.

use std::time::Duration;

/// The longest that a job waits for pages, whatever its router allows.
pub const MAX_QUEUE_WAIT: Duration = Duration::from_secs(600);

/// How long an importer's offer waits for the export. The router sends both workers their orders at once.
pub const OFFER: Duration = Duration::from_secs(10);
/// An exporter may queue for as long as the job may, and then has this long to compute and send. A dead or frozen
/// exporter is noticed far sooner, by its connection.
pub const ROOM: Duration = Duration::from_secs(3600);
/// How long a commit waits for its acknowledgement.
pub const COMMIT: Duration = Duration::from_secs(60);
/// A fetch from a prefix source is given up after this time plus `FETCH_PER_PAGE` for each page. The rest is computed.
pub const FETCH: Duration = Duration::from_secs(2);
pub const FETCH_PER_PAGE: Duration = Duration::from_millis(5);
/// This is only a backstop for a load from storage, which has a deadline of its own that the operator sets.
pub const STORAGE_LOAD: Duration = Duration::from_secs(3600);

/// How long steps wait for the fence of a preempted import. A frozen sender can hold a fence up for much longer.
pub const PREEMPTED_FENCE: Duration = Duration::from_secs(1);
/// How long a step waits for grammar masks. A job whose masks come later sits that step out.
pub const MASKS: Duration = Duration::from_millis(10);
/// A step waits for the acknowledgement of a commit for up to this share of its own predicted time.
pub const COMMIT_SHARE_OF_STEP: f64 = 0.05;

/// A draining worker stays this long after its last job, for peers that fetch the pages of the streams that moved.
pub const LINGER: Duration = Duration::from_secs(2);
/// The most that fences and writes to storage may add to a stop.
pub const STOP: Duration = Duration::from_secs(10);
