//! The models that tests serve: a real one, and a generated one for when the answer's meaning is not the point.

use std::path::PathBuf;
use std::sync::Arc;
use std::{env, fs};

use half::{bf16, f16};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::Program;

const REAL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

const SPECIAL_TOKENS: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];
const VOCABULARY: usize = SPECIAL_TOKENS.len() + 256;
const HIDDEN: usize = 128;
const INTERMEDIATE: usize = 256;
const LAYERS: usize = 2;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;

const CHAT_TEMPLATE: &str = "\
    {% if tools %}<|im_start|>system\nCall a tool as <tool_call>{\"name\": …, \"arguments\": …}</tool_call>\n\
    {% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}\
    {% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

#[derive(Clone)]
pub struct Model {
    pub folder: PathBuf,
    generated: Option<Arc<TempDir>>,
}

impl Model {
    /// The name that every test model is served under.
    pub const NAME: &str = "test-model";
    /// The generated model's context length.
    pub const TINY_LENGTH: usize = 8192;
    /// One page of the generated model's KV: 16 tokens, K and V, 16 bits each.
    pub const TINY_PAGE_BYTES: u64 = (16 * 2 * 2 * LAYERS * KV_HEADS * HIDDEN / HEADS) as u64;

    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), generated: None }
    }

    /// SmolLM2-135M-Instruct, from `BATON_TEST_MODEL` or else the Hugging Face cache.
    pub async fn real() -> Self {
        if let Some(folder) = env::var_os("BATON_TEST_MODEL") {
            return Self::at(folder);
        }
        let (status, output) = Program::baton("download").arg(REAL).env("HF_HUB_OFFLINE", "1").output().await;
        assert!(status.success(), "{REAL} is missing: run scripts/test, which fetches it. {output}");
        Self::at(output.trim())
    }

    /// A Llama with random weights, one token for each byte, and a chat template that knows tools.
    pub fn tiny() -> Self {
        Self::generate(1, Dtype::BF16, 1)
    }

    /// [`tiny`](Self::tiny) with other weights, another stored type, or cut into several files.
    pub fn generate(seed: u64, dtype: Dtype, shards: usize) -> Self {
        let folder = TempDir::new().unwrap();
        let model = Self { folder: folder.path().into(), generated: Some(Arc::new(folder)) };
        model.write("config.json", &config());
        model.write("tokenizer.json", &tokenizer());
        model.write("tokenizer_config.json", &json!({"eos_token": SPECIAL_TOKENS[2], "chat_template": CHAT_TEMPLATE}));
        model.write_weights(seed, dtype, shards);
        model
    }

    /// Changes one of a generated model's JSON files.
    pub fn edited(self, file: &str, change: impl FnOnce(&mut Value)) -> Self {
        assert!(self.generated.is_some(), "only generated models may be edited");
        let mut value = serde_json::from_slice(&fs::read(self.folder.join(file)).unwrap()).unwrap();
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
        program.env("BATON_THREADS", "1").env("BATON_KV_TOKENS", "32768")
    }

    fn write(&self, file: &str, value: &Value) {
        fs::write(self.folder.join(file), value.to_string()).unwrap();
    }

    fn write_weights(&self, seed: u64, dtype: Dtype, shards: usize) {
        let mut random = StdRng::seed_from_u64(seed);
        let tensors: Vec<_> =
            shapes().into_iter().map(|(name, shape)| (name, fill(&shape, dtype, &mut random), shape)).collect();
        let mut weight_map = Map::new();
        for (index, shard) in tensors.chunks(tensors.len().div_ceil(shards)).enumerate() {
            let file = match shards {
                1 => "model.safetensors".to_owned(),
                _ => format!("model-{:05}-of-{shards:05}.safetensors", index + 1),
            };
            weight_map.extend(shard.iter().map(|(name, ..)| (name.clone(), file.as_str().into())));
            let views =
                shard.iter().map(|(name, bytes, shape)| (name, TensorView::new(dtype, shape.clone(), bytes).unwrap()));
            safetensors::serialize_to_file(views, None, &self.folder.join(file)).unwrap();
        }
        if shards > 1 {
            self.write("model.safetensors.index.json", &json!({"weight_map": weight_map}));
        }
    }
}

fn config() -> Value {
    json!({
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": Model::TINY_LENGTH,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": false,
        "vocab_size": VOCABULARY,
        "eos_token_id": 2,
    })
}

fn shapes() -> Vec<(String, Vec<usize>)> {
    let kv = KV_HEADS * HIDDEN / HEADS;
    let in_each_layer = [
        ("input_layernorm", vec![HIDDEN]),
        ("self_attn.q_proj", vec![HIDDEN, HIDDEN]),
        ("self_attn.k_proj", vec![kv, HIDDEN]),
        ("self_attn.v_proj", vec![kv, HIDDEN]),
        ("self_attn.o_proj", vec![HIDDEN, HIDDEN]),
        ("post_attention_layernorm", vec![HIDDEN]),
        ("mlp.gate_proj", vec![INTERMEDIATE, HIDDEN]),
        ("mlp.up_proj", vec![INTERMEDIATE, HIDDEN]),
        ("mlp.down_proj", vec![HIDDEN, INTERMEDIATE]),
    ];
    let mut shapes = vec![
        ("model.embed_tokens.weight".to_owned(), vec![VOCABULARY, HIDDEN]),
        ("model.norm.weight".to_owned(), vec![HIDDEN]),
        ("lm_head.weight".to_owned(), vec![VOCABULARY, HIDDEN]),
    ];
    for layer in 0..LAYERS {
        shapes.extend(
            in_each_layer.iter().map(|(name, shape)| (format!("model.layers.{layer}.{name}.weight"), shape.clone())),
        );
    }
    shapes
}

/// Weights large enough that attention is sharp, so one wrong page changes the logprobs that follow.
fn fill(shape: &[usize], dtype: Dtype, random: &mut StdRng) -> Vec<u8> {
    let range = match shape {
        [_, inputs] => -2.5 / (*inputs as f32).sqrt()..2.5 / (*inputs as f32).sqrt(),
        _ => 0.8..1.2,
    };
    let values = (0..shape.iter().product()).map(|_| random.random_range(range.clone()));
    match dtype {
        Dtype::BF16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
        Dtype::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
        other => panic!("cannot generate {other:?}"),
    }
}

fn tokenizer() -> Value {
    // Byte-level BPE spells a printable byte as itself, and the others as characters from U+0100 on.
    let mut stand_ins = '\u{100}'..;
    let bytes = (0..=255u8).map(|byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff => char::from(byte).to_string(),
        _ => stand_ins.next().unwrap().to_string(),
    });
    let tokens = SPECIAL_TOKENS.map(String::from).into_iter().chain(bytes);
    let vocabulary: Map<String, Value> = tokens.enumerate().map(|(id, token)| (token, id.into())).collect();
    let added = SPECIAL_TOKENS.iter().enumerate().map(|(id, content)| {
        json!({"id": id, "content": content, "special": true,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    json!({
        "version": "1.0",
        "added_tokens": added.collect::<Vec<_>>(),
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    })
}
