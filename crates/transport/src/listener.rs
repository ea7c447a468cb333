//! Takes connections, and gives a thread to those that know this receiver's identity.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use subtle::ConstantTimeEq;

use crate::channel::moved;
use crate::hub::Hub;
use crate::protocol::{Hello, hello};
use crate::wait::Bell;
use crate::{StartError, TransportConfig, receiver};

/// Connections that have yet to say hello. One more displaces the oldest, so idle ones cannot lock peers out.
pub const MAX_STRANGERS: usize = 64;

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

struct Stranger {
    socket: TcpStream,
    hello: Hello,
    heard: usize,
    deadline: Instant,
}

pub fn run(hub: &Arc<Hub>, listener: &TcpListener, bell: &Bell) {
    // Starts UCX now, off the caller's thread, so that neither start-up nor the first transfer waits for it.
    hub.paths();
    let mut strangers: VecDeque<Stranger> = VecDeque::new();
    while !hub.is_stopping() {
        let sockets = strangers.iter().map(|stranger| PollFd::new(&stranger.socket, PollFlags::IN));
        let watched = sockets.chain([PollFd::new(listener, PollFlags::IN)]).collect();
        bell.sleep(watched, strangers.front().map(|oldest| oldest.deadline));

        let deadline = Instant::now() + hub.config.patience;
        match listener.accept().and_then(|(socket, _)| socket.set_nonblocking(true).map(|()| socket)) {
            Ok(socket) => strangers.push_back(Stranger { socket, hello: Hello::default(), heard: 0, deadline }),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => {
                tracing::warn!("cannot accept a transfer connection: {error}");
                // Out of descriptors, the listener stays readable.
                bell.sleep(Vec::new(), Some(Instant::now() + Duration::from_millis(200)));
            }
        }
        strangers = strangers.into_iter().filter_map(|stranger| hear(hub, stranger)).collect();
        if strangers.len() > MAX_STRANGERS {
            strangers.pop_front();
        }
    }
}

/// Returns the stranger if it may still complete its hello.
fn hear(hub: &Arc<Hub>, mut stranger: Stranger) -> Option<Stranger> {
    stranger.heard += moved(stranger.socket.read(&mut stranger.hello[stranger.heard..])).ok()?;
    if stranger.heard < stranger.hello.len() {
        return (Instant::now() < stranger.deadline).then_some(stranger);
    }
    if bool::from(stranger.hello.ct_eq(&hello(&hub.identity))) {
        let shared = hub.clone();
        if let Err(error) = hub.spawn("kv-receive", move |mailbox| receiver::run(&shared, &mailbox, stranger.socket)) {
            tracing::warn!("refused a transfer connection: {error}");
        }
    }
    None
}
