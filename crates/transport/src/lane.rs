//! The sender's end of a path: the only place where paths differ in how a piece leaves.
#![allow(unsafe_code)]

use std::sync::Arc;

use baton_kv::{Arena, PageId};

use crate::TransferError;
use crate::channel::Channel;
use crate::loan::Loan;
use crate::pages::Pages;
use crate::paths::piece_limit;
use crate::protocol::{Piece, Request, Targets};
use crate::ucx::{Endpoint, Medium, Region, Worker};

/// UCX operations in flight on one link.
const WINDOW: u64 = 16;

pub struct Lane {
    way: Way,
    pub pages: Pages,
}

enum Way {
    /// Over the control connection.
    Stream,
    Messages(Endpoint),
    Puts(Endpoint),
}

/// Stands for everything sent before it was taken.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mark(u64);

impl Lane {
    pub fn new(arena: Arc<Arena>, ucx: Option<(Medium, Endpoint)>) -> Self {
        let pages = Pages::new(arena, piece_limit(ucx.as_ref().map(|(medium, _)| *medium)));
        let way = match ucx {
            None => Way::Stream,
            Some((Medium::Verbs, endpoint)) => Way::Puts(endpoint),
            Some((_, endpoint)) => Way::Messages(endpoint),
        };
        Self { way, pages }
    }

    /// Whether the receiver learns of a piece only by being told.
    pub fn is_one_sided(&self) -> bool {
        matches!(self.way, Way::Puts(_))
    }

    /// An empty loan, if pages can leave straight from the GPU.
    pub fn loan(&self) -> Option<Loan> {
        let Way::Puts(endpoint) = &self.way else { return None };
        endpoint.context().device().map(Loan::new)
    }

    pub fn has_room(&self, channel: &Channel) -> bool {
        match &self.way {
            Way::Stream => !channel.has_backlog(),
            Way::Messages(endpoint) | Way::Puts(endpoint) => endpoint.issued() - endpoint.retired() < WINDOW,
        }
    }

    /// Sends a piece of `page`. The page and the loan must be kept until a later mark has passed or the lane is dropped.
    pub fn send(
        &mut self,
        channel: &mut Channel,
        piece: Piece,
        page: PageId,
        loan: Option<&mut Loan>,
        targets: &Targets,
    ) -> Result<(), TransferError> {
        let (slot, range) = self.pages.locate(piece.index as usize);
        let payload = &self.pages.read(page)[range];
        match &mut self.way {
            Way::Stream => channel.send_with_payload(&Request::Piece(piece), payload)?,
            // SAFETY: `pages` keeps the arena mapped for longer than the endpoint lives, and the page stays lent.
            Way::Messages(endpoint) => unsafe { endpoint.message(piece.to_header(), payload)? },
            Way::Puts(endpoint) => {
                let target = *targets.places.get(slot).ok_or_else(TransferError::out_of_turn)?;
                let lent = loan.and_then(|loan| loan.borrow(page));
                let (region, source) = lent.map_or((Region::Arena, page.0), |slot| (Region::Device, slot.0));
                let offset = |place: u32| u64::from(place) * payload.len() as u64;
                // SAFETY: a put is a whole page, which is lent, in memory that the context registered and keeps.
                unsafe { endpoint.put((region, offset(source)), (targets.region, offset(target)), payload.len())? }
            }
        }
        Ok(())
    }

    /// Once the mark has passed, the pages sent so far are no longer read, and puts are in the receiver's memory.
    pub fn mark(&mut self) -> Result<Mark, TransferError> {
        Ok(Mark(match &mut self.way {
            Way::Stream => 0,
            Way::Messages(endpoint) => endpoint.issued(),
            Way::Puts(endpoint) => endpoint.flush().map(|()| endpoint.issued())?,
        }))
    }

    pub fn has_passed(&self, mark: Mark) -> bool {
        match &self.way {
            Way::Stream => true,
            Way::Messages(endpoint) | Way::Puts(endpoint) => endpoint.retired() >= mark.0,
        }
    }

    /// Does the work that is due, and says whether there was any.
    pub fn progress(&mut self) -> Result<bool, TransferError> {
        match &mut self.way {
            Way::Stream => Ok(false),
            Way::Messages(endpoint) | Way::Puts(endpoint) => Ok(endpoint.progress()?),
        }
    }

    pub fn worker(&mut self) -> Option<&mut Worker> {
        match &mut self.way {
            Way::Stream => None,
            Way::Messages(endpoint) | Way::Puts(endpoint) => Some(endpoint.worker()),
        }
    }
}
