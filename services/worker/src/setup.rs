//! Start-up on the engine thread: load the model, open the transport and storage, and describe the worker.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use baton_engine::{
    Checkpoint, Chunk, Device, Engine, EngineInfo, EngineOptions, Generation, KvCapacity, OutputSpec, Pick, Sample,
    SelfTest, Step,
};
use baton_kv::{PageId, PagePool};
use baton_protocol::StepCost;
use baton_sched::{Limits, Scheduler};
use baton_store::Store;
use baton_text::{ChatTemplate, GrammarEngine, TextFiles, Tokenizer};
use baton_transport::{PageMemory, Transport};
use baton_wire::internal::{Model, Pairing, SamplingDefaults, WorkerInfo};
use baton_wire::{PROTOCOL, Security};

use crate::adapters::Adapters;
use crate::driver::{Driver, Pacing, Parts, Transfers};
use crate::grammar::Grammars;
use crate::images::Images;
use crate::inbox::{Inbox, Input};
use crate::peers::Peers;
use crate::probe::Prober;
use crate::service::Service;
use crate::speculate::{DraftModel, Speculator};
use crate::status::Status;
use crate::{EngineArgs, Folders, WorkerArgs, group, machine};

/// By default the pool may grow to this share of the host memory that the weights leave.
const CPU_POOL_SHARE: f64 = 0.3;
/// A GPU worker has little other use for host memory than the copy of its pool.
const GPU_POOL_SHARE: f64 = 0.6;
const LEAST_DEFAULT_POOL_BYTES: usize = 64 << 20;
const PROBE_TOKENS: usize = 16;

pub struct Context {
    pub args: WorkerArgs,
    pub folders: Folders,
    pub address: SocketAddr,
    pub status: Arc<Status>,
    pub security: Security,
    pub secret: String,
}

pub fn start(Context { args, folders, address, status, security, secret }: Context) -> Result<(Driver, Service)> {
    let flags = &args.engine;
    let (inbox, inputs) = Inbox::new();
    let options = engine_options(&args, &folders)?;
    let checkpoint = Checkpoint::open(&folders.model)?;
    let files = TextFiles::read(&folders.model)?;
    let generation = read_generation(flags, &folders.model, &files)?;
    let mut engine = if args.is_group() {
        group::lead(&args, &folders.model, options.clone(), &secret, inbox.clone())?
    } else {
        baton_engine::load(&checkpoint, &options)?
    };
    let images = checkpoint.image_processor().map(|it| Images::new(it, inbox.clone(), status.metrics().clone()));
    drop(checkpoint);
    let info = engine.info().clone();
    let pool_tokens = info.resident_pages * info.layout.page_tokens;
    if pool_tokens < info.max_length && matches!(options.kv, KvCapacity::Auto { .. }) {
        tracing::warn!(pool_tokens, "the default KV pool is smaller than the model's context; see --kv-memory");
    }
    tracing::info!(max_running = info.max_running, max_prefill_tokens = info.max_prefill_tokens, "model loaded");
    let cost = measure(engine.as_mut())?;
    let adapters = Adapters::load(flags, args.served_name(), engine.as_mut())?;
    let draft = folders.draft.as_deref().map(|folder| load_draft(folder, &files, &info, options)).transpose()?;

    let card = Arc::new(describe(&args, address, &info, &generation, &files));
    let transfers = Transfers::new(
        open_transport(&args, address, engine.as_ref(), inbox.clone())?,
        open_store(flags, engine.as_ref(), inbox.clone())?,
        Peers::new(card.clone(), security, inbox.clone()),
        Duration::from_millis(flags.cache_deadline_ms.into()),
        status.metrics().clone(),
    );
    let limits = Limits {
        page_tokens: info.layout.page_tokens,
        max_running: info.max_running,
        max_waiting: flags.max_waiting,
        prefill_tokens: info.max_prefill_tokens,
        mixed_prefill_tokens: info.max_prefill_tokens,
        depth: info.depth,
        stages: info.stages,
        storage: transfers.has_storage().then(|| flags.cache_write.into()),
    };
    let grammars = GrammarEngine::new(&files, info.vocab_size, &generation.eos_ids)?;
    status.watch(card.clone(), engine.progress());
    let driver = Driver::new(Parts {
        scheduler: Scheduler::new(limits, PagePool::new(info.pages, info.resident_pages)),
        grammars: Grammars::new(grammars, inbox.clone(), status.metrics().clone())?,
        images: images.transpose()?,
        speculator: flags.speculate.is_some().then(|| Speculator::new(draft, flags.speculate_tokens)),
        pacing: Pacing {
            mixed_prefill: Duration::from_millis(flags.mixed_prefill_ms.into()),
            drain: Duration::from_secs(flags.worker_drain_seconds.into()),
        },
        role: args.role,
        status: status.clone(),
        engine,
        cost,
        adapters,
        transfers,
        inputs,
    });
    Ok((driver, Service::new(card, info, files, inbox, status, Prober::new(transport_config(&args, address.ip())))))
}

