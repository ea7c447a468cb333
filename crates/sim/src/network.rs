//! Everything that can be on its way somewhere, and the chance and time that it takes.

use std::time::Duration;

use baton_kv::{PageId, PageName};
use baton_protocol::{AssignmentId, Order, Report, Role};
use baton_sched::{TransferId, WorkerInput};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::config::{Fault, Hazards, TrainerRound};
use crate::host::ToyKv;
use crate::timeline::Timeline;

/// A *node* is one life of a worker, so a restarted worker is a new node. A *link* is one connection between a router
/// and a node, and a *pipe* is one transfer between two nodes. Each is known by its number.
pub enum SimEvent {
    Arrive {
        request: usize,
    },
    HangUp {
        request: usize,
        choice: Option<u32>,
    },
    /// The routers let time pass.
    Tick,
    Connect {
        router: usize,
        node: usize,
    },
    Break {
        link: usize,
    },
    Report {
        link: usize,
        report: Box<Report>,
    },
    Message {
        node: usize,
        message: NodeMessage,
    },
    /// A node's oldest step is done, or one of its deadlines has come.
    Turn {
        node: usize,
    },
    Pipe {
        pipe: usize,
        event: PipeEvent,
    },
    /// `worker` is an index into the configuration's workers.
    Fault {
        worker: usize,
        fault: Fault,
    },
    Restart {
        worker: usize,
    },
    Train(TrainerRound),
    /// The trainer looks whether the workers have obeyed.
    PollWorkers,
}

/// What waits in a node's inbox until it is between two steps.
pub enum NodeMessage {
    Input(WorkerInput),
    Order {
        link: usize,
        assignment: AssignmentId,
        order: Order,
    },
    Offered {
        pipe: usize,
        is_duplicate: bool,
    },
    Withdrawn {
        pipe: usize,
    },
    /// The host tier gets round to a copy.
    Copy(TransferId, Vec<(PageId, PageId)>),
    /// Storage gets round to a read, a write or a touch.
    Load(TransferId, Vec<(PageName, PageId)>),
    Save(TransferId, Vec<(PageName, PageId)>),
    Find(TransferId, Vec<PageName>),
    Touch(TransferId, Vec<PageName>),
    SetRole {
        role: Role,
        if_epoch: Option<u64>,
    },
    FlushCache,
    /// The trainer has a new wish.
    Trainer,
    SetAdapter {
        number: u8,
        is_loaded: bool,
    },
}

pub enum PipeEvent {
    /// The sender's NIC reads the page that is meant for this slot of the offer.
    Read {
        slot: usize,
        page: PageId,
    },
    Land {
        slot: usize,
        contents: Vec<ToyKv>,
        is_duplicate: bool,
    },
    /// The receiver makes further writes impossible.
    Fence,
    /// The sender stops reading its pages.
    Stop,
}

pub struct SimNetwork {
    pub timeline: Timeline<SimEvent>,
    pub rng: SmallRng,
    pub hazards: Hazards,
    /// When a step or a transfer last finished, or work came to an idle cluster.
    pub progressed_at: Duration,
    latency: Duration,
}

impl SimNetwork {
    pub fn new(latency: Duration, hazards: Hazards, seed: u64) -> Self {
        let rng = SmallRng::seed_from_u64(seed);
        Self { timeline: Timeline::new(), rng, hazards, progressed_at: Duration::ZERO, latency }
    }

    pub fn now(&self) -> Duration {
        self.timeline.now()
    }

    pub fn note_progress(&mut self) {
        self.progressed_at = self.now();
    }

    /// One message's time on the network.
    pub fn delay(&mut self) -> Duration {
        let slowness = if self.happens(self.hazards.slow) { 200.0 } else { 1.0 };
        self.latency + self.hazards.jitter.mul_f64(slowness * self.rng.random::<f64>())
    }

    pub fn happens(&mut self, chance: f64) -> bool {
        chance > 0.0 && self.rng.random_bool(chance)
    }

    /// Sends a message that may overtake others.
    pub fn post(&mut self, node: usize, message: NodeMessage) {
        let delay = self.delay();
        self.timeline.after(delay, SimEvent::Message { node, message });
    }
}
