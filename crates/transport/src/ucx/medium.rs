//! The families of UCX transports that can carry pages.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A family of UCX transports, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Medium {
    /// Reliable RDMA connections, which are the only medium on which the sender writes the pages itself.
    Verbs,
    SharedMemory,
    /// UCX's own tcp.
    Socket,
}

impl Medium {
    pub const ALL: [Self; 3] = [Self::Verbs, Self::SharedMemory, Self::Socket];

    /// The most bytes that one message carries.
    pub fn message_limit(self) -> usize {
        match self {
            // This fits one of UCX's segments, as the limits of the other media do.
            Self::Verbs => 8000,
            // A queue entry holds its length in 16 bits, and UCX does not check that a segment fits.
            Self::SharedMemory => 63 << 10,
            Self::Socket => 512 << 10,
        }
    }

    pub(super) fn of(transport: &str) -> Option<Self> {
        match transport {
            "sysv" | "posix" => Some(Self::SharedMemory),
            "tcp" => Some(Self::Socket),
            // This leaves out `rc_gda`, with which a GPU's kernels drive the NIC.
            "rc_verbs" | "rc_mlx5" => Some(Self::Verbs),
            _ => None,
        }
    }
}

impl fmt::Display for Medium {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Verbs => "RDMA",
            Self::SharedMemory => "UCX shared memory",
            Self::Socket => "UCX tcp",
        })
    }
}
