//! Writing a reply of any size in a fixed amount of memory.
//!
//! A reply, or an event of a stream, is first written in place. If it turns out not to fit one piece, it is written
//! again on a thread of its own, which makes each piece only when the client has taken the earlier ones.

use std::io::{self, Write};
use std::num::NonZero;
use std::sync::Arc;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::stream;
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::JSON;
use crate::front::{ApiError, Kind};
use crate::memory::{Charge, Loan, paid_bytes};
use crate::request::limits::{PIECE_BYTES, WRITER_BYTES};

/// Takes JSON. Writing fails if a piece is full and there is no thread, or if the client has hung up.
#[derive(Default)]
pub struct Writer {
    piece: Vec<u8>,
    send: Option<SendPiece>,
}

type SendPiece = Box<dyn FnMut(Vec<u8>) -> io::Result<()> + Send>;

impl Writer {
    pub fn json(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.piece.reserve(512);
        Ok(serde_json::to_writer(self, value)?)
    }

    /// A server-sent event. One that fails leaves nothing behind in the piece.
    pub fn event(&mut self, value: &impl Serialize) -> io::Result<()> {
        let start = self.piece.len();
        self.piece.reserve(512);
        let written = self.write_all(b"data: ").and_then(|()| self.json(value)).and_then(|()| self.write_all(b"\n\n"));
        written.inspect_err(|_| self.piece.truncate(start))
    }

    /// An event that is known to be short.
    pub fn short_event(&mut self, data: &str) {
        self.piece.extend(["data: ", data, "\n\n"].into_iter().flat_map(str::bytes));
    }

    pub fn written(&self) -> usize {
        self.piece.len()
    }

    pub fn into_piece(self) -> Vec<u8> {
        self.piece
    }

    #[cold]
    fn write_across_pieces(&mut self, mut data: &[u8]) -> io::Result<()> {
        let send = self.send.as_mut().ok_or(io::ErrorKind::StorageFull)?;
        while let Some((head, rest)) = data.split_at_checked(PIECE_BYTES.saturating_sub(self.piece.len())) {
            self.piece.extend_from_slice(head);
            send(std::mem::replace(&mut self.piece, Vec::with_capacity(PIECE_BYTES)))?;
            data = rest;
        }
        self.piece.extend_from_slice(data);
        Ok(())
    }
}

impl Write for Writer {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.write_all(data).map(|()| data.len())
    }

    #[inline]
    fn write_all(&mut self, data: &[u8]) -> io::Result<()> {
        if self.piece.len() + data.len() > PIECE_BYTES {
            return self.write_across_pieces(data);
        }
        self.piece.extend_from_slice(data);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What a writing thread sends. If they stop before `End`, the thread has failed.
pub enum Piece<T> {
    Bytes(Bytes),
    End(T),
}

/// Starts the threads that write large replies. The budget bounds their number, since each is paid for.
pub struct Writers {
    /// A thread needs one to make a piece, so that many of them cannot crowd out the threads that carry streams.
    turns: Arc<Semaphore>,
}

impl Writers {
    pub fn new() -> Self {
        Self { turns: Arc::new(Semaphore::new(std::thread::available_parallelism().map_or(1, NonZero::get))) }
    }

    /// The JSON that `write` gives, as a reply. `write` is called a second time if that is large.
    pub fn reply(
        &self,
        memory: &Charge,
        write: impl Fn(&mut Writer) -> io::Result<()> + Send + 'static,
    ) -> Result<Response, ApiError> {
        let mut writer = Writer::default();
        let body = if write(&mut writer).is_ok() {
            let loan = memory.lend(writer.piece.capacity())?;
            Body::from(paid_bytes(writer.piece, loan))
        } else {
            Body::from_stream(stream::try_unfold(
                self.start(memory, Vec::new(), write)?,
                async |mut pieces| match pieces.recv().await.ok_or_else(failed)? {
                    Piece::Bytes(bytes) => Ok::<_, io::Error>(Some((bytes, pieces))),
                    Piece::End(()) => Ok(None),
                },
            ))
        };
        Ok(([(CONTENT_TYPE, JSON)], body).into_response())
    }

    /// Sends `head` and then what `write` adds to it. Dropping the receiver stops the thread within a piece.
    pub fn start<T: Send + 'static>(
        &self,
        memory: &Charge,
        head: Vec<u8>,
        write: impl FnOnce(&mut Writer) -> io::Result<T> + Send + 'static,
    ) -> Result<mpsc::Receiver<Piece<T>>, ApiError> {
        let (sender, pieces) = mpsc::channel(1);
        let loan = Arc::new(memory.lend(WRITER_BYTES)?);
        let outlet = Outlet { sender, loan, runtime: Handle::current(), turns: self.turns.clone() };
        let thread = std::thread::Builder::new().name("reply-writer".into()).spawn(move || outlet.run(head, write));
        thread.map(|_| pieces).map_err(|_| ApiError::new(Kind::Overloaded, "too many large replies are being written"))
    }
}

pub fn failed() -> io::Error {
    io::Error::other("the reply could not be written")
}

struct Outlet<T> {
    sender: mpsc::Sender<Piece<T>>,
    loan: Arc<Loan>,
    runtime: Handle,
    turns: Arc<Semaphore>,
}

impl<T: Send + 'static> Outlet<T> {
    fn run(self, head: Vec<u8>, write: impl FnOnce(&mut Writer) -> io::Result<T>) -> Option<()> {
        let (sender, loan) = (self.sender.clone(), self.loan.clone());
        let mut turn = self.take_turn();
        let send = move |piece| {
            drop(turn.take());
            let piece = Piece::Bytes(paid_bytes(piece, self.loan.clone()));
            self.sender.blocking_send(piece).map_err(|_| io::ErrorKind::BrokenPipe)?;
            turn = self.take_turn();
            Ok(())
        };
        let mut writer = Writer { piece: head, send: Some(Box::new(send)) };
        let end = write(&mut writer).ok()?;
        let last = writer.into_piece();
        sender.blocking_send(Piece::Bytes(paid_bytes(last, loan))).ok()?;
        sender.blocking_send(Piece::End(end)).ok()
    }

    fn take_turn(&self) -> Option<OwnedSemaphorePermit> {
        self.runtime.block_on(self.turns.clone().acquire_owned()).ok()
    }
}
