//! Runs a Llama-shaped forward pass over random weights, and times each kind of operation.

use std::time::Instant;

use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::*;
use baton_kv::{KvType, PageId, PageLayout};
use baton_protocol::OutputSpec;
use clap::ValueEnum;
use half::bf16;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

pub const OPERATIONS: [&str; 5] = ["matmul", "attention", "rotary", "norm", "sampling"];

const VOCABULARY: usize = 49152;
const GROUP: usize = 128;

#[derive(Clone, Copy, ValueEnum)]
pub enum Size {
    #[value(name = "135m")]
    Small,
    #[value(name = "360m")]
    Medium,
    #[value(name = "3b")]
    Large,
}

/// The formats of checkpoints leave the head in 16 bits, as published ones do.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Format {
    Bf16,
    Int8,
    Int4,
    Fp8,
    Fp4,
}

pub struct Shape {
    layers: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    intermediate: usize,
    kv_type: KvType,
}

impl Shape {
    pub fn new(size: Size, kv_type: KvType) -> Self {
        match size {
            Size::Small => Self { layers: 30, heads: 9, kv_heads: 3, head_dim: 64, intermediate: 1536, kv_type },
            Size::Medium => Self { layers: 32, heads: 15, kv_heads: 5, head_dim: 64, intermediate: 2560, kv_type },
            Size::Large => Self { layers: 28, heads: 24, kv_heads: 8, head_dim: 128, intermediate: 8192, kv_type },
        }
    }

    fn hidden(&self) -> usize {
        self.heads * self.head_dim
    }

    /// Lists a layer's matrices, as outputs and inputs.
    fn matrices(&self) -> [(usize, usize); 4] {
        let (hidden, qkv) = (self.hidden(), (self.heads + 2 * self.kv_heads) * self.head_dim);
        [(qkv, hidden), (hidden, hidden), (2 * self.intermediate, hidden), (hidden, self.intermediate)]
    }

    fn layer_weights(&self) -> usize {
        self.layers * self.matrices().iter().map(|(outputs, inputs)| outputs * inputs).sum::<usize>()
    }

    pub fn weight_bytes(&self, format: Format) -> f64 {
        let (layer_bits, head_bits) = match format {
            Format::Bf16 => (16.0, 16.0),
            Format::Int8 => (8.5, 8.5),
            Format::Int4 => (4.25, 16.0),
            Format::Fp8 => (8.25, 16.0),
            Format::Fp4 => (4.625, 16.0),
        };
        (self.layer_weights() as f64 * layer_bits + (VOCABULARY * self.hidden()) as f64 * head_bits) / 8.0
    }

    fn layout(&self) -> PageLayout {
        let Self { layers, kv_heads, head_dim: key_dim, kv_type, .. } = *self;
        PageLayout { page_tokens: PAGE_TOKENS, layers, kv_heads, key_dim, value_dim: key_dim, kv_type }
    }

    pub fn kv_bytes(&self, tokens: usize) -> f64 {
        (tokens * self.layout().page_bytes() / PAGE_TOKENS) as f64
    }

    /// Returns useful operations for one sequence's chunk: the layers, causal attention, and the head once.
    pub fn operations(&self, start: usize, tokens: usize) -> f64 {
        let keys: usize = (start + 1..=start + tokens).sum();
        2.0 * (tokens * self.layer_weights() + (2 * keys * self.layers + VOCABULARY) * self.hidden()) as f64
    }
}

pub struct Llama {
    backend: Box<dyn Backend>,
    shape: Shape,
    layers: Vec<[MatrixId; 4]>,
    head: MatrixId,
    norm: Norm,
    /// The buffers hold the residual, the normed rows, QKV, gate and up, the gated rows, the rotary table and the
    /// logits.
    buffers: [View; 7],
    pub load_seconds: f64,
    pub seconds: [f64; OPERATIONS.len()],
}

impl Llama {
    pub const MOST_ROWS: usize = 512;
    pub const MOST_SEQUENCES: usize = 32;

