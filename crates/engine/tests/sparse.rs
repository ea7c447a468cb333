//! Tests the families whose index chooses the keys to attend to.

use baton_engine::{Checkpoint, Shard};
use baton_fixtures::{Driver, Fixture};
use baton_kv::KvType;
use serde_json::{Value, json};

use crate::families::assert_noticed;
use crate::{Altered, assert_refused, options, outputs};

/// The fixtures with MLA choose this many keys.
const TOP_KEYS: usize = 8;

/// Changes the setting at a JSON pointer, whose parent must exist.
fn with(name: &str, pointer: &str, value: Value) -> Altered {
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    Altered::fixture(name).json("config.json", |config| config.pointer_mut(parent).unwrap()[key] = value)
}

fn m3_index(key: &str) -> String {
    format!("/text_config/sparse_attention_config/{key}")
}

#[test]
fn a_dropped_setting_fails_the_comparison() {
    let changes = [
        ("deepseek_v32", "/index_topk".into(), json!(256)),
        ("deepseek_v32", "/index_topk".into(), json!(TOP_KEYS + 1)),
        ("deepseek_v32", "/indexer_rope_interleave".into(), json!(true)),
        ("glm_moe_dsa", "/index_topk".into(), json!(TOP_KEYS - 1)),
        ("glm_moe_dsa", "/indexer_rope_interleave".into(), json!(false)),
        ("minimax_m3", m3_index("sparse_topk_blocks"), json!(64)),
        ("minimax_m3", m3_index("sparse_block_size"), json!(7)),
        ("minimax_m3", m3_index("sparse_local_block"), json!(2)),
        ("minimax_m3", "/text_config/swiglu_alpha".into(), json!(1)),
        ("minimax_m3", "/text_config/swiglu_limit".into(), json!(100)),
        ("minimax_m3", "/text_config/routed_scaling_factor".into(), json!(1)),
        ("minimax_m3", "/text_config/rotary_dim".into(), json!(16)),
    ];
    for (name, pointer, value) in changes {
        assert_noticed(&with(name, &pointer, value), &format!("{name} {pointer}"));
    }
}

#[test]
fn a_dropped_tensor_fails_the_comparison() {
    let tensors = [
        ("deepseek_v32", "indexer.k_norm.bias"),
        ("deepseek_v32", "indexer.weights_proj.weight"),
        ("glm_moe_dsa", "layers.0.self_attn.indexer.wk.weight"),
        ("minimax_m3", "index_q_norm.weight"),
        ("minimax_m3", "index_k_norm.weight"),
        ("minimax_m3", "self_attn.k_norm.weight"),
        ("minimax_m3", "e_score_correction_bias"),
        ("minimax_m3", "shared_experts.down_proj.weight"),
    ];
    for (name, suffix) in tensors {
        let altered = Altered::fixture(name).zeroed(suffix);
        assert_noticed(&altered, &format!("{name} {suffix}"));
    }
}

#[test]
fn settings_that_are_not_implemented_are_refused_by_name() {
    let changes = [
        ("deepseek_v32", "/index_topk_freq".into(), json!(4)),
        ("deepseek_v32", "/index_head_dim".into(), json!(8)),
        ("deepseek_v32", "/q_lora_rank".into(), Value::Null),
        ("deepseek_v32", "/layer_types".into(), json!(["indexed_attention", "full_attention"])),
        ("glm_moe_dsa", "/index_kpool".into(), json!(4)),
        ("glm_moe_dsa", "/indexer_types".into(), json!(["shared", "full", "full"])),
        ("glm_moe_dsa", "/mlp_layer_types".into(), json!(["dense", "dense", "hashed"])),
        ("minimax_m3", m3_index("sparse_init_block"), json!(1)),
        ("minimax_m3", m3_index("sparse_local_block"), json!(0)),
        ("minimax_m3", m3_index("sparse_score_type"), json!("lse")),
        ("minimax_m3", m3_index("sparse_num_index_heads"), json!(1)),
        ("minimax_m3", m3_index("sparse_disable_index_value"), json!([0, 0])),
        ("minimax_m3", "/text_config/attention_output_gate".into(), json!(true)),
        ("minimax_m3", "/text_config/use_gemma_norm".into(), json!(false)),
        ("minimax_m3", "/text_config/hidden_act".into(), json!("gelu")),
    ];
    for (name, pointer, value) in changes {
        assert_refused(with(name, &pointer, value).load(), pointer.rsplit_once('/').unwrap().1);
    }
}

#[test]
fn each_spelling_of_a_shared_index_gives_the_same_bits() {
    let expected = outputs(&Fixture::named("glm_moe_dsa"), &options()).unwrap();
    for spelling in [json!({"index_topk_pattern": "FSF"}), json!({"index_topk_freq": 2, "index_skip_topk_offset": 1})] {
        let altered = with("glm_moe_dsa", "/indexer_types", Value::Null).set("config.json", spelling.clone());
        assert!(outputs(&Fixture::at(altered.path()), &options()).unwrap() == expected, "{spelling}");
    }
}

#[test]
fn a_stage_begins_only_at_a_layer_that_has_an_index_of_its_own() {
    let folder = Fixture::named("glm_moe_dsa").folder;
    let second = Shard { stage: 1, stages: 2, ..Shard::WHOLE };
    assert_eq!(Checkpoint::open(&folder).unwrap().slice(second, KvType::Bf16).unwrap().layers, 2..3);
    assert_refused(Driver::group(&folder, &options(), 1, 3), "--pp 3 is more than the model's 2 periods");
}

#[test]
fn index_keys_lie_in_the_pages() {
    let layout = Altered::fixture("deepseek_v32").load().unwrap().info().layout;
    assert_eq!(layout.head_bytes(), 16 * (32 + 16 + 32) * 2);
}
