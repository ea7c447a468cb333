//! A model spread over several processes, which together look like one [`Engine`](crate::Engine).
//!
//! The leader holds no weights and no pages. It gives every step to every rank, and tells the ranks' transports what to
//! send to the ranks of other workers. Only pages on their way to or from storage pass through it.

mod collective;
mod delta;
mod launch;
mod leader;
mod links;
mod lockstep;
mod lockstep_messages;
mod meter;
mod protocol;
mod rank;
mod runner;
mod storage;
mod weights;

use std::fmt::Display;

use baton_model::{Error, Shard, Spread};
use serde::{Deserialize, Serialize};

pub use launch::{LocalRanks, RankConfig};
pub use leader::Group;
pub use lockstep::{AgreedChanges, LeaderEvent, LeaderLine, Lockstep, LockstepLeader, LockstepMember};
pub use lockstep_messages::RankStatus;
pub use meter::StepMeter;
pub use rank::run_rank;

/// `stages` pipeline stages of `ranks` ranks each. Members are numbered stage by stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupShape {
    pub ranks: usize,
    pub stages: usize,
    pub spread: Spread,
}

impl GroupShape {
    pub fn members(self) -> usize {
        self.ranks * self.stages
    }

    /// Returns what a device's name gains in such a group, such as `/tp4/ep/pp2`.
    pub fn suffix(self) -> String {
        let (ranks, spares) = match self.spread {
            Spread::Slices if self.ranks == 1 => (String::new(), 0),
            Spread::Slices => (format!("/tp{}", self.ranks), 0),
            Spread::Experts { spares } => (format!("/tp{}/ep", self.ranks), spares),
            Spread::Sequences { spares } => (format!("/dp{}", self.ranks), spares),
        };
        let spares = if spares > 0 { format!("/spare{spares}") } else { String::new() };
        let stages = if self.stages > 1 { format!("/pp{}", self.stages) } else { String::new() };
        ranks + &spares + &stages
    }

    pub fn shard(self, member: usize) -> Shard {
        Shard::member(member, self.ranks, self.stages, self.spread)
    }
}

/// What a rank must show to join. It is derived from the cluster secret, so that the secret itself is never sent.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct JoinToken([u8; 32]);

impl JoinToken {
    pub fn new(secret: &str, revision: Option<&str>) -> Self {
        let material = revision.map_or(secret.into(), |revision| format!("{secret}\0{revision}"));
        Self(blake3::derive_key("baton group pass v1", material.as_bytes()))
    }

    pub fn random() -> Self {
        Self(rand::random())
    }

    fn matches(self, other: Self) -> bool {
        // Hashes compare in constant time.
        blake3::Hash::from_bytes(self.0) == other.0
    }
}

fn lost(what: impl Display, cause: impl Display) -> Error {
    Error::Peer(format!("{what}: {cause}"))
}
