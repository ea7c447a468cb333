//! The requests that clients send, and what each client sees.

use std::time::Duration;

use baton_protocol::{Job, Tenant};
use baton_routing::{Ending, FailoverCause, PromptResult};

#[derive(Debug)]
pub struct ClientRecord {
    /// Unless answers are checked, its prompt is dropped at the end, since a long trace's would not all fit in memory.
    pub job: Job,
    pub tenant: Tenant,
    pub sent: Duration,
    pub prompt: Option<Box<PromptResult>>,
    /// For each choice, its tokens and when each came.
    pub tokens: Vec<Vec<(u32, Duration)>>,
    /// For each choice, the number of the weights that the client was told each token came from.
    pub token_weights: Vec<Vec<u8>>,
    /// The last such number that it was told.
    pub weights: Option<u8>,
    /// The choices that the client ended itself.
    pub stopped: Vec<u32>,
    /// Why each attempt but the last was given up, and what its worker said.
    pub failovers: Vec<(FailoverCause, String)>,
    pub ending: Option<Ending>,
}

impl ClientRecord {
    pub(crate) fn new(job: Job, tenant: Tenant, sent: Duration) -> Self {
        let (tokens, token_weights) = (vec![Vec::new(); job.choices.len()], vec![Vec::new(); job.choices.len()]);
        Self {
            job,
            tenant,
            sent,
            prompt: None,
            tokens,
            token_weights,
            weights: None,
            stopped: Vec::new(),
            failovers: Vec::new(),
            ending: None,
        }
    }
}
