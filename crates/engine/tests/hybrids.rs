//! Tests the families with gated DeltaNet or Mamba2, and the other relatives of Granite and LFM2.

use std::sync::Arc;

use baton_engine::{Checkpoint, DrafterSource, Shard};
use baton_fixtures::generated::{GeneratedLlama, LayerPattern};
use baton_fixtures::{Driver, Fixture, Sequence};
use baton_kv::{KvType, PageId};
use baton_protocol::{Chunk, DraftWanted, OutputSpec, Pick, Sample, SamplingParams, Step};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::families::assert_noticed;
use crate::{Altered, assert_refused, options, outputs};

const WEIGHTS: &str = "model.safetensors";

fn with(fixture: &str, change: Value) -> Altered {
    Altered::fixture(fixture).set("config.json", change)
}

#[track_caller]
fn assert_same_bits(altered: &Altered, fixture: &str) {
    let original = Fixture::named(fixture);
    let copy = Fixture { folder: altered.path().into(), ..Fixture::named(fixture) };
    assert!(outputs(&copy, &options()).unwrap() == outputs(&original, &options()).unwrap(), "{fixture}");
}

#[test]
fn a_dropped_setting_fails_the_comparison() {
    let changes = [
        ("qwen3_5", json!({"partial_rotary_factor": 1})),
        ("qwen3_5", json!({"rms_norm_eps": 1e-2})),
        ("qwen3_5_moe", json!({"num_experts_per_tok": 3})),
        ("qwen3_next", json!({"norm_topk_prob": false})),
        ("granite4", json!({"position_embedding_type": "nope"})),
        ("granite4", json!({"embedding_multiplier": 1})),
        ("granite4", json!({"residual_multiplier": 1})),
        ("granite4", json!({"attention_multiplier": 0.25})),
        ("granite4", json!({"logits_scaling": 1})),
        ("granite4_moe", json!({"position_embedding_type": "rope"})),
        ("granite4_moe", json!({"residual_multiplier": 1})),
        ("granitemoe", json!({"num_experts_per_tok": 1})),
        ("nemotron_h", json!({"mlp_hidden_act": "silu"})),
        ("nemotron_h", json!({"routed_scaling_factor": 1})),
        ("nemotron_h", json!({"norm_topk_prob": false})),
        ("nemotron_h", json!({"layer_norm_epsilon": 1e-2})),
        ("lfm2_moe", json!({"routed_scaling_factor": 1})),
        ("lfm2_moe", json!({"norm_topk_prob": false})),
    ];
    for (name, change) in changes {
        assert_noticed(&with(name, change.clone()), &format!("{name} {change}"));
    }
}

#[test]
fn a_dropped_tensor_fails_the_comparison() {
    let tensors = [
        ("qwen3_5", "A_log dt_bias in_proj_a.weight in_proj_b.weight q_norm.weight input_layernorm.weight"),
        ("qwen3_5_moe", "shared_expert_gate.weight"),
        ("qwen3_next", "in_proj_ba.weight"),
        ("granite4", "A_log dt_bias mamba.D conv1d.bias in_proj.bias out_proj.bias"),
        ("granite4_moe", "shared_mlp.output_linear.weight"),
        ("nemotron_h", "mixer.D e_score_correction_bias fc2_latent_proj.weight shared_experts.down_proj.weight"),
        ("lfm2_moe", "expert_bias"),
    ];
    for (name, suffix) in tensors.into_iter().flat_map(|(name, all)| all.split(' ').map(move |it| (name, it))) {
        let altered = Altered::fixture(name).zeroed(suffix);
        assert_noticed(&altered, &format!("{name} {suffix}"));
    }
}

