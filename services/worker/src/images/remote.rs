//! Which encoders one job may ask for its media, and the calls that it has open.

use std::collections::BTreeMap;

use baton_protocol::Peer;
use tokio_util::task::AbortOnDropHandle;

use super::key::{BatchKey, ImageKey};

/// A job has at most this many calls open.
const CALLS_PER_JOB: usize = 8;

pub struct OpenCall {
    pub encoder: Peer,
    pub tiles: Vec<usize>,
    pub _task: AbortOnDropHandle<()>,
}

pub struct RemoteTiles {
    /// An item whose list has run out is encoded on this worker.
    encoders: BTreeMap<ImageKey, Vec<Peer>>,
    calls: BTreeMap<BatchKey, OpenCall>,
}

impl RemoteTiles {
    pub fn new(encoders: impl IntoIterator<Item = (ImageKey, Vec<Peer>)>) -> Self {
        Self { encoders: encoders.into_iter().collect(), calls: BTreeMap::new() }
    }

    /// Whether the router named any encoder, even if all have failed since.
    pub fn was_given_encoders(&self) -> bool {
        !self.encoders.is_empty()
    }

    pub fn encoder_for(&self, image: ImageKey) -> Option<&Peer> {
        self.encoders.get(&image)?.first()
    }

    /// Whether an encoder is working on these tiles, or has yet to be asked.
    pub fn expects(&self, batch: BatchKey) -> bool {
        self.calls.contains_key(&batch) || self.encoder_for(batch.0).is_some()
    }

    pub fn may_ask_for(&self, batch: BatchKey) -> bool {
        self.calls.len() < CALLS_PER_JOB && !self.calls.contains_key(&batch) && self.encoder_for(batch.0).is_some()
    }

    pub fn open(&mut self, batch: BatchKey, call: OpenCall) {
        self.calls.insert(batch, call);
    }

    /// Closes the call that an answer belongs to. Returns false if that has been given up.
    pub fn close(&mut self, batch: BatchKey, encoder: &Peer, tiles: &[usize]) -> bool {
        let is_same = self.calls.get(&batch).is_some_and(|call| call.encoder == *encoder && call.tiles == tiles);
        is_same && self.calls.remove(&batch).is_some()
    }

    pub fn keep_only(&mut self, is_wanted: impl Fn(BatchKey) -> bool) {
        self.calls.retain(|batch, _| is_wanted(*batch));
    }

    /// The job asks this encoder for nothing more, so that one that hangs delays it only once.
    pub fn give_up_on(&mut self, encoder: &Peer) {
        self.encoders.values_mut().for_each(|peers| peers.retain(|peer| peer != encoder));
    }
}
