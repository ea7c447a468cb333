//! The router's production placement code against simulated workers.
//!
//! `scripts/example routing` times one decision. Given a Mooncake trace, it replays that.

mod decision;
mod trace;

use std::error::Error;
use std::time::Duration;

use baton_routing::placement::{Disaggregate, Policy, Profile, Settings};

const PAGE_TOKENS: usize = 16;

/// The router's defaults, with the pages of an 8B model.
fn settings(policy: Policy) -> Settings {
    Settings {
        policy,
        disaggregate: Disaggregate::Auto,
        first_token_target: Duration::from_secs(2),
        token_gap_target: Duration::from_millis(100),
        page_tokens: PAGE_TOKENS as u32,
        page_bytes: 2 << 20,
    }
}

fn profile(pages: usize) -> Profile {
    let kv_tokens = (pages * PAGE_TOKENS) as u64;
    Profile { order: 0, arithmetic: 0, max_length: u32::MAX, kv_tokens, max_running: 256, max_waiting: 4096 }
}

/// Stands in for the name of a page within a numbered run of tokens.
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
