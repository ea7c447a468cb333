//! Everything that can happen to the engine thread.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use baton_kv::PageName;
use baton_media::Tile;
use baton_sched::{JobId, Offer, TransferId};
use baton_wire::internal::{AdminReply, Report, admin_request};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tonic::Status;

use crate::grammar::Masked;
use crate::images::ImageKey;
use crate::request::Request;

/// One router's stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SessionId(pub u64);

pub enum Order {
    /// With the reason, if the job is invalid.
    Start(Result<Box<Request>, String>),
    Cancel {
        choice: Option<u32>,
    },
}

/// What a peer wants its pages filled with.
pub enum Wanted {
    Room(Offer),
    Prefix { names: Vec<PageName>, first_page: usize },
}

/// A peer's open `Offer` call.
pub struct Call {
    pub id: u64,
    pub reply: oneshot::Sender<Result<(), String>>,
}

pub enum Input {
    Opened(SessionId, tokio::sync::mpsc::Sender<Report>),
    /// Orders by leg. The permit bounds how many such messages wait.
    Orders(SessionId, Vec<(u64, Order)>, OwnedSemaphorePermit),
    Closed(SessionId),
    /// With the reason, if the job's grammar or the image is at fault.
    Masked(JobId, Result<Box<Masked>, String>),
    Decoded(ImageKey, Result<Arc<[Tile]>, String>),
    Offered {
        call: Call,
        wanted: Wanted,
        ticket: Vec<u8>,
    },
    /// The peer dropped the call with this id.
    Withdrawn(u64),
    /// The sender of an incoming transfer has other arithmetic. Comes before the sender has the ticket.
    Foreign(TransferId),
    /// The sender of an incoming transfer refused it or is gone.
    PeerFailed(TransferId, String),
    /// With when it happened, since the engine may be in a step.
    Transport(baton_transport::TransferEvent, Instant),
    Store(baton_store::StoreEvent),
    Admin(admin_request::Kind, oneshot::Sender<Result<AdminReply, Status>>),
    /// A rank of the group is gone.
    EngineFailed(String),
    Drain,
}

/// Sending never blocks. Every input answers to a permit, a job or a transfer, and those are bounded.
#[derive(Clone)]
pub struct Inbox(mpsc::Sender<Input>);

impl Inbox {
    pub fn new() -> (Self, mpsc::Receiver<Input>) {
        let (sender, receiver) = mpsc::channel();
        (Self(sender), receiver)
    }

    /// Does nothing once the engine has stopped.
    pub fn send(&self, input: Input) {
        let _ = self.0.send(input);
    }
}
