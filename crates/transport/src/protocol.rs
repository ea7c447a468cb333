//! What two transports say to each other. Every path speaks this over one tcp connection; only the pieces of pages
//! travel differently.

use std::net::SocketAddr;

use baton_kv::PagePart;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::TransferError;
use crate::ucx::{Medium, MessageHeader, RemoteWindow};

const VERSION: u8 = 1;
const MAGIC: &[u8; 7] = b"BATONKV";

/// The most pages in one transfer.
pub const MAX_SLOTS: usize = 1 << 18;

/// Names one run of a receiver. Only its tickets reveal it, so it also admits a peer to a link.
pub type ReceiverId = [u8; 16];

/// The first bytes on a connection. Their length is fixed, so an unknown peer cannot make us buffer more.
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub address: SocketAddr,
    pub receiver: ReceiverId,
    pub claim: OfferClaim,
    pub slots: usize,
    /// The part of the receiver's page that each slot is.
    pub part: PagePart,
}

/// The forms in which a ticket travels. The first byte of each is its version.
#[derive(Serialize, Deserialize)]
enum TicketForm {
    /// No ticket has version 0.
    Unused,
    /// Every release reads this form, whose last field is the size of a page.
    WholePages(SocketAddr, ReceiverId, OfferClaim, usize, usize),
    Parts(SocketAddr, ReceiverId, OfferClaim, usize, PagePart),
}

impl Ticket {
    pub fn to_bytes(&self) -> Vec<u8> {
        let Self { address, receiver, claim, slots, part } = *self;
        let form = if part.is_whole() {
            TicketForm::WholePages(address, receiver, claim, slots, part.bytes())
        } else {
            TicketForm::Parts(address, receiver, claim, slots, part)
        };
        encode(&form, Vec::new())
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, TransferError> {
        let ticket = match decode(bytes) {
            Some(TicketForm::WholePages(address, receiver, claim, slots, page_bytes)) => {
                Some(Self { address, receiver, claim, slots, part: PagePart::whole(page_bytes) })
            }
            Some(TicketForm::Parts(address, receiver, claim, slots, part)) => {
                Some(Self { address, receiver, claim, slots, part })
            }
            Some(TicketForm::Unused) | None => None,
        };
        let sound = ticket.filter(|ticket| ticket.slots <= MAX_SLOTS && ticket.part.is_sound());
        sound.ok_or_else(|| TransferError::Invalid("the ticket is damaged, or of a later version".into()))
    }
}

/// The `index`th piece of a transfer, counting through its slots in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PieceId {
    pub transfer: u64,
    pub index: u32,
}

impl PieceId {
    /// This is sent over a new UCX connection to test it. Real transfers are numbered from 1.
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
    /// UCX's major and minor version. Different versions do not reliably understand each other.
    pub ucx_version: [u32; 2],
    /// This is equal for processes that can share memory.
    pub host: String,
}

impl Abilities {
    /// The media worth trying with `peer`, best first.
    pub fn media_shared_with(&self, peer: &Self) -> Vec<Medium> {
        let usable = |medium: &Medium| {
            self.ucx_version == peer.ucx_version
                && peer.media.contains(medium)
                && (*medium != Medium::SharedMemory || self.host == peer.host)
        };
        self.media.iter().copied().filter(usable).collect()
    }

    pub fn describe(&self) -> String {
        let [major, minor] = self.ucx_version;
        let media = self.media.iter().map(|medium| format!("{medium} (UCX {major}.{minor})"));
        media.chain(self.tcp.then(|| "tcp".into())).collect::<Vec<_>>().join(", ")
    }
}

/// What the sender says. It numbers the transfers of a link, and never reuses a number.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SenderMessage {
    Propose(Medium),
    /// Ends the handshake. With UCX's name for a transport it accepts the latest proposal, and without one it chooses
    /// tcp.
    Settle {
        ucx_transport: Option<String>,
    },
    Open {
        transfer: u64,
        claim: OfferClaim,
    },
    /// Gives up a ticket without opening it.
    Withdraw(OfferClaim),
    /// This is used on tcp for slots that are whole pages. The piece's bytes follow it.
    Piece(PieceId),
    /// This is used on verbs, to say that this many leading slots have been written and flushed.
    Placed {
        transfer: u64,
        slots: usize,
    },
    /// Ends the transfer, with a checksum for each slot that was filled.
    Commit {
        transfer: u64,
        checksums: Vec<u64>,
    },
    /// The sender has stopped, and none of its writes is still on its way.
    Abort {
        transfer: u64,
    },
    /// This takes the place of `Piece` for slots that are parts of pages. With the length, the receiver can skip the
    /// piece of a transfer that it has forgotten.
    SizedPiece(PieceId, u32),
    /// Answers [`NO_PUTS`], by proposing active messages over verbs.
    ProposeVerbsMessages,
}

impl SenderMessage {
    /// The frame that goes before a piece on tcp.
    pub fn piece(piece: PieceId, target: PagePart, length: usize) -> Self {
        if target.is_whole() { Self::Piece(piece) } else { Self::SizedPiece(piece, length as u32) }
    }
}

/// Why a receiver declines verbs if the NICs cannot reach its pages. Only a sender that can do nothing but put shows it.
pub const NO_PUTS: &str = "its GPU has no GPUDirect, and takes RDMA only from a newer version of Baton";

/// What the receiver says.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReceiverMessage {
    Welcome(Abilities),
    Agree {
        address: Vec<u8>,
        /// Where the sender may put. It is empty if pieces are to come as messages.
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

/// Where puts go. It is empty on the paths that have none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PutTargets {
    /// The index of one of the windows in [`ReceiverMessage::Agree`].
    pub window: u8,
    /// For each slot of the transfer, its page in the window.
    pub places: Vec<u32>,
}

/// Appends `message` to `buffer`.
pub fn encode(message: &impl Serialize, buffer: Vec<u8>) -> Vec<u8> {
    postcard::to_extend(message, buffer).expect("plain data always fits a growing buffer")
}

/// Returns `None` unless `bytes` is exactly one message.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    match postcard::take_from_bytes(bytes) {
        Ok((message, [])) => Some(message),
        _ => None,
    }
}
