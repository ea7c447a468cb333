//! How the core and its shell name jobs, transfers and routers.

use baton_protocol::AssignmentId;

/// A job on this worker. Ids rise in the order of arrival, and are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WorkerJobId(pub u64);

/// One movement of pages, to or from a peer or storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TransferId(pub u64);

/// One router's stream of orders and reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ConnectionId(pub u64);

/// A job as its router knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub connection: ConnectionId,
    pub assignment: AssignmentId,
}
