//! The meetings by which ranks step together, sleep together, and change their weights or memory together.
//!
//! At a meeting every rank gives the others one [`MeetingNote`]. If any rank has a step, all run one, and all come to the
//! next meeting. Otherwise the group sleeps until a rank calls one through the leader.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use baton_model::{Collective, Error, Result};
use baton_protocol::{GroupRank, MemoryParts, Step};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::line::LeaderLine;
use crate::Engine;
use crate::group::collective::RankLinks;
use crate::group::lockstep_messages::LockstepReply;
use crate::group::lost;

/// Every note is padded to this size.
const NOTE_BYTES: usize = 48;

type WeightsHash = [u8; 16];

/// The changes that a rank is ready for. Each happens at the first meeting at which all ranks propose it.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct ProposedChanges {
    weights: Option<WeightsHash>,
    memory: Option<MemoryParts>,
    stop: bool,
}

#[derive(Serialize, Deserialize)]
struct MeetingNote {
    has_step: bool,
    has_streams: bool,
    token_seconds: f32,
    weights: WeightsHash,
    proposed: ProposedChanges,
}

/// Every rank must make these changes at once, before it does anything else.
#[derive(Clone, Copy, Default)]
pub struct AgreedChanges {
    pub weights: bool,
    pub memory: bool,
}

/// One rank's side of the meetings. Calls block until all ranks have come.
pub struct Lockstep {
    place: GroupRank,
    links: RankLinks,
    leader: Arc<LeaderLine>,
    meetings: u64,
    /// Some rank had a step at the last meeting.
    is_awake: bool,
    /// The others have heard these proposals, and not agreed to them yet.
    standing: ProposedChanges,
    has_streams: bool,
    others_have_streams: bool,
    token_seconds: f32,
    others_token_seconds: Option<f32>,
    has_stopped: bool,
    have_all_stopped: bool,
}

fn hash(fingerprint: &str) -> WeightsHash {
    xxhash_rust::xxh3::xxh3_128(fingerprint.as_bytes()).to_le_bytes()
}

impl Lockstep {
    pub(super) fn new(place: GroupRank, links: RankLinks, leader: Arc<LeaderLine>) -> Self {
        Self {
            place,
            links,
            leader,
            meetings: 0,
            is_awake: false,
            standing: ProposedChanges::default(),
            has_streams: false,
            others_have_streams: false,
            token_seconds: 0.0,
            others_token_seconds: None,
            has_stopped: false,
            have_all_stopped: false,
        }
    }

    pub fn place(&self) -> &GroupRank {
        &self.place
    }

    /// Returns a counter that rises while any rank's step advances.
    pub fn progress(&self) -> Arc<AtomicU64> {
        self.leader.group_progress.clone()
    }

    /// `wake` is called on another thread after a meeting has been called. Set it once.
    pub fn on_call(&self, wake: impl Fn() + Send + Sync + 'static) {
        self.leader.on_call.get_or_init(|| Box::new(wake));
    }

    /// Whether the others expect this rank at a meeting, so that it must not sleep.
    pub fn is_expected(&self) -> bool {
        self.is_awake || self.leader.called.load(Ordering::SeqCst) > self.meetings
    }

    pub fn others_have_streams(&self) -> bool {
        self.others_have_streams
    }

    /// The least cost of a token among the other ranks that had a step at the last meeting.
    pub fn others_token_seconds(&self) -> Option<f64> {
        self.others_token_seconds.map(f64::from)
    }

    /// Until then, a rank that has stopped must go on running its experts for the others.
    pub fn have_all_stopped(&self) -> bool {
        self.have_all_stopped
    }

    /// Sets what the next meetings hear of this rank's worker.
    pub fn set_state(&mut self, has_streams: bool, token_seconds: f64, has_stopped: bool) {
        (self.has_streams, self.token_seconds, self.has_stopped) = (has_streams, token_seconds as f32, has_stopped);
    }

    /// Call this right before each of the rank's own steps.
    pub fn announce_step(&mut self, engine: &dyn Engine) -> Result<()> {
        self.standing = ProposedChanges::default();
        self.meet(true, engine).map(drop)
    }