    pub fn new(mut backend: Box<dyn Backend>, shape: Shape, format: Format, pages: usize) -> Result<Self> {
        let (mut rng, hidden) = (StdRng::seed_from_u64(0), shape.hidden());
        let dense: Vec<_> = (0..VOCABULARY * hidden).map(|_| bf16::from_f32(rng.random_range(-0.05..0.05))).collect();
        let codes: Vec<_> = (0..2 * shape.intermediate * hidden).map(|_| rng.random::<u8>() & !0x40).collect();
        let scales = vec![0.005; codes.len()];
        let mut load = |format: Format, (outputs, inputs): (usize, usize)| {
            let (count, groups) = (outputs * inputs, inputs.div_ceil(GROUP));
            let weights = match format {
                Format::Bf16 | Format::Int8 => {
                    Weights::Dense(Floats { kind: FloatType::Bf16, bytes: bytemuck::cast_slice(&dense[..count]) })
                }
                Format::Int4 => Weights::Int4(Int4 {
                    packing: Int4Packing::Awq,
                    qweight: &codes[..count / 2],
                    qzeros: &codes[..groups * outputs / 2],
                    scales: Floats::from_f32(&scales[..groups * outputs]),
                    group_size: GROUP,
                    input_groups: None,
                }),
                Format::Fp4 => {
                    let scales = Floats { kind: FloatType::E4m3, bytes: &codes[..count / Fp4::GROUP] };
                    Weights::Fp4(Fp4 { codes: &codes[..count / 2], scales, group_size: Fp4::GROUP, factor: 0.01 })
                }
                Format::Fp8 => {
                    let scales = Floats::from_f32(&scales[..groups * outputs.div_ceil(GROUP)]);
                    Weights::Bytes(ByteWeights::fp8(&codes[..count], scales, GROUP))
                }
            };
            let storage = if format == Format::Int8 { Storage::Int8 } else { Storage::Native };
            backend.load_matrix(&[MatrixPart::whole(weights, outputs, inputs)], storage)
        };
        let started = Instant::now();
        let mut layers = Vec::new();
        for _ in 0..shape.layers {
            let [qkv, output, gate_up, down] = shape.matrices().map(|matrix| load(format, matrix));
            layers.push([qkv?, output?, gate_up?, down?]);
        }
        let head = load(if format == Format::Int8 { format } else { Format::Bf16 }, (VOCABULARY, hidden))?;
        let load_seconds = started.elapsed().as_secs_f64();

        let layout @ PageLayout { key_dim, .. } = shape.layout();
        backend.attach(layout, pages)?;
        let weight = backend.constant(&vec![1.0; hidden])?;
        let norm = Norm { kind: NormKind::Rms, width: hidden, epsilon: 1e-5, weight, bias: None };
        let [residual, normed, qkv, gate_up, gate, table] =
            [hidden, hidden, shape.matrices()[0].0, 2 * shape.intermediate, shape.intermediate, key_dim]
                .map(|columns| backend.allocate(Self::MOST_ROWS, columns));
        let buffers =
            [residual?, normed?, qkv?, gate_up?, gate?, table?, backend.allocate(Self::MOST_SEQUENCES, VOCABULARY)?];
        backend.write(&vec![0.7; buffers[5].len()], buffers[5])?;
        Ok(Self { backend, shape, layers, head, norm, buffers, load_seconds, seconds: Default::default() })
    }

    pub fn copy_pages(&mut self, copies: &[(PageId, PageId)]) -> Result<()> {
        self.backend.begin(PageWork { copies, ..PageWork::default() })
    }

    /// Runs `tokens` tokens from `start` on for each block table, and computes an output for each one's last.
    pub fn step(&mut self, tables: &[&[PageId]], start: usize, tokens: usize, read: &OutputSpec) -> Result<()> {
        let Self { backend, shape, norm, seconds, .. } = self;
        let (rows, hidden, kv) = (tables.len() * tokens, shape.hidden(), shape.kv_heads * shape.head_dim);
        let [residual, normed, qkv, gate_up, gate, table] =
            std::array::from_fn(|index| self.buffers[index].rows(0..rows));
        let [queries, keys, values] =
            [0..hidden, hidden..hidden + kv, hidden + kv..qkv.columns].map(|range| qkv.columns(range));
        let rotary = Some(Rotary { table, start: 0, interleaved: false });

        let tables: Vec<_> = tables.iter().map(|&pages| [pages.into()]).collect();
        let sequences: Vec<_> = tables.iter().map(|table| SequenceRows::new(start, tokens, table)).collect();
        backend.begin(PageWork { sequences: &sequences, ..PageWork::default() })?;
        let ids: Vec<_> =
            (start..start + rows).map(|index| RowToken::Known((index * 7919 % VOCABULARY) as u32)).collect();
        backend.embed(&Lookup::whole(self.head, VOCABULARY, 1.0), &ids, residual)?;
        let mut clock = Instant::now();
        let mut timed = |operation: &str, result: Result<()>| {
            let (index, now) = (OPERATIONS.iter().position(|&name| name == operation), Instant::now());
            seconds[index.expect("a listed operation")] += (now - std::mem::replace(&mut clock, now)).as_secs_f64();
            result
        };
        for (layer, matrices) in self.layers.iter().enumerate() {
            let (group, scale) = (shape.heads / shape.kv_heads, (shape.head_dim as f32).sqrt().recip());
            let attention = Attention::new(KvPlace::whole(layer), group, scale);
            timed("norm", backend.norm(residual, norm, normed))?;
            timed("matmul", backend.matmul(normed, matrices[0], Epilogue::STORE, qkv))?;
            timed("rotary", backend.rotate_and_store(KvPlace::whole(layer), rotary, queries, keys, Some(values)))?;
            timed("attention", backend.attend(queries, &attention, normed))?;
            timed("matmul", backend.matmul(normed, matrices[1], Epilogue::ADD, residual))?;
            timed("norm", backend.norm(residual, norm, normed))?;
            timed("matmul", backend.gated_matmul(normed, matrices[2], Activation::Silu, gate_up, gate))?;
            timed("matmul", backend.matmul(gate, matrices[3], Epilogue::ADD, residual))?;
        }
        let [last, logits] = [normed, self.buffers[6]].map(|view| view.rows(0..tables.len()));
        backend.gather(
            residual,
            &(1..=tables.len()).map(|count| (count * tokens - 1) as u32).collect::<Vec<_>>(),
            last,
        )?;
        timed("norm", backend.norm(last, norm, last))?;
        timed("matmul", backend.matmul(last, self.head, Epilogue { scale: 4.0, ..Epilogue::STORE }, logits))?;
        timed(
            "sampling",
            backend.compute_outputs(Some(logits), last, &(0..tables.len()).map(|row| (row, read)).collect::<Vec<_>>()),
        )?;
        backend.submit()?;
        backend.complete().map(drop)
    }
}
