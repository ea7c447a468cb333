//! Measures saving and loading the pages of a 2,000-token prompt of SmolLM2-135M (46 MB).
//!
//! `scripts/example reload [REDIS_URL]`. Without a URL it uses a temporary folder.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, ensure};
use baton_kv::{KvMemory, KvType, Namespace, PageId, PageLayout};
use baton_store::{Store, StoreConfig};
use rustix::fs::{Advice, fadvise};

const LAYOUT: PageLayout =
    PageLayout { page_tokens: 16, layers: 30, kv_heads: 3, key_dim: 64, value_dim: 64, kv_type: KvType::Bf16 };
const TOKENS: usize = 2_000;
const PASSES: usize = 5;

/// Drops a folder's files from the kernel's cache.
fn forget(path: &Path) -> Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|child| forget(&child?.path()));
    }
    let file = File::open(path)?;
    file.sync_all()?;
    Ok(fadvise(&file, 0, None, Advice::DontNeed)?)
}

fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let url = std::env::args().nth(1).map(|url| url.parse()).transpose().map_err(Error::msg)?;
    let steps = if url.is_some() { &["save", "load"][..] } else { &["save", "load", "load, uncached"] };
    let config = url.map_or(StoreConfig::Folder { path: folder.path().into(), max_bytes: 1 << 30 }, StoreConfig::Redis);
    let (announce, events) = channel();
    let memory = Arc::new(KvMemory::host(LAYOUT, LAYOUT.pages_for(TOKENS))?);
    let store =
        Store::open(config, Arc::new(memory.clone()), None, move |event| announce.send(event).unwrap_or_default())?;

    let mut times = vec![Vec::new(); steps.len()];
    for pass in 0..PASSES {
        let root = Namespace { salt: &format!("{} {pass}", folder.path().display()), ..Namespace::default() }.root();
        let names = root.chain(&[0; TOKENS], LAYOUT.page_tokens, &[]);
        let pages: Vec<_> = names.into_iter().zip((0..).map(PageId)).collect();
        for (step, times) in times.iter_mut().enumerate() {
            if step == 2 {
                forget(folder.path())?;
            }
            let started = Instant::now();
            match step {
                0 => store.save(0, pages.clone()),
                _ => store.load(0, pages.clone(), Duration::from_secs(60)),
            }
            events.recv()?;
            times.push(started.elapsed());
        }
    }
    let counters = store.counters();
    ensure!(counters.misses == 0 && counters.errors == 0, "{counters:?}");
    for (step, mut times) in steps.iter().zip(times) {
        times.sort();
        let seconds = times[PASSES / 2].as_secs_f64();
        println!("{step:15} {:7.1} ms {:6.2} GB/s", seconds * 1e3, memory.bytes() as f64 / 1e9 / seconds);
    }
    Ok(())
}
