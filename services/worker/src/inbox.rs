//! The one queue by which other threads reach the engine thread.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use baton_protocol::{Report, TrainingCall};
use baton_sched::{ConnectionId, Offer, WorkerInput};
use baton_transport::{OfferedPart, TransferEvent};
use baton_wire::internal::{AdminReply, admin_request};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tonic::Status;

use crate::images::MediaNews;

/// A peer's `Offer` call, which stays open until the transfer is over.
pub struct OfferCall {
    pub id: u64,
    pub reply: oneshot::Sender<Result<(), String>>,
}

/// A checkpoint that the engine has read, and can change to.
#[derive(Clone, Default)]
pub struct PreparedWeights {
    pub digest: String,
    pub warnings: Vec<String>,
}

pub enum EngineMessage {
    /// The core takes this as it is.
    Input(WorkerInput),
    Connected(ConnectionId, tokio::sync::mpsc::Sender<Report>),
    /// One message from a router. The permit bounds how many of these wait.
    Orders(Vec<WorkerInput>, OwnedSemaphorePermit),
    Offered(Offer, Vec<OfferedPart>, OfferCall),
    /// The peer dropped the `Offer` call with this id.
    Withdrawn(u64),
    /// It comes with its time, since the engine thread may be in a step then.
    Transport(TransferEvent, Duration),
    Media(MediaNews),
    Admin(admin_request::Kind, oneshot::Sender<Result<AdminReply, Status>>),
    Training(TrainingCall, oneshot::Sender<Result<AdminReply, Status>>),
    /// The outcome of the preparer's order with this number.
    Prepared(u64, Result<PreparedWeights, String>),
    /// Another rank has called a meeting, so the loop must wake up.
    Called,
    /// A rank of the group is gone.
    EngineFailed(String),
}

/// Sending never blocks. The queue is bounded all the same, because every message answers to a permit, a job or a
/// transfer, and those are bounded.
#[derive(Clone)]
pub struct EngineInbox {
    sender: mpsc::Sender<EngineMessage>,
    started: Instant,
}

impl EngineInbox {
    pub fn new() -> (Self, mpsc::Receiver<EngineMessage>) {
        let (sender, receiver) = mpsc::channel();
        (Self { sender, started: Instant::now() }, receiver)
    }

    /// The time as the core counts it.
    pub fn now(&self) -> Duration {
        self.started.elapsed()
    }

    /// This does nothing once the engine thread has stopped.
    pub fn send(&self, message: EngineMessage) {
        let _ = self.sender.send(message);
    }

    pub fn send_input(&self, input: WorkerInput) {
        self.send(EngineMessage::Input(input));
    }
}
