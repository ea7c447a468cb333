//! One ZeroMQ connection over TCP, in version 3.0 of its protocol (ZMTP) and without a security mechanism.
//!
//! The ports take no credentials, so a message's size is checked before any room is made for it. The `zeromq` crate
//! reserves whatever size a peer announces.

use std::io;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::endpoint::ZmqEndpoint;

/// How long a peer may take to connect, to greet, to take a message, or to send the next part of a replay.
pub const PATIENCE: Duration = Duration::from_secs(10);
pub const RECONNECT_PAUSE: Duration = Duration::from_millis(250);
/// The sequence number that ends a replay.
pub const END_OF_REPLAY: u64 = u64::MAX;
/// A subscriber's message is this byte, or 0 to cancel, and then a prefix of topics.
pub const SUBSCRIBE: u8 = 1;

const LARGEST_BATCH: usize = 32 << 20;
/// A publisher is sent only topics and sequence numbers.
const LARGEST_REQUEST: usize = 4096;
const MOST_FRAMES: usize = 8;
const READ_BYTES: usize = 16 << 10;

/// The signature, the version and the mechanism. Zeros fill the rest of the greeting's 64 bytes.
const GREETING: &[u8; 16] = b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL";
// The flags in a frame's first byte.
const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SocketType {
    Pub,
    Sub,
    Router,
    Dealer,
}

pub struct ZmqSocket {
    stream: TcpStream,
    /// The most bytes that the frames of one message may have together.
    largest: usize,
    inbound: BytesMut,
    outbound: BytesMut,
    /// The frames so far of a message that has more to come.
    message: Vec<Bytes>,
}

impl ZmqSocket {
    pub async fn connect(endpoint: &ZmqEndpoint, kind: SocketType) -> io::Result<Self> {
        Self::greet(timeout(PATIENCE, TcpStream::connect(endpoint.address())).await??, kind).await
    }

    pub async fn greet(stream: TcpStream, kind: SocketType) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        // A healthy connection may be silent for hours, so only the kernel can notice that the peer's host has gone.
        SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(PATIENCE).with_interval(PATIENCE))?;
        let (name, largest) = match kind {
            SocketType::Pub => ("PUB", LARGEST_REQUEST),
            SocketType::Router => ("ROUTER", LARGEST_REQUEST),
            SocketType::Sub => ("SUB", LARGEST_BATCH),
            SocketType::Dealer => ("DEALER", LARGEST_BATCH),
        };
        let mut socket =
            Self { stream, largest, inbound: BytesMut::new(), outbound: GREETING[..].into(), message: vec![] };
        socket.outbound.resize(64, 0);
        timeout(PATIENCE, socket.shake_hands(name)).await??;
        Ok(socket)
    }

    async fn shake_hands(&mut self, name: &str) -> io::Result<()> {
        self.flush().await?;
        let mut theirs = [0; 64];
        self.stream.read_exact(&mut theirs).await?;
        if theirs[0] != GREETING[0] || theirs[10] < GREETING[10] || theirs[12..16] != GREETING[12..] {
            return Err(io::Error::other("the peer does not speak ZeroMQ 3 without encryption"));
        }
        self.put_frame(
            COMMAND,
            &[&b"\x05READY\x0bSocket-Type\0\0\0"[..], &[name.len() as u8], name.as_bytes()].concat(),
        );
        match self.frame().await? {
            (flags, body) if flags & COMMAND != 0 && body.starts_with(b"\x05READY") => Ok(()),
            _ => Err(io::Error::other("the peer refused the connection")),
        }
    }

    pub async fn send(&mut self, frames: &[&[u8]]) -> io::Result<()> {
        for (index, frame) in frames.iter().enumerate() {
            self.put_frame(if index + 1 < frames.len() { MORE } else { 0 }, frame);
        }
        self.flush().await
    }

    /// Gives the frames of the next message. Dropping the future loses nothing.
    pub async fn receive(&mut self) -> io::Result<Vec<Bytes>> {
        loop {
            let (flags, body) = self.frame().await?;
            if flags & COMMAND == 0 {
                self.message.push(body);
                if flags & MORE == 0 {
                    return Ok(std::mem::take(&mut self.message));
                }
            } else if let Some([_, _, context @ ..]) = body.strip_prefix(b"\x04PING") {
                self.put_frame(COMMAND, &[&b"\x04PONG"[..], context].concat());
            }
        }
    }

    async fn frame(&mut self) -> io::Result<(u8, Bytes)> {
        self.flush().await?;
        loop {
            if let Some(frame) = self.take_frame()? {
                return Ok(frame);
            }
            self.inbound.reserve(READ_BYTES);
            if self.stream.read_buf(&mut self.inbound).await? == 0 {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the connection"));
            }
        }
    }

    fn take_frame(&mut self) -> io::Result<Option<(u8, Bytes)>> {
        let Some(&flags) = self.inbound.first() else { return Ok(None) };
        let width = if flags & LONG == 0 { 1 } else { 8 };
        let Some(size) = self.inbound.get(1..=width).map(|mut bytes| bytes.get_uint(width)) else { return Ok(None) };
        let room = self.largest - self.message.iter().map(Bytes::len).sum::<usize>();
        if size > room as u64 || self.message.len() == MOST_FRAMES {
            let bound = self.largest;
            return Err(io::Error::other(format!("a message has more than {bound} bytes or {MOST_FRAMES} frames")));
        }
        if self.inbound.len() < 1 + width + size as usize {
            return Ok(None);
        }
        self.inbound.advance(1 + width);
        Ok(Some((flags, self.inbound.split_to(size as usize).freeze())))
    }

    fn put_frame(&mut self, flags: u8, body: &[u8]) {
        let (long, width) = if body.len() > 255 { (LONG, 8) } else { (0, 1) };
        self.outbound.put_u8(flags | long);
        self.outbound.put_uint(body.len() as u64, width);
        self.outbound.put_slice(body);
    }

    async fn flush(&mut self) -> io::Result<()> {
        timeout(PATIENCE, self.stream.write_all_buf(&mut self.outbound)).await?
    }
}

pub fn read_sequence(frame: &[u8]) -> io::Result<u64> {
    frame.try_into().map(u64::from_be_bytes).map_err(|_| io::Error::other("a sequence number is not 8 bytes long"))
}
