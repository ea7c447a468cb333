//! The leader of a group in lockstep.

use std::net::TcpListener;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use baton_kv::KvType;
use baton_model::{Error, Result};

use crate::EngineInfo;
use crate::group::leader::{admit, combine};
use crate::group::links::LeaderLinks;
use crate::group::lockstep_messages::{LockstepCommand, LockstepReply, RankStatus};
use crate::group::protocol::{HEARTBEAT_INTERVAL, LeaderCommand, RankReply};
use crate::group::{GroupShape, JoinToken, LocalRanks, lost};

pub struct LockstepLeader {
    shape: GroupShape,
    links: Arc<LeaderLinks>,
    /// A rank sends one status for each heartbeat, and one call for each meeting at most.
    replies: mpsc::Receiver<RankReply>,
    _local: LocalRanks,
}

impl LockstepLeader {
    /// Waits for every rank to join.
    pub fn assemble(
        shape: GroupShape,
        listener: &TcpListener,
        token: JoinToken,
        mut local: LocalRanks,
    ) -> Result<Self> {
        let (streams, _) =
            admit(shape, listener, token, &mut local).map_err(|error| lost("the group did not form", error))?;
        let (sender, replies) = mpsc::channel();
        let failures = sender.clone();
        let on_failure = move |reason: &str| _ = failures.send(RankReply::Failed(reason.into()));
        let links = Arc::new(LeaderLinks::new(streams, Box::new(on_failure)));
        for rank in 0..shape.members() {
            let (links, sender) = (links.clone(), sender.clone());
            std::thread::spawn(move || links.fail(links.listen(rank, &sender, &mpsc::channel().0)));
        }
        Ok(Self { shape, links, replies, _local: local })
    }

    /// Returns once all ranks have stopped, or one has failed. They drain from when `should_drain` first says so.
    pub fn run(
        self,
        kv_type: KvType,
        should_drain: impl Fn() -> bool,
        mut on_status: impl FnMut(usize, RankStatus),
    ) -> Result<()> {
        let ranks = self.shape.members();
        let (mut infos, mut progress) = (vec![None::<EngineInfo>; ranks], vec![0; ranks]);
        let (mut stopped, mut called, mut next_heartbeat) = (0, 0, Instant::now());
        while stopped < ranks {
            if Instant::now() >= next_heartbeat {
                next_heartbeat = Instant::now() + HEARTBEAT_INTERVAL;
                self.tell(LockstepCommand::Heartbeat(progress.iter().sum()))?;
                if should_drain() {
                    self.tell(LockstepCommand::Drain)?;
                }
            }
            let reply = match self.replies.recv_timeout(next_heartbeat.saturating_duration_since(Instant::now())) {
                Ok(RankReply::Lockstep(reply)) => reply,
                Ok(RankReply::Failed(reason)) => return Err(Error::Peer(reason)),
                Ok(_) => return Err(self.links.fail("a rank spoke out of turn".into())),
                Err(_) => continue,
            };
            match reply {
                LockstepReply::Loaded { rank, info } => {
                    infos[rank] = Some(*info);
                    if let Some(infos) = infos.iter().cloned().collect::<Option<Vec<_>>>() {
                        combine(&infos, self.shape, kv_type).map_err(|reason| self.links.fail(reason))?;
                        self.tell(LockstepCommand::Begin(format!("{:08x}", rand::random::<u32>())))?;
                    }
                }
                LockstepReply::Status { rank, progress: count, status } => {
                    progress[rank] = count;
                    on_status(rank, status);
                }
                LockstepReply::Call(meeting) if meeting > called => {
                    called = meeting;
                    self.tell(LockstepCommand::Call(meeting))?;
                }
                LockstepReply::Call(_) => {}
                LockstepReply::Drain => self.tell(LockstepCommand::Drain)?,
                LockstepReply::Stopped => stopped += 1,
            }
        }
        self.links.stop();
        Ok(())
    }

    fn tell(&self, command: LockstepCommand) -> Result<()> {
        self.links.broadcast(&LeaderCommand::Lockstep(command))
    }
}
