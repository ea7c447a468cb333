//! One transfer, as its receiver sees it: which pieces have arrived, and whether they are what was committed.

use std::ops::Range;

use baton_kv::PageId;

use crate::TransferError;
use crate::checksum::checksum;
use crate::pieces::Pages;
use crate::pinned::PinnedSlots;
use crate::protocol::PutTargets;
use crate::ucx::MemoryRegion;

pub struct IncomingTransfer {
    slots: Vec<PageId>,
    /// Set if the sender puts the pages into the GPU's pool, from where they are copied to the slots.
    pinned: Option<PinnedSlots>,
    arrived: Vec<bool>,
    /// Of the leading slots that are whole.
    checksums: Vec<u64>,
    committed: Option<Vec<u64>>,
}

impl IncomingTransfer {
    pub fn new(slots: Vec<PageId>, pinned: Option<PinnedSlots>, pages: &Pages) -> Self {
        let arrived = vec![false; slots.len() * pages.pieces_per_page()];
        Self { slots, pinned, arrived, checksums: Vec::new(), committed: None }
    }

    pub fn targets(&self) -> PutTargets {
        match &self.pinned {
            Some(pinned) => PutTargets { region: MemoryRegion::Device, places: pinned.slot_numbers() },
            None => PutTargets { region: MemoryRegion::Arena, places: self.slots.iter().map(|page| page.0).collect() },
        }
    }

    /// Ends a transfer that filled so many slots, and says whether they went straight to the GPU.
    pub fn succeed(self, filled: usize) -> bool {
        self.pinned.map(|mut pinned| pinned.keep(filled)).is_some()
    }

    /// Where piece `index` goes. A piece outside the slots, or one that has come before, goes nowhere.
    pub fn place_of(&self, index: usize, pages: &Pages) -> Result<(PageId, Range<usize>), TransferError> {
        let (slot, range) = pages.locate(index);
        match self.arrived.get(index) {
            Some(false) => Ok((self.slots[slot], range)),
            Some(true) => Err(TransferError::Damaged(format!("a piece of slot {slot} came twice"))),
            None => Err(TransferError::Damaged(format!("slot {slot} was not offered"))),
        }
    }

    /// Notes that these pieces are in place. Each page is summed as it becomes whole, while it is still in the cache.
    pub fn record(&mut self, pieces: Range<usize>, pages: &Pages) {
        self.arrived[pieces].fill(true);
        let slots = self.arrived.chunks(pages.pieces_per_page()).zip(&self.slots).skip(self.checksums.len());
        let whole = slots.take_while(|(pieces, _)| pieces.iter().all(|&arrived| arrived));
        self.checksums.extend(whole.map(|(_, &page)| checksum(pages.read(page))));
    }

    /// Notes that the sender itself has written this many leading slots.
    pub fn record_placed(&mut self, slots: usize, pages: &Pages) -> Result<(), TransferError> {
        if !(self.checksums.len() + 1..=self.slots.len()).contains(&slots) {
            return Err(TransferError::Damaged(format!("{slots} slots were placed twice, or were not offered")));
        }
        if let Some(pinned) = &self.pinned {
            pinned.copy_to_arena(self.checksums.len()..slots)?;
        }
        self.record(self.checksums.len() * pages.pieces_per_page()..slots * pages.pieces_per_page(), pages);
        Ok(())
    }

    pub fn commit(&mut self, checksums: Vec<u64>) -> Result<(), TransferError> {
        if self.committed.is_some() || checksums.len() > self.slots.len() {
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
        let Some(committed) = self.committed.as_ref().filter(|committed| committed.len() <= self.checksums.len())
        else {
            return Ok(None);
        };
        match committed.iter().zip(&self.checksums).position(|(theirs, ours)| theirs != ours) {
            Some(slot) => Err(TransferError::Damaged(format!("the checksum of slot {slot} differs"))),
            None => Ok(Some(committed.len())),
        }
    }
}
