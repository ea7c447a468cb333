//! What a router asks of a worker.

use std::sync::Arc;
use std::time::Duration;

use crate::job::Job;
use crate::tenant::Tenant;
use crate::weights::ServedWeights;

/// The router chooses it, and never reuses it on one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct AssignmentId(pub u64);

#[derive(Clone, Debug, PartialEq)]
pub enum Order {
    Start(Box<Assignment>),
    /// Ends one choice, or without one the whole assignment. The worker still reports the end.
    Cancel {
        choice: Option<u32>,
    },
}

/// One worker's part of one attempt at a job. A disaggregated attempt has two: an export and an import.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Assignment {
    pub job: Job,
    pub route: Route,
    /// A failed fetch from it only means that the prefix is computed.
    pub prefix_source: Option<PrefixSource>,
    /// For each of the job's media, the encoders to ask in turn. The worker encodes what none of them gives it.
    pub encoders: Vec<Vec<Peer>>,
    /// The tokens that the router expects the worker to find cached. It is for foreign engines, and not on the wire.
    pub expected_cached: u32,
    /// How long the job may still wait before it first runs. Zero leaves that to the worker's own bound.
    pub queue_timeout: Duration,
    pub tenant: Tenant,
    /// On an export, this is what decode workers have generated for the tenant since this router last said so.
    pub decoded_tokens: u32,
    /// The jobs of one request have the same key, and share its part of a worker's background threads. A lone job has 0.
    pub request_key: u64,
    /// The router understands [`Event::PromptOutputs`](crate::Event::PromptOutputs), which older releases do not.
    pub takes_prompt_outputs: bool,
    /// A worker with another digest gives the job back. Routers of earlier releases name no weights.
    pub weights: Option<Arc<ServedWeights>>,
    /// The client has part of the answer, which perhaps no other worker could go on with.
    pub is_resumed: bool,
    /// The W3C trace context.
    pub traceparent: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Route {
    /// The worker does the whole job.
    #[default]
    Local,
    /// The worker computes the room's tokens and sends their pages to the peer.
    Export(Room, Peer),
    /// The worker reserves pages, receives the room's tokens from the peer, and then decodes.
    Import(Room, Peer),
}

/// A room's id is random, and new for each attempt. Only the router and the two workers know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RoomId(pub [u8; 16]);

/// The bootstrap room, by which a prefill and a decode worker find each other's half of an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    pub id: RoomId,
    /// The room carries the KV of this many leading tokens. At least the last token is left for the importer to run.
    pub tokens: usize,
}

/// Another worker.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    pub id: String,
    pub address: String,
}

/// A worker that is thought to hold a longer prefix of the prompt than the one that computes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PrefixSource {
    pub peer: Peer,
    pub tokens: u32,
}
