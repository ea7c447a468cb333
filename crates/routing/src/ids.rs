//! How the core names workers, jobs and assignments. No id is ever reused.

use baton_protocol::AssignmentId;

/// An assignment's id holds, from the top, its job's id, the attempt's number in 16 bits, and one bit for an export.
const JOB_SHIFT: u32 = 17;

/// One connection to one worker. A worker that connects again gets a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WorkerId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct JobId(pub u64);

impl JobId {
    /// The job that an assignment belongs to.
    pub fn of(assignment: AssignmentId) -> Self {
        Self(assignment.0 >> JOB_SHIFT)
    }

    pub(crate) fn main_assignment(self, attempt: u16) -> AssignmentId {
        AssignmentId(self.0 << JOB_SHIFT | u64::from(attempt) << 1)
    }

    pub(crate) fn export_assignment(self, attempt: u16) -> AssignmentId {
        AssignmentId(self.main_assignment(attempt).0 | 1)
    }
}
