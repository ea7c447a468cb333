//! One transfer, as its receiver sees it: which pieces have arrived, and whether they are what was committed.

use std::ops::Range;

use baton_kv::PartWriter;

use crate::TransferError;
use crate::pieces::{PieceDelivery, PieceLayout};
use crate::protocol::PutTargets;

pub struct IncomingTransfer {
    layout: PieceLayout,
    /// Its guards also cover the puts of a NIC, so it must be dropped after the transfer's fence.
    slots: PartWriter,
    arrived: Vec<bool>,
    /// The checksums of the leading slots that have arrived whole.
    checksums: Vec<u64>,
    /// The sender's checksums, once its commit has come.
    committed: Option<Vec<u64>>,
}

impl IncomingTransfer {
    pub fn new(slots: PartWriter, delivery: PieceDelivery) -> Self {
        let layout = PieceLayout::new(slots.part().bytes(), delivery);
        let arrived = vec![false; slots.pages().len() * layout.pieces_per_slot()];
        Self { layout, slots, arrived, checksums: Vec::new(), committed: None }
    }

    pub fn targets(&self) -> PutTargets {
        PutTargets { window: 0, places: self.slots.pages().iter().map(|page| page.0).collect() }
    }

    pub fn slot_bytes(&self) -> usize {
        self.slots.part().bytes()
    }

    /// Checks that a piece lies within the slots, has not come before, and has the right length.
    pub fn expect(&self, piece: usize, length: usize) -> Result<(), TransferError> {
        let (slot, due) = (self.layout.slot_of(piece), self.layout.bytes_of(piece).len());
        match self.arrived.get(piece) {
            Some(false) if length == due => Ok(()),
            Some(false) => Err(TransferError::Damaged(format!("a piece has {length} bytes, not {due}"))),
            Some(true) => Err(TransferError::Damaged(format!("a piece of slot {slot} came twice"))),
            None => Err(TransferError::Damaged(format!("slot {slot} was not offered"))),
        }
    }

    /// The bytes that an expected piece is to fill, if they are one stretch of host memory.
    pub fn place_of(&mut self, piece: usize) -> Option<&mut [u8]> {
        self.slots.host_mut(self.layout.bytes_of(piece))
    }

    /// Copies in consecutive pieces that were expected.
    pub fn write(&mut self, pieces: Range<usize>, bytes: &[u8]) -> Result<(), TransferError> {
        self.slots.copy_from(self.layout.bytes_of(pieces.start).start, bytes).map_err(TransferError::device)?;
        self.record(pieces)
    }

    /// Notes that these pieces are in place. A slot's checksum is taken as soon as it is whole, while it is still in
    /// the processor's cache.
    pub fn record(&mut self, pieces: Range<usize>) -> Result<(), TransferError> {
        self.arrived[pieces].fill(true);
        let done = self.checksums.len();
        let slots = self.arrived.chunks(self.layout.pieces_per_slot()).skip(done);
        let whole = slots.take_while(|pieces| !pieces.contains(&false)).count();
        self.checksums.extend(self.slots.checksums(done..done + whole).map_err(TransferError::device)?);
        Ok(())
    }

    /// Notes that the sender itself has written this many leading slots.
    pub fn record_placed(&mut self, slots: usize) -> Result<(), TransferError> {
        if !(self.checksums.len() + 1..=self.slots.pages().len()).contains(&slots) {
            return Err(TransferError::Damaged(format!("{slots} slots were placed twice, or were not offered")));
        }
        self.slots.flush_remote_writes().map_err(TransferError::device)?;
        let per_slot = self.layout.pieces_per_slot();
        self.record(self.checksums.len() * per_slot..slots * per_slot)
    }

    pub fn commit(&mut self, checksums: Vec<u64>) -> Result<(), TransferError> {
        if self.committed.is_some() || checksums.len() > self.slots.pages().len() {
            return Err(TransferError::Damaged("the commit came twice, or covers slots that were not offered".into()));
        }
        self.committed = Some(checksums);
        Ok(())
    }

    /// The error to give if a commit has come and no more pieces will.
    pub fn shortfall(&self) -> Option<TransferError> {
        let whole = self.checksums.len();
        let short = self.committed.as_ref()?.len() > whole;
        short.then(|| TransferError::Damaged(format!("slot {whole} was committed but did not arrive")))
    }

    /// The number of slots filled, once the commit and all that it covers have arrived.
    pub fn verdict(&self) -> Result<Option<usize>, TransferError> {
        let Some(committed) = &self.committed else { return Ok(None) };
        if committed.len() > self.checksums.len() {
            return Ok(None);
        }
        match committed.iter().zip(&self.checksums).position(|(theirs, ours)| theirs != ours) {
            Some(slot) => Err(TransferError::Damaged(format!("the checksum of slot {slot} differs"))),
            None => Ok(Some(committed.len())),
        }
    }
}
