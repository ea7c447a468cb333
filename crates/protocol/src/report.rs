//! What a worker tells each router after a step.

use baton_kv::PageCounts;

use crate::cost::StepCost;
use crate::event::Event;
use crate::job::Adapter;
use crate::order::AssignmentId;
use crate::tenant::TenantLoad;
use crate::training::TrainingLoad;
use crate::weights::{Pause, ServedWeights};

/// An empty report is a heartbeat. A healthy worker sends at least two a second, so silence means that it is stuck.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    pub events: Vec<(AssignmentId, Event)>,
    /// The load is in the first report, and whenever it has changed.
    pub load: Option<Load>,
    pub cache: Option<CacheChanges>,
}

/// A role is a label that tells routers what to send. Apart from encoders, workers are all alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Role {
    Prefill,
    Decode,
    #[default]
    Both,
    /// It has only the weights that encode media, so it runs no job and never has another role.
    Encoder,
}

impl Role {
    /// The role as flags and JSON spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
            Self::Both => "both",
            Self::Encoder => "encoder",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Load {
    pub role: Role,
    /// This rises with every role change and cordon.
    pub role_epoch: u64,
    /// The worker is stopping or cordoned, so routers give it no jobs and move its streams.
    pub draining: bool,
    /// It drains only because of a cordon, and may come back.
    pub cordoned: bool,
    pub running: u32,
    pub waiting: u32,
    /// Those of `waiting` that lack pages or a slot on this worker.
    pub queued: u32,
    /// The exports among `running` and `waiting`. Their importers count the same requests.
    pub running_exports: u32,
    pub waiting_exports: u32,
    /// Prompt tokens that wait for this worker. An export counts once its importer has made the offer.
    pub prefill_backlog: u64,
    pub pages: PageCounts,
    pub transfer: TransferTotals,
    /// `None` without a storage tier.
    pub storage: Option<StorageTotals>,
    pub cost: StepCost,
    /// The measured time to send one byte, in seconds. `None` before the first transfer.
    pub transfer_byte: Option<f64>,
    pub adapters: Vec<Adapter>,
    /// This rises with every adapter that is loaded or unloaded.
    pub adapter_epoch: u64,
    /// The tenants with the most jobs here, 64 at most.
    pub tenants: Vec<TenantLoad>,
    pub weights: ServedWeights,
    /// `None` while the worker runs.
    pub pause: Option<Pause>,
    pub training: TrainingLoad,
}

/// Totals since the worker started.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TransferTotals {
    pub transport: String,
    pub bytes_sent: u64,
    pub bytes_received: u64,
}

/// Totals since the worker started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StorageTotals {
    pub pages_loaded: u64,
    pub pages_written: u64,
    pub pages_dropped: u64,
    pub failures: u64,
}

/// Changes to the prefix cache, with pages known by their short names. Removals apply before additions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CacheChanges {
    /// Rises by one with each message on a connection.
    pub sequence: u64,
    /// This message starts a snapshot, so what was known before is forgotten.
    pub reset: bool,
    pub added: Vec<u64>,
    pub removed: Vec<u64>,
}
