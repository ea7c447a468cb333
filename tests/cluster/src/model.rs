//! The models that tests serve: a real one, and a generated one for when the answer's meaning is not the point.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use baton_fixtures::generated::GeneratedLlama;
use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors, serialize_to_file};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::Program;

const WEIGHTS: &str = "model.safetensors";
const TINY: GeneratedLlama = GeneratedLlama::tiny(1);

#[derive(Clone)]
pub struct Model {
    pub folder: PathBuf,
    generated: Option<Arc<TempDir>>,
    device: &'static str,
}

impl Model {
    /// The name that every test model is served under.
    pub const NAME: &str = "test-model";
    /// One page of the generated model's KV: 16 tokens, K and V, 16 bits each.
    pub const TINY_PAGE_BYTES: u64 = (16 * 2 * 2 * TINY.layers * TINY.kv_heads * TINY.head_dim) as u64;

    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), generated: None, device: "cpu" }
    }

    /// SmolLM2-135M-Instruct, from `BATON_TEST_MODEL` or else the Hugging Face cache.
    pub fn real() -> Self {
        Self::at(baton_fixtures::downloaded("HuggingFaceTB/SmolLM2-135M-Instruct", "BATON_TEST_MODEL"))
    }

    /// A Llama with random weights, one token for each byte, and a chat template that knows tools.
    pub fn tiny() -> Self {
        Self::generate(TINY)
    }

    /// [`tiny`](Self::tiny) with other weights.
    pub fn tiny_sibling() -> Self {
        Self::generate(GeneratedLlama { seed: 2, ..TINY })
    }

    /// One of the models that `tests/models/drafters.py` trains, with the generated models' tokenizer and template.
    pub fn trained(name: &str) -> Self {
        let model = Self::tiny();
        for file in ["config.json", WEIGHTS] {
            fs::copy(baton_fixtures::path("drafters").join(name).join(file), model.own(file)).unwrap();
        }
        model
    }

    pub fn generate(shape: GeneratedLlama) -> Self {
        let folder = TempDir::new().unwrap();
        shape.write(folder.path()).unwrap();
        Self { folder: folder.path().into(), generated: Some(Arc::new(folder)), device: "cpu" }
    }

    /// Serves it through the CUDA stand-in, or on a real GPU with `BATON_TEST_GPU=1`.
    pub fn on_gpu(self) -> Self {
        Self { device: "cuda", ..self }
    }

    /// Cuts a generated model's weights into several files.
    pub fn sharded(self, shards: usize) -> Self {
        let weights = self.take_weights();
        let tensors = SafeTensors::deserialize(&weights).unwrap().tensors();
        let mut weight_map = Map::new();
        for (index, shard) in tensors.chunks(tensors.len().div_ceil(shards)).enumerate() {
            let file = format!("model-{:05}-of-{shards:05}.safetensors", index + 1);
            weight_map.extend(shard.iter().map(|(name, _)| (name.clone(), file.as_str().into())));
            serialize_to_file(shard.to_vec(), None, &self.folder.join(file)).unwrap();
        }
        self.write("model.safetensors.index.json", &json!({"weight_map": weight_map}));
        self
    }

    /// Stores a generated model's weights as F16 instead of BF16.
    pub fn in_f16(self) -> Self {
        self.rewritten(Dtype::F16, |_| 1.0, |value| f16::from_f32(value).to_le_bytes())
    }

    /// [`tiny`](Self::tiny) under one more layer that adds little, so that `tiny` is a good but imperfect draft for it.
    pub fn tiny_deepened() -> Self {
        let is_added_output = |name: &str| {
            let layer = name.split('.').nth(2).and_then(|layer| layer.parse::<usize>().ok());
            layer >= Some(TINY.layers) && (name.contains("o_proj") || name.contains("down_proj"))
        };
        let scale = |name: &str| if is_added_output(name) { 0.15 } else { 1.0 };
        let deep = Self::generate(GeneratedLlama { layers: TINY.layers + 1, ..TINY });
        deep.rewritten(Dtype::BF16, scale, |value| bf16::from_f32(value).to_le_bytes())
    }

    fn rewritten(self, dtype: Dtype, scale: impl Fn(&str) -> f32, encode: fn(f32) -> [u8; 2]) -> Self {
        let weights = self.take_weights();
        let tensors = SafeTensors::deserialize(&weights).unwrap().tensors();
        let data = tensors.iter().map(|(name, tensor)| {
            let values = tensor.data().as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes).to_f32());
            let scale = scale(name);
            values.flat_map(|value| encode(value * scale)).collect()
        });
        let data: Vec<Vec<u8>> = data.collect();
        let views = tensors
            .iter()
            .zip(&data)
            .map(|((name, tensor), bytes)| (name, TensorView::new(dtype, tensor.shape().to_vec(), bytes).unwrap()));
        serialize_to_file(views, None, &self.folder.join(WEIGHTS)).unwrap();
        self
    }

    /// Changes one of a generated model's JSON files.
    pub fn edited(self, file: &str, change: impl FnOnce(&mut Value)) -> Self {
        let mut value = serde_json::from_slice(&fs::read(self.own(file)).unwrap()).unwrap();
        change(&mut value);
        self.write(file, &value);
        self
    }

    pub fn path(&self) -> &str {
        self.folder.to_str().unwrap()
    }

    /// `baton serve` or `baton worker` for this model. The defaults are variables, so a test's flags win.
    pub fn served_by(&self, subcommand: &str) -> Program {
        let program = Program::baton(subcommand).arg(&self.folder).env("BATON_SERVED_MODEL_NAME", Self::NAME);
        let program =
            program.env("BATON_THREADS", "1").env("BATON_KV_TOKENS", "32768").env("BATON_DEVICE", self.device);
        let driver = if self.device == "cuda" { baton_cuda_stand_in::environment() } else { Vec::new() };
        driver.into_iter().fold(program, |program, (name, value)| program.env(name, value))
    }

    fn own(&self, file: &str) -> PathBuf {
        self.generated.as_ref().expect("only generated models may be changed").path().join(file)
    }

    fn take_weights(&self) -> Vec<u8> {
        let weights = fs::read(self.own(WEIGHTS)).unwrap();
        fs::remove_file(self.own(WEIGHTS)).unwrap();
        weights
    }

    fn write(&self, file: &str, value: &Value) {
        fs::write(self.own(file), value.to_string()).unwrap();
    }
}
