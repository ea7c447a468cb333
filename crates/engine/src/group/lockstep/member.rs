//! How a rank joins a group in lockstep, and loads its part of the model.

use std::net::IpAddr;
use std::sync::{Arc, mpsc};

use baton_model::{Checkpoint, Error, Result};
use baton_protocol::GroupRank;
use baton_transport::TransportConfig;
use baton_transport::exchange::RankPaths;

use super::line::{LeaderEvent, LeaderLine};
use super::meetings::Lockstep;
use crate::group::collective::RankLinks;
use crate::group::lockstep_messages::{LockstepReply, RankStatus};
use crate::group::protocol::Greeting;
use crate::group::rank::{JoinedGroup, join};
use crate::group::{RankConfig, lost};
use crate::{Engine, EngineOptions};

/// A rank whose group has formed, and which has yet to load the model.
pub struct LockstepMember {
    config: RankConfig,
    group: JoinedGroup,
    line: Arc<LeaderLine>,
    begin: mpsc::Receiver<String>,
}

impl LockstepMember {
    /// Waits until the whole group has joined. From then on the leader gets `status` with each heartbeat.
    pub fn join(
        config: RankConfig,
        status: impl Fn() -> RankStatus + Send + Sync + 'static,
        on_event: impl Fn(LeaderEvent) + Send + 'static,
    ) -> Result<Self> {
        let (stream, group) = join(&config)?;
        let (line, begin) = LeaderLine::open(config.member, stream, status, on_event)?;
        Ok(Self { config, group, line, begin })
    }

    pub fn line(&self) -> Arc<LeaderLine> {
        self.line.clone()
    }

    pub fn options(&self) -> &EngineOptions {
        &self.config.options
    }

    /// The address from which this rank reaches the leader.
    pub fn ip(&self) -> IpAddr {
        self.group.greeting.address.ip()
    }

    /// Returns once every rank has loaded, and the leader has found that they agree.
    pub fn load(self, checkpoint: &Checkpoint, transport: &TransportConfig) -> Result<(Box<dyn Engine>, Lockstep)> {
        let Self { config, group: JoinedGroup { greeting, listener, roster, token }, line, begin } = self;
        let (greeting, rank) = (Greeting { token, ..greeting }, config.member);
        let paths = RankPaths::new(transport).map_err(|error| Error::Peer(error.to_string()))?;
        let connect = || {
            RankLinks::connect(&greeting, &listener, &roster, &paths)
                .map_err(|error| lost("cannot reach the other ranks", error))
        };
        // Meetings have links of their own, since the model keeps the first.
        let (for_experts, for_meetings) = (connect()?, connect()?);
        let engine = crate::load_shard(checkpoint, &config.options, config.shape.shard(rank), Box::new(for_experts))?;
        line.own_progress.get_or_init(|| engine.progress());
        line.tell(LockstepReply::Loaded { rank, info: Box::new(engine.info().clone()) });
        let id = begin.recv().map_err(|_| Error::Peer("the group has ended".into()))?;
        let place = GroupRank { id, rank: rank as u32, ranks: config.shape.members() as u32 };
        Ok((engine, Lockstep::new(place, for_meetings, line)))
    }
}
