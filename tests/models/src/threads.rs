//! Connects a group whose members are threads of one process.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use baton_engine::{Collective, Error, GroupShape, Result, Shard};

/// After this, a peer counts as hung.
const TIMEOUT: Duration = Duration::from_secs(120);

/// A stage and a rank.
type Member = (usize, usize);

pub struct Channels {
    pub shard: Shard,
    to: HashMap<Member, Sender<Vec<u8>>>,
    from: HashMap<Member, Receiver<Vec<u8>>>,
}

/// Returns the members' links, stage by stage and rank by rank.
pub fn connect(shape: GroupShape) -> Vec<Channels> {
    let (ranks, shards) = (shape.ranks, (0..shape.members()).map(|member| shape.shard(member)));
    let mut group: Vec<_> = shards.map(|shard| Channels { shard, to: HashMap::new(), from: HashMap::new() }).collect();
    for source in 0..group.len() {
        for target in 0..group.len() {
            let (sender, receiver) = channel();
            group[source].to.insert((target / ranks, target % ranks), sender);
            group[target].from.insert((source / ranks, source % ranks), receiver);
        }
    }
    group
}

impl Channels {
    fn put(&self, peer: Member, bytes: &[u8]) -> Result<()> {
        self.to[&peer].send(bytes.to_vec()).map_err(|error| Error::Peer(format!("{peer:?}: {error}")))
    }

    fn take(&self, peer: Member, bytes: &mut [u8]) -> Result<()> {
        let message = self.from[&peer].recv_timeout(TIMEOUT);
        bytes.copy_from_slice(&message.map_err(|error| Error::Peer(format!("{peer:?}: {error}")))?);
        Ok(())
    }
}

impl Collective for Channels {
    fn all_gather(&mut self, bytes: &mut [u8], parts: &[Range<usize>]) -> Result<()> {
        let ((rank, ranks), stage) = (self.shard.peer(), self.shard.stage);
        let others = || (0..ranks).filter(|other| *other != rank);
        others().try_for_each(|other| self.put((stage, other), &bytes[parts[rank].clone()]))?;
        others().try_for_each(|other| self.take((stage, other), &mut bytes[parts[other].clone()]))
    }

    fn all_to_all(&mut self, outgoing: &[&[u8]], incoming: &mut [&mut [u8]]) -> Result<()> {
        let (rank, stage) = (self.shard.peer().0, self.shard.stage);
        for (other, bytes) in outgoing.iter().enumerate().filter(|(other, it)| *other != rank && !it.is_empty()) {
            self.put((stage, other), bytes)?;
        }
        for (other, bytes) in incoming.iter_mut().enumerate().filter(|(other, it)| *other != rank && !it.is_empty()) {
            self.take((stage, other), bytes)?;
        }
        Ok(())
    }

    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.put((self.shard.stage + 1, self.shard.peer().0), bytes)
    }

    fn receive(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.take((self.shard.stage - 1, self.shard.peer().0), bytes)
    }
}
