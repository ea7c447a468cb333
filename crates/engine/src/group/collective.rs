//! A rank's connections to the others of its stage, and to its neighbours in the pipeline.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::time::Instant;

use baton_model::{Collective, Result};
use baton_transport::exchange::{RankLink, RankPaths, Trade, exchange};

use super::protocol::{self, Greeting, SILENCE_TIMEOUT};
use super::{GroupShape, lost};

pub struct RankLinks {
    shape: GroupShape,
    member: usize,
    /// The link to each member, by its number.
    links: BTreeMap<usize, RankLink>,
    own_part: Vec<u8>,
}

impl RankLinks {
    /// Connects to the lower-numbered members that this one works with, and accepts connections from the higher ones.
    pub fn connect(
        greeting: &Greeting,
        listener: &TcpListener,
        roster: &[SocketAddr],
        paths: &RankPaths,
    ) -> io::Result<Self> {
        let (shape, member) = (greeting.shape, greeting.member);
        let related = |&other: &usize| {
            other != member && (other / shape.ranks == member / shape.ranks || other.abs_diff(member) == shape.ranks)
        };
        let mut sockets = BTreeMap::new();
        for other in (0..member).filter(related) {
            let stream = TcpStream::connect_timeout(&roster[other], SILENCE_TIMEOUT)?;
            protocol::send(&stream, greeting, &[])?;
            sockets.insert(other, stream);
        }
        let deadline = Instant::now() + 3 * SILENCE_TIMEOUT;
        while (member..shape.members()).filter(related).any(|other| !sockets.contains_key(&other)) {
            let (stream, theirs) = protocol::accept(listener, greeting.token, deadline, || Ok(()))?;
            sockets.insert(theirs.member, stream);
        }
        // Every rank goes in rising order, so no two wait for each other.
        let links = sockets.into_iter().map(|(other, socket)| Ok((other, paths.link(socket, member + other)?)));
        let links: BTreeMap<_, _> = links.collect::<io::Result<_>>()?;
        let paths: Vec<_> = links.iter().map(|(other, link)| format!("{other}:{}", link.path())).collect();
        tracing::info!(rank = member, links = paths.join(" "), "linked to the other ranks");
        Ok(Self { shape, member, links, own_part: Vec::new() })
    }

    fn trade_with(&mut self, other: usize, outgoing: &[u8], incoming: &mut [u8]) -> Result<()> {
        let link = self.links.get_mut(&other).ok_or_else(|| lost("the pipeline", "it has no such stage"))?;
        trade(&mut [Trade { link, outgoing, incoming }])
    }
}

fn trade(trades: &mut [Trade]) -> Result<()> {
    exchange(trades).map_err(|error| lost("lost another rank", error))
}

impl Collective for RankLinks {
    fn all_gather(&mut self, bytes: &mut [u8], parts: &[Range<usize>]) -> Result<()> {
        let first = self.member - self.member % self.shape.ranks;
        self.own_part.clear();
        self.own_part.extend(&bytes[parts[self.member - first].clone()]);
        let (mut rest, mut taken, mut trades) = (bytes, 0, Vec::new());
        // Parts come in the order of their ranks.
        for (other, link) in self.links.range_mut(first..first + self.shape.ranks) {
            let part = &parts[other - first];
            let incoming;
            (incoming, rest) = rest[part.start - taken..].split_at_mut(part.len());
            taken = part.end;
            trades.push(Trade { link, outgoing: &self.own_part, incoming });
        }
        trade(&mut trades)
    }

    fn all_to_all(&mut self, outgoing: &[&[u8]], incoming: &mut [&mut [u8]]) -> Result<()> {
        let first = self.member - self.member % self.shape.ranks;
        let mut trades = Vec::new();
        for (other, link) in self.links.range_mut(first..first + self.shape.ranks) {
            trades.push(Trade {
                link,
                outgoing: outgoing[other - first],
                incoming: std::mem::take(&mut incoming[other - first]),
            });
        }
        trade(&mut trades)
    }

    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.trade_with(self.member + self.shape.ranks, bytes, &mut [])
    }

    fn receive(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.trade_with(self.member - self.shape.ranks, &[], bytes)
    }
}
