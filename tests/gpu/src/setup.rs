//! Reads the sizes that the driver chose, and opens back ends and engines to suit them.

use std::path::PathBuf;

use anyhow::Result;
use baton_cuda::{CudaBackend, CudaOptions, SelfTest, SelfTestOptions};
use baton_engine::{Device, EngineOptions, KvCapacity};
use baton_fixtures::generated::GeneratedLlama;
use baton_kernels::{HeadShape, ModelShapes};
use baton_kv::KvType;
use serde::Deserialize;

#[derive(clap::Args)]
pub struct Setup {
    /// As JSON
    #[arg(long, value_parser = |text: &str| serde_json::from_str::<Sizes>(text))]
    pub sizes: Sizes,
    /// The `baton` that runs the self-test [default: no self-test, and so no cuBLASLt]
    #[arg(long, value_name = "PROGRAM")]
    self_test: Option<PathBuf>,
}

/// `driver/sizes.py` describes the fields.
#[derive(Clone, Deserialize)]
pub struct Sizes {
    pub model: Shape,
    pub prefill: usize,
    pub context: usize,
    pub streams: Vec<usize>,
    pub product_rows: Vec<usize>,
    other_heads: Vec<[usize; 4]>,
    pub sequences: Vec<usize>,
    pub chunks: Vec<usize>,
    pub rotation_bytes: usize,
    pub sample_seconds: f64,
    pub samples: usize,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Shape {
    pub vocab: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
}

impl Sizes {
    pub fn other_heads(&self) -> impl Iterator<Item = HeadShape> {
        self.other_heads.iter().map(|&[key_dim, value_dim, output_dim, group]| HeadShape {
            key_dim,
            value_dim,
            output_dim,
            group,
            kv_type: KvType::Bf16,
        })
    }

    pub fn most_streams(&self) -> usize {
        self.streams.iter().copied().max().unwrap_or(1)
    }
}

impl Shape {
    pub fn generated(self, layers: usize) -> GeneratedLlama {
        let Self { vocab, hidden, intermediate, heads, kv_heads, head_dim } = self;
        GeneratedLlama { vocab, hidden, intermediate, layers, heads, kv_heads, head_dim, ..GeneratedLlama::tiny(0) }
    }

    pub fn head_shape(self) -> HeadShape {
        let dim = self.head_dim;
        HeadShape {
            key_dim: dim,
            value_dim: dim,
            output_dim: dim,
            group: self.heads / self.kv_heads,
            kv_type: KvType::Bf16,
        }
    }
}

impl Setup {
    fn self_test(&self) -> SelfTest {
        self.self_test.clone().map_or(SelfTest::Skip, SelfTest::Child)
    }

    pub fn backend(&self) -> Result<CudaBackend> {
        let test = SelfTestOptions {
            mode: self.self_test(),
            deadline: SelfTest::DEADLINE,
            reference: baton_cpu::reference_backend,
        };
        Ok(baton_cuda::open_with_self_test(&CudaOptions::default(), test)?)
    }

    pub fn shapes(&self, attention: Vec<HeadShape>) -> ModelShapes {
        ModelShapes { step_rows: self.sizes.prefill, attention }
    }

    pub fn engine_options(&self, kv_tokens: usize) -> EngineOptions {
        let running = self.sizes.most_streams();
        EngineOptions {
            device: Device::Cuda,
            kv: KvCapacity::Tokens(kv_tokens),
            max_running: Some(running),
            max_prefill_tokens: Some(self.sizes.prefill - running),
            self_test: self.self_test(),
            ..EngineOptions::default()
        }
    }
}
