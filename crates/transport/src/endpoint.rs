//! The sender's end of a path. Paths differ in how a piece leaves, and only this file knows how.
#![allow(unsafe_code)]

use baton_kv::PageReadGuard;

use crate::TransferError;
use crate::channel::FrameChannel;

use crate::pieces::PieceLayout;
use crate::pinned::PinnedSlots;
use crate::protocol::{PieceId, PutTargets, SenderMessage};
use crate::ucx::{Medium, MemoryRegion, UcxEndpoint, UcxWorker};

/// The most UCX operations in flight on one link.
const WINDOW: u64 = 16;

pub struct SendEndpoint {
    carrier: Carrier,
    pub layout: PieceLayout,
}

enum Carrier {
    /// Pieces follow their frames on the control connection.
    Stream,
    Messages(UcxEndpoint),
    Puts(UcxEndpoint),
}

/// A mark stands for everything that was sent before it was taken.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendMark(u64);

impl SendEndpoint {
    pub fn new(page_bytes: usize, ucx: Option<(Medium, UcxEndpoint)>) -> Self {
        let layout = PieceLayout::new(page_bytes, ucx.as_ref().map(|(medium, _)| *medium));
        let carrier = match ucx {
            None => Carrier::Stream,
            Some((Medium::Verbs, endpoint)) => Carrier::Puts(endpoint),
            Some((_, endpoint)) => Carrier::Messages(endpoint),
        };
        Self { carrier, layout }
    }

    /// Whether the receiver learns of a piece only by being told.
    pub fn is_one_sided(&self) -> bool {
        matches!(self.carrier, Carrier::Puts(_))
    }

    /// An empty set of pinned slots, if pages can leave straight from the GPU.
    pub fn pinned(&self) -> Option<PinnedSlots> {
        let Carrier::Puts(endpoint) = &self.carrier else { return None };
        endpoint.context().device().map(PinnedSlots::new)
    }

    pub fn has_space(&self, channel: &FrameChannel) -> bool {
        match &self.carrier {
            Carrier::Stream => !channel.has_backlog(),
            Carrier::Messages(endpoint) | Carrier::Puts(endpoint) => endpoint.issued() - endpoint.retired() < WINDOW,
        }
    }

    /// Sends a piece of `page`.
    ///
    /// # Safety
    /// `page` must be of the arena that this link's transport was started with. UCX reads it after this call, so it and
    /// `pinned` must be kept until a later mark has passed or this endpoint is dropped.
    pub unsafe fn send(
        &mut self,
        channel: &mut FrameChannel,
        piece: PieceId,
        page: &PageReadGuard,
        pinned: Option<&mut PinnedSlots>,
        targets: &PutTargets,
    ) -> Result<(), TransferError> {
        let (slot, range) = self.layout.locate(piece.index as usize);
        let payload = &page[range];
        match &mut self.carrier {
            Carrier::Stream => channel.send_with_payload(&SenderMessage::Piece(piece), payload)?,
            // SAFETY: the caller keeps the guard for as long as UCX may read the page.
            Carrier::Messages(endpoint) => unsafe { endpoint.message(piece.to_header(), payload)? },
            Carrier::Puts(endpoint) => {
                let target = *targets.places.get(slot).ok_or_else(TransferError::out_of_turn)?;
                let (region, source) = match pinned.and_then(|pinned| pinned.pin_for_reading(page.page())) {
                    Some(slot) => (MemoryRegion::Device, slot.0),
                    None => (MemoryRegion::Arena, page.page().0),
                };
                let offset = |place: u32| u64::from(place) * payload.len() as u64;
                // SAFETY: a put is a whole page of memory that the context registered, and the caller keeps its guard
                // and pin.
                unsafe { endpoint.put((region, offset(source)), (targets.region, offset(target)), payload.len())? }
            }
        }
        Ok(())
    }

    /// Once the mark has passed, the pages sent so far are no longer read, and puts are in the receiver's memory.
    pub fn mark(&mut self) -> Result<SendMark, TransferError> {
        Ok(SendMark(match &mut self.carrier {
            Carrier::Stream => 0,
            Carrier::Messages(endpoint) => endpoint.issued(),
            Carrier::Puts(endpoint) => endpoint.flush().map(|()| endpoint.issued())?,
        }))
    }

    pub fn has_passed(&self, mark: SendMark) -> bool {
        match &self.carrier {
            Carrier::Stream => true,
            Carrier::Messages(endpoint) | Carrier::Puts(endpoint) => endpoint.retired() >= mark.0,
        }
    }

    /// Does the work that is due, and says whether there was any.
    pub fn progress(&mut self) -> Result<bool, TransferError> {
        match &mut self.carrier {
            Carrier::Stream => Ok(false),
            Carrier::Messages(endpoint) | Carrier::Puts(endpoint) => Ok(endpoint.progress()?),
        }
    }

    pub fn worker(&mut self) -> Option<&mut UcxWorker> {
        match &mut self.carrier {
            Carrier::Stream => None,
            Carrier::Messages(endpoint) | Carrier::Puts(endpoint) => Some(endpoint.worker()),
        }
    }
}
