//! The host buffers through which a link sends pieces that cannot leave straight from their pages: those on a GPU that
//! the NIC does not reach, and those that lie in several runs.

use std::io;
use std::ops::Range;

use baton_kv::PartReader;

use crate::pieces::BATCH_BYTES;

/// One buffer is filled while the other is sent.
const BUFFERS: usize = 2;

#[derive(Clone, Default)]
struct StagedBatch {
    transfer: u64,
    /// The transfer's bytes that the buffer holds.
    bytes: Range<usize>,
    /// The number of the last UCX operation that reads the buffer.
    last_reader: u64,
}

pub struct SendStaging {
    /// The buffers, end to end. UCX reads them through a pointer, so this never moves.
    memory: Vec<u8>,
    batches: [StagedBatch; BUFFERS],
}

impl SendStaging {
    /// The buffers cost no memory until they are written or registered.
    pub fn new(page_bytes: usize) -> Self {
        Self { memory: vec![0; BUFFERS * BATCH_BYTES.max(page_bytes)], batches: Default::default() }
    }

    pub fn memory(&self) -> &[u8] {
        &self.memory
    }

    /// Returns where a piece lies in [`memory`](Self::memory). A piece that is not there is copied, along with those
    /// that follow it. That needs a buffer whose operations are all among the first `retired`; `None` means to wait.
    pub fn stage(
        &mut self,
        transfer: u64,
        pages: &PartReader,
        piece: Range<usize>,
        retired: u64,
    ) -> io::Result<Option<Range<usize>>> {
        let capacity = self.memory.len() / BUFFERS;
        let holds =
            |it: &StagedBatch| it.transfer == transfer && it.bytes.start <= piece.start && piece.end <= it.bytes.end;
        let buffer = match self.batches.iter().position(holds) {
            Some(buffer) => buffer,
            None => {
                let Some(buffer) = self.batches.iter().position(|it| it.last_reader <= retired) else {
                    return Ok(None);
                };
                // A batch ends with a slot, and so with a piece.
                let slot_bytes = pages.part().bytes();
                let bytes = piece.start..pages.slots().min((piece.start + capacity) / slot_bytes) * slot_bytes;
                self.batches[buffer] = StagedBatch::default();
                pages.copy_to(bytes.start, &mut self.memory[buffer * capacity..][..bytes.len()])?;
                self.batches[buffer] = StagedBatch { transfer, bytes, last_reader: 0 };
                buffer
            }
        };
        let start = buffer * capacity + piece.start - self.batches[buffer].bytes.start;
        Ok(Some(start..start + piece.len()))
    }

    /// Keeps the buffer that holds `place` as it is until `operation` has retired.
    pub fn keep(&mut self, place: &Range<usize>, operation: u64) {
        self.batches[place.start / (self.memory.len() / BUFFERS)].last_reader = operation;
    }
}
