//! What two transports say to each other. Every path speaks this over one tcp connection; only the pieces of pages
//! travel differently.

use std::net::SocketAddr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::TransferError;
use crate::ucx::{Medium, MemoryRegion, MessageHeader, RemoteWindow};

const VERSION: u8 = 1;
const MAGIC: &[u8; 7] = b"BATONKV";

/// The most pages in one transfer.
pub const MAX_SLOTS: usize = 1 << 18;

/// Names one run of a receiver. Only its tickets reveal it, so it also admits a peer to a link.
pub type ReceiverId = [u8; 16];

/// The first bytes on a connection. Their length is fixed, so a stranger can make us buffer no more.
pub type Hello = [u8; 24];

pub fn hello(receiver: &ReceiverId) -> Hello {
    let mut hello = [VERSION; 24];
    hello[..7].copy_from_slice(MAGIC);
    hello[8..].copy_from_slice(receiver);
    hello
}

/// The right to fill one offer's slots, once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OfferClaim {
    pub offer: u64,
    pub secret: [u8; 16],
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    pub address: SocketAddr,
    pub receiver: ReceiverId,
    pub claim: OfferClaim,
    pub slots: usize,
    pub page_bytes: usize,
}

impl Ticket {
    pub fn to_bytes(&self) -> Vec<u8> {
        encode(self, vec![VERSION])
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, TransferError> {
        let damaged = || TransferError::Invalid("the ticket is damaged".into());
        match bytes.split_first().ok_or_else(damaged)? {
            (&VERSION, body) => decode(body).filter(|ticket: &Self| ticket.slots <= MAX_SLOTS).ok_or_else(damaged),
            (other, _) => Err(TransferError::Invalid(format!("the ticket has version {other}, not {VERSION}"))),
        }
    }
}

/// The `index`th piece of a transfer, counting through its slots in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PieceId {
    pub transfer: u64,
    pub index: u32,
}

impl PieceId {
    /// Sent over a new UCX connection to test it. Transfers are numbered from 1.
    pub const PROBE: Self = Self { transfer: 0, index: 0 };

    pub fn to_header(self) -> MessageHeader {
        let mut header = MessageHeader::default();
        header[..8].copy_from_slice(&self.transfer.to_le_bytes());
        header[8..].copy_from_slice(&self.index.to_le_bytes());
        header
    }

    pub fn from_header(header: &MessageHeader) -> Self {
        let [transfer @ .., a, b, c, d] = *header;
        Self { transfer: u64::from_le_bytes(transfer), index: u32::from_le_bytes([a, b, c, d]) }
    }
}

/// The paths that one end may use.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Abilities {
    pub tcp: bool,
    pub media: Vec<Medium>,
    /// Major and minor. Different versions of UCX do not reliably understand each other.
    pub ucx_version: [u32; 2],
    /// Equal for processes that can share memory.
    pub host: String,
}

/// From the sender. It numbers the transfers of a link, and never reuses a number.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SenderMessage {
    Propose(Medium),
    /// Ends the handshake: over the latest proposal, under UCX's name for it, or else over tcp.
    Settle {
        ucx_transport: Option<String>,
    },
    Open {
        transfer: u64,
        claim: OfferClaim,
    },
    /// Gives up a ticket without opening it.
    Withdraw(OfferClaim),
    /// On tcp, followed by the piece's bytes.
    Piece(PieceId),
    /// On verbs: this many leading slots have been written and flushed.
    Placed {
        transfer: u64,
        slots: usize,
    },
    /// One checksum for each slot filled.
    Commit {
        transfer: u64,
        checksums: Vec<u64>,
    },
    /// The sender has stopped, and none of its writes is still on its way.
    Abort {
        transfer: u64,
    },
}

/// From the receiver.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReceiverMessage {
    Welcome(Abilities),
    Agree {
        address: Vec<u8>,
        /// By [`MemoryRegion`], on verbs.
        windows: Vec<RemoteWindow>,
    },
    Decline(String),
    /// The probe arrived.
    Reached,
    /// The sender may begin.
    Grant {
        transfer: u64,
        targets: PutTargets,
    },
    Done {
        transfer: u64,
    },
    /// Asks the sender to stop, and to answer with `Abort`.
    Reject {
        transfer: u64,
        reason: String,
    },
}

impl ReceiverMessage {
    /// Bytes are still arriving. No transfer has this number, so every version of the sender takes it as a sign of life.
    pub const HEARTBEAT: Self = Self::Done { transfer: 0 };
}

/// Where puts go. Empty on the other paths.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PutTargets {
    pub region: MemoryRegion,
    /// For each slot of the transfer, its index in the region.
    pub places: Vec<u32>,
}

/// Appends `message` to `buffer`.
pub fn encode(message: &impl Serialize, buffer: Vec<u8>) -> Vec<u8> {
    postcard::to_extend(message, buffer).expect("plain data always fits a growing buffer")
}

/// `None` unless `bytes` is exactly one message.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::take_from_bytes(bytes).ok().and_then(|(message, rest)| rest.is_empty().then_some(message))
}
