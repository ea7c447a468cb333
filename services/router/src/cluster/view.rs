//! The cluster as `/v1/cluster` and the status page show it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ClusterView {
    pub workers: Vec<WorkerView>,
    /// Workers that discovery lists, but with which the router has no session.
    pub unreachable: Vec<Unreachable>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct WorkerView {
    pub id: String,
    pub role: String,
    /// `ready`, `draining`, `unlisted` (gone from discovery), `unresponsive` (its figures are the last known) or
    /// `refused` (it cannot pair with the workers that serve its model).
    pub state: String,
    /// Why it is refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    pub address: String,
    pub pid: u32,
    pub model: String,
    pub device: String,
    pub version: String,
    pub running: u32,
    pub waiting: u32,
    pub pages: PagesView,
    pub transfer: TransferView,
    pub adapters: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct PagesView {
    pub total: u32,
    pub free: u32,
    pub cached: u32,
    pub in_use: u32,
    pub quarantined: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct TransferView {
    pub transport: String,
    pub bytes_sent: u64,
    pub bytes_received: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Unreachable {
    pub address: String,
    pub error: String,
}

/// A request that has ended. It holds none of the request's text.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RecentRequest {
    pub request_id: String,
    pub model: String,
    /// `done`, `cancelled`, `aborted`, `invalid`, `overloaded`, `unavailable` or `failed`.
    pub outcome: String,
    /// When it arrived, in milliseconds since 1970.
    pub started_ms: u64,
    /// The workers of its last attempt. They are equal unless it was split.
    pub prefill_worker: String,
    pub decode_worker: String,
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
    pub generated_tokens: u32,
    pub transfer_bytes: u64,
    pub failovers: u32,
    pub queue_ms: f64,
    pub prefill_ms: f64,
    pub transfer_ms: f64,
    pub first_token_ms: f64,
    pub decode_ms: f64,
    pub total_ms: f64,
}
