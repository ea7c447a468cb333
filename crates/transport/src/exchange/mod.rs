//! Small, frequent exchanges among the ranks of a group, over links that stay open.

mod duplex;
mod negotiate;

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::channel::moved;
use crate::wait::nap;
use duplex::Duplex;
pub use negotiate::RankPaths;

/// A peer that is about as fast as this rank answers within this time, and waking from a sleep would take as long.
const SPIN: Duration = Duration::from_micros(200);
/// A message that fails after it has left wakes no descriptor. Both ranks would then wait for ever, unless they look.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// A stream of bytes to and from another rank. It has no timeout: the group ends every rank when one falls silent.
pub struct RankLink {
    /// The socket carries the bytes if UCX does not. Otherwise it only shows when the peer is gone.
    socket: TcpStream,
    ucx: Option<Duplex>,
}

impl RankLink {
    /// The path's name, such as `tcp` or `ucx/sysv`.
    pub fn path(&self) -> String {
        let transport = self.ucx.as_ref().and_then(Duplex::transport);
        transport.map_or("tcp".into(), |transport| format!("ucx/{transport}"))
    }
}

/// What is still to be written to one peer and read from it.
pub struct Trade<'a> {
    pub link: &'a mut RankLink,
    pub outgoing: &'a [u8],
    pub incoming: &'a mut [u8],
}

impl Trade<'_> {
    /// Writes and reads what it can without waiting, and says whether anything moved.
    fn advance(&mut self) -> io::Result<bool> {
        let RankLink { socket, ucx } = &mut *self.link;
        let (written, read, busy) = match ucx {
            Some(duplex) => {
                #[allow(unsafe_code)]
                // SAFETY: `exchange` returns only once the link is idle or destroyed.
                let written = unsafe { duplex.write(self.outgoing)? };
                (written, duplex.read(self.incoming)?, duplex.progress()?)
            }
            None => {
                let written = if self.outgoing.is_empty() { 0 } else { moved(socket.write(self.outgoing))? };
                (written, if self.incoming.is_empty() { 0 } else { moved(socket.read(self.incoming))? }, false)
            }
        };
        self.outgoing = &self.outgoing[written..];
        self.incoming = &mut std::mem::take(&mut self.incoming)[read..];
        Ok(busy || written + read > 0)
    }

    fn is_done(&self) -> bool {
        self.outgoing.is_empty() && self.incoming.is_empty() && self.link.ucx.as_ref().is_none_or(Duplex::is_idle)
    }

    /// Adds what to sleep on to `watched`. Returns false if some of the work wakes no descriptor, and must be polled.
    fn watch<'a>(&'a mut self, watched: &mut Vec<PollFd<'a>>) -> io::Result<bool> {
        let RankLink { socket, ucx } = &mut *self.link;
        let Some(duplex) = ucx else {
            let mut flags = PollFlags::empty();
            flags.set(PollFlags::OUT, !self.outgoing.is_empty());
            flags.set(PollFlags::IN, !self.incoming.is_empty());
            watched.push(PollFd::new(socket, flags));
            return Ok(true);
        };
        if moved(socket.read(&mut [0]))? > 0 {
            return Err(io::Error::other("the other rank spoke out of turn"));
        }
        watched.push(PollFd::new(socket, PollFlags::IN));
        Ok(duplex.watch(!self.incoming.is_empty(), watched))
    }
}

/// Carries out all the trades at once, so that two ranks that both write much cannot block each other. After an error
/// the links are closed.
pub fn exchange(trades: &mut [Trade]) -> io::Result<()> {
    carry_out(trades).inspect_err(|_| {
        for Trade { link, .. } in trades {
            link.ucx = None;
            let _ = link.socket.shutdown(Shutdown::Both);
        }
    })
}

fn carry_out(trades: &mut [Trade]) -> io::Result<()> {
    let mut last_activity = Instant::now();
    loop {
        for trade in trades.iter_mut().filter(|trade| !trade.is_done()) {
            if trade.advance()? {
                last_activity = Instant::now();
            }
        }
        if trades.iter().all(Trade::is_done) {
            return Ok(());
        } else if last_activity.elapsed() < SPIN {
            std::thread::yield_now();
        } else {
            sleep(trades, last_activity.elapsed())?;
        }
    }
}

fn sleep(trades: &mut [Trade], quiet_for: Duration) -> io::Result<()> {
    let (mut watched, mut signalled) = (Vec::new(), true);
    for trade in trades.iter_mut().filter(|trade| !trade.is_done()) {
        signalled &= trade.watch(&mut watched)?;
    }
    let timeout = Timespec::try_from(if signalled { LONGEST_SLEEP } else { nap(quiet_for) }).ok();
    rustix::io::retry_on_intr(|| poll(&mut watched, timeout.as_ref()))?;
    Ok(())
}
