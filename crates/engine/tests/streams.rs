//! Tests Qwen4 and GLM-5.3-Flash: their residual streams, pooled index, n-gram tables and KDA.

use baton_engine::{Checkpoint, DrafterSource, EngineOptions};
use baton_fixtures::{Driver, Fixture};
use baton_kernels::e4m3_to_f32;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::families::assert_noticed;
use crate::following::generate;
use crate::{Altered, Tensors, assert_refused, options, outputs};

const WEIGHTS: &str = "model.safetensors";
const TABLE: &str = "model.layers.2.ple.ple_embedding.ngram_embedding";

/// Changes the decoder's settings, wherever the fixture keeps them.
fn with(name: &str, changes: &Value) -> Altered {
    Altered::fixture(name).json("config.json", |config| {
        let text = if config["text_config"].is_object() { &mut config["text_config"] } else { config };
        changes.as_object().unwrap().iter().for_each(|(key, value)| text[key] = value.clone());
    })
}

fn kda(changes: Value) -> Value {
    let mut section = json!({"head_dim": 16, "num_heads": 2, "short_conv_kernel_size": 4, "gate_lower_bound": -3});
    section.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    json!({"linear_attn_config": section})
}

#[track_caller]
fn assert_same_bits(first: &Altered, second: &Altered) {
    let [first, second] = [first, second].map(|it| outputs(&Fixture::at(it.path()), &options()).unwrap());
    assert!(first == second);
}

#[test]
fn a_dropped_setting_fails_the_comparison() {
    let changes = [
        ("qwen4_exp", json!({"output_gate_type": "silu"})),
        ("qwen4_exp", json!({"indexer_budget": 12})),
        ("qwen4_exp", json!({"indexer_compress_ratio": 2})),
        ("qwen4_exp", json!({"eos_token_id": 8})),
        ("qwen4_exp", json!({"norm_topk_prob": false})),
        ("qwen4_vision", json!({"output_gate_type": "sigmoid"})),
        ("glm5_next", json!({"index_topk": 12})),
        ("glm5_next", json!({"hc_sinkhorn_iters": 1})),
        ("glm5_next", json!({"hc_eps": 0.1})),
        ("glm5_next", json!({"swiglu_limit": 10})),
        ("glm5_next", json!({"routed_scaling_factor": 1})),
        ("glm5_next", kda(json!({"gate_lower_bound": -0.1}))),
    ];
    for (name, change) in changes {
        assert_noticed(&with(name, &change), &format!("{name} {change}"));
    }
}

#[test]
fn a_dropped_tensor_fails_the_comparison() {
    let tensors = [
        ("qwen4_exp", "attn_hyper_connection.block_inject_weight.weight mixer.input_mix_weight_up.weight"),
        ("qwen4_exp", "hc_norm.weight q_layernorm.weight k_layernorm.weight"),
        ("qwen4_exp", "layer_multipliers shard_1.weight ple.key_proj.weight norm_query.weight ple.conv1d.weight"),
        ("glm5_next", "hc_attn_base hc_ffn_scale compress_ape compress_gate indexer.k_norm.bias"),
        ("glm5_next", "A_log dt_bias f_a_proj.weight g_b_proj.weight self_attn.b_proj.weight k_conv1d.weight"),
    ];
    for (name, suffix) in tensors.into_iter().flat_map(|(name, all)| all.split(' ').map(move |it| (name, it))) {
        assert_noticed(&Altered::fixture(name).zeroed(suffix), &format!("{name} {suffix}"));
    }
}