    /// Goes to a meeting if one is due, and returns whether it then ran a step for the others. Call it when the rank has
    /// no step of its own, not even one in flight.
    pub fn serve_others(&mut self, engine: &mut dyn Engine) -> Result<bool> {
        // Proposals go only to the meetings of `propose`, whose caller can act on them.
        if !self.is_expected() || self.standing != ProposedChanges::default() {
            return Ok(false);
        }
        self.meet(false, engine)?;
        self.run_empty_step(engine)
    }

    /// Says which changes this rank is ready for, and returns those to make now. Call it at each turn of the worker's loop,
    /// and propose only while no step is in flight.
    pub fn propose(
        &mut self,
        weights: Option<&str>,
        memory: Option<MemoryParts>,
        engine: &mut dyn Engine,
    ) -> Result<AgreedChanges> {
        let ours = ProposedChanges { weights: weights.map(hash), memory, stop: self.has_stopped };
        let is_new = std::mem::replace(&mut self.standing, ours) != ours;
        if ours == ProposedChanges::default() || !(is_new || self.is_expected()) {
            return Ok(AgreedChanges::default());
        }
        let notes = self.meet(false, engine)?;
        self.run_empty_step(engine)?;
        let agreed = AgreedChanges {
            weights: ours.weights.is_some() && notes.iter().all(|note| note.proposed.weights == ours.weights),
            memory: memory.is_some() && notes.iter().all(|note| note.proposed.memory == memory),
        };
        self.have_all_stopped = notes.iter().all(|note| note.proposed.stop);
        if agreed.weights || agreed.memory {
            self.standing = ProposedChanges::default();
        }
        Ok(agreed)
    }

    /// Call this after each agreed change of memory. Returns what any rank has released, and whether all have succeeded.
    pub fn compare_memory(&mut self, released: MemoryParts, has_succeeded: bool) -> Result<(MemoryParts, bool)> {
        let all = self.gather(&(released, has_succeeded))?;
        Ok((
            all.iter().fold(MemoryParts::NONE, |parts, (own, _)| parts.with(*own)),
            all.iter().all(|(_, is_ok)| *is_ok),
        ))
    }

    fn meet(&mut self, has_step: bool, engine: &dyn Engine) -> Result<Vec<MeetingNote>> {
        if !self.is_expected() {
            self.leader.tell(LockstepReply::Call(self.meetings + 1));
        }
        let weights = hash(&engine.info().weights);
        let Self { has_streams, token_seconds, standing: proposed, .. } = *self;
        let notes = self.gather(&MeetingNote { has_step, has_streams, token_seconds, weights, proposed })?;
        if let Some(rank) = notes.iter().position(|note| note.weights != weights) {
            return Err(Error::Peer(format!("rank {rank} runs other weights")));
        }
        self.meetings += 1;
        self.is_awake = notes.iter().any(|note| note.has_step);
        let others = (0_u32..).zip(&notes).filter(|(rank, _)| *rank != self.place.rank).map(|(_, note)| note);
        self.others_have_streams = others.clone().any(|note| note.has_streams);
        self.others_token_seconds = others.filter(|note| note.has_step).map(|note| note.token_seconds).reduce(f32::min);
        Ok(notes)
    }

    /// Returns whether the last meeting asked for one.
    fn run_empty_step(&self, engine: &mut dyn Engine) -> Result<bool> {
        if self.is_awake {
            engine.submit(Step::default())?;
            engine.complete()?;
        }
        Ok(self.is_awake)
    }

    fn gather<T: Serialize + DeserializeOwned>(&mut self, ours: &T) -> Result<Vec<T>> {
        let parts =
            Vec::from_iter((0..self.place.ranks as usize).map(|rank| rank * NOTE_BYTES..(rank + 1) * NOTE_BYTES));
        let mut bytes = vec![0; parts.len() * NOTE_BYTES];
        let garbled = |error| lost("a note between the ranks", error);
        postcard::to_slice(ours, &mut bytes[parts[self.place.rank as usize].clone()]).map_err(garbled)?;
        self.links.all_gather(&mut bytes, &parts)?;
        bytes.chunks(NOTE_BYTES).map(|note| postcard::from_bytes(note).map_err(garbled)).collect()
    }
}
