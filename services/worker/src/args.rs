//! A worker's flags.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;

use baton_engine::{Checkpoint, Device, DrafterSource, GroupShape, Isa, Quantize, RankConfig, SelfTest};
use baton_kv::KvType;
use baton_protocol::{Role, check_weights_label};
use baton_sched::WritePolicy;
use baton_store::RedisUrl;
use baton_transport::{PortRange, TransportConfig, TransportKind};
use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueEnum};
use serde_json::{Map, Value};

use crate::shape::ShapeFlags;

#[derive(Args, Clone, Debug)]
pub struct WorkerArgs {
    /// A hub name such as HuggingFaceTB/SmolLM2-360M-Instruct, or a folder
    pub model: String,
    /// What routers should send here: prefill, decode or both; or encoder, to encode other workers' media
    #[arg(long, default_value = "both", value_parser = role)]
    pub role: Role,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    pub host: IpAddr,
    /// The gRPC port; 0 takes a free one. With --dp-attention, a host's ranks take this one and the next
    #[arg(long, default_value_t = 0)]
    pub port: u16,
    /// The host, or host and port, at which others reach this worker [default: where it listens]
    #[arg(long, value_name = "ADDR")]
    pub advertise: Option<String>,
    /// Serve /health, /ready and /metrics on this port
    #[arg(long, value_name = "N")]
    pub metrics_port: Option<u16>,
    /// How many hosts share the ranks of --tp and --pp equally; run this command on each
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = count(1024), help_heading = "Device")]
    pub group_hosts: usize,
    /// Which of those hosts this is, from 0. Host 0 leads
    #[arg(long, default_value_t = 0, value_name = "I", help_heading = "Device")]
    pub group_index: usize,
    /// Host 0's address, and the port on which it waits for the others
    #[arg(long, value_name = "HOST:PORT", help_heading = "Device")]
    pub group_leader: Option<String>,
    /// Hosts join only a leader with the same text, which keeps old and new ones apart during an upgrade
    #[arg(long, value_name = "TEXT", help_heading = "Device")]
    pub group_revision: Option<String>,
    #[command(flatten)]
    pub engine: EngineArgs,
    /// This program's arguments for each of the worker's ranks.
    #[arg(skip)]
    pub rank_command: Vec<OsString>,
}

impl WorkerArgs {
    pub fn served_name(&self) -> &str {
        self.engine.served_model_name.first().unwrap_or(&self.model)
    }

    /// An encoder is often given the flags of the model's other workers, so it drops those about KV and adapters.
    pub(crate) fn for_its_role(mut self) -> anyhow::Result<Self> {
        if self.role == Role::Encoder {
            let flags = &mut self.engine;
            anyhow::ensure!(
                flags.tp * flags.pp == 1,
                "an encoder runs on one device; start more in place of --tp or --pp"
            );
            (flags.cache_dir, flags.cache_redis, flags.cache_host_memory, flags.adapters) = Default::default();
            (flags.expert_parallel, flags.dp_attention, flags.spare_experts) = Default::default();
        }
        Ok(self)
    }

    pub(crate) fn transport_config(&self, advertise: IpAddr) -> TransportConfig {
        TransportConfig {
            kind: self.engine.transport,
            bind: self.host,
            advertise,
            ports: self.engine.transfer_ports,
            rdma_devices: self.engine.rdma_devices.clone(),
            ..TransportConfig::default()
        }
    }
}

/// Where the models that the flags name are on disk.
#[derive(Clone, Debug)]
pub struct ModelFolders {
    pub model: PathBuf,
    /// A draft model runs in an engine of its own, and a drafter in the model's. At most one of them is set.
    pub draft: Option<PathBuf>,
    pub drafter: Option<DrafterSource>,
    max_length: Option<usize>,
}

impl ModelFolders {
    /// `speculation` is the folder of [`EngineArgs::speculation_model`].
    pub fn new(flags: &EngineArgs, model: PathBuf, speculation: Option<PathBuf>) -> Self {
        let own = (flags.speculate.as_deref() == Some("mtp")).then_some(DrafterSource::Mtp);
        let drafter = own.or_else(|| DrafterSource::in_folder(speculation.as_deref()?));
        Self { model, draft: speculation.filter(|_| drafter.is_none()), drafter, max_length: flags.max_model_len }
    }

