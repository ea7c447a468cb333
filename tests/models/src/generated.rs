//! Writes checkpoints of Llama and its relatives with seeded random weights, for tests and benchmarks that need no trained
//! model.

use std::borrow::Cow;
use std::io;
use std::path::Path;

use half::bf16;
use safetensors::Dtype;
use serde_json::{Map, Value, json};

/// They follow the 256 byte tokens, whose ids are their bytes.
const SPECIAL_TOKENS: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];

/// This is the id of `<|im_end|>`.
pub const EOS_ID: u32 = 258;

const AWQ_GROUP: usize = 128;
/// Every published DeepSeek has this many compressed and rotated dimensions in its MLA.
const LATENT_DIMS: (usize, usize) = (512, 64);
/// Every published LFM2 convolves over this many tokens.
const TAPS: usize = 3;
const DELTA_NET_TAPS: usize = 4;

/// ChatML, with tools and tool calls in the Hermes form.
const CHAT_TEMPLATE: &str = "\
{%- if tools %}{{ '<|im_start|>system\\n<tools>\\n' }}{% for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}\
{{ '</tools>\\nCall one inside <tool_call></tool_call>.<|im_end|>\\n' }}{% endif %}\
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + (message.content or '') }}\
{%- for call in message.tool_calls or [] %}{{ '<tool_call>\\n' }}{{ call.function | tojson }}{{ '\\n</tool_call>' }}\
{%- endfor %}{{ '<|im_end|>\\n' }}{% endfor %}\
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}";

