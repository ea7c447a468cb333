//! A rank's connections to the others of its stage, and to its neighbours in the pipeline.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::time::Instant;

use baton_model::{Collective, Result};
use baton_transport::exchange::{RankLink, Trade, exchange};

use crate::protocol::{self, Greeting, SILENCE};
use crate::{Shape, lost};

pub struct Links {
    shape: Shape,
    member: usize,
    /// By member number.
    links: BTreeMap<usize, RankLink>,
    own_part: Vec<u8>,
}

impl Links {
    /// Dials the lower members that this one works with, and takes calls from the higher ones.
    pub fn connect(greeting: &Greeting, listener: &TcpListener, roster: &[SocketAddr]) -> io::Result<Self> {
        let (shape, member) = (greeting.shape, greeting.member);
        let related = |&other: &usize| {
            other != member && (other / shape.ranks == member / shape.ranks || other.abs_diff(member) == shape.ranks)
        };
        let mut links = BTreeMap::new();
        for other in (0..member).filter(related) {
            let stream = TcpStream::connect_timeout(&roster[other], SILENCE)?;
            protocol::send(&stream, greeting, &[])?;
            links.insert(other, RankLink::new(stream)?);
        }
        let deadline = Instant::now() + 3 * SILENCE;
        while (member..shape.members()).filter(related).any(|other| !links.contains_key(&other)) {
            let (stream, theirs) = protocol::accept(listener, greeting.pass, deadline, || Ok(()))?;
            links.insert(theirs.member, RankLink::new(stream)?);
        }
        Ok(Self { shape, member, links, own_part: Vec::new() })
    }
}

fn trade(trades: Vec<Trade>) -> Result<()> {
    exchange(trades).map_err(|error| lost("lost another rank", error))
}

impl Collective for Links {
    fn all_gather(&mut self, bytes: &mut [u8], parts: &[Range<usize>]) -> Result<()> {
        let rank = self.member % self.shape.ranks;
        self.own_part.clear();
        self.own_part.extend(&bytes[parts[rank].clone()]);
        let (mut rest, mut taken, mut trades) = (bytes, 0, Vec::new());
        // Parts come in the order of their ranks.
        for (other, part) in parts.iter().enumerate().filter(|&(other, _)| other != rank) {
            let incoming;
            (incoming, rest) = rest[part.start - taken..].split_at_mut(part.len());
            taken = part.end;
            trades.push(Trade { link: &self.links[&(self.member - rank + other)], outgoing: &self.own_part, incoming });
        }
        trade(trades)
    }

    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        trade(vec![Trade { link: &self.links[&(self.member + self.shape.ranks)], outgoing: bytes, incoming: &mut [] }])
    }

    fn receive(&mut self, bytes: &mut [u8]) -> Result<()> {
        trade(vec![Trade { link: &self.links[&(self.member - self.shape.ranks)], outgoing: &[], incoming: bytes }])
    }
}
