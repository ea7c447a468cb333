use std::fmt;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;

/// Below the ports that the kernel hands out itself, so that no outgoing connection takes ours.
const CANDIDATES: Range<u16> = 12_000..30_000;

/// A free TCP port that no other test gets while this lives, so a server can be restarted on it.
pub struct Port {
    pub number: u16,
    /// The UDP port of the same number is the claim, which also holds against other test processes.
    _claim: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        let claim = |_| {
            let number = rand::random_range(CANDIDATES);
            let _claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            Some(Self { number, _claim })
        };
        (0..1000).find_map(claim).expect("no free port")
    }
}

impl fmt::Display for Port {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(formatter)
    }
}
