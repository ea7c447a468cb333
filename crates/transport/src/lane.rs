//! The sender's end of a path: the only place where paths differ in how a piece leaves.
#![allow(unsafe_code)]

use std::sync::Arc;

use baton_kv::{Arena, PageId};

use crate::TransferError;
use crate::channel::Channel;
use crate::pages::Pages;
use crate::paths::TCP_PIECE_LIMIT;
use crate::protocol::{Piece, Request};
use crate::ucx::{Endpoint, Medium, Worker};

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
        let pages = Pages::new(arena, ucx.as_ref().map_or(TCP_PIECE_LIMIT, |(medium, _)| medium.piece_limit()));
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

    pub fn has_room(&self, channel: &Channel) -> bool {
        match &self.way {
            Way::Stream => !channel.has_backlog(),
            Way::Messages(endpoint) | Way::Puts(endpoint) => endpoint.issued() - endpoint.retired() < WINDOW,
        }
    }

    /// Sends a piece of `page`, which must stay lent until a later mark has passed or the lane is dropped.
    /// `targets` are those of the receiver's grant.
    pub fn send(
        &mut self,
        channel: &mut Channel,
        piece: Piece,
        page: PageId,
        targets: &[u32],
    ) -> Result<(), TransferError> {
        let (slot, range) = self.pages.locate(piece.index as usize);
        let start = range.start;
        let payload = &self.pages.read(page)[range];
        match &mut self.way {
            Way::Stream => channel.send_with_payload(&Request::Piece(piece), payload)?,
            // SAFETY: `pages` keeps the arena mapped for longer than the endpoint lives, and the page stays lent.
            Way::Messages(endpoint) => unsafe { endpoint.message(piece.to_header(), payload)? },
            Way::Puts(endpoint) => {
                let target = *targets.get(slot).ok_or_else(TransferError::out_of_turn)?;
                // SAFETY: as above, and this is the arena that the context registered.
                unsafe { endpoint.put(payload, u64::from(target) * self.pages.page_bytes() as u64 + start as u64)? }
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
