//! A trainer's calls and records, in both directions.

use baton_protocol::{
    AwaitedPart, MemoryParts, Sleep, Suspension, TrainingCall, TrainingLoad, TrainingRecord, TrainingReply,
    WeightsUpdate,
};

use crate::internal as proto;
use crate::internal::training_call::{self, Awaited, Kind};

impl From<TrainingCall> for proto::TrainingCall {
    fn from(call: TrainingCall) -> Self {
        let (holder, kind) = match call {
            TrainingCall::Sync { record, awaited } => {
                let awaited = match awaited {
                    AwaitedPart::Nothing => Awaited::Nothing,
                    AwaitedPart::Suspension => Awaited::Suspension,
                    AwaitedPart::Update => Awaited::Update,
                };
                (0, Kind::Sync(training_call::SyncRecord { record: Some((*record).into()), awaited: awaited.into() }))
            }
            TrainingCall::Lock { holder } => (holder, Kind::Lock(training_call::Lock {})),
            TrainingCall::Renew { holder } => (holder, Kind::Renew(training_call::Renew {})),
            TrainingCall::Prepare { holder, path } => (holder, Kind::Prepare(training_call::Prepare { path })),
            TrainingCall::Quiet { holder, mode } => {
                (holder, Kind::Quiet(training_call::Quiet { mode: proto::PauseMode::from(mode).into() }))
            }
            TrainingCall::Unlock { holder } => (holder, Kind::Unlock(training_call::Unlock {})),
        };
        Self { holder, kind: Some(kind) }
    }
}

/// It is `None` for a call that only a later release knows.
impl From<proto::TrainingCall> for Option<TrainingCall> {
    fn from(proto::TrainingCall { holder, kind }: proto::TrainingCall) -> Self {
        Some(match kind? {
            Kind::Sync(sync) => {
                let awaited = match sync.awaited() {
                    Awaited::Nothing => AwaitedPart::Nothing,
                    Awaited::Suspension => AwaitedPart::Suspension,
                    Awaited::Update => AwaitedPart::Update,
                };
                TrainingCall::Sync { record: Box::new(sync.record.unwrap_or_default().into()), awaited }
            }
            Kind::Lock(_) => TrainingCall::Lock { holder },
            Kind::Renew(_) => TrainingCall::Renew { holder },
            Kind::Prepare(prepare) => TrainingCall::Prepare { holder, path: prepare.path },
            Kind::Quiet(quiet) => TrainingCall::Quiet { holder, mode: quiet.mode().into() },
            Kind::Unlock(_) => TrainingCall::Unlock { holder },
        })
    }
}

impl From<TrainingRecord> for proto::TrainingRecord {
    fn from(TrainingRecord { update, suspension }: TrainingRecord) -> Self {
        let WeightsUpdate { epoch, digest, label, path, origins, continues } = update;
        let sleep = |Sleep { mode, released }| proto::Sleep {
            mode: proto::PauseMode::from(mode).into(),
            weights: released.weights,
            kv: released.kv,
        };
        Self {
            update: Some(proto::WeightsUpdate { epoch, digest, label, path, origins, continues }),
            suspension_version: suspension.version,
            pause: suspension.pause.map(|mode| proto::PauseMode::from(mode).into()),
            sleep: suspension.sleep.map(sleep),
        }
    }
}

impl From<proto::TrainingRecord> for TrainingRecord {
    fn from(record: proto::TrainingRecord) -> Self {
        let sleep = |sleep: proto::Sleep| Sleep {
            mode: sleep.mode().into(),
            released: MemoryParts { weights: sleep.weights, kv: sleep.kv },
        };
        let pause = record.pause.map(|_| record.pause().into());
        let suspension = Suspension { version: record.suspension_version, pause, sleep: record.sleep.map(sleep) };
        let proto::WeightsUpdate { epoch, digest, label, path, origins, continues } = record.update.unwrap_or_default();
        Self { update: WeightsUpdate { epoch, digest, label, path, origins, continues }, suspension }
    }
}

impl From<TrainingReply> for proto::TrainingReply {
    fn from(TrainingReply { record, origin, holder, prepared, warnings }: TrainingReply) -> Self {
        Self { record: Some(record.into()), origin, holder, prepared, warnings }
    }
}

impl From<proto::TrainingReply> for TrainingReply {
    fn from(proto::TrainingReply { record, origin, holder, prepared, warnings }: proto::TrainingReply) -> Self {
        Self { record: record.unwrap_or_default().into(), origin, holder, prepared, warnings }
    }
}

impl From<TrainingLoad> for proto::TrainingLoad {
    fn from(TrainingLoad { revision, is_asleep, behind }: TrainingLoad) -> Self {
        Self { revision, is_asleep, behind }
    }
}

impl From<proto::TrainingLoad> for TrainingLoad {
    fn from(proto::TrainingLoad { revision, is_asleep, behind }: proto::TrainingLoad) -> Self {
        Self { revision, is_asleep, behind }
    }
}
