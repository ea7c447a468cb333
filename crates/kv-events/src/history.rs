//! The latest batches. Replays and subscribers all read from here, so a slow reader needs no queue of its own.

use std::collections::VecDeque;

use bytes::Bytes;

const MOST_BYTES: usize = 64 << 20;

pub struct BatchHistory {
    most_batches: usize,
    batches: VecDeque<Bytes>,
    bytes: usize,
    /// The sequence number of the oldest batch.
    first: u64,
}

impl BatchHistory {
    pub fn new(most_batches: usize) -> Self {
        Self { most_batches, batches: VecDeque::new(), bytes: 0, first: 0 }
    }

    /// The number that the next batch will get.
    pub fn end(&self) -> u64 {
        self.first + self.batches.len() as u64
    }

    pub fn push(&mut self, payload: Bytes) {
        self.bytes += payload.len();
        self.batches.push_back(payload);
        while self.batches.len() > 1 && (self.batches.len() > self.most_batches || self.bytes > MOST_BYTES) {
            self.bytes -= self.batches.pop_front().map_or(0, |oldest| oldest.len());
            self.first += 1;
        }
    }

    /// The oldest batch whose number is at least `sequence`.
    pub fn at_or_after(&self, sequence: u64) -> Option<(u64, Bytes)> {
        let sequence = sequence.max(self.first);
        Some((sequence, self.batches.get(usize::try_from(sequence - self.first).ok()?)?.clone()))
    }
}
