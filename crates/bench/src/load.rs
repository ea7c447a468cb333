//! What to send and when. A load has lengths and shared blocks but no text, so a simulator can run it too.

use std::ops::Range;
use std::time::Duration;

pub(crate) const MAX_TOKENS: i64 = 1 << 24;

pub(crate) fn positive(text: &str) -> Result<f64, String> {
    let number = text.parse().ok().filter(|number| (1e-6..=1e9).contains(number));
    number.ok_or_else(|| "expected a number from 0.000001 to 1000000000".into())
}

/// A part of a prompt. Blocks with one id hold the same tokens, and a shorter one holds the first of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PromptBlock {
    pub id: u64,
    pub tokens: u32,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LoadRequest {
    pub prompt: Vec<PromptBlock>,
    pub output_tokens: u32,
}

impl LoadRequest {
    pub fn prompt_tokens(&self) -> u32 {
        self.prompt.iter().map(|block| block.tokens).sum()
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ScheduledRequest {
    pub at: Duration,
    pub request: LoadRequest,
}

/// Clients that each send the next request when their last one ends.
#[derive(Debug, Clone)]
pub struct Clients {
    pub count: u32,
    /// How many requests the clients send in all.
    pub requests: Option<u32>,
    /// No client starts a request after this time.
    pub until: Option<Duration>,
    pub(crate) shape: RequestShape,
}

impl Clients {
    pub fn request(&self, index: u32) -> LoadRequest {
        self.shape.request(index)
    }
}

#[derive(Debug, Clone)]
pub struct Workload {
    pub description: String,
    /// These are in order of time. Each is sent whether or not earlier ones have ended.
    pub arrivals: Vec<ScheduledRequest>,
    pub clients: Option<Clients>,
    /// For a mixed load, the time that is measured. The clients are then a background, cut off when that time is over
    /// and the arrivals have ended.
    pub window: Option<Range<Duration>>,
}

impl Workload {
    /// Every arrival, and one request of the clients, who all send the same lengths.
    pub(crate) fn representative_requests(&self) -> impl Iterator<Item = LoadRequest> {
        let of_clients = self.clients.iter().map(|clients| clients.request(0));
        self.arrivals.iter().map(|arrival| arrival.request.clone()).chain(of_clients)
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct RequestShape {
    /// This keeps the block ids of two shapes apart.
    pub family: u64,
    pub prefixes: u32,
    pub prefix_tokens: u32,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
}

impl RequestShape {
    pub fn unshared(family: u64, prompt_tokens: u32, output_tokens: u32) -> Self {
        Self { family, prefixes: 1, prefix_tokens: 0, prompt_tokens, output_tokens }
    }

    pub fn request(&self, index: u32) -> LoadRequest {
        let prefix = PromptBlock { id: (index % self.prefixes).into(), tokens: self.prefix_tokens };
        let own =
            PromptBlock { id: self.family << 32 | u64::from(index), tokens: self.prompt_tokens - self.prefix_tokens };
        let prompt = [prefix, own].into_iter().filter(|block| block.tokens > 0).collect();
        LoadRequest { prompt, output_tokens: self.output_tokens }
    }
}