/// Also checks the text files. Routers use them, but only a worker can say which one is damaged, and stop.
fn read_generation(flags: &EngineArgs, folder: &Path, files: &TextFiles) -> Result<Generation> {
    let tokenizer = files.check()?;
    // A router may have another template, so this is no reason to stop.
    if let Err(error) = ChatTemplate::check(None, files) {
        tracing::warn!("only routers with a template of their own can serve chats: {error}");
    }
    let overrides = flags.override_generation_config.clone().unwrap_or_default();
    let tokenizer = tokenizer.as_ref();
    Ok(Generation::read(folder, &overrides, tokenizer.and_then(Tokenizer::eos_id), |name| tokenizer?.special_id(name))?)
}

/// For the worker's one engine, or for the first of its ranks on this host.
pub fn engine_options(args: &WorkerArgs, folders: &Folders) -> Result<EngineOptions> {
    let (flags, ranks) = (&args.engine, args.local_ranks()?);
    let weights: u64 = [&folders.model].into_iter().chain(&folders.draft).map(|folder| weight_bytes(folder)).sum();
    let memory = machine::memory_bytes().unwrap_or(8 << 30) / flags.colocated;
    let weights = weights as usize / args.group_hosts;
    // Weights that do not fit in host memory are about to be quantized.
    let beside_weights = memory.checked_sub(weights).unwrap_or(memory);
    let copies = args.pool_copies(&folders.model)?;
    let pool_bytes =
        |memory: usize, share: f64| ((memory as f64 * share / copies) as usize).max(LEAST_DEFAULT_POOL_BYTES);
    let host_tier_bytes = flags.cache_host_memory.unwrap_or(0);
    let beside_host_tier = memory.saturating_sub((host_tier_bytes as f64 * copies) as usize);
    Ok(EngineOptions {
        device: flags.device,
        colocated: flags.colocated * ranks,
        colocated_index: flags.colocated_index * ranks,
        threads: (flags.threads.unwrap_or(machine::cores() / flags.colocated) / ranks).max(1),
        shared_cores: (flags.threads.is_none() && flags.colocated > 1).then(machine::cores),
        share_weights: !flags.private_weights,
        isa: flags.isa,
        self_test: SelfTest::Child(std::env::current_exe().context("cannot find this program's own file")?),
        self_test_deadline: Duration::from_secs(flags.self_test_seconds.into()),
        quantize: flags.quantize,
        kv: match (flags.kv_tokens, flags.kv_memory) {
            (Some(tokens), _) => KvCapacity::Tokens(tokens),
            (None, Some(bytes)) => KvCapacity::Bytes(bytes),
            (None, None) => KvCapacity::Auto {
                host_bytes: pool_bytes(beside_weights, CPU_POOL_SHARE),
                pinned_bytes: pool_bytes(beside_host_tier, GPU_POOL_SHARE),
            },
        },
        host_tier_bytes,
        max_running: flags.max_running,
        max_prefill_tokens: flags.max_prefill_tokens,
        max_length: flags.max_model_len,
    })
}

fn weight_bytes(folder: &Path) -> u64 {
    let paths = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let shards = paths.filter(|path| path.extension().is_some_and(|extension| extension == "safetensors"));
    // Mistral publishes a second copy under this name, which is not loaded.
    let shards =
        shards.filter(|path| !path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("consolidated")));
    shards.filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum()
}

fn load_draft(folder: &Path, files: &TextFiles, target: &EngineInfo, options: EngineOptions) -> Result<DraftModel> {
    let load = || {
        ensure!(TextFiles::read(folder)?.fingerprint() == files.fingerprint(), "its tokenizer is not the model's");
        let kv = KvCapacity::Tokens(DraftModel::POOL_TOKENS.min(target.resident_pages * target.layout.page_tokens));
        let options = EngineOptions {
            // The GPU has been tried, and the warning given.
            device: if target.warning.is_some() { Device::Cpu } else { options.device },
            kv,
            host_tier_bytes: 0,
            max_running: Some(target.max_running),
            max_prefill_tokens: Some(target.max_prefill_tokens.min(DraftModel::CATCH_UP_TOKENS)),
            max_length: None,
            ..options
        };
        let mut engine = baton_engine::load(&Checkpoint::open(folder)?, &options)?;
        ensure!(engine.info().has_head, "it has no output head");
        Ok(DraftModel::new(measure(engine.as_mut())?, engine, target.vocab_size))
    };
    load().with_context(|| format!("cannot speculate with {}", folder.display()))
}

