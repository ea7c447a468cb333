//! The sender's end of a path. Paths differ in how a piece leaves, and only this file knows how.
#![allow(unsafe_code)]

use std::ops::Range;

use baton_kv::{PagePart, PartReader};

use crate::TransferError;
use crate::channel::FrameChannel;
use crate::pieces::{PieceDelivery, PieceLayout};
use crate::protocol::{PieceId, PutTargets, SenderMessage};
use crate::staging::SendStaging;
use crate::ucx::{PutSource, UcxEndpoint, UcxWorker};

/// No piece leaves while this many UCX operations are in flight on its link.
const WINDOW: u64 = 16;

pub struct SendEndpoint {
    pub delivery: PieceDelivery,
    /// This is `None` for a stream. It is dropped before the buffers that it may be reading.
    ucx: Option<UcxEndpoint>,
    staging: SendStaging,
}

/// Where the slots of a transfer lie at the receiver.
pub struct Destination {
    pub part: PagePart,
    pub targets: PutTargets,
}

/// A mark stands for everything that was sent before it was taken.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendMark(u64);

impl SendEndpoint {
    pub fn new(page_bytes: usize, ucx: Option<(PieceDelivery, UcxEndpoint)>) -> Self {
        let (delivery, ucx) = ucx.unzip();
        Self { delivery: delivery.unwrap_or(PieceDelivery::Stream), ucx, staging: SendStaging::new(page_bytes) }
    }

    /// Whether the receiver learns of a piece only by being told.
    pub fn is_one_sided(&self) -> bool {
        self.delivery == PieceDelivery::Puts
    }

    /// Whether the NIC reads the pages where they are.
    pub fn puts_from_pages(&self) -> bool {
        self.is_one_sided() && self.ucx.as_ref().is_some_and(|endpoint| endpoint.context().window().is_some())
    }

    pub fn has_space(&self, channel: &FrameChannel) -> bool {
        self.ucx.as_ref().map_or(!channel.has_backlog(), |endpoint| endpoint.issued() - endpoint.retired() < WINDOW)
    }

    /// Sends a piece of `pages`. Returns false if it must wait for a buffer.
    ///
    /// # Safety
    /// `pages` must be of the memory that this link's transport was started with. UCX reads them after this call, so
    /// they must be kept until a later mark has passed or this endpoint is dropped.
    pub unsafe fn send(
        &mut self,
        channel: &mut FrameChannel,
        piece: PieceId,
        pages: &PartReader,
        to: &Destination,
    ) -> Result<bool, TransferError> {
        let layout = PieceLayout::new(pages.part().bytes(), self.delivery);
        let (slot, bytes) = (layout.slot_of(piece.index as usize), layout.bytes_of(piece.index as usize));
        let is_direct = if self.is_one_sided() { self.puts_from_pages() } else { pages.host(bytes.clone()).is_some() };
        let mut staged = None;
        if !is_direct {
            let retired = self.ucx.as_ref().map_or(0, UcxEndpoint::retired);
            staged =
                self.staging.stage(piece.transfer, pages, bytes.clone(), retired).map_err(TransferError::device)?;
            if staged.is_none() {
                return Ok(false);
            }
        }
        let buffers = self.staging.memory();
        let payload = || match &staged {
            Some(place) => &buffers[place.clone()],
            None => pages.host(bytes.clone()).expect("it is direct"),
        };
        match (&mut self.ucx, self.delivery, &staged) {
            (None, ..) => channel.send_with_payload(&SenderMessage::piece(piece, to.part, bytes.len()), payload())?,
            (Some(endpoint), PieceDelivery::Puts, None) => {
                let run = |rest: Range<usize>| pages.first_run(bytes.start + rest.start..bytes.start + rest.end);
                // SAFETY: the runs lie in the registered pages, whose guards the caller keeps.
                unsafe { put_slot(endpoint, PutSource::Pages, run, slot, to)? }
            }
            (Some(endpoint), PieceDelivery::Puts, Some(place)) => {
                let run = |rest: Range<usize>| place.start + rest.start..place.start + rest.end;
                // SAFETY: the buffers outlive the endpoint, and this one is kept below until the puts have retired.
                unsafe {
                    endpoint.register_staging(buffers)?;
                    put_slot(endpoint, PutSource::Staging, run, slot, to)?;
                }
            }
            // SAFETY: the caller keeps the guards, and a buffer is kept below until the message has retired.
            (Some(endpoint), ..) => unsafe { endpoint.message(piece.to_header(), payload())? },
        }
        if let (Some(endpoint), Some(place)) = (&self.ucx, &staged) {
            self.staging.keep(place, endpoint.issued());
        }
        Ok(true)
    }

    /// Once the mark has passed, the pages sent so far are no longer read, and puts are in the receiver's memory.
    pub fn mark(&mut self) -> Result<SendMark, TransferError> {
        let Some(endpoint) = &mut self.ucx else { return Ok(SendMark(0)) };
        if self.delivery == PieceDelivery::Puts {
            endpoint.flush()?;
        }
        Ok(SendMark(endpoint.issued()))
    }

    pub fn has_passed(&self, mark: SendMark) -> bool {
        self.ucx.as_ref().is_none_or(|endpoint| endpoint.retired() >= mark.0)
    }

    /// Does the work that is due, and says whether there was any.
    pub fn progress(&mut self) -> Result<bool, TransferError> {
        Ok(self.ucx.as_mut().map_or(Ok(false), UcxEndpoint::progress)?)
    }

    pub fn worker(&mut self) -> Option<&mut UcxWorker> {
        self.ucx.as_mut().map(UcxEndpoint::worker)
    }
}

/// Puts one slot, in as few stretches as are unbroken at both ends. `first_run` says where the longest stretch at the
/// start of some of the slot's bytes lies in `source`.
///
/// # Safety
/// Those stretches must meet the terms of [`UcxEndpoint::put`].
unsafe fn put_slot(
    endpoint: &mut UcxEndpoint,
    source: PutSource,
    first_run: impl Fn(Range<usize>) -> Range<usize>,
    slot: usize,
    to: &Destination,
) -> Result<(), TransferError> {
    let page = *to.targets.places.get(slot).ok_or_else(TransferError::out_of_turn)?;
    let page_start = u64::from(page).wrapping_mul(to.part.page_bytes() as u64);
    let mut rest = 0..to.part.bytes();
    while !rest.is_empty() {
        let target = to.part.first_run(rest.clone());
        let run = first_run(rest.start..rest.start + target.len());
        rest.start += run.len();
        // SAFETY: the caller vouches for the run.
        unsafe { endpoint.put((source, run), (to.targets.window, page_start.wrapping_add(target.start as u64)))? };
    }
    Ok(())
}
