//! Start-up on the engine thread: load the model, open the transport and storage, and describe the worker.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use baton_engine::{
    Checkpoint, Device, DrafterSource, Engine, EngineInfo, EngineOptions, Generation, GroupShape, KvCapacity, Lockstep,
    LockstepMember, SelfTest, Shard,
};
use baton_kv::{BlockTable, PageId, PagePool, PageSlice, WholePages};
use baton_protocol::{Chunk, OutputSpec, Pick, Sample, ServedWeights, Step, StepCost};
use baton_sched::{WholeImages, WorkerCore, WorkerLimits, WorkerModel};
use baton_store::{GroupedLayers, HostTier, Store};
use baton_text::{ChatTemplate, Formats, GrammarEngine, TextFiles, Tokenizer};
use baton_transport::{JoinedTransport, TransportConfig};
use baton_wire::internal::{GroupRank, Model, Pairing, Role, WorkerInfo};
use baton_wire::{PROTOCOL, Security};
use serde_json::{Map, Value};

use crate::adapters::AdapterLoader;
use crate::args::{EngineArgs, ModelFolders, WorkerArgs};
use crate::encoders::EncoderClient;
use crate::engine_loop::EngineLoop;
use crate::grammar::GrammarThreads;
use crate::images::{self, ImageEncoder};
use crate::inbox::{EngineInbox, EngineMessage};
use crate::peers::PeerClients;
use crate::probe::Prober;
use crate::service::WorkerService;
use crate::speculate::{ChainLength, DraftModel, Speculator};
use crate::status::WorkerStatus;
use crate::traces::JobTraces;
use crate::training::{CheckpointReader, RecordFollower, WeightsFolder, WeightsPreparer, WeightsSpool};
use crate::transfers::{Transfers, storage_input};
use crate::{group, host_tier, machine, slicing};

/// By default the pool may grow to this share of the host memory that the weights leave.
const CPU_POOL_SHARE: f64 = 0.3;
const LEAST_DEFAULT_POOL_BYTES: usize = 64 << 20;
/// Fewer prompt tokens would not be worth a pass over the weights.
const MIN_PREFILL_TOKENS: usize = 32;
const PROBE_TOKENS: usize = 16;

pub struct WorkerContext {
    pub args: WorkerArgs,
    pub folders: ModelFolders,
    pub address: SocketAddr,
    pub status: Arc<WorkerStatus>,
    pub security: Security,
    pub secret: String,
    pub member: Option<LockstepMember>,
}

