//! Two ranks agree on a path. Both do the same: they try each medium that they share, and keep the first that works.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::RankLink;
use super::duplex::Duplex;
use crate::channel::moved;
use crate::paths::Paths;
use crate::protocol::{Abilities, decode, encode};
use crate::ucx::{Medium, UcxEndpoint, UcxWorker};
use crate::{StartError, TransportConfig, TransportKind};

const PAUSE: Duration = Duration::from_micros(200);

/// The paths that this process has to other ranks.
pub struct RankPaths {
    paths: Paths,
    peer_timeout: Duration,
}

impl RankPaths {
    pub fn new(config: &TransportConfig) -> Result<Self, StartError> {
        // Shared memory has the least delay. UCX's tcp is left out: it may hold sent bytes until it is next polled.
        let paths = match config.kind {
            TransportKind::Tcp => Paths::tcp_only(),
            TransportKind::Rdma => Paths::with_ucx(config, &[Medium::Verbs], None)
                .map_err(|reason| StartError::Unavailable { kind: config.kind, reason })?,
            TransportKind::Auto | TransportKind::Ucx => {
                let paths = Paths::with_ucx(config, &[Medium::SharedMemory, Medium::Verbs], None);
                let mut paths = paths.unwrap_or_else(|_| Paths::tcp_only());
                paths.abilities.tcp = true;
                paths
            }
        };
        Ok(Self { paths, peer_timeout: config.peer_timeout })
    }

    /// Blocks until the rank at the other end, which must be trusted, has done the same. Up to `links_before`
    /// other links of the group may have to be made first, and each may wait out its probes.
    pub fn link(&self, socket: TcpStream, links_before: usize) -> io::Result<RankLink> {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        let ours = &self.paths.abilities;
        let theirs: Abilities = swap(&socket, ours, self.peer_timeout * (3 + links_before as u32), || {})?;
        for medium in ours.media_shared_with(&theirs) {
            match self.try_medium(&socket, medium)? {
                Ok(duplex) => return Ok(RankLink { socket, ucx: Some(duplex) }),
                Err(reason) => tracing::warn!("{medium} does not reach another rank: {reason}"),
            }
        }
        if !(ours.tcp && theirs.tcp) {
            let (ours, theirs) = (ours.describe(), theirs.describe());
            return Err(io::Error::other(format!("no path works: we have {ours}, and it has {theirs}")));
        }
        Ok(RankLink { socket, ucx: None })
    }

    /// Tries one medium. After an inner error, which both ranks get together, the socket is still fit for another try.
    fn try_medium(&self, socket: &TcpStream, medium: Medium) -> io::Result<io::Result<Duplex>> {
        let context = self.paths.context(medium).ok_or(ErrorKind::Unsupported)?;
        let intake = UcxWorker::new(context.clone()).and_then(|worker| Ok((worker.address()?, worker)));
        let address =
            swap(socket, &intake.as_ref().ok().map(|(address, _)| address.clone()), self.peer_timeout, || {})?;
        let mut duplex = intake.map_err(io::Error::other).and_then(|(_, intake)| {
            let address = address.ok_or_else(|| io::Error::other("it cannot open its end"))?;
            #[allow(unsafe_code)]
            // SAFETY: the other rank is trusted, and has this version of UCX.
            let endpoint = unsafe { UcxEndpoint::connect(context.clone(), &address, &[]) }.map_err(io::Error::other)?;
            self.probe(Duplex::new(medium, endpoint, intake))
        });
        // The other rank's probe may still need this one's workers.
        let works = swap(socket, &duplex.is_ok(), self.peer_timeout, || {
            if let Ok(duplex) = &mut duplex {
                duplex.serve_workers();
            }
        })?;
        if duplex.is_ok() && !works {
            return Ok(Err(io::Error::other("it heard nothing")));
        }
        Ok(duplex)
    }

    /// Sends one byte and waits for one.
    fn probe(&self, mut duplex: Duplex) -> io::Result<Duplex> {
        #[allow(unsafe_code)]
        // SAFETY: the byte is static.
        unsafe {
            duplex.write(b"?")?;
        }
        let (deadline, mut heard) = (Instant::now() + self.peer_timeout / 2, false);
        while !(heard && duplex.is_idle()) {
            pause(deadline)?;
            duplex.progress()?;
            if heard {
                duplex.serve_workers();
            } else {
                heard = duplex.read(&mut [0])? > 0;
            }
        }
        Ok(duplex)
    }
}

/// Trades one message for the other rank's, and reads nothing past it.
fn swap<T>(mut socket: &TcpStream, ours: &T, limit: Duration, mut meanwhile: impl FnMut()) -> io::Result<T>
where
    T: Serialize + DeserializeOwned,
{
    let deadline = Instant::now() + limit;
    let body = encode(ours, Vec::new());
    let length = u16::try_from(body.len()).map_err(io::Error::other)?;
    let mut unsent = &[&length.to_le_bytes()[..], &body].concat()[..];
    let (mut frame, mut filled) = (vec![0; 2], 0);
    loop {
        if !unsent.is_empty() {
            unsent = &unsent[moved(socket.write(unsent))?..];
        }
        if filled < frame.len() {
            filled += moved(socket.read(&mut frame[filled..]))?;
        }
        if filled == 2 {
            frame.resize(2 + usize::from(u16::from_le_bytes([frame[0], frame[1]])), 0);
        }
        if unsent.is_empty() && filled == frame.len() {
            return decode(&frame[2..]).ok_or_else(|| io::Error::other("the other rank's message is malformed"));
        }
        meanwhile();
        pause(deadline)?;
    }
}

fn pause(deadline: Instant) -> io::Result<()> {
    std::thread::sleep(PAUSE);
    if Instant::now() < deadline { Ok(()) } else { Err(ErrorKind::TimedOut.into()) }
}
