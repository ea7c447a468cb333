//! Small, frequent exchanges among the ranks of a group, over tcp connections that stay open.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

/// A peer that is about as fast as this rank answers within this time, and waking from a sleep would take as long.
const SPIN: Duration = Duration::from_micros(200);

/// A connection to another rank. It has no timeout: the group ends every rank when one falls silent.
pub struct RankLink(TcpStream);

impl RankLink {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self(stream))
    }
}

/// What is still to be written to one peer and read from it.
pub struct Trade<'a> {
    pub link: &'a RankLink,
    pub outgoing: &'a [u8],
    pub incoming: &'a mut [u8],
}

impl Trade<'_> {
    fn advance(&mut self) -> io::Result<bool> {
        let mut stream = &self.link.0;
        let written = if self.outgoing.is_empty() { 0 } else { ready(stream.write(self.outgoing))? };
        let read = if self.incoming.is_empty() { 0 } else { ready(stream.read(self.incoming))? };
        self.outgoing = &self.outgoing[written..];
        self.incoming = &mut std::mem::take(&mut self.incoming)[read..];
        Ok(written + read > 0)
    }

    fn awaited(&self) -> PollFlags {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::OUT, !self.outgoing.is_empty());
        flags.set(PollFlags::IN, !self.incoming.is_empty());
        flags
    }
}

fn ready(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
        other => other,
    }
}

/// Carries out all the trades at once, so that two ranks that both write much cannot block each other.
pub fn exchange(mut trades: Vec<Trade>) -> io::Result<()> {
    let mut moved = Instant::now();
    loop {
        for trade in &mut trades {
            if trade.advance()? {
                moved = Instant::now();
            }
        }
        trades.retain(|trade| !trade.awaited().is_empty());
        if trades.is_empty() {
            return Ok(());
        } else if moved.elapsed() < SPIN {
            std::thread::yield_now();
        } else {
            let mut awaited: Vec<PollFd> = trades.iter().map(|it| PollFd::new(&it.link.0, it.awaited())).collect();
            rustix::io::retry_on_intr(|| poll(&mut awaited, None))?;
        }
    }
}