pub fn start(context: WorkerContext) -> Result<(EngineLoop, WorkerService)> {
    let WorkerContext { args, folders, address, status, security, secret, member } = context;
    let flags = &args.engine;
    let (inbox, messages) = EngineInbox::new();
    let options = member.as_ref().map_or_else(|| engine_options(&args, &folders), |it| Ok(it.options().clone()))?;
    let runs_steps = !options.media_only;
    let weights_folder = WeightsFolder::new(flags.weights_dir.clone())?;
    let checkpoint = folders.checkpoint()?;
    let files = TextFiles::read(&folders.model)?;
    let generation = read_generation(&folders.model, &files, flags.override_generation_config.as_ref())?;
    chat_warnings(&files).iter().for_each(|warning| tracing::warn!("{warning}"));
    let (mut engine, lockstep) = if let Some(member) = member {
        let (engine, lockstep) = member.load(&checkpoint, &args.transport_config(address.ip()))?;
        let inbox = inbox.clone();
        lockstep.on_call(move || inbox.send(EngineMessage::Called));
        (engine, Some(lockstep))
    } else if group::is_group(&args) {
        (group::lead(&args, address.ip(), &folders, options.clone(), &secret, inbox.clone())?, None)
    } else {
        (baton_engine::load(&checkpoint, &options)?, None)
    };
    let info = engine.info().clone();
    let host = host_tier::open(flags, engine.as_ref(), inbox.clone())?;
    let limits = limits(flags, &info);
    let images = checkpoint.image_processor().map(|processor| {
        let inbox = inbox.clone();
        let on_news = Arc::new(move |news| inbox.send(EngineMessage::Media(news)));
        let fed_layers = checkpoint.config().vision.as_ref().map_or(0, |vision| vision.taps.len());
        let client = EncoderClient::new(&info, fed_layers, security.clone(), status.metrics().clone());
        let cache_bytes = if runs_steps { images::CACHE_BYTES } else { flags.encoder_cache };
        ImageEncoder::new(processor, limits.mixed_prefill, cache_bytes, client, on_news, status.metrics().clone())
    });
    let layers = grouped_layers(&checkpoint, &info)?;
    let whole_images = if runs_steps { whole_images(&checkpoint, &info)? } else { None };
    drop(checkpoint);
    let pool_tokens = info.pool_tokens();
    if runs_steps && info.longest_in_pool() < info.max_length && matches!(options.kv, KvCapacity::Auto { .. }) {
        tracing::warn!(pool_tokens, "the default KV pool is smaller than the model's context; see --kv-memory");
    }
    tracing::info!(max_running = info.max_running, max_prefill_tokens = info.max_prefill_tokens, "model loaded");
    let pool = PagePool::new(info.pages);
    let cost = if runs_steps { measure(engine.as_mut())? } else { StepCost::default() };
    let mut core = WorkerCore::new(limits, pool, args.role, cost);
    let label = flags.weight_version.clone().unwrap_or_default();
    core.set_weights(ServedWeights { digest: info.weights.clone(), label, ..ServedWeights::default() });
    if let Some(memory) = engine.memory() {
        memory.require_leases(core.pool());
    }
    let adapters = AdapterLoader::start(flags, args.served_name(), core.adapters(), engine.as_mut())?;
    let draft = folders.draft.as_deref().filter(|_| runs_steps);
    let draft = draft.map(|folder| load_draft(folder, &files, &info, options)).transpose()?;

    let transport = open_transport(args.transport_config(address.ip()), engine.as_ref(), inbox.clone())?;
    let spool = WeightsSpool::start(&args, address.ip(), &weights_folder, &folders, &security, &status)?;
    let worker = describe(&args, address, &info, transport.slices(), &generation, &files);
    let worker = Arc::new(with_place(worker, lockstep.as_ref(), flags.shape()?));
    let transfers = Transfers::new(
        transport,
        open_store(flags, host.as_ref().map_or_else(|| engine.whole_pages(), HostTier::pages), layers, inbox.clone())?,
        host,
        PeerClients::new(worker.clone(), security, inbox.clone()),
        Duration::from_millis(flags.cache_deadline_ms.into()),
        status.metrics().clone(),
    );
    let grammars = GrammarEngine::new(&files, info.vocab_size, &generation.eos_ids)?;
    status.watch(worker.clone(), lockstep.as_ref().map_or_else(|| engine.progress(), Lockstep::progress));
    status.metrics().watch_experts(engine.expert_meter());
    let reader = CheckpointReader {
        folder: weights_folder,
        spool: spool.clone(),
        files: files.clone(),
        updater: engine.weight_updater(),
    };
    let mut engine_loop = EngineLoop {
        training: RecordFollower::new(WeightsPreparer::start(reader, inbox.clone()), info.weights.clone()),
        grammars: GrammarThreads::new(grammars, inbox.clone(), status.metrics().clone())?,
        images: images.transpose()?,
        speculator: (flags.speculate.is_some() && info.drafter.is_none())
            .then(|| Speculator::new(draft, flags.speculate_tokens)),
        chains: info.drafter.as_ref().map(|drafter| ChainLength::new(drafter.cost_share, flags.speculate_tokens)),
        inbox: inbox.clone(),
        status: status.clone(),
        traces: JobTraces::new(args.role),
        routers: Default::default(),
        submitted: Default::default(),
        core,
        engine,
        lockstep,
        adapters,
        transfers,
        messages,
    };
    engine_loop.report();
    let prober = Prober::new(args.transport_config(address.ip()));
    Ok((
        engine_loop,
        WorkerService::new(
            worker,
            worker_model(info, generation, whole_images, runs_steps),
            files,
            inbox,
            status,
            prober,
            spool,
        ),
    ))
}

