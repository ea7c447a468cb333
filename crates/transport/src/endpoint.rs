//! The sender's end of a path: the only place where paths differ in how a piece leaves.
#![allow(unsafe_code)]

use std::sync::Arc;

use baton_kv::{Arena, PageId};

use crate::TransferError;
use crate::channel::FrameChannel;
use crate::paths::piece_limit;
use crate::pieces::Pages;
use crate::pinned::PinnedSlots;
use crate::protocol::{PieceId, PutTargets, SenderMessage};
use crate::ucx::{Medium, MemoryRegion, UcxEndpoint, UcxWorker};

/// UCX operations in flight on one link.
const WINDOW: u64 = 16;

pub struct SendEndpoint {
    carrier: Carrier,
    pub pages: Pages,
}

enum Carrier {
    /// Over the control connection.
    Stream,
    Messages(UcxEndpoint),
    Puts(UcxEndpoint),
}

/// Stands for everything sent before it was taken.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendMark(u64);

impl SendEndpoint {
    pub fn new(arena: Arc<Arena>, ucx: Option<(Medium, UcxEndpoint)>) -> Self {
        let pages = Pages::new(arena, piece_limit(ucx.as_ref().map(|(medium, _)| *medium)));
        let carrier = match ucx {
            None => Carrier::Stream,
            Some((Medium::Verbs, endpoint)) => Carrier::Puts(endpoint),
            Some((_, endpoint)) => Carrier::Messages(endpoint),
        };
        Self { carrier, pages }
    }

    /// Whether the receiver learns of a piece only by being told.
    pub fn is_one_sided(&self) -> bool {
        matches!(self.carrier, Carrier::Puts(_))
    }

    /// An empty loan, if pages can leave straight from the GPU.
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

    /// Sends a piece of `page`. The page and the loan must be kept until a later mark has passed or the lane is dropped.
    pub fn send(
        &mut self,
        channel: &mut FrameChannel,
        piece: PieceId,
        page: PageId,
        pinned: Option<&mut PinnedSlots>,
        targets: &PutTargets,
    ) -> Result<(), TransferError> {
        let (slot, range) = self.pages.locate(piece.index as usize);
        let payload = &self.pages.read(page)[range];
        match &mut self.carrier {
            Carrier::Stream => channel.send_with_payload(&SenderMessage::Piece(piece), payload)?,
            // SAFETY: `pages` keeps the arena mapped for longer than the endpoint lives, and the page stays lent.
            Carrier::Messages(endpoint) => unsafe { endpoint.message(piece.to_header(), payload)? },
            Carrier::Puts(endpoint) => {
                let target = *targets.places.get(slot).ok_or_else(TransferError::out_of_turn)?;
                let lent = pinned.and_then(|pinned| pinned.borrow(page));
                let (region, source) =
                    lent.map_or((MemoryRegion::Arena, page.0), |slot| (MemoryRegion::Device, slot.0));
                let offset = |place: u32| u64::from(place) * payload.len() as u64;
                // SAFETY: a put is a whole page, which is lent, in memory that the context registered and keeps.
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
