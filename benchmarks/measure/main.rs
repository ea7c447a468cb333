//! Measures the engine alone: load time, peak memory, prefill and decode speed, and perplexity.
//!
//! On the CPU, speeds are also given as shares of the machine's limits. Those are sampled before and after every pass,
//! and the higher counts.

mod models;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use baton_cpu::roofline::Roofline;
use baton_engine::{Checkpoint, Device, EngineOptions, Isa, KvCapacity, Quantize, Shard};
use baton_fixtures::{Driver, Sequence};
use baton_kernels::tile::PAGE_TOKENS;
use baton_kv::{CacheGroups, KvType, PageId};
use baton_protocol::{Chunk, OutputSpec, Pick, Sample, StateSave, StateWork, Step};
use clap::Parser;
use models::Work;

const PERPLEXITY_WINDOW: usize = 512;
/// This is far more than any cache holds.
const MOST_PROBED_BYTES: usize = 1 << 30;

#[derive(Parser)]
struct Args {
    /// Folders, or the names of models with random weights: these four, `mla`, `hybrid` and `moe`.
    #[arg(default_values = ["135m", "135m-awq", "3b", "3b-awq"])]
    models: Vec<String>,
    /// Where the named models are written and kept. The four take 10 GB.
    #[arg(long, default_value = "target/generated")]
    generated: PathBuf,
    #[arg(long, default_value = "cpu")]
    device: Device,
    #[arg(long, default_value_t = 1)]
    threads: usize,
    #[arg(long)]
    isa: Option<Isa>,
    #[arg(long)]
    quantize: Option<Quantize>,
    #[arg(long, default_value = "bf16")]
    kv_type: KvType,
    /// Prompt lengths to time; 0 for none.
    #[arg(long, default_value = "512", value_delimiter = ',')]
    prompts: Vec<usize>,
    /// The most prompt tokens in a step.
    #[arg(long, default_value_t = 512)]
    chunk: usize,
    /// Batch sizes to time decoding at; 0 for none. All streams have the same tokens, and so the same experts.
    #[arg(long, default_value = "1", value_delimiter = ',')]
    streams: Vec<usize>,
    /// The tokens that each stream has when its decoding is timed.
    #[arg(long, default_value_t = 32)]
    context: usize,
    /// About how long to repeat each measurement. The median is reported.
    #[arg(long, default_value_t = 3.0)]
    seconds: f64,
    /// Also report perplexity on this file, in windows of 512 tokens.
    #[arg(long)]
    text: Option<PathBuf>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    for model in &args.models {
        measure(&args, &models::folder(model, &args.generated)?).with_context(|| format!("cannot measure {model}"))?;
    }
    Ok(())
}

fn measure(args: &Args, folder: &Path) -> Result<()> {
    let work = Work::of(folder)?;
    let mut driver = load(args, folder, &work)?;
    // The counts of work hold for weights as they are stored.
    let has_limits = driver.info().device.starts_with("cpu") && args.quantize.is_none() && args.kv_type == KvType::Bf16;
    let probe = has_limits.then(|| Roofline::new(args.threads, args.isa, work.step_bytes().min(MOST_PROBED_BYTES)));
    let timer = Timer { probe: probe.transpose()?, seconds: args.seconds };
    let (groups, page_bytes) = (driver.info().groups, driver.info().layout.page_bytes());

    for &length in args.prompts.iter().filter(|length| **length > 0) {
        let pass = || prefill(&mut driver, length, &StreamPages::new(groups, 0, length));
        timer.report(&format!("prefill {length}"), length, [work.operations(0, length), work.step_bytes()], pass)?;
    }
    for &streams in args.streams.iter().filter(|streams| **streams > 0) {
        let places: Vec<_> = (0..streams).map(|stream| StreamPages::new(groups, stream, args.context + 1)).collect();
        places.iter().try_for_each(|pages| prefill(&mut driver, args.context, pages))?;
        let step = Step {
            chunks: places.iter().map(|pages| chunk(args.context, 1, pages, true)).collect(),
            ..Step::default()
        };
        let pass = || Ok(driver.step(&step).map(drop)?);
        let bytes =
            work.step_bytes() + streams * (args.context * page_bytes / PAGE_TOKENS + groups.state_pages() * page_bytes);
        timer.report(
            &format!("decode {streams}"),
            streams,
            [streams * work.operations(args.context, 1), bytes],
            pass,
        )?;
    }
    args.text.iter().try_for_each(|file| perplexity(&mut driver, folder, file))
}