fn limits(flags: &EngineArgs, info: &EngineInfo) -> WorkerLimits {
    let has_storage = flags.cache_dir.is_some() || flags.cache_redis.is_some();
    WorkerLimits {
        groups: info.groups,
        max_running: info.max_running,
        max_waiting: flags.max_waiting,
        prefill_tokens: info.max_prefill_tokens,
        min_prefill_tokens: MIN_PREFILL_TOKENS,
        mixed_prefill: Duration::from_millis(flags.mixed_prefill_ms.into()),
        depth: info.depth,
        stages: info.stages,
        // A draft needs the token before it on the host.
        overlaps: info.stages == 1 && info.depth > 1 && flags.speculate.is_none(),
        host_pages: host_tier::pages(flags, info),
        storage: has_storage.then(|| flags.cache_write.into()),
        drain: Duration::from_secs(flags.worker_drain_seconds.into()),
    }
}

/// Refuses a step size that cannot hold an image whose tokens must run together.
fn whole_images(checkpoint: &Checkpoint, info: &EngineInfo) -> Result<Option<WholeImages>> {
    let Some(processor) = checkpoint.image_processor().filter(|_| checkpoint.sees_images_whole()) else {
        return Ok(None);
    };
    let (step, image) = (info.max_prefill_tokens, processor.most_tokens());
    ensure!(
        image <= step,
        "--max-prefill-tokens {step} is less than an image's {image} tokens, which this model must compute in one step"
    );
    Ok(Some(WholeImages::new(processor.image_token(), image, info.groups, info.pages)))
}

fn worker_model(
    info: EngineInfo,
    generation: Generation,
    whole_images: Option<WholeImages>,
    runs_steps: bool,
) -> WorkerModel {
    WorkerModel {
        vocab_size: info.vocab_size,
        max_length: info.max_length,
        kv_tokens: if runs_steps { info.longest_in_pool() } else { info.max_length },
        has_head: info.has_head(),
        classifies: info.task.classifier().is_some(),
        is_encoder: info.is_encoder,
        takes_images: info.takes_images,
        has_experts: info.experts.is_some(),
        whole_images,
        pooling: info.pooling,
        eos_ids: generation.eos_ids,
        kv_type: info.page_format(),
        weights: info.weights,
        arithmetic: info.arithmetic,
    }
}

/// This also checks the text files. Routers use them, but only a worker can say which one is damaged, and stop.
pub fn read_generation(folder: &Path, files: &TextFiles, overrides: Option<&Map<String, Value>>) -> Result<Generation> {
    let tokenizer = files.check()?;
    let overrides = overrides.cloned().unwrap_or_default();
    let tokenizer = tokenizer.as_ref();
    Ok(Generation::read(folder, &overrides, tokenizer.and_then(Tokenizer::eos_id), |name| tokenizer?.special_id(name))?)
}

/// Says what is wrong with the model's chat template. A router may have another, so that is no reason to stop.
pub fn chat_warnings(files: &TextFiles) -> Vec<String> {
    let unusable = ChatTemplate::check(None, files).err();
    let unusable = unusable.map(|error| format!("only routers with a template of their own can serve chats: {error}"));
    unusable.into_iter().chain(Formats::warnings(files)).collect()
}

