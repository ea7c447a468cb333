//! Agrees on a link's path. The sender proposes media, best first, and keeps the first that carries a probe.

use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use socket2::{Domain, Socket, Type};

use crate::TransferError;
use crate::channel::FrameChannel;
use crate::endpoint::SendEndpoint;
use crate::pieces::PieceDelivery;
use crate::protocol::{NO_PUTS, PieceId, ReceiverMessage, SenderMessage, Ticket, hello};
use crate::table::TransferTable;
use crate::ucx::{Medium, UcxEndpoint, UcxWorker};
use crate::wait::ThreadWaker;

/// A connection on which transfers can begin.
pub struct PeerLink<End> {
    pub channel: FrameChannel,
    pub end: End,
    pub path: Arc<str>,
}

/// The receiver's end of a path, which is `None` on plain tcp.
pub type Intake = Option<(PieceDelivery, UcxWorker)>;

/// The limit on one wait.
struct HandshakeTimer<'a> {
    table: &'a TransferTable,
    waker: &'a ThreadWaker,
    started: Instant,
    limit: Duration,
}

impl<'a> HandshakeTimer<'a> {
    fn new(table: &'a TransferTable, waker: &'a ThreadWaker) -> Self {
        Self { table, waker, started: Instant::now(), limit: table.config.peer_timeout }
    }

    /// Returns the deadline, or an error once it has passed or the transport is stopping.
    fn deadline(&self) -> Result<Instant, TransferError> {
        if self.table.is_stopping() {
            return Err(TransferError::Cancelled);
        }
        if self.started.elapsed() >= self.limit {
            return Err(TransferError::silence(self.limit));
        }
        Ok(self.started + self.limit)
    }

    fn sleep(&self, channel: &mut FrameChannel, worker: Option<&mut UcxWorker>) -> Result<(), TransferError> {
        channel.flush()?;
        self.waker.sleep_on_link(channel, worker, self.started.elapsed(), Some(self.deadline()?));
        Ok(())
    }

    /// Waits for the next reply. It skips `Reached`, which here can only answer a probe that was given up.
    fn reply(&self, channel: &mut FrameChannel) -> Result<ReceiverMessage, TransferError> {
        loop {
            match channel.receive()? {
                Some(ReceiverMessage::Reached) => {}
                Some(reply) => return Ok(reply),
                None => self.sleep(channel, None)?,
            }
        }
    }
}

/// Makes a link as the sender.
pub fn dial(
    table: &TransferTable,
    waker: &ThreadWaker,
    ticket: &Ticket,
) -> Result<PeerLink<SendEndpoint>, TransferError> {
    let ours = &table.paths().abilities;
    let mut channel = FrameChannel::new(connect(&HandshakeTimer::new(table, waker), ticket)?)?;
    channel.queue_bytes(&hello(&ticket.receiver));
    let ReceiverMessage::Welcome(theirs) = HandshakeTimer::new(table, waker).reply(&mut channel)? else {
        return Err(TransferError::out_of_turn());
    };
    let mut failures = String::new();
    for medium in ours.media_shared_with(&theirs) {
        let mut propose = |proposal| {
            channel.queue(&proposal);
            HandshakeTimer::new(table, waker).reply(&mut channel)
        };
        let (mut delivery, mut reply) = (delivery_over(medium), propose(SenderMessage::Propose(medium))?);
        if matches!(&reply, ReceiverMessage::Decline(reason) if reason == NO_PUTS) {
            (delivery, reply) = (PieceDelivery::Messages(medium), propose(SenderMessage::ProposeVerbsMessages)?);
        }
        match probe(table, waker, &mut channel, (medium, delivery), reply) {
            Ok((endpoint, transport)) => {
                let path = ucx_path(&transport)?;
                channel.queue(&SenderMessage::Settle { ucx_transport: Some(transport) });
                return Ok(PeerLink {
                    channel,
                    end: SendEndpoint::new(table.page_bytes(), Some((delivery, endpoint))),
                    path,
                });
            }
            Err(TransferError::Link(reason)) => {
                tracing::warn!(peer = %ticket.address, "{medium} does not reach the peer: {reason}");
                failures += &format!("; {medium} failed: {reason}");
            }
            Err(other) => return Err(other),
        }
    }
    if !(ours.tcp && theirs.tcp) {
        let (ours, theirs) = (ours.describe(), theirs.describe());
        return Err(TransferError::Link(format!("no path in common: we have {ours}, and it has {theirs}{failures}")));
    }
    channel.queue(&SenderMessage::Settle { ucx_transport: None });
    Ok(PeerLink { channel, end: SendEndpoint::new(table.page_bytes(), None), path: "tcp".into() })
}

