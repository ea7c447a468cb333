//! What the core asks of its shell, which is the code around it that does the I/O.

use std::sync::Arc;
use std::time::Duration;

use baton_protocol::{AssignmentId, Order, ServedWeights, Token};

use crate::balance::RoleChange;
use crate::client::PromptResult;
use crate::ids::{JobId, WorkerId};
use crate::record::{Ending, Failover, JobRecord};

/// A job's client is given one `Prompt`, then its `Token`s, then one `End`, which may also come earlier.
#[derive(Debug, PartialEq)]
pub enum RouterAction {
    Order {
        worker: WorkerId,
        assignment: AssignmentId,
        order: Order,
    },
    SetRole(RoleChange),
    Prompt(JobId, Box<PromptResult>),
    Token {
        job: JobId,
        token: Token,
        /// The ITL, which is measured on the first choice only, and not on tokens that were held back.
        gap: Option<Duration>,
    },
    /// The job's next tokens come from other weights, or from the same under another label.
    Weights(JobId, Arc<ServedWeights>),
    /// An attempt was given up for another. The client sees only a pause, so this is for logs and metrics.
    Failover {
        job: JobId,
        request_id: String,
        failover: Failover,
        /// The reason that the worker gave, if any.
        detail: String,
    },
    End(JobId, Ending, Box<JobRecord>),
}