/// The options for the worker's one engine, or for the first of its ranks on this host.
pub fn engine_options(args: &WorkerArgs, folders: &ModelFolders) -> Result<EngineOptions> {
    let (flags, ranks) = (&args.engine, group::local_ranks(args)?);
    let head = if let Some(DrafterSource::Eagle3(folder)) = &folders.drafter { Some(folder) } else { None };
    let weights: u64 = [&folders.model].into_iter().chain(&folders.draft).chain(head).map(|it| weight_bytes(it)).sum();
    let memory = baton_engine::host_memory_bytes().unwrap_or(8 << 30) / flags.colocated;
    let weights = weights as usize / args.group_hosts;
    // Weights that do not fit in host memory are about to be quantized.
    let beside_weights = memory.checked_sub(weights).unwrap_or(memory);
    let copies = group::host_pool_copies(args, folders)?;
    let host_bytes = ((beside_weights as f64 * CPU_POOL_SHARE / copies) as usize).max(LEAST_DEFAULT_POOL_BYTES);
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
        cuda_graphs: !flags.no_cuda_graphs,
        quantize: flags.quantize,
        kv_type: flags.kv_type,
        kv: match (flags.kv_tokens, flags.kv_memory) {
            (Some(tokens), _) => KvCapacity::Tokens(tokens),
            (None, Some(bytes)) => KvCapacity::Bytes(bytes),
            (None, None) => KvCapacity::Auto { host_bytes },
        },
        max_running: flags.max_running,
        max_prefill_tokens: flags.max_prefill_tokens,
        max_length: flags.max_model_len,
        media_only: args.role == baton_protocol::Role::Encoder,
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
        let kv = KvCapacity::Tokens(DraftModel::POOL_TOKENS.min(target.groups.longest(target.pages)));
        let options = EngineOptions {
            // If the model fell back to the CPU, the GPU has been tried and warned about already.
            device: if target.warning.is_some() { Device::Cpu } else { options.device },
            kv,
            max_running: Some(target.max_running),
            max_prefill_tokens: Some(target.max_prefill_tokens.min(DraftModel::CATCH_UP_TOKENS)),
            max_length: None,
            ..options
        };
        let mut engine = baton_engine::load(&Checkpoint::open(folder)?, &options)?;
        ensure!(engine.info().has_head(), "it has no output head");
        ensure!(engine.info().groups.state_pages() == 0, "a draft model cannot have recurrent layers");
        Ok(DraftModel::new(measure(engine.as_mut())?, engine, target.vocab_size))
    };
    load().with_context(|| format!("cannot speculate with {}", folder.display()))
}

/// Runs three small steps. They show that the engine works, and give the first estimate of its speed. Ranks in
/// lockstep all run these, and so need no meeting for them.
fn measure(engine: &mut dyn Engine) -> Result<StepCost> {
    let info = engine.info().clone();
    let mut time = |tokens: usize| -> Result<f64> {
        let pick = if info.has_head() { Pick::Sample(Sample::default()) } else { Pick::None };
        let chunk = Chunk {
            tokens: vec![0; tokens],
            tables: (0..info.groups.attention() as u32).map(|page| BlockTable::from_iter([PageId(page)])).collect(),
            outputs: vec![OutputSpec { row: tokens - 1, pick, hidden: true, ..OutputSpec::default() }],
            ..Chunk::default()
        };
        let start = Instant::now();
        engine.submit(Step { chunks: vec![chunk], ..Step::default() })?;
        let states = engine.complete()?.into_iter().flatten().flat_map(|output| output.hidden).flatten();
        ensure!(states.into_iter().all(f32::is_finite), "the model's output is not finite: its weights are damaged");
        Ok(start.elapsed().as_secs_f64())
    };
    let tokens = PROBE_TOKENS.min(info.layout.page_tokens).min(info.max_length).min(info.max_step_tokens);
    // The first step also pays for touching fresh memory.
    let token = time(tokens)?.min(time(tokens)?) / tokens as f64;
    // A token's matmuls take about 24 × hidden² operations a layer, and attending to one position 4 × hidden.
    Ok(StepCost { step: time(1)?, token, attention: token / (6 * info.hidden_size) as f64 })
}

