//! Measures the engine alone: load time, peak memory, prefill and decode speed, and perplexity.
//!
//! ```text
//! cargo run --release -p baton-model --example measure -- FOLDER --threads 2 --streams 1,32 --text FILE
//! ```

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use baton_fixtures::{Driver, Sequence};
use baton_kv::PageId;
use baton_model::generated::GeneratedLlama;
use baton_model::{Chunk, Device, Draw, EngineOptions, Isa, KvCapacity, Pick, Quantize, Read, Step};
use clap::Parser;

/// The shape of Llama 3.2 3B, with a head of its own.
const LARGE: GeneratedLlama = GeneratedLlama {
    seed: 1,
    vocab: 128_256,
    hidden: 3072,
    intermediate: 8192,
    layers: 24,
    heads: 24,
    kv_heads: 8,
    head_dim: 128,
    max_length: 8192,
};

const PERPLEXITY_WINDOW: usize = 512;

#[derive(Parser)]
struct Args {
    folder: PathBuf,
    /// Instead of measuring, write a random checkpoint of 3.2 billion parameters (6.4 GB) to the folder.
    #[arg(long)]
    generate: bool,
    #[arg(long, default_value = "cpu")]
    device: Device,
    #[arg(long, default_value_t = 1)]
    threads: usize,
    #[arg(long)]
    isa: Option<Isa>,
    #[arg(long)]
    quantize: Option<Quantize>,
    /// Prompt lengths to time; 0 for none.
    #[arg(long, default_value = "512", value_delimiter = ',')]
    prompts: Vec<usize>,
    /// The most prompt tokens in a step.
    #[arg(long, default_value_t = 512)]
    chunk: usize,
    /// Batch sizes to time decoding at; 0 for none.
    #[arg(long, default_value = "1", value_delimiter = ',')]
    streams: Vec<usize>,
    /// How many tokens each stream has before it is timed.
    #[arg(long, default_value_t = 32)]
    context: usize,
    /// Decode steps to time. The median is reported.
    #[arg(long, default_value_t = 48)]
    steps: usize,
    /// Prefills to time. The median is reported.
    #[arg(long, default_value_t = 3)]
    repeats: usize,
    /// Also report perplexity on this file, in windows of 512 tokens.
    #[arg(long)]
    text: Option<PathBuf>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    if args.generate {
        return Ok(LARGE.write(&args.folder)?);
    }
    let stream_tokens = args.streams.iter().map(|streams| streams * (args.context + args.steps + 16));
    let pool_tokens = args.prompts.iter().copied().chain(stream_tokens).fold(PERPLEXITY_WINDOW, usize::max);
    let options = EngineOptions {
        device: args.device,
        threads: args.threads,
        isa: args.isa,
        quantize: args.quantize,
        kv: KvCapacity::Tokens(pool_tokens),
        max_step_tokens: args.chunk,
        ..EngineOptions::default()
    };
    let start = Instant::now();
    let mut driver = Driver::load(&args.folder, &options)?;
    println!("load on {}: {:.3} s, peak memory {}", driver.info().device, start.elapsed().as_secs_f64(), peak_memory());

    for &length in args.prompts.iter().filter(|length| **length > 0) {
        let seconds = median(args.repeats, |_| prefill(&mut driver, length, &pages(0, length)))?;
        println!("prefill of {length}: {:.1} ms, {:.0} tokens/s", seconds * 1e3, length as f64 / seconds);
    }
    for &streams in args.streams.iter().filter(|streams| **streams > 0) {
        let tables: Vec<_> = (0..streams).map(|stream| pages(stream, args.context + args.steps)).collect();
        tables.iter().try_for_each(|table| prefill(&mut driver, args.context, table))?;
        let seconds = median(args.steps, |step| {
            let chunks = tables.iter().map(|table| chunk(args.context + step, 1, table, true)).collect();
            Ok(driver.step(&Step { chunks, ..Step::default() }).map(drop)?)
        })?;
        println!("decode of {streams}: {:.2} ms a step, {:.1} tokens/s", seconds * 1e3, streams as f64 / seconds);
    }
    match &args.text {
        Some(file) => perplexity(&mut driver, &args.folder, file),
        None => Ok(()),
    }
}

fn peak_memory() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or("unknown").trim().to_owned()
}

fn median(repeats: usize, mut work: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let timed = |index| {
        let start = Instant::now();
        work(index).map(|()| start.elapsed().as_secs_f64())
    };
    let mut seconds = (0..repeats).map(timed).collect::<Result<Vec<_>>>()?;
    seconds.sort_by(f64::total_cmp);
    seconds.get(repeats / 2).copied().context("nothing was timed")
}

/// The page table of one of several sequences of equal length.
fn pages(sequence: usize, tokens: usize) -> Vec<PageId> {
    let count = tokens.div_ceil(baton_kernels::tile::PAGE_TOKENS);
    (sequence * count..(sequence + 1) * count).map(|page| PageId(page as u32)).collect()
}

fn chunk(start: usize, count: usize, pages: &[PageId], samples: bool) -> Chunk {
    let read = samples.then(|| Read { row: count - 1, pick: Pick::Sample(Draw::default()), ..Read::default() });
    let tokens = (start..start + count).map(|position| (position * 7 % 90) as u32).collect();
    Chunk { tokens, start, pages: pages.to_vec(), reads: read.into_iter().collect(), ..Chunk::default() }
}

fn prefill(driver: &mut Driver, length: usize, pages: &[PageId]) -> Result<()> {
    let most = driver.info().max_step_tokens;
    for start in (0..length).step_by(most) {
        let count = most.min(length - start);
        driver.step(&Step { chunks: vec![chunk(start, count, pages, start + count == length)], ..Step::default() })?;
    }
    Ok(())
}

fn perplexity(driver: &mut Driver, folder: &Path, file: &Path) -> Result<()> {
    let tokenizer = tokenizers::Tokenizer::from_file(folder.join("tokenizer.json")).map_err(|error| anyhow!(error))?;
    let text = std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    let encoding = tokenizer.encode(text, false).map_err(|error| anyhow!(error))?;
    let mut logprobs = Vec::new();
    for window in encoding.get_ids().chunks(PERPLEXITY_WINDOW) {
        let sequence = Sequence { tokens: window.to_vec(), prompt_length: window.len(), ..Sequence::default() };
        let readings = driver.score(&[sequence], PERPLEXITY_WINDOW)?.concat();
        logprobs.extend(readings.into_iter().filter_map(|reading| Some(f64::from(reading.logprobs?.logprob))));
    }
    let perplexity = (-logprobs.iter().sum::<f64>() / logprobs.len() as f64).exp();
    println!("perplexity over {} tokens: {perplexity:.4}", logprobs.len());
    Ok(())
}