#[test]
fn a_hybrid_that_would_run_wrongly_is_refused() {
    let refusals = [
        ("qwen3_5", json!({"attn_output_gate": false}), "attn_output_gate"),
        ("qwen3_5", json!({"output_gate_type": "sigmoid"}), "output_gate_type"),
        ("qwen3_5", json!({"hidden_act": "gelu"}), "hidden_act"),
        ("qwen3_5", json!({"linear_key_head_dim": 24}), "linear_key_head_dim = 24"),
        ("qwen3_5", json!({"linear_value_head_dim": 256}), "linear_value_head_dim = 256"),
        ("qwen3_5", json!({"linear_conv_kernel_dim": 1}), "linear_conv_kernel_dim = 1"),
        ("qwen3_5", json!({"linear_num_value_heads": 3}), "linear_num_value_heads must be a multiple"),
        ("qwen3_5", json!({"linear_num_value_heads": 6, "linear_num_key_heads": 3}), "linear_num_key_heads must"),
        ("qwen3_5", json!({"layer_types": vec!["sliding_attention"; 4]}), "layer_types"),
        ("qwen3_5", json!({"full_attention_interval": 5}), "no attention layer"),
        ("qwen3_5_moe", json!({"norm_topk_prob": false}), "norm_topk_prob"),
        ("granite4", json!({"time_step_limit": [0.0, 0.1]}), "time_step_limit"),
        ("granite4", json!({"position_embedding_type": "alibi"}), "position_embedding_type"),
        ("granite4", json!({"normalization_function": "layernorm"}), "normalization_function"),
        ("granite4", json!({"mamba_d_head": 16}), "mamba_d_head"),
        ("granite4", json!({"mamba_conv_bias": false}), "conv1d.bias has no place"),
        ("nemotron_h", json!({"hybrid_override_pattern": "ME*-M*X"}), "hybrid_override_pattern"),
        ("nemotron_h", json!({"mamba_dt_limit": [0.001, "Infinity"]}), "mamba_dt_limit"),
        ("nemotron_h", json!({"mamba_hidden_act": "gelu"}), "mamba_hidden_act"),
        ("nemotron_h", json!({"sliding_window": 20}), "sliding_window"),
        ("nemotron_h", json!({"n_shared_experts": 2}), "n_shared_experts"),
        ("nemotron_h", json!({"block_configs": [{}]}), "block_configs"),
        ("lfm2_moe", json!({"use_expert_bias": false}), "expert_bias has no place"),
    ];
    for (name, change, naming) in refusals {
        assert_refused(with(name, change).load(), naming);
    }
}

#[test]
fn other_published_spellings_give_the_same_bits() {
    let unbounded = json!([0.0, {"__float__": "Infinity"}]);
    let (linear, full) = ("linear_attention", "full_attention");
    let spellings = [
        ("qwen3_5", json!({"layer_types": [linear, full, linear, full], "full_attention_interval": 4})),
        ("qwen3_5", json!({"output_gate_type": "swish", "attn_output_gate": true, "mlp_only_layers": []})),
        ("granite4", json!({"layer_types": [full, linear, linear, full], "mamba_d_head": "auto"})),
        ("granite4", json!({"time_step_limit": unbounded})),
        ("granite4", json!({"time_step_limit": [0.0, 1e308]})),
        ("nemotron_h", json!({"n_groups": 1, "mamba_n_groups": 4, "conv_kernel": 2, "mamba_d_conv": 4})),
        (
            "nemotron_h",
            json!({"layers_block_type": ["mamba", "moe", "attention", "mlp", linear, full, "moe"],
                   "hybrid_override_pattern": null, "num_hidden_layers": 32}),
        ),
    ];
    for (name, spelling) in spellings {
        assert_same_bits(&with(name, spelling), name);
    }
}

#[test]
fn qwen3_5_is_read_out_of_its_wrapper() {
    for (name, class) in [("qwen3_5", "Qwen3_5"), ("qwen3_5_moe", "Qwen3_5Moe")] {
        let wrapped = Altered::fixture(name).json("config.json", |config| {
            config["rope_parameters"] =
                json!({"rope_type": "default", "mrope_section": [1, 1, 0], "mrope_interleaved": true});
            let architecture = format!("{class}ForConditionalGeneration");
            *config = json!({"model_type": name, "architectures": [architecture], "text_config": config.take()});
        });
        let wrapped = wrapped.tensors(WEIGHTS, |tensors| {
            let moved = |(name, tensor): (String, _)| (name.replacen("model.", "model.language_model.", 1), tensor);
            *tensors = std::mem::take(tensors).into_iter().map(moved).collect();
        });
        assert_same_bits(&wrapped, name);
    }
}

#[derive(Deserialize)]
struct FirstDraft {
    logprobs: Vec<f32>,
    bfloat16: f32,
}

