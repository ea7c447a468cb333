//! KV events as vLLM and SGLang publish them: batches in msgpack, numbered, over ZeroMQ, with replay.

mod endpoint;
mod follow;
mod format;
mod history;
mod publisher;
mod socket;
#[cfg(test)]
mod tests;

pub use endpoint::ZmqEndpoint;
pub use follow::{EventSource, Followed, follow};
pub use format::{BlockEvent, BlockHash, EventBatch, ExtraKey, RemovedBlocks, StoredBlocks};
pub use publisher::{EventPublisher, PublisherSettings};