#[test]
fn settings_that_are_not_implemented_are_refused_by_name() {
    let refusals = [
        ("qwen4_exp", json!({"hc_count": 9}), "hc_count = 9"),
        ("qwen4_exp", json!({"output_gate_type": "gelu"}), "output_gate_type"),
        ("qwen4_exp", json!({"indexer_kv_heads": 2}), "indexer_kv_heads"),
        ("qwen4_exp", json!({"indexer_n_heads": null}), "indexer_n_heads is missing"),
        ("qwen4_exp", json!({"indexer_budget": 10}), "indexer_budget must be a multiple"),
        ("qwen4_exp", json!({"indexer_head_dim": 4}), "indexer_head_dim"),
        ("qwen4_exp", json!({"ple_layer_ids": [2]}), "ple_layer_ids"),
        ("qwen4_exp", json!({"ple_layer_ids": [0]}), "ple_layer_ids"),
        ("qwen4_exp", json!({"ple_layer_ids": []}), "has no place"),
        ("qwen4_exp", json!({"ple_embed_dim": 30}), "ple_embed_dim"),
        ("qwen4_exp", json!({"ngram_size": 9}), "ngram_size = 9"),
        ("qwen4_exp", json!({"eos_token_id": null}), "eos_token_id"),
        ("qwen4_vision", json!({"ple_layer_ids": [1]}), "ple_layer_ids"),
        ("glm5_next", json!({"qk_rope_head_dim": 16}), "qk_rope_head_dim"),
        ("glm5_next", json!({"index_kpool_always_select_tail": false}), "index_kpool_always_select_tail"),
        ("glm5_next", json!({"index_kpool_compress": false}), "index_kpool_compress"),
        ("glm5_next", json!({"mhc": false}), "mhc"),
        ("glm5_next", json!({"hc_sinkhorn_iters": 1000}), "hc_sinkhorn_iters"),
        ("glm5_next", json!({"indexer_types": ["full", "shared", "shared", "full"]}), "indexer_types"),
        ("glm5_next", kda(json!({"safe_gate": false})), "safe_gate"),
        ("glm5_next", json!({"linear_attn_config": null, "linear_lower_bound": null}), "linear_lower_bound"),
    ];
    for (name, change, naming) in refusals {
        assert_refused(with(name, &change).load(), naming);
    }
    let indexed =
        json!({"layer_types": ["linear_attention", "indexed_attention", "linear_attention", "full_attention"]});
    assert_refused(with("qwen3_5", &indexed).load(), "layer_types");
    let drafting =
        Checkpoint::open(&Fixture::named("glm5_next").folder).unwrap().with_drafter(Some(&DrafterSource::Mtp));
    assert_refused(drafting, "several residual streams");
    let cut_short =
        Altered::fixture("qwen4_exp").tensors(WEIGHTS, |it| drop(it.remove(&format!("{TABLE}.shard_2.weight"))));
    assert_refused(cut_short.load(), "has no rows");
}

#[test]
fn other_published_spellings_give_the_same_bits() {
    let top = json!({"linear_attn_config": null, "linear_head_dim": 16, "linear_num_heads": 2, "linear_lower_bound": -3,
                     "mhc": true, "mla_use_nope": true, "indexer_rope_interleave": true, "first_k_dense_replace": 3});
    assert_same_bits(&with("glm5_next", &top), &Altered::fixture("glm5_next"));

    let kinds = ["indexed_attention", "indexed_attention", "linear_attention", "linear_attention"];
    for (name, class) in [("qwen4_exp", "Qwen4Exp"), ("qwen4_moe", "Qwen4Moe")] {
        let text = json!({"model_type": format!("{name}_text"), "layer_types": kinds});
        let wrapped = with("qwen4_exp", &text).json("config.json", |config| {
            let architecture = format!("{class}ForConditionalGeneration");
            *config = json!({"model_type": name, "architectures": [architecture], "text_config": config.take()});
        });
        let wrapped = wrapped.tensors(WEIGHTS, |tensors| {
            let moved = |(name, tensor): (String, _)| (name.replacen("model.", "model.language_model.", 1), tensor);
            *tensors = std::mem::take(tensors).into_iter().map(moved).collect();
        });
        assert_same_bits(&wrapped, &Altered::fixture("qwen4_exp"));
    }
}

#[test]
fn a_table_in_fp8_and_in_one_piece_gives_the_bits_of_its_values() {
    let replaced = |dtype, element: &dyn Fn(u8) -> Vec<u8>, scale: Option<f32>| {
        Altered::fixture("qwen4_exp").tensors(WEIGHTS, |tensors: &mut Tensors| {
            let shapes = [0, 1, 2].map(|piece| tensors.remove(&format!("{TABLE}.shard_{piece}.weight")).unwrap().1);
            let shape = vec![shapes.iter().map(|shape| shape[0]).sum(), shapes[0][1]];
            let codes = (0..shape[0] * shape[1]).map(|index: usize| (index * index % 251) as u8 & !0x40);
            tensors.insert(format!("{TABLE}.weight"), (dtype, shape, codes.flat_map(element).collect()));
            tensors.extend(
                scale.map(|it| (format!("{TABLE}.weight_scale"), (Dtype::F32, vec![1], it.to_le_bytes().into()))),
            );
        })
    };
    let plain = replaced(Dtype::F32, &|code| (e4m3_to_f32(code) * 4.0).to_le_bytes().into(), None);
    assert_same_bits(&replaced(Dtype::F8_E4M3, &|code| vec![code], Some(4.0)), &plain);
}

pub fn assert_n_grams_take_tokens_that_the_host_does_not_know(options: &EngineOptions) {
    let folder = Fixture::named("qwen4_exp").folder;
    let (expected, steps) = generate(&mut Driver::load(&folder, options).unwrap(), 4);
    assert!(Driver::load(&folder, options).unwrap().overlap(&steps).unwrap() == expected);
}

#[test]
fn n_grams_take_tokens_that_the_host_does_not_know() {
    assert_n_grams_take_tokens_that_the_host_does_not_know(&options());
}
