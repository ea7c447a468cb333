//! Writes a reply of any size in a fixed amount of memory.
//!
//! A reply, or an event of a stream, is first written in place. If it turns out not to fit one piece, it is written
//! again on a thread of its own, which makes each piece only when the client has taken the earlier ones.

use std::io::{self, Write};
use std::num::NonZero;
use std::sync::Arc;

use axum::body::Body;
use axum::http::HeaderValue;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use baton_request::limits::{PIECE_BYTES, WRITER_BYTES};
use baton_request::{ApiError, Charge, ErrorKind, SpentBytes, paid_bytes};
use bytes::Bytes;
use futures::stream;
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

/// What a dialect writes its JSON and events to. A write fails if it overfills a piece and no thread is there to send
/// the piece on, or if the client has hung up.
#[derive(Default)]
pub struct ReplyWriter {
    piece: Vec<u8>,
    send: Option<SendPiece>,
}

type SendPiece = Box<dyn FnMut(Vec<u8>) -> io::Result<()> + Send>;

impl ReplyWriter {
    pub fn json(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.piece.reserve(512);
        Ok(serde_json::to_writer(self, value)?)
    }

    /// Adds a field to the JSON object that has just been written. After a list, it does nothing.
    pub(crate) fn add_field(&mut self, name: &str, value: &impl Serialize) -> io::Result<()> {
        if self.piece.pop_if(|byte| *byte == b'}').is_none() {
            return Ok(());
        }
        write!(self, ",\"{name}\":")?;
        self.json(value)?;
        self.write_all(b"}")
    }

    /// Writes a server-sent event that has only data.
    pub fn event(&mut self, data: &impl Serialize) -> io::Result<()> {
        self.piece.reserve(512);
        self.write_all(b"data: ")?;
        self.json(data)?;
        self.write_all(b"\n\n")
    }

    /// Writes a server-sent event with an `event:` line. The name must be one line.
    pub fn named_event(&mut self, name: &str, data: &impl Serialize) -> io::Result<()> {
        writeln!(self, "event: {name}")?;
        self.event(data)
    }

    /// Writes an event that is known to be short, even if that overfills the piece.
    pub fn short_event(&mut self, name: Option<&str>, data: &str) {
        if let Some(name) = name {
            self.piece.extend_from_slice(format!("event: {name}\n").as_bytes());
        }
        self.piece.extend(["data: ", data, "\n\n"].into_iter().flat_map(str::bytes));
    }

    pub(crate) fn written(&self) -> usize {
        self.piece.len()
    }

    pub(crate) fn truncate(&mut self, length: usize) {
        self.piece.truncate(length);
    }

    pub(crate) fn into_piece(self) -> Vec<u8> {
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

impl Write for ReplyWriter {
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

/// What a writing thread sends. If the channel closes before `End`, the thread has failed.
pub enum WriterOutput<T> {
    Bytes(Bytes),
    End(T),
}

/// Starts the threads that write large replies. The budget bounds their number, since each is paid for.
pub struct WriterThreads {
    /// A thread needs a permit to make a piece, so that many writers cannot crowd out the threads that carry streams.
    turns: Arc<Semaphore>,
}

impl Default for WriterThreads {
    fn default() -> Self {
        Self { turns: Arc::new(Semaphore::new(std::thread::available_parallelism().map_or(1, NonZero::get))) }
    }
}

impl WriterThreads {
    /// Makes a response of the JSON that `write` gives. If that is large, `write` is called a second time, on a thread.
    pub fn reply(
        &self,
        memory: &Charge,
        write: impl Fn(&mut ReplyWriter) -> io::Result<()> + Send + 'static,
    ) -> Result<Response, ApiError> {
        let mut writer = ReplyWriter::default();
        let body = if write(&mut writer).is_ok() {
            let payment = memory.spend_until_dropped(writer.piece.capacity())?;
            Body::from(paid_bytes(writer.piece, payment))
        } else {
            Body::from_stream(stream::try_unfold(
                self.start(memory, Vec::new(), write)?,
                async |mut pieces| match pieces.recv().await.ok_or_else(writer_failed)? {
                    WriterOutput::Bytes(bytes) => Ok::<_, io::Error>(Some((bytes, pieces))),
                    WriterOutput::End(()) => Ok(None),
                },
            ))
        };
        Ok(([(CONTENT_TYPE, HeaderValue::from_static("application/json"))], body).into_response())
    }

    /// Sends `head` and then what `write` adds to it. Dropping the receiver stops the thread within a piece.
    pub fn start<T: Send + 'static>(
        &self,
        memory: &Charge,
        head: Vec<u8>,
        write: impl FnOnce(&mut ReplyWriter) -> io::Result<T> + Send + 'static,
    ) -> Result<mpsc::Receiver<WriterOutput<T>>, ApiError> {
        let (sender, pieces) = mpsc::channel(1);
        let payment = Arc::new(memory.spend_until_dropped(WRITER_BYTES)?);
        let writer = WriterThread { sender, payment, runtime: Handle::current(), turns: self.turns.clone() };
        let thread = std::thread::Builder::new().name("reply-writer".into()).spawn(move || writer.run(head, write));
        thread
            .map(|_| pieces)
            .map_err(|_| ApiError::new(ErrorKind::Overloaded, "too many large replies are being written"))
    }
}

pub fn writer_failed() -> io::Error {
    io::Error::other("the reply could not be written")
}

struct WriterThread<T> {
    sender: mpsc::Sender<WriterOutput<T>>,
    payment: Arc<SpentBytes>,
    runtime: Handle,
    turns: Arc<Semaphore>,
}

impl<T: Send + 'static> WriterThread<T> {
    fn run(self, head: Vec<u8>, write: impl FnOnce(&mut ReplyWriter) -> io::Result<T>) -> Option<()> {
        let (sender, payment) = (self.sender.clone(), self.payment.clone());
        let mut turn = self.take_turn();
        let send = move |piece| {
            drop(turn.take());
            let piece = WriterOutput::Bytes(paid_bytes(piece, self.payment.clone()));
            self.sender.blocking_send(piece).map_err(|_| io::ErrorKind::BrokenPipe)?;
            turn = self.take_turn();
            Ok(())
        };
        let mut writer = ReplyWriter { piece: head, send: Some(Box::new(send)) };
        let end = write(&mut writer).ok()?;
        let last = writer.into_piece();
        sender.blocking_send(WriterOutput::Bytes(paid_bytes(last, payment))).ok()?;
        sender.blocking_send(WriterOutput::End(end)).ok()
    }

    fn take_turn(&self) -> Option<OwnedSemaphorePermit> {
        self.runtime.block_on(self.turns.clone().acquire_owned()).ok()
    }
}
