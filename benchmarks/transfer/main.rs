//! Measures page transfer between two processes, beside a bare copy of the same pages over the same path.
//!
//! `scripts/example transfer [--json]`

mod bare;

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use baton_kv::{KvMemory, KvType, PageId, PageLayout};
use baton_transport::ucx::Medium;
use baton_transport::{Moved, TransferEvent, Transport, TransportConfig, TransportKind};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

/// SmolLM2-135M's: 360 KiB a page.
const LAYOUT: PageLayout =
    PageLayout { page_tokens: 16, layers: 30, kv_heads: 3, key_dim: 64, value_dim: 64, kv_type: KvType::Bf16 };
/// 180 MiB, far more than a cache holds.
const PAGES: u32 = 512;
/// A 1,024-token prompt.
const HANDOFF_PAGES: usize = 64;
const PASSES: u64 = 11;

/// Each path's value of `UCX_TLS`, and its medium.
const PATHS: [(&str, Option<Medium>); 3] =
    [("", None), ("sysv", Some(Medium::SharedMemory)), ("tcp", Some(Medium::Socket))];

/// Medians over the passes.
#[derive(Serialize, Deserialize)]
struct Figures {
    path: String,
    gb_per_s: f64,
    bare_gb_per_s: f64,
    /// Of each pass to the bare pass just before it.
    ratio: f64,
    handoff_1024_tokens_ms: f64,
}

struct End {
    memory: Arc<KvMemory>,
    /// The whole pool, shuffled.
    pages: Vec<PageId>,
    transport: Transport,
    events: Receiver<TransferEvent>,
}

impl End {
    fn new(medium: Option<Medium>, seed: u8) -> Result<Self> {
        let memory = Arc::new(KvMemory::host(LAYOUT, PAGES as usize)?);
        let mut pages: Vec<_> = (0..PAGES).map(PageId).collect();
        pages.shuffle(&mut StdRng::seed_from_u64(seed.into()));
        for &page in &pages {
            memory.write(page)?.host_mut().expect("the pages are the host's").fill(seed ^ page.0 as u8);
        }
        let config = TransportConfig {
            kind: if medium.is_some() { TransportKind::Ucx } else { TransportKind::Tcp },
            ..TransportConfig::default()
        };
        let (announce, events) = channel();
        let transport = Transport::start(config, memory.clone(), move |event| drop(announce.send(event)))?;
        Ok(Self { memory, pages, transport, events })
    }

    fn finish(&self) -> Result<Moved> {
        let (TransferEvent::Received { result, .. } | TransferEvent::Sent { result, .. }) = self.events.recv()?;
        Ok(result?)
    }
}

/// This program again, as one end of a path.
fn end_of(role: &str, path: usize) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args([role, &path.to_string()]).env("UCX_TLS", PATHS[path].0).stderr(Stdio::inherit());
    Ok(command)
}

/// Keeps this thread and its future ones on the `nth` core allowed. Otherwise some passes share a core and some do not.
fn keep_to_core(nth: usize) -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let mut chosen = CpuSet::new();
    chosen.set((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(nth).context("two cores are needed")?);
    Ok(sched_setaffinity(None, &chosen)?)
}

/// Both ends go through the same passes. The receiver prints a line when it is ready for one.
fn receive(medium: Option<Medium>) -> Result<()> {
    keep_to_core(1)?;
    let end = End::new(medium, 2)?;
    let tell = |bytes: &[u8]| println!("{bytes:?}");
    let mut bare = bare::Receiver::listen(medium, tell)?;
    for pass in 0..=PASSES {
        tell(&[]);
        bare.receive(&end.memory, &end.pages)?;
        for (id, count) in [(2 * pass, end.pages.len()), (2 * pass + 1, HANDOFF_PAGES)] {
            tell(&end.transport.accept(id, end.pages[..count].into()));
            end.finish()?;
        }
    }
    // Leaving now could cut the link before the last answer has left.
    std::io::stdin().read_line(&mut String::new())?;
    Ok(())
}

fn send(path: usize) -> Result<Figures> {
    let medium = PATHS[path].1;
    let mut receiver = end_of("receive", path)?.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    keep_to_core(0)?;
    let end = End::new(medium, 1)?;
    let mut lines = BufReader::new(receiver.stdout.take().context("no pipe")?).lines();
    let mut hear = || -> Result<Vec<u8>> { Ok(serde_json::from_str(&lines.next().context("the receiver died")??)?) };
    let mut bare = bare::Sender::connect(medium, &hear()?)?;
    let (mut passes, mut path) = (Vec::new(), String::new());
    for pass in 0..=PASSES {
        hear()?;
        let started = Instant::now();
        bare.send(&end.memory, &end.pages)?;
        let mut seconds = vec![started.elapsed().as_secs_f64()];
        for (id, count) in [(2 * pass, end.pages.len()), (2 * pass + 1, HANDOFF_PAGES)] {
            let (ticket, started) = (hear()?, Instant::now());
            end.transport.open(id, &ticket);
            end.transport.send(id, end.pages[..count].into());
            end.transport.commit(id);
            let moved = end.finish()?;
            seconds.push(started.elapsed().as_secs_f64());
            ensure!(moved.pages == count);
            path = moved.path.to_string();
        }
        passes.push(seconds);
    }
    writeln!(receiver.stdin.as_ref().context("no pipe")?)?;
    ensure!(receiver.wait()?.success());
    let median = |figure: &dyn Fn(&[f64]) -> f64| {
        // The first pass also connects.
        let mut figures: Vec<f64> = passes[1..].iter().map(|seconds| figure(seconds)).collect();
        figures.sort_by(f64::total_cmp);
        figures[figures.len() / 2]
    };
    let gigabytes = end.memory.bytes() as f64 / 1e9;
    Ok(Figures {
        path,
        gb_per_s: median(&|seconds| gigabytes / seconds[1]),
        bare_gb_per_s: median(&|seconds| gigabytes / seconds[0]),
        ratio: median(&|seconds| seconds[0] / seconds[1]),
        handoff_1024_tokens_ms: median(&|seconds| seconds[2] * 1e3),
    })
}

fn measure_every_path() -> Result<Vec<Figures>> {
    let measure = |path| {
        let output = end_of("send", path)?.output()?;
        ensure!(output.status.success(), "a path could not be measured");
        Ok(serde_json::from_slice(&output.stdout)?)
    };
    (0..PATHS.len()).map(measure).collect()
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["send", path] => println!("{}", serde_json::to_string(&send(path.parse()?)?)?),
        ["receive", path] => receive(PATHS[path.parse::<usize>()?].1)?,
        ["--json"] => println!("{}", serde_json::to_string_pretty(&measure_every_path()?)?),
        [] => {
            println!("path        GB/s  bare GB/s  ratio  1,024 tokens");
            for Figures { path, gb_per_s, bare_gb_per_s, ratio, handoff_1024_tokens_ms: ms } in measure_every_path()? {
                println!("{path:9} {gb_per_s:6.2} {bare_gb_per_s:10.2} {:5.0}% {ms:10.2} ms", ratio * 100.0);
            }
        }
        _ => bail!("usage: transfer [--json]"),
    }
    Ok(())
}
