//! Takes connections, and gives a thread to those that know this receiver's identity.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use subtle::ConstantTimeEq;

use crate::channel::moved;
use crate::protocol::{Hello, hello};
use crate::table::TransferTable;
use crate::wait::ThreadWaker;
use crate::{StartError, TransportConfig, receiver};

/// The most connections that have yet to say hello. One more displaces the oldest, so idle ones cannot lock peers out.
pub const MAX_PENDING_HELLOS: usize = 64;

pub fn bind(config: &TransportConfig) -> Result<TcpListener, StartError> {
    let bind = |port| TcpListener::bind(SocketAddr::new(config.bind, port));
    let taken = |result: &io::Result<_>| matches!(result, Err(error) if error.kind() == ErrorKind::AddrInUse);
    let (first, last) = config.ports.map_or((0, 0), |ports| (ports.first, ports.last));
    let listener = (first..last).map(bind).find(|result| !taken(result)).unwrap_or_else(|| bind(last));
    let listener = listener.map_err(|cause| {
        let ports = config.ports.map(|ports| format!(", ports {ports}")).unwrap_or_default();
        StartError::Listen { address: format!("{}{ports}", config.bind), cause }
    })?;
    listener.set_nonblocking(true).map_err(StartError::System)?;
    Ok(listener)
}

struct PendingHello {
    socket: TcpStream,
    hello: Hello,
    heard: usize,
    deadline: Instant,
}

pub fn run(table: &Arc<TransferTable>, listener: &TcpListener, waker: &ThreadWaker) {
    // UCX starts here, off the caller's thread, so that neither start-up nor the first transfer waits for it.
    table.paths();
    let mut waiting: VecDeque<PendingHello> = VecDeque::new();
    while !table.is_stopping() {
        let sockets = waiting.iter().map(|pending| PollFd::new(&pending.socket, PollFlags::IN));
        let watched = sockets.chain([PollFd::new(listener, PollFlags::IN)]).collect();
        waker.sleep(watched, waiting.front().map(|oldest| oldest.deadline));

        let deadline = Instant::now() + table.config.peer_timeout;
        match listener.accept().and_then(|(socket, _)| socket.set_nonblocking(true).map(|()| socket)) {
            Ok(socket) => waiting.push_back(PendingHello { socket, hello: Hello::default(), heard: 0, deadline }),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => {
                tracing::warn!("cannot accept a transfer connection: {error}");
                // When the process is out of descriptors the listener stays readable, so the loop would spin.
                waker.sleep(Vec::new(), Some(Instant::now() + Duration::from_millis(200)));
            }
        }
        waiting = waiting.into_iter().filter_map(|pending| read_hello(table, pending)).collect();
        if waiting.len() > MAX_PENDING_HELLOS {
            waiting.pop_front();
        }
    }
}

/// Reads more of a hello. Returns the connection if its hello is incomplete and it still has time.
fn read_hello(table: &Arc<TransferTable>, mut pending: PendingHello) -> Option<PendingHello> {
    pending.heard += moved(pending.socket.read(&mut pending.hello[pending.heard..])).ok()?;
    if pending.heard < pending.hello.len() {
        return (Instant::now() < pending.deadline).then_some(pending);
    }
    if bool::from(pending.hello.ct_eq(&hello(&table.identity))) {
        let shared = table.clone();
        if let Err(error) = table.spawn("kv-receive", move |mailbox| receiver::run(&shared, &mailbox, pending.socket)) {
            tracing::warn!("refused a transfer connection: {error}");
        }
    }
    None
}