    pub(crate) fn of_rank(RankConfig { model, draft, drafter, options, .. }: &RankConfig) -> Self {
        Self { model: model.clone(), draft: draft.clone(), drafter: drafter.clone(), max_length: options.max_length }
    }

    /// Opens the model with its drafter.
    pub(crate) fn checkpoint(&self) -> baton_engine::Result<Checkpoint> {
        Checkpoint::open(&self.model)?.with_context(self.max_length).with_drafter(self.drafter.as_ref())
    }
}

/// The flags that `baton serve` passes on to each of its workers.
#[derive(Args, Clone, Debug)]
pub struct EngineArgs {
    /// The names that requests use; replies and metrics have the first [default: MODEL]
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "Model")]
    pub served_model_name: Vec<String>,
    /// A branch, tag or commit of the hub model
    #[arg(long, value_name = "REV", help_heading = "Model")]
    pub revision: Option<String>,
    /// The longest prompt plus answer, in tokens; 32k is 32,000 and 32K is 32,768 [default: the model's]
    #[arg(long, value_name = "N", value_parser = length, help_heading = "Model")]
    pub max_model_len: Option<usize>,
    /// Settings that replace those of generation_config.json, such as '{"temperature": 0.5}'
    #[arg(long, value_name = "JSON", value_parser = json_object, help_heading = "Model")]
    pub override_generation_config: Option<Map<String, Value>>,
    /// Quantize the weights while loading: int8
    #[arg(long, value_name = "FORMAT", help_heading = "Model")]
    pub quantize: Option<Quantize>,
    /// Guess tokens ahead: "ngram", the model's own "mtp" layer, an EAGLE-3 head, or a smaller model with the same
    /// tokenizer. Answers do not change
    #[arg(long, value_name = "ngram|mtp|MODEL", help_heading = "Model")]
    pub speculate: Option<String>,
    /// Guess this many tokens at each step [default: as many as pay, which may be none]
    #[arg(long, value_name = "N", value_parser = count(16), requires = "speculate", help_heading = "Model")]
    pub speculate_tokens: Option<usize>,
    /// LoRA adapters to load at the start, separated by commas
    #[arg(long, value_name = "NAME=FOLDER", value_delimiter = ',', value_parser = adapter, help_heading = "Model")]
    pub adapters: Vec<(String, PathBuf)>,
    /// The folder from which admin calls, and requests under --on-demand-adapters, may load adapters
    #[arg(long, value_name = "DIR", help_heading = "Model")]
    pub adapter_dir: Option<PathBuf>,
    /// The folder from which admin calls may load new weights
    #[arg(long, value_name = "DIR", help_heading = "Model")]
    pub weights_dir: Option<PathBuf>,
    /// A local folder for copies of new weights, which workers then take from each other instead of from storage
    #[arg(long, value_name = "DIR", help_heading = "Model")]
    pub weights_spool: Option<PathBuf>,
    /// The name of these weights in replies, logs and metrics [default: a digest]
    #[arg(long, value_name = "NAME", value_parser = weights_label, help_heading = "Model")]
    pub weight_version: Option<String>,

    /// auto, cpu or cuda
    #[arg(long, default_value = "auto", help_heading = "Device")]
    pub device: Device,
    /// Compute threads for each worker [default: its share of the cores, and those that colocated workers leave idle]
    #[arg(long, value_name = "N", value_parser = count(1024), help_heading = "Device")]
    pub threads: Option<usize>,
    /// Pack a copy of the weights for each worker, where those on one machine would share one
    #[arg(long, help_heading = "Device")]
    pub private_weights: bool,
    /// Split every layer over this many processes, each with a GPU or a share of the threads
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = count(256), help_heading = "Device")]
    pub tp: usize,
    /// Split the layers into this many pipeline stages
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = count(64), help_heading = "Device")]
    pub pp: usize,
    /// Give each rank of --tp whole experts, in place of a slice of every expert
    #[arg(long, help_heading = "Device")]
    pub expert_parallel: bool,
    /// Give each rank of --tp its own sequences and KV, as a worker of its own. This implies --expert-parallel
    #[arg(long, help_heading = "Device")]
    pub dp_attention: bool,
    /// With whole experts, how many copies of hot ones each rank may hold in each layer
    #[arg(long, default_value_t = 0, value_name = "N", help_heading = "Device")]
    pub spare_experts: usize,
    /// Use a lower instruction set than the best: avx512-vnni, avx512, avx2, neon-dotprod, neon or portable
    #[arg(long, help_heading = "Device")]
    pub isa: Option<Isa>,
    /// How long a GPU kernel may run in the first start's self-test, before it is dropped as hung
    #[arg(long, default_value_t = SelfTest::DEADLINE.as_secs() as u32, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..), help_heading = "Device")]
    pub self_test_seconds: u32,
    /// Launch a GPU's decode steps kernel by kernel, where they would be replayed as CUDA graphs
    #[arg(long, help_heading = "Device")]
    pub no_cuda_graphs: bool,
    /// How many workers share this machine's cores, memory and GPUs, when those are not set
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = count(1024), help_heading = "Device")]
    pub colocated: usize,
    /// Which of those workers this is, from 0; they take the GPUs in turn, and lend each other cores
    #[arg(long, default_value_t = 0, value_name = "I", value_parser = RangedU64ValueParser::<usize>::new().range(0..1024))]
    #[arg(help_heading = "Device")]
    pub colocated_index: usize,
    /// How keys and values are stored: bf16, or fp8, which takes half the bytes and changes answers slightly
    #[arg(long, value_name = "TYPE", default_value = "bf16", help_heading = "Device")]
    pub kv_type: KvType,
    /// Each worker's KV pool, in tokens [default: from the memory that is free]
    #[arg(long, value_name = "N", value_parser = count(1 << 32), help_heading = "Device")]
    pub kv_tokens: Option<usize>,
    /// Each worker's KV pool, as a size such as 4GiB
    #[arg(long, value_name = "SIZE", value_parser = size, conflicts_with = "kv_tokens", help_heading = "Device")]
    pub kv_memory: Option<usize>,

    /// The most sequences that a worker runs at once, or calls that an encoder takes [default: 128, and up to 512 by a GPU's memory]
    #[arg(long, value_name = "N", value_parser = count(4096), help_heading = "Scheduling")]
    pub max_running: Option<usize>,
    /// The most requests that wait on a worker; past it, the least urgent is refused
    #[arg(long, default_value_t = 1024, value_name = "N", value_parser = count(1 << 16), help_heading = "Scheduling")]
    pub max_waiting: usize,
    /// The most prompt tokens in one step [default: 512, and up to 8192 by a GPU's memory]
    #[arg(long, value_name = "N", value_parser = count(1 << 16), help_heading = "Scheduling")]
    pub max_prefill_tokens: Option<usize>,
    /// About how long prompts may hold up the streams of the same worker, in each step
    #[arg(long, default_value_t = 50, value_name = "MS", help_heading = "Scheduling")]
    pub mixed_prefill_ms: u32,
    /// After SIGTERM, how long a worker's streams get to finish or move
    #[arg(long, default_value_t = 25, value_name = "SECONDS", help_heading = "Scheduling")]
    pub worker_drain_seconds: u32,

    /// How pages travel: auto, rdma, ucx or tcp
    #[arg(long, default_value = "auto", help_heading = "Transfer")]
    pub transport: TransportKind,
    /// The RDMA devices to use, such as mlx5_0:1, separated by commas [default: those nearest to the GPU, or all]
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "Transfer")]
    pub rdma_devices: Vec<String>,
    /// The ports to take transfers on, such as 7000-7015 [default: any]
    #[arg(long, value_name = "RANGE", help_heading = "Transfer")]
    pub transfer_ports: Option<PortRange>,

    /// Host memory for cached pages beyond a GPU's pool, such as 64GiB
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Cache tiers")]
    pub cache_host_memory: Option<usize>,
    /// Keep pages in this folder, which workers may share
    #[arg(long, value_name = "DIR", help_heading = "Cache tiers")]
    pub cache_dir: Option<PathBuf>,
    /// The most that the folder holds
    #[arg(long, default_value = "10GiB", value_name = "SIZE", value_parser = size, help_heading = "Cache tiers")]
    pub cache_dir_size: usize,
    /// Keep pages in Redis or Valkey, such as redis://localhost:6379
    #[arg(long, value_name = "URL", conflicts_with = "cache_dir", help_heading = "Cache tiers")]
    pub cache_redis: Option<RedisUrl>,
    /// When a page is written to storage
    #[arg(long, default_value = "through", value_name = "WHEN", help_heading = "Cache tiers")]
    pub cache_write: CacheWrite,
    /// The longest wait for storage, after which the rest of a prompt is computed
    #[arg(long, default_value_t = 1000, value_name = "MS", help_heading = "Cache tiers")]
    pub cache_deadline_ms: u32,
    /// Host memory for the embeddings that an encoder keeps
    #[arg(long, default_value = "1GiB", value_name = "SIZE", value_parser = size, help_heading = "Cache tiers")]
    pub encoder_cache: usize,
}