#[test]
fn qwens_mtp_layer_drafts_as_torch_does() {
    let fixture = Fixture::named("qwen3_5");
    let expected: FirstDraft =
        serde_json::from_slice(&std::fs::read(fixture.folder.join("drafts.json")).unwrap()).unwrap();
    let checkpoint = Checkpoint::open(&fixture.folder).unwrap().with_drafter(Some(&DrafterSource::Mtp)).unwrap();
    let (tokens, position) = (&fixture.cases[0].tokens, fixture.cases[0].prompt_length);
    let params = Arc::new(SamplingParams { temperature: 0.0, ..SamplingParams::default() });
    let pick = Pick::Sample(Sample { params, position, ..Sample::default() });
    let chunk = Chunk {
        tokens: tokens[..position].to_vec(),
        tables: vec![(0..8).map(PageId).collect()],
        outputs: vec![OutputSpec { row: position - 1, pick, ..OutputSpec::default() }],
        draft: DraftWanted { tokens: 1, top_logprobs: 10 },
        ..Chunk::default()
    };
    let step = Step { chunks: vec![chunk], ..Step::default() };
    let run = |ranks, stages| Driver::of(&checkpoint, &options(), ranks, stages).unwrap().step(&step).unwrap();
    let whole = run(1, 1);
    assert_eq!(whole[0][0].token, tokens[position]);
    let top = &whole[0][0].draft[0].logprobs.as_ref().unwrap().top;
    assert_eq!(top.len(), 10);
    for &(token, logprob) in top {
        let exact = expected.logprobs[token as usize];
        assert!((logprob - exact).abs() <= 2.0 * expected.bfloat16, "token {token} has {logprob}, not {exact}");
    }
    assert!(run(2, 2) == whole);
}

#[test]
fn nemotrons_mtp_layers_are_left_alone_and_cannot_draft() {
    let altered = with("nemotron_h", json!({"num_nextn_predict_layers": 1})).tensors(WEIGHTS, |tensors| {
        tensors.insert("mtp.layers.0.enorm.weight".into(), tensors["backbone.norm_f.weight"].clone());
    });
    assert_same_bits(&altered, "nemotron_h");
    let drafting = Checkpoint::open(altered.path()).unwrap().with_drafter(Some(&DrafterSource::Mtp));
    assert_refused(drafting, "the MTP layers of nemotron_h are not supported");
}

#[test]
fn heads_of_the_published_size_give_the_same_bits_on_any_ranks() {
    let folder = TempDir::new().unwrap();
    let pattern = LayerPattern::DeltaNet { interval: 3, heads: 3, dim: 128 };
    GeneratedLlama { heads: 9, kv_heads: 3, layers: 3, pattern, ..GeneratedLlama::tiny(1) }
        .write(folder.path())
        .unwrap();
    let slice = Checkpoint::open(folder.path()).unwrap().slice(Shard::WHOLE, KvType::Bf16).unwrap();
    assert_eq!(slice.cache.groups.state_pages(), 69);
    let tokens = (0..30).map(|index| index * index % 259).collect();
    let sequences = [Sequence { tokens, prompt_length: 27, ..Sequence::default() }];
    let score =
        |ranks, chunk| Driver::group(folder.path(), &options(), ranks, 1).unwrap().score(&sequences, chunk).unwrap();
    let expected = score(1, 64);
    for (ranks, chunk) in [(1, 1), (2, 13), (7, 20)] {
        assert!(score(ranks, chunk) == expected, "tp {ranks}, by {chunk}");
    }
}

#[test]
fn periods_have_nearly_equal_shares_of_the_state() {
    let plan = |pattern: &str| {
        let altered = with("nemotron_h", json!({"hybrid_override_pattern": pattern}));
        Checkpoint::open(altered.path()).unwrap().slice(Shard::WHOLE, KvType::Bf16).unwrap().cache
    };
    // Nemotron 3 Nano has 23 recurrent layers for its 6 periods, and 8 of them follow its fifth attention layer.
    let nano = plan("MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME");
    assert_eq!(nano.periods, [0..9, 9..18, 18..26, 26..33, 33..42, 42..52]);
    assert_eq!(nano.groups.state_pages(), plan("MMMM*").groups.state_pages());
    assert_eq!(plan("MMMM**M").periods, [0..5, 5..7]);
}
