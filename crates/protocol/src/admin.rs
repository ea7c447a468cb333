//! The calls by which a router changes a worker.

use crate::adapters::AdapterRecord;
use crate::report::{Load, Role};
use crate::training::{TrainingCall, TrainingReply};

#[derive(Clone, Debug, PartialEq)]
pub enum AdminCall {
    FlushCache,
    SetRole {
        role: Role,
        /// The worker refuses unless this is still its role epoch, so that two routers cannot both act on one view.
        if_epoch: Option<u64>,
    },
    SetCordon(bool),
    /// The worker does nothing if it has a later record of that name.
    SetAdapter(AdapterRecord),
    ListAdapterRecords,
    /// The worker reports [`Event::Aborted`](crate::Event::Aborted) for each matching assignment, to whichever router
    /// holds it.
    Abort(AbortScope),
    Training(TrainingCall),
}

/// The requests that an abort is meant for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AbortScope {
    pub request_ids: Vec<String>,
    /// Every request matches, whatever its id.
    pub all: bool,
    /// If present, only the requests of this tenant match.
    pub owner: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AdminReply {
    /// The worker's load after the call.
    pub load: Load,
    /// This answers [`AdminCall::ListAdapterRecords`].
    pub adapter_records: Vec<AdapterRecord>,
    /// This answers [`AdminCall::Abort`], with the request id of each matching assignment that is not an export.
    pub aborted: Vec<String>,
    /// This answers [`AdminCall::Training`].
    pub training: TrainingReply,
}