impl EngineArgs {
    pub fn shape(&self) -> anyhow::Result<GroupShape> {
        let Self { tp, pp, expert_parallel, dp_attention, spare_experts, .. } = *self;
        ShapeFlags { tp, pp, expert_parallel, dp_attention, spare_experts }.shape()
    }

    /// The hub name or folder of the draft model or EAGLE-3 head, if `--speculate` names one.
    pub fn speculation_model(&self) -> Option<&str> {
        self.speculate.as_deref().filter(|&name| !matches!(name, "ngram" | "mtp"))
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum CacheWrite {
    /// As soon as it is full
    Through,
    /// When a second request uses it
    Hot,
    /// Shortly before it would be evicted, and at a clean stop
    Eviction,
}

impl From<CacheWrite> for WritePolicy {
    fn from(when: CacheWrite) -> Self {
        match when {
            CacheWrite::Through => Self::Through,
            CacheWrite::Hot => Self::Hot,
            CacheWrite::Eviction => Self::Eviction,
        }
    }
}

fn role(text: &str) -> Result<Role, &'static str> {
    let encoder = (text == Role::Encoder.name()).then_some(Role::Encoder);
    text.parse().ok().or(encoder).ok_or("a role is prefill, decode, both or encoder")
}

fn count(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

/// With vLLM's suffixes, which are decimal in lower case and binary in upper case.
fn length(text: &str) -> Result<usize, String> {
    let units = [("k", 1e3), ("K", 1024.0), ("m", 1e6), ("M", 1024.0 * 1024.0), ("", 1.0)];
    let tokens = units.iter().find_map(|(suffix, unit)| Some(text.strip_suffix(suffix)?.parse::<f64>().ok()? * unit));
    let is_whole = |tokens: &f64| (tokens - tokens.round()).abs() < 1e-6;
    let tokens = tokens.filter(is_whole).map(|tokens| tokens.round() as usize).filter(|n| (1..=1 << 24).contains(n));
    tokens.ok_or_else(|| "expected 1 to 16777216 tokens, such as 4096 or 32k; leave it out for the model's own".into())
}

/// Decimal and binary units as Kubernetes spells them, with or without the B.
fn size(text: &str) -> Result<usize, String> {
    let bytes = text.parse::<bytesize::ByteSize>().ok().and_then(|size| usize::try_from(size.as_u64()).ok());
    bytes.filter(|&bytes| bytes > 0).ok_or_else(|| "expected a size such as 512MiB, 4Gi or 10GB".into())
}

fn json_object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|error| format!("expected a JSON object: {error}"))
}

fn weights_label(text: &str) -> Result<String, String> {
    check_weights_label(text).map(|()| text.into())
}

fn adapter(text: &str) -> Result<(String, PathBuf), String> {
    match text.split_once('=') {
        Some((name, folder)) if !name.is_empty() && !folder.is_empty() => Ok((name.into(), folder.into())),
        _ => Err("expected NAME=FOLDER".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_take_suffixes_as_in_vllm() {
        for (text, tokens) in [("4096", 4096), ("32k", 32_000), ("32K", 32_768), ("25.6k", 25_600), ("1M", 1 << 20)] {
            assert_eq!(length(text), Ok(tokens), "{text}");
        }
        for bad in ["", "0", "-1", "auto", "1.5", "17M", "inf", "k"] {
            assert!(length(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn sizes_take_decimal_and_binary_units() {
        for (text, bytes) in [("4Gi", 4 << 30), ("512MiB", 512 << 20), ("1.5GB", 1_500_000_000), ("4096", 4096)] {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for bad in ["", "0", "-1G", "four", "4 gallons"] {
            assert!(size(bad).is_err(), "{bad}");
        }
    }
}
