//! Measures the host's work for one decode step on a GPU, and the bytes that a group's leader would send for it.
//!
//! The real scheduler, engine, model and CUDA host code run on the stand-in driver, which drops all device work. So a
//! real driver's time in its calls is left out too.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use baton_engine::{Checkpoint, Device, Engine, EngineOptions, KvCapacity, StepMeter};
use baton_fixtures::generated::GeneratedLlama;
use baton_kv::PagePool;
use baton_protocol::{Assignment, AssignmentId, Job, JobChoice, Role, SamplingParams, StepCost};
use baton_sched::{Address, ConnectionId, JobSpec, WorkerCore, WorkerInput, WorkerLimits, WorkerModel};
use clap::Parser;

/// This is the allocator of `baton` itself.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The layers, heads and vocabulary are Llama-3.1-8B's. The widths change only the time to load.
const MODEL: GeneratedLlama = GeneratedLlama {
    vocab: 128_256,
    hidden: 64,
    intermediate: 128,
    layers: 32,
    heads: 32,
    kv_heads: 8,
    head_dim: 128,
    max_length: 1 << 17,
    ..GeneratedLlama::tiny(0)
};
/// A stream may generate this many tokens, which is more than it does while the others' prompts are computed.
const MOST_GENERATED: usize = 1 << 14;
/// These steps capture the graph, and are not timed.
const WARM_UP_STEPS: usize = 16;
/// The scheduler is told that each step took this long.
const STEP_TIME: Duration = Duration::from_millis(10);

#[derive(Parser)]
struct Args {
    #[arg(long, default_value_t = 256)]
    streams: usize,
    /// The tokens of each stream's prompt
    #[arg(long, value_delimiter = ',', default_value = "1000,32000")]
    contexts: Vec<usize>,
    #[arg(long, default_value_t = 512)]
    steps: usize,
    #[arg(long)]
    no_cuda_graphs: bool,
}

/// What one turn of the worker's loop took.
#[derive(Default)]
struct Turn {
    scheduler: Duration,
    engine: Duration,
    decoded: usize,
    leader_bytes: usize,
}

struct BenchWorker {
    core: WorkerCore,
    engine: Box<dyn Engine>,
    meter: StepMeter,
    in_flight: usize,
    now: Duration,
}

fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    *total += start.elapsed();
    result
}

impl BenchWorker {
    fn start(checkpoint: &Checkpoint, args: &Args, context: usize) -> Result<Self> {
        let options = EngineOptions {
            device: Device::Cuda,
            kv: KvCapacity::Tokens(args.streams * (context + MOST_GENERATED + 64)),
            max_running: Some(args.streams),
            cuda_graphs: !args.no_cuda_graphs,
            ..EngineOptions::default()
        };
        let engine = baton_engine::load(checkpoint, &options)?;
        let info = engine.info();
        let limits = WorkerLimits {
            groups: info.groups,
            max_running: info.max_running,
            max_waiting: args.streams,
            prefill_tokens: info.max_prefill_tokens,
            min_prefill_tokens: info.max_prefill_tokens,
            mixed_prefill: Duration::ZERO,
            depth: info.depth,
            stages: info.stages,
            overlaps: true,
            host_pages: 0,
            storage: None,
            drain: Duration::ZERO,
        };
        let mut core = WorkerCore::new(limits, PagePool::new(info.pages), Role::Both, StepCost::default());
        let (vocab_size, max_length) = (info.vocab_size, info.max_length);
        let model = WorkerModel { vocab_size, max_length, kv_tokens: max_length, has_head: true, ..Default::default() };
        let now = Duration::ZERO;
        core.handle(WorkerInput::Connected(ConnectionId(0)), now);
        for stream in 0..args.streams {
            // The prompts share no page, and their lengths differ so that they do not all need a new page at once.
            let job = Job {
                prompt: vec![stream as u32; context + stream % 16].into(),
                choices: vec![JobChoice::default()],
                sampling: Arc::new(SamplingParams { temperature: 0.7, ..SamplingParams::default() }),
                max_tokens: MOST_GENERATED as u32,
                ..Job::default()
            };
            let assignment = Assignment { job, queue_timeout: Duration::from_secs(3600), ..Assignment::default() };
            let spec = JobSpec::check(assignment, &model).map(Arc::new);
            let address = Address { connection: ConnectionId(0), assignment: AssignmentId(stream as u64) };
            core.handle(WorkerInput::Start { address, spec, received: now }, now);
        }
        Ok(Self { meter: StepMeter::new(info), core, engine, in_flight: 0, now })
    }

