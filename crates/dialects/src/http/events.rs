//! An answer as a body of server-sent events.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use baton_request::{Answer, ApiError, Charge, ChoiceUpdate, paid_bytes};
use bytes::Bytes;
use hyper::body::{Body, Frame};
use tokio::sync::mpsc;

use super::dialect::Dialect;
use super::keep_alive::SilenceTimer;
use crate::api::Api;
use crate::writer::{ReplyWriter, WriterOutput, writer_failed};

/// Events that are ready together go out in one write, up to this size.
const WRITE_BYTES: usize = 16 << 10;

/// The connection pulls events as it can send them, so a stream has no task and no buffer of its own.
pub struct EventStream<D> {
    api: Arc<Api>,
    memory: Charge,
    state: StreamState<D>,
    silence: Option<SilenceTimer>,
}

enum StreamState<D> {
    Open(Box<OpenStream<D>>),
    /// A thread has the source, and gives it back when it has written one large event.
    Writing(mpsc::Receiver<WriterOutput<Box<OpenStream<D>>>>),
    Ended,
}

struct OpenStream<D> {
    dialect: D,
    answer: Answer,
    /// The last call to the dialect that succeeded.
    last_call: Option<WriteCall>,
}

/// One of the dialect's methods that write events.
#[derive(Clone, Copy)]
enum WriteCall {
    Start,
    Update(ChoiceUpdate),
    End,
}

/// Why no more events are added to a write.
enum WritePause {
    Full,
    NothingNew,
    /// The output of this call does not fit one piece, so a thread has to make the call again.
    TooLarge(WriteCall),
    Ended(Option<ApiError>),
}

impl<D: Dialect> OpenStream<D> {
    fn write_ready(&mut self, context: &mut Context, events: &mut ReplyWriter) -> WritePause {
        loop {
            let call = match self.last_call {
                None => WriteCall::Start,
                Some(WriteCall::End) => return WritePause::Ended(None),
                Some(_) if events.written() >= WRITE_BYTES => return WritePause::Full,
                Some(_) => match self.answer.poll_update(context) {
                    Poll::Pending => return WritePause::NothingNew,
                    Poll::Ready(Some(Ok(update))) => WriteCall::Update(update),
                    Poll::Ready(None) => WriteCall::End,
                    Poll::Ready(Some(Err(error))) => {
                        return WritePause::Ended(Some(error.respell(|field| self.dialect.spell(field))));
                    }
                },
            };
            let written_before = events.written();
            if self.write(call, events).is_err() {
                events.truncate(written_before);
                return WritePause::TooLarge(call);
            }
        }
    }

    fn write(&mut self, call: WriteCall, events: &mut ReplyWriter) -> io::Result<()> {
        match call {
            WriteCall::Start => self.dialect.write_start(&self.answer, events)?,
            WriteCall::Update(update) => {
                self.dialect.write_update(&self.answer, update, events)?;
                self.answer.mark_sent(update);
            }
            WriteCall::End => self.dialect.write_end(&self.answer, events)?,
        }
        self.last_call = Some(call);
        Ok(())
    }
}

impl<D: Dialect> EventStream<D> {
    pub fn new(api: Arc<Api>, dialect: D, answer: Answer) -> Self {
        let memory = answer.memory.clone();
        let silence = api.keep_alive.map(SilenceTimer::new);
        Self {
            api,
            memory,
            silence,
            state: StreamState::Open(Box::new(OpenStream { dialect, answer, last_call: None })),
        }
    }

    fn poll_bytes_or_ping(&mut self, context: &mut Context) -> Poll<Option<io::Result<Bytes>>> {
        let bytes = self.poll_bytes(context);
        match &mut self.silence {
            Some(silence) if bytes.is_ready() => silence.restart(),
            // In any other state, the stream may be in the middle of an event.
            Some(silence) if matches!(self.state, StreamState::Open(_)) => {
                return silence.poll_filler(context, D::PING).map(|ping| Some(Ok(ping)));
            }
            _ => {}
        }
        bytes
    }

    fn poll_bytes(&mut self, context: &mut Context) -> Poll<Option<io::Result<Bytes>>> {
        loop {
            let mut events = ReplyWriter::default();
            let pause = match &mut self.state {
                StreamState::Open(source) => source.write_ready(context, &mut events),
                StreamState::Writing(output) => match ready!(output.poll_recv(context)).ok_or_else(writer_failed)? {
                    WriterOutput::Bytes(bytes) => return Poll::Ready(Some(Ok(bytes))),
                    WriterOutput::End(source) => {
                        self.state = StreamState::Open(source);
                        continue;
                    }
                },
                StreamState::Ended => return Poll::Ready(None),
            };
            let bytes = match pause {
                WritePause::NothingNew if events.written() == 0 => return Poll::Pending,
                WritePause::NothingNew | WritePause::Full => self.charge_for(events),
                WritePause::Ended(error) => self.end(events, error),
                WritePause::TooLarge(call) => match self.write_on_thread(events, call) {
                    Ok(()) => continue,
                    Err(error) => self.end(ReplyWriter::default(), Some(error)),
                },
            };
            return Poll::Ready(Some(Ok(bytes)));
        }
    }

    fn charge_for(&mut self, events: ReplyWriter) -> Bytes {
        let piece = events.into_piece();
        match self.memory.spend_until_dropped(piece.capacity()) {
            Ok(payment) => paid_bytes(piece, payment),
            Err(shortage) => self.end(ReplyWriter::default(), Some(shortage.into())),
        }
    }

    /// The last write is never refused for its memory, because it takes the place of the answer, which is freed.
    fn end(&mut self, mut events: ReplyWriter, error: Option<ApiError>) -> Bytes {
        match (error, std::mem::replace(&mut self.state, StreamState::Ended)) {
            (None, _) => {}
            (Some(error), StreamState::Open(source)) => source.dialect.write_error(&error, &mut events),
            // The dialect was lost with the thread that could not be started.
            (Some(error), _) => events.short_event(D::ERROR_EVENT, &D::error_body(&error)),
        }
        if let Some(terminator) = D::TERMINATOR {
            events.short_event(None, terminator);
        }
        paid_bytes(events.into_piece(), self.memory.clone())
    }

    fn write_on_thread(&mut self, earlier: ReplyWriter, call: WriteCall) -> Result<(), ApiError> {
        if let StreamState::Open(mut source) = std::mem::replace(&mut self.state, StreamState::Ended) {
            let write = move |events: &mut ReplyWriter| source.write(call, events).map(|()| source);
            self.state = StreamState::Writing(self.api.writers.start(&self.memory, earlier.into_piece(), write)?);
        }
        Ok(())
    }
}

/// Writes the whole stream of a request that was refused.
pub fn failure_events<D: Dialect>(dialect: &D, error: &ApiError) -> Vec<u8> {
    let mut events = ReplyWriter::default();
    dialect.write_error(error, &mut events);
    if let Some(terminator) = D::TERMINATOR {
        events.short_event(None, terminator);
    }
    events.into_piece()
}

impl<D: Dialect> Body for EventStream<D> {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.get_mut().poll_bytes_or_ping(context).map_ok(Frame::data)
    }

    fn is_end_stream(&self) -> bool {
        matches!(self.state, StreamState::Ended)
    }
}
