//! Runs the router's production placement code against simulated workers.
//!
//! `scripts/example routing` times one decision. Given a Mooncake trace, it replays that.

mod decision;
mod trace;

use std::error::Error;
use std::time::Duration;

use baton_routing::placement::WorkerProfile;
use baton_routing::{Disaggregate, Policy, RoutingSettings};

const PAGE_TOKENS: usize = 16;

/// These are the router's defaults, with the pages of an 8B model.
fn settings(policy: Policy) -> RoutingSettings {
    RoutingSettings {
        policy,
        disaggregate: Disaggregate::Auto,
        first_token_target: Duration::from_secs(2),
        token_gap_target: Duration::from_millis(100),
        groups: baton_kv::CacheGroups::full(PAGE_TOKENS),
        page_bytes: 2 << 20,
    }
}

fn profile(pages: usize) -> WorkerProfile {
    let kv_tokens = (pages * PAGE_TOKENS) as u64;
    WorkerProfile { max_length: u32::MAX, kv_tokens, max_running: 256, max_waiting: 4096, ..WorkerProfile::default() }
}

/// This stands in for the name of a page within a numbered run of tokens.
fn page_name(run: u64, page: usize) -> u64 {
    let mixed = (run << 24 | page as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (mixed ^ mixed >> 32).wrapping_mul(0xD6E8_FEB8_6659_FD93)
}

fn main() -> Result<(), Box<dyn Error>> {
    match std::env::args().nth(1) {
        Some(path) => trace::run(&std::fs::read_to_string(&path).map_err(|error| format!("{path}: {error}"))?)?,
        None => decision::run(),
    }
    Ok(())
}
