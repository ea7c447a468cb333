//! ZeroMQ's addresses.

use std::fmt;
use std::str::FromStr;

/// `tcp://HOST:PORT`, with an IPv6 host in brackets. The host `*` means every address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ZmqEndpoint {
    /// Without brackets.
    pub host: String,
    pub port: u16,
}

impl ZmqEndpoint {
    /// vLLM's publisher listens at such an endpoint, and connects to any other.
    pub fn is_wildcard(&self) -> bool {
        matches!(self.host.as_str(), "*" | "::" | "0.0.0.0")
    }

    pub(crate) fn address(&self) -> (&str, u16) {
        (if self.host == "*" { "0.0.0.0" } else { &self.host }, self.port)
    }
}

impl FromStr for ZmqEndpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = text.strip_prefix("tcp://").and_then(|rest| {
            let (host, port) = rest.rsplit_once(':')?;
            let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
            Some(Self { host: host.to_owned(), port: port.parse().ok()? }).filter(|_| !host.is_empty())
        });
        parsed.ok_or_else(|| format!("{text:?} is not an endpoint of the form tcp://HOST:PORT"))
    }
}

impl fmt::Display for ZmqEndpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(formatter, "tcp://[{host}]:{port}")
        } else {
            write!(formatter, "tcp://{host}:{port}")
        }
    }
}
