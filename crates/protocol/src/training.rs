//! What a trainer has asked of a model's workers, and the calls that carry it out.
//!
//! Routers and workers exchange a [`TrainingRecord`] and keep the later of each part. A worker then brings itself to
//! what the record says, so a change completes even if the router that began it dies.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::weights::PauseMode;

/// A lock that is not renewed for this long lapses, and with it its prepared weights and its pause.
pub const UPDATE_LOCK_LIFE: Duration = Duration::from_secs(10);
const MAX_LABEL_BYTES: usize = 128;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TrainingRecord {
    pub update: WeightsUpdate,
    pub suspension: Suspension,
}

impl TrainingRecord {
    /// Takes each part of `other` that is later, and says whether there was one.
    pub fn merge(&mut self, other: &Self) -> bool {
        let is_news = other.update > self.update || other.suspension > self.suspension;
        if other.update > self.update {
            self.update = other.update.clone();
        }
        self.suspension = self.suspension.max(other.suspension);
        is_news
    }
}

/// A model's last update in place. The fields after the epoch only break ties in the order.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WeightsUpdate {
    /// This is 0 before the first update.
    pub epoch: u64,
    /// This is empty once an operator has had the update forgotten.
    pub digest: String,
    pub label: String,
    /// The checkpoint's folder, as its caller named it. It is empty if only the label has ever changed.
    pub path: String,
    /// Workers that started from one of these digests take the update. Others belong to another release.
    pub origins: Vec<String>,
    /// As in [`ServedWeights`](crate::ServedWeights).
    pub continues: Vec<String>,
}

impl WeightsUpdate {
    /// Whether it is meant for a worker that started from the weights `origin`, and now runs `digest`.
    pub fn applies_to(&self, origin: &str, digest: &str) -> bool {
        !self.digest.is_empty() && (self.digest == digest || self.origins.iter().any(|known| known == origin))
    }
}

/// Checks a label for weights. It appears in replies, logs and metrics.
pub fn check_weights_label(label: &str) -> Result<(), String> {
    let is_plain = !label.chars().any(|letter| letter.is_control() || matches!(letter, '"' | '\\'));
    if (1..=MAX_LABEL_BYTES).contains(&label.len()) && is_plain {
        return Ok(());
    }
    Err(format!("a version has 1 to {MAX_LABEL_BYTES} bytes, and no quote, backslash or control character"))
}

/// The pause and the release of memory that callers last asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Suspension {
    /// The higher wins.
    pub version: u64,
    pub pause: Option<PauseMode>,
    pub sleep: Option<Sleep>,
}

impl Suspension {
    /// Gives the pause that it amounts to.
    pub fn mode(&self) -> Option<PauseMode> {
        match self.sleep {
            // Pages cannot be kept in memory that is given back.
            Some(Sleep { mode: PauseMode::Keep, released }) if released.kv => Some(PauseMode::Retract),
            Some(sleep) => Some(sleep.mode),
            None => self.pause,
        }
    }

    pub fn released(&self) -> MemoryParts {
        self.sleep.map(|sleep| sleep.released).unwrap_or_default()
    }
}

/// A pause of its own, in which workers give memory back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sleep {
    pub mode: PauseMode,
    pub released: MemoryParts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct MemoryParts {
    pub weights: bool,
    pub kv: bool,
}

impl MemoryParts {
    pub const NONE: Self = Self { weights: false, kv: false };
    pub const ALL: Self = Self { weights: true, kv: true };

    pub fn with(self, other: Self) -> Self {
        Self { weights: self.weights || other.weights, kv: self.kv || other.kv }
    }

    pub fn without(self, other: Self) -> Self {
        Self { weights: self.weights && !other.weights, kv: self.kv && !other.kv }
    }
}

/// A `holder` is a random number that stands for one update.
#[derive(Clone, Debug, PartialEq)]
pub enum TrainingCall {
    /// The worker merges the record into its own, and replies once the `awaited` part has taken effect.
    Sync {
        record: Box<TrainingRecord>,
        awaited: AwaitedPart,
    },
    /// Keeps other updates out, unless one has the lock already.
    Lock {
        holder: u64,
    },
    Renew {
        holder: u64,
    },
    /// The worker replies once it has read and checked the checkpoint, which it does beside its steps.
    Prepare {
        holder: u64,
        path: String,
    },
    /// The worker pauses for as long as the lock lasts, and replies once it is quiet. [`PauseMode::Wait`] yields to
    /// the mode of a caller's pause.
    Quiet {
        holder: u64,
        mode: PauseMode,
    },
    Unlock {
        holder: u64,
    },
}

impl TrainingCall {
    /// Whether the reply waits for more than the end of a step.
    pub fn is_slow(&self) -> bool {
        match self {
            Self::Sync { awaited, .. } => *awaited != AwaitedPart::Nothing,
            Self::Prepare { .. } | Self::Quiet { .. } => true,
            Self::Lock { .. } | Self::Renew { .. } | Self::Unlock { .. } => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AwaitedPart {
    Nothing,
    Suspension,
    Update,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrainingReply {
    pub record: TrainingRecord,
    /// The digest of the weights that the worker started from.
    pub origin: String,
    /// The holder of its lock, or 0.
    pub holder: u64,
    /// The digest of the weights that it has prepared, if any.
    pub prepared: String,
    /// What the caller should know of the prepared checkpoint.
    pub warnings: Vec<String>,
}

/// A worker's part in training, as its load shows it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TrainingLoad {
    /// This rises whenever the worker's record, weights or pause change.
    pub revision: u64,
    /// It has given memory back.
    pub is_asleep: bool,
    /// Why it is not yet as its record says. It starts no job meanwhile.
    pub behind: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(epoch: u64, digest: &str, version: u64, pause: Option<PauseMode>) -> TrainingRecord {
        let update = WeightsUpdate { epoch, digest: digest.into(), ..WeightsUpdate::default() };
        TrainingRecord { update, suspension: Suspension { version, pause, sleep: None } }
    }

    #[test]
    fn records_merge_to_the_same_result_in_any_order() {
        let records = [record(2, "a", 1, None), record(2, "b", 0, None), record(1, "z", 5, Some(PauseMode::Keep))];
        for order in [[0, 1, 2], [2, 1, 0], [1, 2, 0]] {
            let mut merged = TrainingRecord::default();
            order.iter().for_each(|&index| _ = merged.merge(&records[index]));
            assert_eq!(merged, record(2, "b", 5, Some(PauseMode::Keep)));
            assert!(records.iter().all(|record| !merged.merge(record)));
        }
    }
}
