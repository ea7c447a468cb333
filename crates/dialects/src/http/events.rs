//! An answer as server-sent events.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame};
use tokio::sync::mpsc;

use super::dialect::Dialect;
use super::error_json;
use super::writer::{Piece, Writer, failed};
use crate::answer::{Answer, Update};
use crate::front::{ApiError, Front};
use crate::memory::{Charge, paid_bytes};

/// Events that are ready together go out in one write, up to this size.
const WRITE_BYTES: usize = 16 << 10;

/// The connection pulls events as it can send them, so a stream has no task and no buffer of its own.
pub struct EventStream<D> {
    front: Arc<Front>,
    memory: Charge,
    state: State<D>,
}

enum State<D> {
    Open(Box<Source<D>>),
    /// A thread has the source, and gives it back when it has written one large event.
    Writing(mpsc::Receiver<Piece<Box<Source<D>>>>),
    Ended,
}

struct Source<D> {
    dialect: D,
    answer: Answer,
}

/// Why no more events are added to a write.
enum Pause {
    NoRoom,
    NoNews,
    LargeEvent(Update),
    End(Option<ApiError>),
}

impl<D: Dialect> Source<D> {
    fn write_ready(&mut self, context: &mut Context, events: &mut Writer) -> Pause {
        while events.written() < WRITE_BYTES {
            match self.answer.poll_update(context) {
                Poll::Pending => return Pause::NoNews,
                Poll::Ready(Some(Ok(update))) => {
                    if self.dialect.write_update(&mut self.answer, update, events).is_err() {
                        return Pause::LargeEvent(update);
                    }
                }
                Poll::Ready(Some(Err(error))) => {
                    return Pause::End(Some(error.respell(|field| self.dialect.spell(field))));
                }
                Poll::Ready(None) => {
                    // A piece is far larger than a write, so there is room for this short event.
                    let _ = self.dialect.write_end(&self.answer, events);
                    return Pause::End(None);
                }
            }
        }
        Pause::NoRoom
    }
}

impl<D: Dialect> EventStream<D> {
    pub fn new(front: &Arc<Front>, dialect: D, answer: Answer) -> Self {
        let memory = answer.memory().clone();
        Self { front: front.clone(), memory, state: State::Open(Box::new(Source { dialect, answer })) }
    }

    fn poll_bytes(&mut self, context: &mut Context) -> Poll<Option<io::Result<Bytes>>> {
        loop {
            let mut events = Writer::default();
            let pause = match &mut self.state {
                State::Open(source) => source.write_ready(context, &mut events),
                State::Writing(pieces) => match ready!(pieces.poll_recv(context)).ok_or_else(failed)? {
                    Piece::Bytes(bytes) => return Poll::Ready(Some(Ok(bytes))),
                    Piece::End(source) => {
                        self.state = State::Open(source);
                        continue;
                    }
                },
                State::Ended => return Poll::Ready(None),
            };
            let bytes = match pause {
                Pause::NoNews if events.written() == 0 => return Poll::Pending,
                Pause::NoNews | Pause::NoRoom => self.pay_for(events),
                Pause::End(error) => self.end(events, error),
                Pause::LargeEvent(update) => match self.write_aside(events, update) {
                    Ok(()) => continue,
                    Err(error) => self.end(Writer::default(), Some(error)),
                },
            };
            return Poll::Ready(Some(Ok(bytes)));
        }
    }

    fn pay_for(&mut self, events: Writer) -> Bytes {
        let piece = events.into_piece();
        match self.memory.lend(piece.capacity()) {
            Ok(loan) => paid_bytes(piece, loan),
            Err(shortage) => self.end(Writer::default(), Some(shortage.into())),
        }
    }

    /// The last write is never refused: it takes the place of the answer, which is freed.
    fn end(&mut self, mut events: Writer, error: Option<ApiError>) -> Bytes {
        self.state = State::Ended;
        if let Some(error) = error {
            events.short_event(&error_json(&error));
        }
        events.short_event("[DONE]");
        paid_bytes(events.into_piece(), self.memory.clone())
    }

    fn write_aside(&mut self, earlier: Writer, update: Update) -> Result<(), ApiError> {
        if let State::Open(mut source) = std::mem::replace(&mut self.state, State::Ended) {
            let write = move |events: &mut Writer| {
                source.dialect.write_update(&mut source.answer, update, events)?;
                Ok(source)
            };
            self.state = State::Writing(self.front.writers.start(&self.memory, earlier.into_piece(), write)?);
        }
        Ok(())
    }
}

impl<D: Dialect> Body for EventStream<D> {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.get_mut().poll_bytes(context).map_ok(Frame::data)
    }

    fn is_end_stream(&self) -> bool {
        matches!(self.state, State::Ended)
    }
}