/// What the layers remember of earlier tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayerPattern {
    Full,
    /// Every layer has a sliding window of this many tokens, as in Mistral.
    Window(usize),
    /// Layers 0, 2, 4 and so on have the window, and the others full attention.
    AlternatingWindow(usize),
    /// An LFM2. Each `A` is a layer with attention, and each `c` one with a convolution. The pattern repeats to fill
    /// the layers.
    Convolutions(&'static str),
    /// A Qwen3.5, with attention in the last of every `interval` layers. The others have gated DeltaNet, with `heads`
    /// heads of `dim` dimensions.
    DeltaNet {
        interval: usize,
        heads: usize,
        dim: usize,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct GeneratedExperts {
    pub count: usize,
    pub top_k: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct GeneratedLlama {
    pub seed: u64,
    /// This must be at least 259, which is what the tokenizer has.
    pub vocab: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub max_length: usize,
    /// Stores the layers' projections in 4 bits, as AWQ does. Their outputs must then be multiples of 8.
    pub awq: bool,
    /// If set, the model has MLA, and is written as a DeepSeek. `kv_heads` must equal `heads`.
    pub latent: bool,
    /// A model with MLA must have `Full`.
    pub pattern: LayerPattern,
    /// If set, every layer has experts that are `intermediate` wide, and must have `Full`. With MLA it has a shared one
    /// too, and otherwise the model is a Qwen3-MoE.
    pub experts: Option<GeneratedExperts>,
}

impl GeneratedLlama {
    /// About 300 KB of weights, which can be cut for up to four tensor-parallel ranks and two stages.
    pub const fn tiny(seed: u64) -> Self {
        Self {
            seed,
            vocab: 259,
            hidden: 64,
            intermediate: 128,
            layers: 2,
            heads: 4,
            kv_heads: 2,
            head_dim: 32,
            max_length: 8192,
            awq: false,
            latent: false,
            pattern: LayerPattern::Full,
            experts: None,
        }
    }

    /// Like [`tiny`](Self::tiny), with a sliding window in every layer.
    pub const fn windowed(seed: u64, window: usize) -> Self {
        Self { pattern: LayerPattern::Window(window), ..Self::tiny(seed) }
    }

    /// Has two periods, each of a layer with a sliding window and one with full attention.
    pub const fn alternating(seed: u64, window: usize) -> Self {
        Self { layers: 4, pattern: LayerPattern::AlternatingWindow(window), ..Self::tiny(seed) }
    }

    /// An LFM2 with two periods of unequal lengths.
    pub const fn recurrent(seed: u64) -> Self {
        Self { layers: 5, pattern: LayerPattern::Convolutions("ccAcA"), ..Self::tiny(seed) }
    }

    /// A DeepSeek with MLA and eight routed experts.
    pub const fn deepseek(seed: u64) -> Self {
        let experts = Some(GeneratedExperts { count: 8, top_k: 2 });
        Self { latent: true, kv_heads: 4, intermediate: 32, experts, ..Self::tiny(seed) }
    }

    /// Returns the layer's entry in `layer_types`.
    fn layer_type(&self, layer: usize) -> &'static str {
        match self.pattern {
            LayerPattern::Window(_) => "sliding_attention",
            LayerPattern::AlternatingWindow(_) if layer.is_multiple_of(2) => "sliding_attention",
            LayerPattern::Convolutions(kinds) if kinds.as_bytes()[layer % kinds.len()] == b'c' => "conv",
            LayerPattern::DeltaNet { interval, .. } if !(layer + 1).is_multiple_of(interval) => "linear_attention",
            _ => "full_attention",
        }
    }

    /// Returns the settings that differ from Llama's.
    fn family(&self) -> Value {
        let layer_types = Vec::from_iter((0..self.layers).map(|layer| self.layer_type(layer)));
        match self.pattern {
            LayerPattern::Full if self.latent => json!({
                "architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2", "q_lora_rank": null,
                "kv_lora_rank": LATENT_DIMS.0, "qk_rope_head_dim": LATENT_DIMS.1, "qk_nope_head_dim": self.head_dim,
                "v_head_dim": self.head_dim, "first_k_dense_replace": self.experts.map_or(self.layers, |_| 0),
                "n_routed_experts": self.experts.map_or(1, |experts| experts.count),
                "num_experts_per_tok": self.experts.map_or(1, |experts| experts.top_k),
                "moe_intermediate_size": self.intermediate, "n_shared_experts": 1,
            }),
            LayerPattern::Full => self.experts.map_or(json!({}), |experts| json!({
                "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_experts": experts.count,
                "num_experts_per_tok": experts.top_k, "moe_intermediate_size": self.intermediate, "norm_topk_prob": true,
            })),
            LayerPattern::DeltaNet { heads, dim, .. } => json!({
                "architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text", "layer_types": layer_types,
                "linear_num_key_heads": heads, "linear_num_value_heads": heads, "linear_key_head_dim": dim,
                "linear_value_head_dim": dim, "linear_conv_kernel_dim": DELTA_NET_TAPS,
            }),
            LayerPattern::Window(window) | LayerPattern::AlternatingWindow(window) => json!({
                "architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": window,
                "layer_types": layer_types,
            }),
            LayerPattern::Convolutions(_) => json!({
                "architectures": ["Lfm2ForCausalLM"], "model_type": "lfm2", "layer_types": layer_types,
                "conv_L_cache": TAPS, "block_auto_adjust_ff_dim": false,
            }),
        }
    }

    /// Writes the weights, the configuration, a byte-level tokenizer and a chat template.
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        std::fs::create_dir_all(folder)?;
        let mut config = json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": self.vocab,
            "hidden_size": self.hidden, "intermediate_size": self.intermediate, "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads, "head_dim": self.head_dim,
            "max_position_embeddings": self.max_length, "rms_norm_eps": 1e-5, "rope_theta": 10000,
            "tie_word_embeddings": false, "eos_token_id": EOS_ID, "torch_dtype": "bfloat16",
        });
        if self.awq {
            config["quantization_config"] = json!({"quant_method": "awq", "bits": 4, "group_size": AWQ_GROUP});
        }
        for (key, value) in self.family().as_object().into_iter().flatten() {
            config[key] = value.clone();
        }
        let tokenizer_config = json!({"eos_token": "<|im_end|>", "chat_template": CHAT_TEMPLATE});
        for (name, value) in [("config", config), ("tokenizer", tokenizer()), ("tokenizer_config", tokenizer_config)] {
            std::fs::write(folder.join(format!("{name}.json")), value.to_string())?;
        }
        safetensors::serialize_to_file(self.tensors(), None, &folder.join("model.safetensors"))
            .map_err(io::Error::other)
    }

    /// Returns the names and shapes of a layer's weights.
    fn layer_shapes(&self, layer: usize) -> Vec<(String, Vec<usize>)> {
        let Self { hidden, intermediate, .. } = *self;
        let mut shapes = Vec::from_iter(self.mixer_shapes(layer).into_iter().map(|(name, shape)| (name.into(), shape)));
        let (norms, block, projections) = if matches!(self.pattern, LayerPattern::Convolutions(_)) {
            (["operator_norm", "ffn_norm"], "feed_forward", ["w1", "w3", "w2"])
        } else {
            (["input_layernorm", "post_attention_layernorm"], "mlp", ["gate_proj", "up_proj", "down_proj"])
        };
        shapes.extend(norms.map(|name| (name.to_owned(), vec![hidden])));
        let mut blocks = vec![block.to_owned()];
        if let Some(GeneratedExperts { count, .. }) = self.experts {
            shapes.push((format!("{block}.gate"), vec![count, hidden]));
            blocks = (0..count).map(|number| format!("{block}.experts.{number}")).collect();
            blocks.extend(self.latent.then(|| format!("{block}.shared_experts")));
        }
        let sides = [[intermediate, hidden], [intermediate, hidden], [hidden, intermediate]];
        for block in blocks {
            shapes.extend(projections.iter().zip(sides).map(|(name, shape)| (format!("{block}.{name}"), shape.into())));
        }
        shapes
    }

    fn mixer_shapes(&self, layer: usize) -> Vec<(&'static str, Vec<usize>)> {
        let Self { hidden, head_dim, .. } = *self;
        if let (LayerPattern::DeltaNet { heads, dim, .. }, "linear_attention") = (self.pattern, self.layer_type(layer))
        {
            return vec![
                ("linear_attn.in_proj_qkv", vec![3 * heads * dim, hidden]),
                ("linear_attn.in_proj_z", vec![heads * dim, hidden]),
                ("linear_attn.in_proj_a", vec![heads, hidden]),
                ("linear_attn.in_proj_b", vec![heads, hidden]),
                ("linear_attn.conv1d", vec![3 * heads * dim, 1, DELTA_NET_TAPS]),
                ("linear_attn.A_log", vec![heads]),
                ("linear_attn.dt_bias", vec![heads]),
                ("linear_attn.norm", vec![dim]),
                ("linear_attn.out_proj", vec![hidden, heads * dim]),
            ];
        }
        let has_gate = matches!(self.pattern, LayerPattern::DeltaNet { .. });
        let (queries, keys) = (self.heads * head_dim, self.kv_heads * head_dim);
        let (rank, rotated) = LATENT_DIMS;
        let is_lfm2 = matches!(self.pattern, LayerPattern::Convolutions(_));
        let mut shapes = if self.layer_type(layer) == "conv" {
            vec![
                ("conv.in_proj", vec![3 * hidden, hidden]),
                ("conv.conv", vec![hidden, 1, TAPS]),
                ("conv.out_proj", vec![hidden, hidden]),
            ]
        } else if self.latent {
            vec![
                ("self_attn.q_proj", vec![queries + self.heads * rotated, hidden]),
                ("self_attn.kv_a_proj_with_mqa", vec![rank + rotated, hidden]),
                ("self_attn.kv_a_layernorm", vec![rank]),
                ("self_attn.kv_b_proj", vec![2 * keys, rank]),
                ("self_attn.o_proj", vec![hidden, queries]),
            ]
        } else {
            vec![
                ("self_attn.q_proj", vec![if has_gate { 2 * queries } else { queries }, hidden]),
                ("self_attn.k_proj", vec![keys, hidden]),
                ("self_attn.v_proj", vec![keys, hidden]),
                (if is_lfm2 { "self_attn.out_proj" } else { "self_attn.o_proj" }, vec![hidden, queries]),
            ]
        };
        if is_lfm2 && self.layer_type(layer) != "conv" {
            shapes.extend(["self_attn.q_layernorm", "self_attn.k_layernorm"].map(|name| (name, vec![head_dim])));
        }
        if has_gate || (self.experts.is_some() && !self.latent) {
            shapes.extend(["self_attn.q_norm", "self_attn.k_norm"].map(|name| (name, vec![head_dim])));
        }
        shapes
    }

    fn tensors(&self) -> impl Iterator<Item = (String, RandomTensor)> {
        let Self { seed, vocab, hidden, .. } = *self;
        let final_norm = if matches!(self.pattern, LayerPattern::Convolutions(_)) { "embedding_norm" } else { "norm" };
        let mut shapes = vec![
            ("model.embed_tokens".to_owned(), vec![vocab, hidden]),
            (format!("model.{final_norm}"), vec![hidden]),
            ("lm_head".to_owned(), vec![vocab, hidden]),
        ];
        for layer in 0..self.layers {
            let parts = self.layer_shapes(layer).into_iter();
            shapes.extend(parts.map(|(part, shape)| (format!("model.layers.{layer}.{part}"), shape)));
        }
        let awq = self.awq;
        shapes.into_iter().flat_map(move |(name, shape)| {
            // Matrices are strong enough that attention is selective, so a wrong page changes the answer.
            let spread = |inputs: usize| 2.5 / (inputs as f32).sqrt();
            let stored = match shape[..] {
                [outputs, inputs] if awq && name.ends_with("_proj") => {
                    let (groups, step) = (inputs.div_ceil(AWQ_GROUP), spread(inputs) / 11.0);
                    vec![
                        ("qweight", vec![inputs, outputs / 8], Values::Words),
                        ("qzeros", vec![groups, outputs / 8], Values::Words),
                        ("scales", vec![groups, outputs], Values::Floats { centre: step, spread: step / 4.0 }),
                    ]
                }
                // A slow decay lets a wrong state change the answer long after.
                _ if name.ends_with("A_log") || name.ends_with("dt_bias") => {
                    vec![("", shape, Values::Floats { centre: -1.5, spread: 1.0 })]
                }
                [_, inputs] => vec![("weight", shape, Values::Floats { centre: 0.0, spread: spread(inputs) })],
                // A convolution's output is a product of three projections, and would otherwise drown attention's.
                [_, _, _] => vec![("weight", shape, Values::Floats { centre: 0.0, spread: 0.3 })],
                _ => vec![("weight", shape, Values::Floats { centre: 1.0, spread: 0.2 })],
            };
            let seed = xxhash_rust::xxh3::xxh3_64_with_seed(name.as_bytes(), seed);
            (0..).zip(stored).map(move |(index, (suffix, shape, values))| {
                (
                    format!("{name}.{suffix}").trim_end_matches('.').to_owned(),
                    RandomTensor { seed: seed ^ index, shape, values },
                )
            })
        })
    }
}