fn connect(timer: &HandshakeTimer, ticket: &Ticket) -> Result<TcpStream, TransferError> {
    let socket = Socket::new(Domain::for_address(ticket.address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    match socket.connect(&ticket.address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error.into()),
        _ => {}
    }
    while socket.peer_addr().is_err() {
        if let Some(error) = socket.take_error()? {
            return Err(error.into());
        }
        timer.waker.sleep(vec![PollFd::new(&socket, PollFlags::OUT)], Some(timer.deadline()?));
    }
    Ok(socket.into())
}

/// Connects as the receiver's `reply` to a proposal says, and returns UCX's name for the transport that worked.
fn probe(
    table: &TransferTable,
    waker: &ThreadWaker,
    channel: &mut FrameChannel,
    (medium, delivery): (Medium, PieceDelivery),
    reply: ReceiverMessage,
) -> Result<(UcxEndpoint, String), TransferError> {
    let mut endpoint = match (reply, table.paths().context(medium)) {
        (ReceiverMessage::Agree { address, windows }, Some(context))
            if windows.is_empty() != (delivery == PieceDelivery::Puts) =>
        {
            #[allow(unsafe_code)]
            // SAFETY: the ticket's issuer is trusted, and has this version of UCX.
            let connected = unsafe { UcxEndpoint::connect(context.clone(), &address, &windows) };
            connected?
        }
        (ReceiverMessage::Decline(reason), _) => return Err(TransferError::Link(reason)),
        _ => return Err(TransferError::out_of_turn()),
    };
    #[allow(unsafe_code)]
    // SAFETY: there is no payload.
    unsafe {
        endpoint.message(PieceId::PROBE.to_header(), &[])?;
    }
    // The shorter limit makes the sender give up while the receiver is still waiting for the next proposal.
    let timer = HandshakeTimer { limit: table.config.peer_timeout / 2, ..HandshakeTimer::new(table, waker) };
    loop {
        while endpoint.progress()? {}
        match channel.receive()? {
            Some(ReceiverMessage::Reached) => break,
            Some(_) => return Err(TransferError::out_of_turn()),
            None => timer.sleep(channel, Some(endpoint.worker()))?,
        }
    }
    let transport = endpoint.transport().ok_or_else(|| TransferError::Link("UCX names no transport".into()))?;
    Ok((endpoint, transport))
}

/// Makes a link as the receiver.
pub fn answer(
    table: &TransferTable,
    waker: &ThreadWaker,
    socket: TcpStream,
) -> Result<PeerLink<Intake>, TransferError> {
    let paths = table.paths();
    let mut channel = FrameChannel::new(socket)?;
    channel.queue(&ReceiverMessage::Welcome(paths.abilities.clone()));
    let mut intake: Intake = None;
    // A sender proposes each medium, verbs perhaps twice, and then settles.
    for _ in 0..Medium::ALL.len() + 2 {
        let timer = HandshakeTimer::new(table, waker);
        let request = loop {
            if let Some((_, worker)) = &mut intake {
                let mut reached = false;
                while worker.progress(|_, _| reached = true) {
                    timer.deadline()?;
                }
                if reached {
                    channel.queue(&ReceiverMessage::Reached);
                }
            }
            match channel.receive()? {
                Some(request) => break request,
                None => timer.sleep(&mut channel, intake.as_mut().map(|(_, worker)| worker))?,
            }
        };
        let (medium, delivery) = match request {
            SenderMessage::Propose(medium) => (medium, delivery_over(medium)),
            SenderMessage::ProposeVerbsMessages => (Medium::Verbs, PieceDelivery::Messages(Medium::Verbs)),
            SenderMessage::Settle { ucx_transport: Some(transport) } if intake.is_some() => {
                return Ok(PeerLink { channel, end: intake, path: ucx_path(&transport)? });
            }
            SenderMessage::Settle { ucx_transport: None } if paths.abilities.tcp => {
                return Ok(PeerLink { channel, end: None, path: "tcp".into() });
            }
            _ => break,
        };
        let context = paths.context(medium).ok_or_else(TransferError::out_of_turn)?;
        intake = None;
        let window = context.window().filter(|_| delivery == PieceDelivery::Puts);
        if delivery == PieceDelivery::Puts && window.is_none() {
            channel.queue(&ReceiverMessage::Decline(NO_PUTS.into()));
            continue;
        }
        match UcxWorker::new(context.clone()).and_then(|worker| Ok((worker.address()?, worker))) {
            Ok((address, worker)) => {
                channel.queue(&ReceiverMessage::Agree { address, windows: window.into_iter().cloned().collect() });
                intake = Some((delivery, worker));
            }
            Err(error) => channel.queue(&ReceiverMessage::Decline(error.to_string())),
        }
    }
    Err(TransferError::out_of_turn())
}

/// What a plain proposal of `medium` means.
fn delivery_over(medium: Medium) -> PieceDelivery {
    if medium == Medium::Verbs { PieceDelivery::Puts } else { PieceDelivery::Messages(medium) }
}

/// The name ends up in metrics and logs, so a peer may not choose it freely.
fn ucx_path(transport: &str) -> Result<Arc<str>, TransferError> {
    let plain = transport.len() <= 16 && transport.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if plain { Ok(format!("ucx/{transport}").into()) } else { Err(TransferError::out_of_turn()) }
}