/// Runs three small steps. They show that the engine works, and give the first estimate of its speed.
fn measure(engine: &mut dyn Engine) -> Result<StepCost> {
    let info = engine.info().clone();
    let mut time = |tokens: usize| -> Result<f64> {
        let pick = if info.has_head { Pick::Sample(Sample::default()) } else { Pick::None };
        let chunk = Chunk {
            tokens: vec![0; tokens],
            pages: (0..info.layout.pages_for(tokens) as u32).map(PageId).collect(),
            outputs: vec![OutputSpec { row: tokens - 1, pick, hidden: true, ..OutputSpec::default() }],
            ..Chunk::default()
        };
        let start = Instant::now();
        engine.submit(Step { chunks: vec![chunk], ..Step::default() })?;
        let states = engine.complete()?.into_iter().flatten().flat_map(|reading| reading.hidden).flatten();
        ensure!(states.into_iter().all(f32::is_finite), "the model's output is not finite: its weights are damaged");
        Ok(start.elapsed().as_secs_f64())
    };
    let tokens = PROBE_TOKENS.min(info.layout.page_tokens).min(info.max_length).min(info.max_step_tokens);
    // The first step also pays for touching fresh memory.
    let token = time(tokens)?.min(time(tokens)?) / tokens as f64;
    // A token's matmuls take about 24 × hidden² operations a layer, and attending to one position 4 × hidden.
    Ok(StepCost { step: time(1)?, token, attention: token / (6 * info.hidden_size) as f64 })
}

pub fn transport_config(args: &WorkerArgs, advertise: IpAddr) -> baton_transport::TransportConfig {
    baton_transport::TransportConfig {
        kind: args.engine.transport,
        bind: args.host,
        advertise,
        ports: args.engine.transfer_ports,
        rdma_devices: args.engine.rdma_devices.clone(),
        ..baton_transport::TransportConfig::default()
    }
}

fn open_transport(args: &WorkerArgs, address: SocketAddr, engine: &dyn Engine, inbox: Inbox) -> Result<Transport> {
    let (config, memory) =
        (transport_config(args, address.ip()), PageMemory { arena: engine.arena(), device: engine.device_pool() });
    Ok(Transport::start(config, memory, move |event| inbox.send(Input::Transport(event, Instant::now())))?)
}

fn open_store(flags: &EngineArgs, engine: &dyn Engine, inbox: Inbox) -> Result<Option<Store>> {
    let config = match (&flags.cache_dir, &flags.cache_redis) {
        (Some(path), _) => {
            baton_store::StoreConfig::Folder { path: path.clone(), max_bytes: flags.cache_dir_size as u64 }
        }
        (None, Some(url)) => baton_store::StoreConfig::Redis(url.clone()),
        (None, None) => return Ok(None),
    };
    Ok(Some(Store::open(config, engine.arena(), move |event| inbox.send(Input::Store(event)))?))
}

fn describe(
    args: &WorkerArgs,
    address: SocketAddr,
    info: &EngineInfo,
    generation: &Generation,
    files: &TextFiles,
) -> WorkerInfo {
    let defaults = &generation.defaults;
    WorkerInfo {
        id: format!("{:016x}", rand::random::<u64>()),
        address: address.to_string(),
        pid: std::process::id(),
        role: args.role.into(),
        device: info.device.clone(),
        warning: info.warning.clone().unwrap_or_default(),
        text_digest: files.digest(),
        version: env!("CARGO_PKG_VERSION").into(),
        protocol: Some(PROTOCOL),
        pairing: Some(Pairing {
            weights: info.weights.clone(),
            tokenizer: files.fingerprint(),
            kv_type: info.layout.kv_type.name().into(),
            page_tokens: info.layout.page_tokens as u32,
        }),
        arithmetic: info.arithmetic.clone(),
        model: Some(Model {
            served_name: args.served_name().into(),
            aliases: args.engine.served_model_name.iter().skip(1).cloned().collect(),
            source: args.model.clone(),
            model_type: info.model_type.clone(),
            architectures: info.architectures.clone(),
            vocab_size: info.vocab_size as u32,
            hidden_size: info.hidden_size as u32,
            max_length: info.max_length as u32,
            eos_ids: generation.eos_ids.clone(),
            suppressed_ids: generation.suppressed_ids.clone(),
            most_tokens: generation.most_tokens,
            defaults: Some(SamplingDefaults {
                temperature: defaults.temperature,
                top_k: defaults.top_k,
                top_p: defaults.top_p,
                min_p: defaults.min_p,
                repetition_penalty: defaults.repetition_penalty,
                frequency_penalty: defaults.frequency_penalty,
                presence_penalty: defaults.presence_penalty,
                max_tokens: defaults.max_tokens,
            }),
        }),
        kv_tokens: (info.resident_pages * info.layout.page_tokens) as u64,
        page_bytes: info.layout.page_bytes() as u64,
        max_running: info.max_running as u32,
        max_waiting: args.engine.max_waiting as u32,
    }
}
