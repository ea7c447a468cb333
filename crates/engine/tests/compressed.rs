//! Tests DeepSeek-V4, whose layers keep one entry for several tokens.

use std::collections::BTreeSet;

use baton_engine::{Checkpoint, Shard};
use baton_fixtures::{Driver, Fixture};
use baton_kv::KvType;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::experts::routed_experts;
use crate::families::assert_noticed;
use crate::following::generate;
use crate::{Altered, assert_refused, options, outputs};

const NAME: &str = "deepseek_v4";

fn with(changes: Value) -> Altered {
    Altered::fixture(NAME).set("config.json", changes)
}

#[test]
fn a_dropped_setting_fails_the_comparison() {
    let yarn = json!({"type": "yarn", "factor": 8, "original_max_position_embeddings": 32, "attention_factor": 1.2});
    let changes = [
        json!({"sliding_window": 21}),
        json!({"index_topk": 7}),
        json!({"index_topk": 64}),
        json!({"rope_theta": 300}),
        json!({"compress_rope_theta": 10000}),
        json!({"rope_scaling": null}),
        json!({"rope_scaling": yarn}),
        json!({"qk_rope_head_dim": 8}),
        json!({"scoring_func": "sigmoid"}),
        json!({"routed_scaling_factor": 1}),
        json!({"swiglu_limit": 100}),
    ];
    for change in changes {
        assert_noticed(&with(change.clone()), &change.to_string());
    }
}

#[test]
fn a_dropped_tensor_fails_the_comparison() {
    let suffixes = [
        "attn_sink",
        "1.attn.compressor.ape",
        "2.attn.compressor.ape",
        "2.attn.compressor.wgate.weight",
        "indexer.compressor.ape",
        "indexer.weights_proj.weight",
        "gate.tid2eid",
        "0.ffn.gate.weight",
        "gate.bias",
        "hc_head_fn",
    ];
    for suffix in suffixes {
        assert_noticed(&Altered::fixture(NAME).zeroed(suffix), suffix);
    }
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    let changes = [
        ("compress_ratios", json!([0, 4, 64, 4, 128])),
        ("compress_ratios", json!([0, 4])),
        ("layer_types", vec!["full_attention"; 5].into()),
        ("mlp_layer_types", vec!["dense"; 5].into()),
        ("num_key_value_heads", json!(2)),
        ("o_groups", json!(3)),
        ("index_head_dim", json!(8)),
        ("sliding_window", Value::Null),
        ("attention_bias", json!(true)),
        ("scoring_func", json!("tanh")),
        ("norm_topk_prob", json!(false)),
        ("n_group", json!(2)),
        ("n_shared_experts", json!(2)),
        ("hidden_act", json!("gelu")),
        ("expert_dtype", json!("int3")),
    ];
    for (key, value) in changes {
        assert_refused(with(json!({key: value})).load(), key);
    }
    let beyond = Altered::fixture(NAME).tensors("model.safetensors", |tensors| {
        tensors.get_mut("layers.1.ffn.gate.tid2eid").unwrap().2[0] = 4;
    });
    assert_refused(beyond.load(), "layers.1.ffn.gate.tid2eid names an expert");
}

#[test]
fn a_checkpoint_as_transformers_saves_it_gives_the_same_bits() {
    let [sliding, sparse, heavy] =
        ["sliding", "compressed_sparse", "heavily_compressed"].map(|it| format!("{it}_attention"));
    let saved = with(json!({
        "compress_ratios": null, "compress_rate_hca": null, "num_hash_layers": 0, "rope_scaling": null,
        "qk_rope_head_dim": null, "compress_rope_theta": 1,
        "layer_types": [sliding, sparse, heavy, sparse, heavy],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 24},
        "mlp_layer_types": ["hash_moe", "hash_moe", "hash_moe", "moe", "moe"],
        "rope_parameters": {
            "main": {"rope_type": "default", "rope_theta": 10000, "partial_rotary_factor": 0.5},
            "compress": {"rope_type": "yarn", "rope_theta": 300, "partial_rotary_factor": 0.5, "factor": 8,
                         "original_max_position_embeddings": 32, "attention_factor": 1},
        },
    }));
    let rename = |name: String| match name.as_str() {
        "head.weight" => name,
        "embed.weight" => "model.embed_tokens.weight".into(),
        _ => format!("model.{}", name.replace("hc_head_", "hc_head.hc_").replace("kv_norm", "norm")),
    };
    let saved = saved.tensors("model.safetensors", |tensors| {
        *tensors = std::mem::take(tensors).into_iter().map(|(name, tensor)| (rename(name), tensor)).collect();
    });
    let expected = outputs(&Fixture::named(NAME), &options()).unwrap();
    assert!(outputs(&Fixture::at(saved.path()), &options()).unwrap() == expected);
}

