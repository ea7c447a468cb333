//! Agrees on a link's path. The sender proposes media, best first, and keeps the first that carries a probe.

use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use socket2::{Domain, Socket, Type};

use crate::TransferError;
use crate::channel::Channel;
use crate::hub::Hub;
use crate::lane::Lane;
use crate::protocol::{Piece, Reply, Request, Ticket, hello};
use crate::ucx::{Endpoint, Medium, Worker};
use crate::wait::Bell;

/// A connection on which transfers can begin.
pub struct Link<End> {
    pub channel: Channel,
    pub end: End,
    pub path: Arc<str>,
}

/// The receiver's end of a path; `None` on tcp.
pub type Intake = Option<(Medium, Worker)>;

/// The limit on one wait.
struct Timer<'a> {
    hub: &'a Hub,
    bell: &'a Bell,
    started: Instant,
    limit: Duration,
}

impl<'a> Timer<'a> {
    fn new(hub: &'a Hub, bell: &'a Bell) -> Self {
        Self { hub, bell, started: Instant::now(), limit: hub.config.patience }
    }

    /// The deadline, while it is still worth waiting.
    fn deadline(&self) -> Result<Instant, TransferError> {
        if self.hub.is_stopping() {
            return Err(TransferError::Cancelled);
        }
        if self.started.elapsed() >= self.limit {
            return Err(TransferError::silence(self.limit));
        }
        Ok(self.started + self.limit)
    }

    fn sleep(&self, channel: &mut Channel, worker: Option<&mut Worker>) -> Result<(), TransferError> {
        channel.flush()?;
        self.bell.sleep_on_link(channel, worker, self.started.elapsed(), Some(self.deadline()?));
        Ok(())
    }

    /// The next reply. `Reached` is skipped: here it can only be for a probe that was given up.
    fn reply(&self, channel: &mut Channel) -> Result<Reply, TransferError> {
        loop {
            match channel.receive()? {
                Some(Reply::Reached) => {}
                Some(reply) => return Ok(reply),
                None => self.sleep(channel, None)?,
            }
        }
    }
}

pub fn dial(hub: &Hub, bell: &Bell, ticket: &Ticket) -> Result<Link<Lane>, TransferError> {
    let ours = &hub.paths().abilities;
    let mut channel = Channel::new(connect(&Timer::new(hub, bell), ticket)?)?;
    channel.queue_bytes(&hello(&ticket.receiver));
    let Reply::Welcome(theirs) = Timer::new(hub, bell).reply(&mut channel)? else {
        return Err(TransferError::out_of_turn());
    };
    let mut failures = String::new();
    for medium in ours.media_shared_with(&theirs) {
        channel.queue(&Request::Propose(medium));
        let reply = Timer::new(hub, bell).reply(&mut channel)?;
        match probe(hub, bell, &mut channel, medium, reply) {
            Ok((endpoint, transport)) => {
                let path = ucx_path(&transport)?;
                channel.queue(&Request::Settle { ucx_transport: Some(transport) });
                return Ok(Link { channel, end: Lane::new(hub.memory.arena.clone(), Some((medium, endpoint))), path });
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
    channel.queue(&Request::Settle { ucx_transport: None });
    Ok(Link { channel, end: Lane::new(hub.memory.arena.clone(), None), path: "tcp".into() })
}

fn connect(timer: &Timer, ticket: &Ticket) -> Result<TcpStream, TransferError> {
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
        timer.bell.sleep(vec![PollFd::new(&socket, PollFlags::OUT)], Some(timer.deadline()?));
    }
    Ok(socket.into())
}

/// Connects as the receiver's `reply` to a proposal says, and returns UCX's name for the transport that worked.
fn probe(
    hub: &Hub,
    bell: &Bell,
    channel: &mut Channel,
    medium: Medium,
    reply: Reply,
) -> Result<(Endpoint, String), TransferError> {
    let mut endpoint = match (reply, hub.paths().context(medium)) {
        (Reply::Agree { address, windows }, Some(context)) if windows.is_empty() != (medium == Medium::Verbs) => {
            #[allow(unsafe_code)]
            // SAFETY: the ticket's issuer is trusted, and has this version of UCX.
            let connected = unsafe { Endpoint::connect(context.clone(), &address, &windows) };
            connected?
        }
        (Reply::Decline(reason), _) => return Err(TransferError::Link(reason)),
        _ => return Err(TransferError::out_of_turn()),
    };
    #[allow(unsafe_code)]
    // SAFETY: there is no payload.
    unsafe {
        endpoint.message(Piece::PROBE.to_header(), &[])?;
    }
    // Gives up while the receiver is still waiting for the next proposal.
    let timer = Timer { limit: hub.config.patience / 2, ..Timer::new(hub, bell) };
    loop {
        while endpoint.progress()? {}
        match channel.receive()? {
            Some(Reply::Reached) => break,
            Some(_) => return Err(TransferError::out_of_turn()),
            None => timer.sleep(channel, Some(endpoint.worker()))?,
        }
    }
    let transport = endpoint.transport().ok_or_else(|| TransferError::Link("UCX names no transport".into()))?;
    Ok((endpoint, transport))
}

pub fn answer(hub: &Hub, bell: &Bell, socket: TcpStream) -> Result<Link<Intake>, TransferError> {
    let paths = hub.paths();
    let mut channel = Channel::new(socket)?;
    channel.queue(&Reply::Welcome(paths.abilities.clone()));
    let mut intake: Intake = None;
    for _ in 0..=Medium::ALL.len() {
        let timer = Timer::new(hub, bell);
        let request = loop {
            if let Some((_, worker)) = &mut intake {
                let mut reached = false;
                while worker.progress(|_, _| reached = true) {
                    timer.deadline()?;
                }
                if reached {
                    channel.queue(&Reply::Reached);
                }
            }
            match channel.receive()? {
                Some(request) => break request,
                None => timer.sleep(&mut channel, intake.as_mut().map(|(_, worker)| worker))?,
            }
        };
        match request {
            Request::Propose(medium) => {
                let context = paths.context(medium).ok_or_else(TransferError::out_of_turn)?;
                intake = None;
                match Worker::new(context.clone()).and_then(|worker| Ok((worker.address()?, worker))) {
                    Ok((address, worker)) => {
                        channel.queue(&Reply::Agree { address, windows: context.windows() });
                        intake = Some((medium, worker));
                    }
                    Err(error) => channel.queue(&Reply::Decline(error.to_string())),
                }
            }
            Request::Settle { ucx_transport: Some(transport) } if intake.is_some() => {
                return Ok(Link { channel, end: intake, path: ucx_path(&transport)? });
            }
            Request::Settle { ucx_transport: None } if paths.abilities.tcp => {
                return Ok(Link { channel, end: None, path: "tcp".into() });
            }
            _ => break,
        }
    }
    Err(TransferError::out_of_turn())
}

/// The name ends up in metrics and logs, so a peer may not choose it freely.
fn ucx_path(transport: &str) -> Result<Arc<str>, TransferError> {
    let plain = transport.len() <= 16 && transport.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    plain.then(|| format!("ucx/{transport}").into()).ok_or_else(TransferError::out_of_turn)
}