fn open_transport(config: TransportConfig, engine: &dyn Engine, inbox: EngineInbox) -> Result<JoinedTransport> {
    let on_event = move |event| inbox.send(EngineMessage::Transport(event, inbox.now()));
    Ok(engine.start_transport(config, Box::new(on_event))?)
}

/// Releases without cache groups could load only these types of model.
const UNGROUPED_TYPES: [&str; 17] = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma",
    "gemma2",
    "stablelm",
    "cohere",
    "glm",
    "glm4",
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "deepseek_v2",
    "deepseek_v3",
    "llava",
    "idefics3",
];

/// Gives `None` for a model whose stored pages have always had their present layout.
fn grouped_layers(checkpoint: &Checkpoint, info: &EngineInfo) -> Result<Option<GroupedLayers>> {
    let places = checkpoint.slice(Shard::WHOLE, info.layout.kv_type)?.cache.places;
    let places = places.iter().map(|place| (place.group, place.slot)).collect();
    let was_ungrouped = info.groups.attention() > 1
        && info.groups.state_pages() == 0
        && UNGROUPED_TYPES.contains(&info.model_type.as_str());
    Ok(was_ungrouped.then_some(GroupedLayers { groups: info.groups, layout: info.layout, places }))
}

fn open_store(
    flags: &EngineArgs,
    pages: Arc<dyn WholePages>,
    layers: Option<GroupedLayers>,
    inbox: EngineInbox,
) -> Result<Option<Store>> {
    let config = match (&flags.cache_dir, &flags.cache_redis) {
        (Some(path), _) => {
            baton_store::StoreConfig::Folder { path: path.clone(), max_bytes: flags.cache_dir_size as u64 }
        }
        (None, Some(url)) => baton_store::StoreConfig::Redis(url.clone()),
        (None, None) => return Ok(None),
    };
    Ok(Some(Store::open(config, pages, layers, move |event| inbox.send_input(storage_input(event)))?))
}

fn with_place(worker: WorkerInfo, lockstep: Option<&Lockstep>, shape: GroupShape) -> WorkerInfo {
    let Some(place) = lockstep.map(Lockstep::place) else { return worker };
    let group = GroupRank { id: place.id.clone(), rank: place.rank, ranks: place.ranks };
    WorkerInfo { device: worker.device.clone() + &shape.suffix(), group: Some(group), ..worker }
}

fn describe(
    args: &WorkerArgs,
    address: SocketAddr,
    info: &EngineInfo,
    slices: &[PageSlice],
    generation: &Generation,
    files: &TextFiles,
) -> WorkerInfo {
    WorkerInfo {
        id: format!("{:016x}", rand::random::<u64>()),
        address: address.to_string(),
        pid: std::process::id(),
        role: Role::from(args.role).into(),
        device: info.device.clone(),
        warning: info.warning.clone().unwrap_or_default(),
        text_digest: files.digest(),
        version: env!("CARGO_PKG_VERSION").into(),
        protocol: Some(PROTOCOL),
        token_rules: true,
        training: true,
        training_outputs: true,
        video_and_audio: true,
        pairing: Some(Pairing {
            weights: info.weights.clone(),
            tokenizer: files.fingerprint(),
            kv_type: info.page_format(),
            page_tokens: info.layout.page_tokens as u32,
            cache_groups: info.groups.kinds().into_iter().map(Into::into).collect(),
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
            defaults: Some(generation.defaults.into()),
            headless: !info.has_head(),
            classifier: info.task.classifier().cloned().map(Into::into),
            is_encoder: info.is_encoder,
            unnormalized: info.unnormalized,
            experts: info.experts.map(Into::into),
        }),
        kv_tokens: if args.role == baton_protocol::Role::Encoder { 0 } else { info.pool_tokens() as u64 },
        page_bytes: info.layout.page_bytes() as u64,
        max_running: info.max_running as u32,
        max_waiting: args.engine.max_waiting as u32,
        slices: slices.iter().map(slicing::slice_to_wire).collect(),
        group: None,
    }
}
