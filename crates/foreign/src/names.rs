//! The names of the pages in an engine's cache.
//!
//! An engine's own hashes depend on its flags, and its blocks may have any size. So the router names pages of one fixed
//! size from their tokens, whatever the engine.

use baton_kv::{Namespace, PageName};
use baton_protocol::WorkerKind;

/// A smaller page would cost more hashing, and hardly ever change where a prompt goes.
pub const PAGE_TOKENS: usize = 64;
/// This stands for the weights and the KV type, of which an engine gives no digest.
pub const UNKNOWN: &str = "foreign";

/// The parent of a sequence's first page.
pub fn root(kind: WorkerKind, salt: &str) -> PageName {
    Namespace { weights: UNKNOWN, kv_type: UNKNOWN, arithmetic: kind.name(), adapter: &[], salt }.root()
}

/// An engine is given the root as the salt, since it limits a salt's length and letters, and publishes it in clear.
pub fn engine_salt(kind: WorkerKind, salt: &str) -> Option<String> {
    (!salt.is_empty()).then(|| root(kind, salt).to_string())
}

/// Gives the root of the blocks that an engine has stored under `salt`.
pub fn root_of_engine_salt(kind: WorkerKind, salt: &str) -> PageName {
    blake3::Hash::from_hex(salt).map_or_else(|_| root(kind, salt), |hash| PageName(hash.into()))
}

pub fn prompt_names(kind: WorkerKind, salt: &str, prompt: &[u32]) -> Vec<u64> {
    root(kind, salt).chain(prompt, PAGE_TOKENS, &[]).iter().map(PageName::short).collect()
}