    /// Starts every step that can start, and completes the oldest.
    fn turn(&mut self) -> Result<Turn> {
        let (Self { core, engine, meter, in_flight, now }, mut turn) = (self, Turn::default());
        while let Some(step) = timed(&mut turn.scheduler, || core.plan(*now)) {
            turn.decoded += step.chunks.iter().filter(|chunk| chunk.tokens.len() == 1).count();
            turn.leader_bytes += meter.bytes(step.clone())?;
            timed(&mut turn.engine, || engine.submit(step))?;
            *in_flight += 1;
        }
        *in_flight = in_flight.checked_sub(1).context("the scheduler has no step")?;
        let outputs = timed(&mut turn.engine, || engine.complete())?;
        *now += STEP_TIME;
        timed(&mut turn.scheduler, || core.record(outputs, *now - STEP_TIME, *now));
        // The shell's work with the actions and reports is no part of a step.
        while core.next_action().is_some() {}
        core.reports(core.load());
        Ok(turn)
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    ensure!(args.steps > 0 && args.streams > 0, "there must be a step and a stream");
    let stand_in = baton_cuda_stand_in::load().context("this needs the stand-in, so unset BATON_TEST_GPU")?;
    stand_in.idle(1 << 42);
    let folder = tempfile::tempdir()?;
    MODEL.write(folder.path())?;
    let checkpoint = Checkpoint::open(folder.path())?;

    println!("A decode step of {} streams. Times are in microseconds, and the rest are means.", args.streams);
    println!("context  median     p99  scheduler  engine  launches  replays  bytes to GPU  to host  from a leader");
    for &context in &args.contexts {
        let (mut worker, mut full_steps) = (BenchWorker::start(&checkpoint, &args, context)?, 0);
        while full_steps < WARM_UP_STEPS {
            full_steps = if worker.turn()?.decoded == args.streams { full_steps + 1 } else { 0 };
        }
        let before = stand_in.counters();
        let mut turns = (0..args.steps).map(|_| worker.turn()).collect::<Result<Vec<_>>>()?;
        let after = stand_in.counters();
        ensure!(turns.iter().all(|turn| turn.decoded == args.streams), "a step left streams out");

        turns.sort_by_key(|turn| turn.scheduler + turn.engine);
        let micros = |time: Duration| time.as_secs_f64() * 1e6;
        let [median, p99] =
            [50, 99].map(|share| &turns[turns.len() * share / 100]).map(|it| micros(it.scheduler + it.engine));
        let mean = |of: &dyn Fn(&Turn) -> f64| turns.iter().map(of).sum::<f64>() / turns.len() as f64;
        let (scheduler, engine) = (mean(&|turn| micros(turn.scheduler)), mean(&|turn| micros(turn.engine)));
        let leader = mean(&|turn| turn.leader_bytes as f64);
        let [launches, replays, to_gpu, to_host] = [
            after.launches - before.launches,
            after.graph_launches - before.graph_launches,
            after.bytes_to_device - before.bytes_to_device,
            after.bytes_to_host - before.bytes_to_host,
        ]
        .map(|count| count as f64 / turns.len() as f64);
        print!("{context:7} {median:7.0} {p99:7.0} {scheduler:10.0} {engine:7.0} {launches:9.1} {replays:8.2}");
        println!(" {to_gpu:13.0} {to_host:8.0} {leader:14.0}");
    }
    Ok(())
}
