//! The messages that Baton's parts exchange, as plain values.
//!
//! A router sends a worker [`Order`]s, each about an [`Assignment`], and gets back [`Report`]s of [`Event`]s. Inside a
//! worker, the scheduler gives the engine [`Step`]s and gets back [`RowOutput`]s. `baton-wire` turns the first pair
//! into protobuf and back, and the simulator passes them on as they are.

mod adapters;
mod admin;
mod classifier;
mod cost;
mod event;
mod foreign;
mod job;
mod model;
mod order;
mod output;
mod pooling;
mod report;
mod sampling;
mod step;
mod tenant;
mod thinking;
mod training;
mod weights;
mod worker;

pub use adapters::{AdapterRecord, AdapterRegistry, MAX_ADAPTERS};
pub use admin::{AbortScope, AdminCall, AdminReply};
pub use baton_kv::{MediaKind, PageCounts};
pub use classifier::{Classifier, LabelActivation};
pub use cost::StepCost;
pub use event::{DraftStats, Event, Finish, Outcome, Prefilled, PromptOutputs, Token};
pub use foreign::{ForeignGrammar, ForeignTerms, WorkerKind};
pub use job::{Adapter, Job, JobChoice, Media};
pub use model::{ExpertShape, ModelInfo, ModelTask, SamplingDefaults};
pub use order::{Assignment, AssignmentId, Order, Peer, PrefixSource, Room, RoomId, Route};
pub use output::{Logprobs, LogprobsWanted, OutputSpec, Pick, RowOutput};
pub use pooling::{Pooler, Pooling};
pub use report::{CacheChanges, Load, Report, Role, StorageTotals, TransferTotals};
pub use sampling::{Adjustment, LogprobsMode, Sample, SamplingParams};
pub use step::{
    AdapterId, AdapterInfo, Chunk, DraftWanted, ImageGrid, ImageRows, StateSave, StateWork, Step, TileRows, TileSlice,
};
pub use tenant::{Tenant, TenantId, TenantLoad, TenantWeight};
pub use thinking::{ThinkingAutomaton, ThinkingBudget, ThinkingProgress, ThinkingState};
pub use training::{
    AwaitedPart, MemoryParts, Sleep, Suspension, TrainingCall, TrainingLoad, TrainingRecord, TrainingReply,
    UPDATE_LOCK_LIFE, WeightsUpdate, check_weights_label,
};
pub use weights::{Pause, PauseMode, ServedWeights};
pub use worker::{Capabilities, GroupRank, Mismatch, Pairing, ProtocolRange, WorkerInfo};