/// Makes its values only when they are written, so that one tensor is in memory at a time.
struct RandomTensor {
    seed: u64,
    shape: Vec<usize>,
    values: Values,
}

enum Values {
    Floats { centre: f32, spread: f32 },
    Words,
}

impl safetensors::View for RandomTensor {
    fn dtype(&self) -> Dtype {
        if matches!(self.values, Values::Words) { Dtype::I32 } else { Dtype::BF16 }
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let mut state = self.seed;
        let mut bytes = vec![0; self.data_len()];
        for pair in bytes.as_chunks_mut().0 {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            *pair = match self.values {
                Values::Floats { centre, spread } => {
                    let signed_unit = (state as i64 >> 40) as f32 / (1 << 23) as f32;
                    bf16::from_f32(centre + spread * signed_unit).to_le_bytes()
                }
                Values::Words => ((state >> 48) as u16).to_le_bytes(),
            };
        }
        bytes.into()
    }

    fn data_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype().bitsize() / 8
    }
}

fn tokenizer() -> Value {
    // Byte-level vocabularies spell unprintable bytes with the characters from U+0100 on.
    let mut stand_ins = '\u{100}'..;
    let vocab: Map<String, Value> = (0..=u8::MAX)
        .map(|byte| {
            let printable = matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff);
            let spelling = if printable { Some(char::from(byte)) } else { stand_ins.next() };
            (spelling.into_iter().collect(), byte.into())
        })
        .collect();
    let added = (256..).zip(SPECIAL_TOKENS).map(|(id, content)| {
        json!({"id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false,
               "normalized": false})
    });
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false});
    json!({
        "version": "1.0", "added_tokens": added.collect::<Vec<_>>(), "pre_tokenizer": byte_level, "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}
