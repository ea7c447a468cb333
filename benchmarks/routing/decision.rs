//! Measures the time to place and reserve one 100,000-token prompt among 1,000 workers with full caches, after hashing.

use std::time::{Duration, Instant};

use baton_protocol::{CacheChanges, Load, Role};
use baton_routing::Policy;
use baton_routing::placement::{AttemptHistory, Demand, Fleet, place};

use crate::{PAGE_TOKENS, page_name, profile, settings};

const WORKERS: usize = 1000;
const PROMPT_TOKENS: usize = 100_000;
const PROMPT_PAGES: usize = PROMPT_TOKENS / PAGE_TOKENS;
/// Decisions cycle through this many prompts, so that the index is not in the processor's cache.
const PROMPTS: usize = 8;
const DECISIONS: usize = 400;
const SYSTEM_PAGES: usize = 64;

pub fn run() {
    println!("| What the workers hold of the prompt | Pages indexed | Median | p99 |\n|---|---|---|---|");
    measure("A shared system prompt; 20 of them more", |worker, prompt| {
        if (worker + prompt) % 50 == 0 { worker * 6 + 100 } else { SYSTEM_PAGES }
    });
    measure("Each a different length (worst case)", |worker, prompt| {
        page_name(worker as u64, prompt) as usize % PROMPT_PAGES
    });
}

fn measure(scene: &str, held: impl Fn(usize, usize) -> usize) {
    let demands: Vec<_> = (1..=PROMPTS as u64)
        .map(|prompt| Demand {
            prompt_tokens: PROMPT_TOKENS as u32,
            max_tokens: 256,
            choices: 1,
            names: vec![(0..PROMPT_PAGES - 1).map(|page| page_name(prompt, page)).collect()],
            queue_timeout: Duration::MAX,
            ..Demand::default()
        })
        .collect();
    let (mut fleet, pages) = (Fleet::new(settings(Policy::PredictedTime)), 28_000);
    for worker in 0..WORKERS {
        let role = if worker % 2 == 0 { Role::Prefill } else { Role::Decode };
        let id = fleet.add(profile(pages), Load { role, running: worker as u32 % 17, ..Load::default() });
        let mut cache = |added| fleet.update_cache(id, &CacheChanges { added, ..CacheChanges::default() });
        for (prompt, demand) in demands.iter().enumerate() {
            cache(demand.names[0][..held(worker, prompt)].to_vec());
        }
        cache((0..pages).map(|page| page_name(100 + worker as u64, page)).collect());
    }

    let first = AttemptHistory::default();
    let mut times: Vec<_> = (demands.iter().cycle().take(DECISIONS))
        .map(|demand| {
            let start = Instant::now();
            let placement = place(&fleet, demand, &first).expect("the fleet is idle");
            let (main, export) = fleet.reserve(&placement, demand);
            let time = start.elapsed();
            for reservation in [main].into_iter().chain(export) {
                fleet.release(reservation);
            }
            time
        })
        .collect();
    times.sort();
    let indexed: usize = fleet.workers().iter().map(|worker| worker.cache().pages()).sum();
    println!("| {scene} | {indexed} | {:.0?} | {:.0?} |", times[DECISIONS / 2], times[DECISIONS * 99 / 100]);
}