/// DeepSeek-V4-Pro has 384 experts, and bfloat16 cannot hold all their numbers. Here each layer has one expert's copies.
#[test]
fn every_layer_may_look_up_experts_whose_numbers_exceed_a_byte() {
    const EXPERTS: usize = 260;
    let changes = json!({"n_routed_experts": EXPERTS, "num_hidden_layers": 1});
    let many = with(changes).tensors("model.safetensors", |tensors| {
        tensors.retain(|name, _| !name.starts_with("layers.") || name.starts_with("layers.0."));
        for (name, tensor) in tensors.clone().into_iter().filter(|(name, _)| name.contains("experts.0.")) {
            tensors
                .extend((4..EXPERTS).map(|it| (name.replace("experts.0", &format!("experts.{it}")), tensor.clone())));
        }
        let router = (Dtype::F32, vec![EXPERTS, 32], vec![0; EXPERTS * 32 * 4]);
        let table = (0..96i32).flat_map(|token| [259 - token % 4, token]).flat_map(i32::to_le_bytes).collect();
        tensors.insert("layers.0.ffn.gate.weight".into(), router);
        tensors.insert("layers.0.ffn.gate.tid2eid".into(), (Dtype::I32, vec![96, 2], table));
    });
    let (fixture, mut driver) = (Fixture::at(many.path()), many.load().unwrap());
    let found = routed_experts(&fixture, &mut driver, 40);
    let tokens = fixture.cases.iter().flat_map(|case| &case.tokens).map(|&token| token as u16);
    assert_eq!(found, Vec::from_iter(tokens.map(|token| vec![259 - token % 4, token])));

    // The last layer leaves out the rows that give no output, and their tokens too.
    let mut sequences = fixture.sequences(&mut driver).unwrap();
    let mut expected = driver.score(&sequences[..1], 40).unwrap();
    sequences[0].first_output = 45;
    expected[0].drain(..45);
    assert!(driver.score(&sequences[..1], 40).unwrap() == expected);
}

#[test]
fn experts_are_looked_up_for_a_token_that_only_the_device_knows() {
    let mut driver = Driver::load(&Fixture::named(NAME).folder, &options()).unwrap();
    let (expected, steps) = generate(&mut driver, 4);
    assert!(driver.overlap(&steps).unwrap() == expected);
}

/// The family's defaults are DeepSeek-V4-Flash's sizes. The docs state these figures, and stored pages depend on them.
#[test]
fn the_published_shape_keeps_little_more_than_its_entries() {
    let ratios = [vec![0, 0], [4, 128].repeat(20), vec![4, 0]].concat();
    let config = json!({"model_type": NAME, "compress_ratios": ratios}).to_string();
    let flash = Altered::fixture(NAME).bytes("config.json", |_| config.into());
    let checkpoint = Checkpoint::open(flash.path()).unwrap();
    for (kv_type, token_bytes, windows) in [(KvType::Bf16, 8064, 26), (KvType::Fp8, 4095, 44)] {
        let slice = checkpoint.slice(Shard::WHOLE, kv_type).unwrap();
        let (groups, page_bytes) = (slice.cache.groups, slice.layout.page_bytes());
        assert_eq!((page_bytes / 16, groups.windows(), groups.window_pages()), (token_bytes, 1..1 + windows, 8));
        assert_eq!(BTreeSet::from_iter(slice.cache.places.iter().map(|it| (it.group, it.slot))).len(), 43);
        assert_eq!(slice.cache.periods.len(), 7);
    }
}
