//! Length-prefixed frames over a socket that never blocks.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{SockRef, TcpKeepalive};

use crate::protocol;

/// A frame of this size holds the commit of the largest transfer.
pub const MAX_FRAME: usize = 4 << 20;
/// A peer that leaves this much unread is dropped.
const MAX_BACKLOG: usize = 4 * MAX_FRAME;
/// This is small, because whatever is read past a piece's frame must be copied again into its page.
const READ_AHEAD: usize = 1024;

pub struct FrameChannel {
    socket: TcpStream,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
    /// How much of the outbox the socket has taken.
    written: usize,
}

impl FrameChannel {
    pub fn new(socket: TcpStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        // Keepalives end idle links to hosts that have vanished.
        let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(5));
        SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
        Ok(Self { socket, inbox: Vec::new(), outbox: Vec::new(), written: 0 })
    }

    pub fn queue_bytes(&mut self, bytes: &[u8]) {
        self.outbox.extend_from_slice(bytes);
    }

    pub fn queue(&mut self, frame: &impl Serialize) {
        let start = self.outbox.len();
        self.queue_bytes(&[0; 4]);
        self.outbox = protocol::encode(frame, std::mem::take(&mut self.outbox));
        let length = (self.outbox.len() - start - 4) as u32;
        self.outbox[start..start + 4].copy_from_slice(&length.to_le_bytes());
    }

    /// Sends a frame and the bytes that follow it. What the socket does not take is copied, so `payload` is free at once.
    pub fn send_with_payload(&mut self, frame: &impl Serialize, payload: &[u8]) -> io::Result<()> {
        self.queue(frame);
        let queued = &self.outbox[self.written..];
        let taken = moved(self.socket.write_vectored(&[IoSlice::new(queued), IoSlice::new(payload)]))?;
        let of_payload = taken.saturating_sub(queued.len());
        self.advance(taken - of_payload);
        self.queue_bytes(&payload[of_payload..]);
        Ok(())
    }

    /// Writes what the socket will take, and says whether it took anything.
    pub fn flush(&mut self) -> io::Result<bool> {
        if !self.has_backlog() {
            return Ok(false);
        }
        let taken = moved(self.socket.write(&self.outbox[self.written..]))?;
        self.advance(taken);
        if self.outbox.len() > MAX_BACKLOG {
            return Err(io::Error::other("the peer is not reading"));
        }
        Ok(taken > 0)
    }

    pub fn has_backlog(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Whether part of a frame has arrived.
    pub fn is_midway(&self) -> bool {
        !self.inbox.is_empty()
    }

    /// The next frame, if all of it has arrived.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        loop {
            let length = self.inbox.first_chunk().map_or(0, |prefix| u32::from_le_bytes(*prefix) as usize);
            if length > MAX_FRAME {
                return Err(io::Error::other(format!("a frame of {length} bytes is too long")));
            }
            if let Some(body) = self.inbox.get(4..4 + length) {
                let frame = protocol::decode(body).ok_or_else(|| io::Error::other("a frame is malformed"))?;
                self.inbox.drain(..4 + length);
                return Ok(Some(frame));
            }
            let mut buffer = [0; READ_AHEAD];
            match moved(self.socket.read(&mut buffer))? {
                0 => return Ok(None),
                count => self.inbox.extend_from_slice(&buffer[..count]),
            }
        }
    }

    /// Reads bytes that follow a frame into `place`, which is not empty, and returns how many there were.
    pub fn read_payload(&mut self, place: &mut [u8]) -> io::Result<usize> {
        if self.inbox.is_empty() {
            return moved(self.socket.read(place));
        }
        let count = self.inbox.len().min(place.len());
        place[..count].copy_from_slice(&self.inbox[..count]);
        self.inbox.drain(..count);
        Ok(count)
    }

    fn advance(&mut self, count: usize) {
        self.written += count;
        if self.written == self.outbox.len() || self.written > MAX_FRAME {
            self.outbox.drain(..self.written);
            self.written = 0;
        }
    }
}

impl AsFd for FrameChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The bytes that a read or write moved: 0 if it would have blocked, and an error at the end of the stream.
pub fn moved(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
        other => other,
    }
}
