//! Defines the options that an engine is set up with.

use std::str::FromStr;
use std::time::Duration;

use baton_cpu::Isa;
use baton_cuda::SelfTest;
use baton_kv::KvType;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct EngineOptions {
    pub device: Device,
    /// This many engines, whole or ranks, share this machine's GPUs. This one is number `colocated_index`.
    pub colocated: usize,
    pub colocated_index: usize,
    pub threads: usize,
    /// The colocated engines divide this many cores among those that are busy. Where they can, that takes the place of
    /// `threads`.
    pub shared_cores: Option<usize>,
    /// On the CPU, the machine's engines of one model then use a single copy of the packed weights.
    pub share_weights: bool,
    /// Forces a CPU instruction set instead of the best that the machine has.
    pub isa: Option<Isa>,
    /// These two say how a GPU's kernels are checked, and how long one of them may take there.
    pub self_test: SelfTest,
    pub self_test_deadline: Duration,
    /// A GPU replays decode steps as graphs. This affects only speed.
    pub cuda_graphs: bool,
    pub quantize: Option<Quantize>,
    pub kv_type: KvType,
    pub kv: KvCapacity,
    /// This much host memory caches pages beyond a GPU's own. A CPU engine refuses it, since its pages are in host
    /// The most sequences in one step. `None` takes what suits the device.
    pub max_running: Option<usize>,
    /// The most tokens in one step, beyond one for each of `max_running`. `None` takes what suits the device.
    pub max_prefill_tokens: Option<usize>,
    /// This limits sequences to fewer tokens than the model allows.
    pub max_length: Option<usize>,
    /// The engine loads only what [`encode`](crate::Engine::encode) needs. It has no KV pool, and refuses steps.
    pub media_only: bool,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            device: Device::Auto,
            colocated: 1,
            colocated_index: 0,
            threads: 1,
            shared_cores: None,
            share_weights: false,
            isa: None,
            self_test: SelfTest::Skip,
            self_test_deadline: SelfTest::DEADLINE,
            cuda_graphs: true,
            quantize: None,
            kv_type: KvType::Bf16,
            kv: KvCapacity::Auto { host_bytes: 2 << 30 },
            max_running: None,
            max_prefill_tokens: None,
            max_length: None,
            media_only: false,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Device {
    /// Takes a GPU if one works, and otherwise the CPU.
    #[default]
    Auto,
    Cpu,
    Cuda,
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda),
            _ => Err("expected auto, cpu or cuda"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Quantize {
    Int8,
}

impl FromStr for Quantize {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        if name == "int8" { Ok(Self::Int8) } else { Err("expected int8") }
    }
}

/// The size of the KV pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum KvCapacity {
    /// On the CPU this takes `host_bytes`. On a GPU it takes most of the free memory, but no more than could be of use.
    Auto {
        host_bytes: usize,
    },
    Tokens(usize),
    /// The bytes are counted in the whole model's pages, so that the ranks of a group agree.
    Bytes(usize),
}
