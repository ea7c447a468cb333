//! A stream of bytes in each direction, made of UCX's active messages.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io::{self, Read};

use rustix::event::{PollFd, PollFlags};

use crate::ucx::{Medium, MessageHeader, UcxEndpoint, UcxWorker};

/// The most messages in flight.
const WINDOW: u64 = 16;

pub struct Duplex {
    endpoint: UcxEndpoint,
    intake: UcxWorker,
    message_limit: usize,
    written: u64,
    arrived: u64,
    /// The bytes that came before they were asked for. There are at most as many as one call of the intake's `progress`
    /// delivers.
    early: VecDeque<u8>,
}

/// A message's header is its offset in the stream.
fn header(offset: u64) -> MessageHeader {
    let mut header = MessageHeader::default();
    header[..8].copy_from_slice(&offset.to_le_bytes());
    header
}

impl Duplex {
    pub fn new(medium: Medium, endpoint: UcxEndpoint, intake: UcxWorker) -> Self {
        Self { endpoint, intake, message_limit: medium.message_limit(), written: 0, arrived: 0, early: VecDeque::new() }
    }

    pub fn transport(&self) -> Option<String> {
        self.endpoint.transport()
    }

    /// Takes as many leading bytes as the window allows, and returns their number.
    ///
    /// # Safety
    /// They must stay valid and unchanged until this is idle or dropped.
    pub unsafe fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (space, start) = (WINDOW - (self.endpoint.issued() - self.endpoint.retired()), self.written);
        for piece in bytes.chunks(self.message_limit).take(space as usize) {
            // SAFETY: the caller keeps the bytes valid and unchanged.
            unsafe { self.endpoint.message(header(self.written), piece) }.map_err(io::Error::other)?;
            self.written += piece.len() as u64;
        }
        Ok((self.written - start) as usize)
    }

    /// Fills as many leading bytes as have arrived, and returns their number.
    pub fn read(&mut self, place: &mut [u8]) -> io::Result<usize> {
        if place.is_empty() || !self.early.is_empty() {
            return self.early.read(place);
        }
        self.take_in(place)
    }

    fn take_in(&mut self, place: &mut [u8]) -> io::Result<usize> {
        let (mut filled, mut in_order) = (0, true);
        self.intake.progress(|theirs, bytes| {
            in_order &= *theirs == header(self.arrived);
            self.arrived += bytes.len() as u64;
            let (wanted, early) = bytes.split_at(bytes.len().min(place.len() - filled));
            place[filled..][..wanted.len()].copy_from_slice(wanted);
            filled += wanted.len();
            self.early.extend(early);
        });
        if in_order { Ok(filled) } else { Err(io::Error::other("UCX lost or reordered a message")) }
    }

    /// Lets UCX go on sending, and says whether there was any work.
    pub fn progress(&mut self) -> io::Result<bool> {
        self.endpoint.progress().map_err(io::Error::other)
    }

    /// Serves both workers, and keeps what arrives for later. An error shows at the next use.
    pub fn serve_workers(&mut self) {
        let _ = self.progress().and_then(|_| self.take_in(&mut []));
    }

    /// Whether all that was written has left.
    pub fn is_idle(&self) -> bool {
        self.endpoint.issued() == self.endpoint.retired()
    }

    /// Adds what wakes a reader to `watched`. Returns false if some work wakes no descriptor, as waiting to write does
    /// not.
    pub fn watch<'a>(&'a mut self, reading: bool, watched: &mut Vec<PollFd<'a>>) -> bool {
        let quiet = self.is_idle() && self.early.is_empty();
        reading && {
            let wakeup = self.intake.arm();
            watched.extend(wakeup.descriptor.map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN)));
            quiet && wakeup.is_certain
        }
    }
}
