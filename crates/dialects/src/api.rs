//! The state that every route's handler shares.

use std::time::Duration;

use baton_request::RequestService;

use crate::writer::WriterThreads;

pub struct Api {
    pub requests: RequestService,
    pub max_body_bytes: usize,
    /// How long a client has to send a request's body.
    pub read_timeout: Duration,
    /// How long a reply may be silent before something is sent to keep its connection alive. `None` is for ever.
    pub keep_alive: Option<Duration>,
    /// If set, every generating route acts as if it had `Dialect::KEEPS_ALIVE_EARLY`.
    pub keeps_alive_early: bool,
    pub(crate) writers: WriterThreads,
}

impl Api {
    pub fn new(requests: RequestService, max_body_bytes: usize, read_timeout: Duration) -> Self {
        Self {
            requests,
            max_body_bytes,
            read_timeout,
            keep_alive: None,
            keeps_alive_early: false,
            writers: WriterThreads::default(),
        }
    }

    pub fn with_keep_alive(self, keep_alive: Option<Duration>, keeps_alive_early: bool) -> Self {
        Self { keep_alive, keeps_alive_early, ..self }
    }
}

/// Lets a body be read in any handler whose state holds an `Api`, as the router's does.
impl AsRef<Api> for Api {
    fn as_ref(&self) -> &Api {
        self
    }
}