fn load(args: &Args, folder: &Path, work: &Work) -> Result<Driver> {
    let groups = Checkpoint::open(folder)?.slice(Shard::WHOLE, args.kv_type)?.cache.groups;
    let each_stream = args.context + 2 * PAGE_TOKENS + groups.tokens_in(groups.state_pages());
    let stream_tokens = args.streams.iter().map(|streams| streams * each_stream);
    let running = args.streams.iter().copied().fold(1, usize::max).min(args.chunk);
    let options = EngineOptions {
        device: args.device,
        threads: args.threads,
        isa: args.isa,
        quantize: args.quantize,
        kv_type: args.kv_type,
        kv: KvCapacity::Tokens(args.prompts.iter().copied().chain(stream_tokens).fold(PERPLEXITY_WINDOW, usize::max)),
        max_running: Some(running),
        max_prefill_tokens: Some(args.chunk - running),
        ..EngineOptions::default()
    };
    // Makes Linux forget the peak so far.
    fs::write("/proc/self/clear_refs", "5")?;
    let start = Instant::now();
    let driver = Driver::load(folder, &options)?;
    let (seconds, status) = (start.elapsed().as_secs_f64(), fs::read_to_string("/proc/self/status")?);
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
    let (peak, weights) = (1024.0 * peak.context("no peak memory")?.parse::<f64>()?, work.file_bytes as f64);
    println!("{} on {}, {} threads", folder.display(), driver.info().device, args.threads);
    println!("  load: {seconds:.2} s, peak memory {:.2}x the {:.2} GB on disk", peak / weights, weights / 1e9);
    Ok(driver)
}

struct Timer {
    probe: Option<Roofline>,
    seconds: f64,
}

impl Timer {
    fn report(
        &self,
        name: &str,
        tokens: usize,
        [operations, bytes]: [usize; 2],
        mut pass: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let limits = || self.probe.as_ref().map_or([f64::NAN; 2], |probe| [probe.float_peak(), probe.read_bandwidth()]);
        let (started, mut samples) = (Instant::now(), [const { Vec::new() }; 3]);
        while samples[0].is_empty() || started.elapsed().as_secs_f64() < self.seconds {
            let (before, start) = (limits(), Instant::now());
            pass()?;
            let (seconds, after) = (start.elapsed().as_secs_f64(), limits());
            let [peak, bandwidth] = [0, 1].map(|limit| before[limit].max(after[limit]));
            let amounts = [tokens as f64, 100.0 * operations as f64 / peak, 100.0 * bytes as f64 / bandwidth];
            samples.iter_mut().zip(amounts).for_each(|(samples, amount)| samples.push(amount / seconds));
        }
        let [speed, of_peak, of_bandwidth] = samples.map(|mut samples| {
            samples.sort_by(f64::total_cmp);
            samples[samples.len() / 2]
        });
        print!("  {name}: {speed:.1} tokens/s");
        if self.probe.is_some() {
            print!(", {of_peak:.0}% of peak arithmetic, {of_bandwidth:.0}% of read bandwidth");
        }
        println!();
        Ok(())
    }
}

struct StreamPages {
    table: Vec<PageId>,
    state: Vec<PageId>,
}

impl StreamPages {
    /// Finds pages for one of several sequences of equal length.
    fn new(groups: CacheGroups, sequence: usize, tokens: usize) -> Self {
        let count = tokens.div_ceil(PAGE_TOKENS) + groups.state_pages();
        let mut table = Vec::from_iter((sequence * count..(sequence + 1) * count).map(|page| PageId(page as u32)));
        Self { state: table.split_off(count - groups.state_pages()), table }
    }
}

fn chunk(start: usize, count: usize, pages: &StreamPages, samples: bool) -> Chunk {
    let read =
        samples.then(|| OutputSpec { row: count - 1, pick: Pick::Sample(Sample::default()), ..OutputSpec::default() });
    let tokens = (start..start + count).map(|position| (position * 7 % 90) as u32).collect();
    let from = if start > 0 { pages.state.clone() } else { Vec::new() };
    let save = (!pages.state.is_empty()).then(|| StateSave { tokens: count, pages: pages.state.clone() });
    let state = StateWork { from, saves: save.into_iter().collect() };
    Chunk {
        tokens,
        start,
        tables: vec![pages.table[..].into()],
        state,
        outputs: read.into_iter().collect(),
        ..Chunk::default()
    }
}

fn prefill(driver: &mut Driver, length: usize, pages: &StreamPages) -> Result<()> {
    let most = driver.info().max_step_tokens;
    for start in (0..length).step_by(most) {
        let count = most.min(length - start);
        driver.step(&Step { chunks: vec![chunk(start, count, pages, start + count == length)], ..Step::default() })?;
    }
    Ok(())
}

fn perplexity(driver: &mut Driver, folder: &Path, file: &Path) -> Result<()> {
    let tokenizer = tokenizers::Tokenizer::from_file(folder.join("tokenizer.json")).map_err(|error| anyhow!(error))?;
    let text = fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    let encoding = tokenizer.encode(text, false).map_err(|error| anyhow!(error))?;
    let mut logprobs = Vec::new();
    for window in encoding.get_ids().chunks(PERPLEXITY_WINDOW) {
        let sequence = Sequence { tokens: window.to_vec(), prompt_length: window.len(), ..Sequence::default() };
        let outputs = driver.score(&[sequence], PERPLEXITY_WINDOW)?.concat();
        logprobs.extend(outputs.into_iter().filter_map(|output| Some(f64::from(output.logprobs?.logprob))));
    }
    let perplexity = (-logprobs.iter().sum::<f64>() / logprobs.len() as f64).exp();
    println!("  perplexity over {} tokens: {perplexity:.4}", logprobs.len());
    Ok(())
}
