//! What a worker's flags say about its transport.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TransportConfig {
    pub kind: TransportKind,
    /// The only address listened on.
    pub bind: IpAddr,
    /// The address that tickets tell peers to dial.
    pub advertise: IpAddr,
    /// The ports to listen on. With `None`, any free port is used.
    pub ports: Option<PortRange>,
    /// The RDMA devices to use, such as `mlx5_0:1`. If the list is empty, all are used.
    pub rdma_devices: Vec<String>,
    /// How long a peer may stay silent while it owes an answer. Waiting for the caller's next `send` is not timed.
    pub peer_timeout: Duration,
}

impl Default for TransportConfig {
    fn default() -> Self {
        Self {
            kind: TransportKind::Auto,
            bind: Ipv4Addr::LOCALHOST.into(),
            advertise: Ipv4Addr::LOCALHOST.into(),
            ports: None,
            rdma_devices: Vec::new(),
            peer_timeout: Duration::from_secs(10),
        }
    }
}

/// The value of `--transport`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum TransportKind {
    /// RDMA where both ends have it, UCX shared memory on one host, and otherwise tcp.
    #[default]
    Auto,
    /// RDMA, with no fallback.
    Rdma,
    /// The best medium that UCX has, down to its own tcp.
    Ucx,
    /// Plain sockets. UCX is never loaded.
    Tcp,
}

impl TransportKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Rdma => "rdma",
            Self::Ucx => "ucx",
            Self::Tcp => "tcp",
        }
    }
}

impl FromStr for TransportKind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let kinds = [Self::Auto, Self::Rdma, Self::Ucx, Self::Tcp];
        kinds.into_iter().find(|kind| kind.name() == text).ok_or_else(|| "expected auto, rdma, ucx or tcp".into())
    }
}

impl fmt::Display for TransportKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// The value of `--transfer-ports`: `7000-7015`, or one port. Both ends are included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortRange {
    pub first: u16,
    pub last: u16,
}

impl FromStr for PortRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.parse(), last.parse()) {
            (Ok(first @ 1..), Ok(last)) if first <= last => Ok(Self { first, last }),
            _ => Err("expected a port from 1 to 65535, or a rising range such as 7000-7015".into()),
        }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.first, self.last)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_parse_and_print_back() {
        for text in ["auto", "rdma", "ucx", "tcp"] {
            assert_eq!(text.parse::<TransportKind>().unwrap().to_string(), text);
        }
        assert!("TCP".parse::<TransportKind>().is_err());
        assert_eq!("7000-7015".parse::<PortRange>().unwrap().to_string(), "7000-7015");
        assert_eq!("7000".parse(), Ok(PortRange { first: 7000, last: 7000 }));
        for bad in ["", "0", "0-5", "9-8", "1-65536", "a-b", "1-2-3", "-5"] {
            assert!(bad.parse::<PortRange>().is_err(), "{bad}");
        }
    }
}
