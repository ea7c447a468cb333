//! One transfer, as its receiver sees it: which pieces have arrived, and whether they are what was committed.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use baton_kv::{Arena, PageId, PageWriteGuard};

use crate::TransferError;
use crate::checksum::checksum;
use crate::pieces::PieceLayout;
use crate::pinned::PinnedSlots;
use crate::protocol::{MAX_SLOTS, PutTargets};
use crate::ucx::MemoryRegion;

/// The pages of one offer, under write guards. On verbs the guards also cover the NIC's writes, so they must be
/// dropped after the transfer's fence. Several slots may name one page.
#[derive(Default)]
pub struct OfferedSlots {
    pages: Vec<PageId>,
    guards: HashMap<PageId, PageWriteGuard>,
}

impl OfferedSlots {
    pub fn new(arena: &Arc<Arena>, pages: Vec<PageId>) -> Result<Self, TransferError> {
        if pages.len() > MAX_SLOTS {
            return Err(TransferError::Invalid(format!("{} pages exceed the limit of {MAX_SLOTS}", pages.len())));
        }
        let mut guards = HashMap::with_capacity(pages.len());
        for &page in &pages {
            if let Entry::Vacant(entry) = guards.entry(page) {
                entry.insert(arena.write(page)?);
            }
        }
        Ok(Self { pages, guards })
    }

    pub fn pages(&self) -> &[PageId] {
        &self.pages
    }

    fn bytes(&mut self, slot: usize) -> &mut [u8] {
        self.guards.get_mut(&self.pages[slot]).expect("every slot has a guard")
    }
}

pub struct IncomingTransfer {
    layout: PieceLayout,
    slots: OfferedSlots,
    /// This is set if the sender puts the pages into the GPU's pool, from where they are copied to the slots.
    pinned: Option<PinnedSlots>,
    arrived: Vec<bool>,
    /// The checksums of the leading slots that have arrived whole.
    checksums: Vec<u64>,
    /// The sender's checksums, once its commit has come.
    committed: Option<Vec<u64>>,
}

impl IncomingTransfer {
    pub fn new(layout: PieceLayout, slots: OfferedSlots, pinned: Option<PinnedSlots>) -> Self {
        let arrived = vec![false; slots.pages.len() * layout.pieces_per_page()];
        Self { layout, slots, pinned, arrived, checksums: Vec::new(), committed: None }
    }

    pub fn targets(&self) -> PutTargets {
        match &self.pinned {
            Some(pinned) => PutTargets { region: MemoryRegion::Device, places: pinned.slot_numbers() },
            None => {
                PutTargets { region: MemoryRegion::Arena, places: self.slots.pages.iter().map(|page| page.0).collect() }
            }
        }
    }

    /// Ends a transfer that filled `filled` slots, and says whether they went straight to the GPU.
    pub fn succeed(self, filled: usize) -> bool {
        let Some(mut pinned) = self.pinned else { return false };
        pinned.keep(filled);
        true
    }

    /// The bytes that piece `index` is to fill. A piece that is outside the slots, or that has come before, is an
    /// error.
    pub fn place_of(&mut self, index: usize) -> Result<&mut [u8], TransferError> {
        let (slot, range) = self.layout.locate(index);
        match self.arrived.get(index) {
            Some(false) => Ok(&mut self.slots.bytes(slot)[range]),
            Some(true) => Err(TransferError::Damaged(format!("a piece of slot {slot} came twice"))),
            None => Err(TransferError::Damaged(format!("slot {slot} was not offered"))),
        }
    }

    /// Notes that these pieces are in place. A page's checksum is taken as soon as it is whole, while it is still in
    /// the processor's cache.
    pub fn record(&mut self, pieces: Range<usize>) {
        self.arrived[pieces].fill(true);
        for pieces in self.arrived.chunks(self.layout.pieces_per_page()).skip(self.checksums.len()) {
            if pieces.contains(&false) {
                break;
            }
            self.checksums.push(checksum(self.slots.bytes(self.checksums.len())));
        }
    }

    /// Notes that the sender itself has written this many leading slots.
    pub fn record_placed(&mut self, slots: usize) -> Result<(), TransferError> {
        if !(self.checksums.len() + 1..=self.slots.pages.len()).contains(&slots) {
            return Err(TransferError::Damaged(format!("{slots} slots were placed twice, or were not offered")));
        }
        if let Some(pinned) = &self.pinned {
            #[allow(unsafe_code)]
            // SAFETY: the slots were pinned for the pages whose write guards `self.slots` holds.
            unsafe {
                pinned.copy_to_arena(self.checksums.len()..slots)?;
            }
        }
        let per_page = self.layout.pieces_per_page();
        self.record(self.checksums.len() * per_page..slots * per_page);
        Ok(())
    }

    pub fn commit(&mut self, checksums: Vec<u64>) -> Result<(), TransferError> {
        if self.committed.is_some() || checksums.len() > self.slots.pages.len() {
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
