//! Where entries are kept.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use redis::{ConnectionInfo, IntoConnectionInfo};

#[derive(Clone, Debug)]
pub enum StoreConfig {
    /// A folder, which several workers may share. The least recently used entries go once it exceeds `max_bytes`.
    Folder { path: PathBuf, max_bytes: u64 },
    /// A Redis or Valkey server, whose own `maxmemory` policy evicts.
    Redis(RedisUrl),
}

impl fmt::Display for StoreConfig {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder { path, .. } => path.display().fmt(formatter),
            Self::Redis(url) => url.fmt(formatter),
        }
    }
}

/// A URL such as `redis://[user:password@]host[:port][/database]` or `unix:///path`. It prints without its credentials.
#[derive(Clone)]
pub struct RedisUrl(pub(crate) ConnectionInfo);

impl FromStr for RedisUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let expected = "expected redis://[user:password@]host[:port][/database] or unix:///path (TLS is not supported)";
        text.into_connection_info().map(Self).map_err(|_| expected.into())
    }
}

impl fmt::Display for RedisUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.addr().fmt(formatter)
    }
}

impl fmt::Debug for RedisUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "RedisUrl({self})")
    }
}
