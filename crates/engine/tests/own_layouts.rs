//! Tests the checkpoints that their makers lay out in ways of their own: DBRX, ERNIE, Qwen 1, ChatGLM, Grok and Marlin's.

use std::fs;

use baton_engine::Generation;
use baton_fixtures::{Driver, Fixture};
use safetensors::Dtype;
use serde_json::{Map, Value, json};

use crate::families::assert_noticed;
use crate::{Altered, Tensors, assert_refused, options, outputs};

const COMMON: &str = "pytorch_model-00000-TP-common.safetensors";
const SLICES: [&str; 2] = ["pytorch_model-00001-TP-000.safetensors", "pytorch_model-00001-TP-001.safetensors"];

/// `key` may follow a section's name and a dot.
fn changed(name: &str, key: &str, value: Value) -> Altered {
    Altered::fixture(name).json("config.json", |config| *key.split('.').fold(config, |at, key| &mut at[key]) = value)
}

#[track_caller]
fn assert_same_bits(name: &str, altered: &Altered) {
    let [theirs, ours] = [Fixture::at(altered.path()), Fixture::named(name)];
    assert!(outputs(&theirs, &options()).unwrap() == outputs(&ours, &options()).unwrap(), "{name}");
}

#[test]
fn a_dropped_setting_fails_the_comparison() {
    let changes = [
        ("dbrx", "attn_config.clip_qkv", Value::Null),
        ("dbrx", "attn_config.rope_theta", Value::Null),
        ("dbrx", "ffn_config.moe_normalize_expert_weights", Value::Null),
        ("qwen", "rotary_emb_base", json!(10000)),
        ("qwen", "layer_norm_epsilon", json!(1e-6)),
        ("chatglm", "rope_ratio", Value::Null),
        ("chatglm", "layernorm_epsilon", json!(1e-6)),
        ("grok1", "embedding_multiplier_scale", json!(1)),
        ("grok1", "output_multiplier_scale", json!(1)),
        ("grok2", "attn_logit_softcapping", json!(30)),
        ("grok2", "attn_temperature_len", json!(-1)),
        ("grok2", "router_logit_softcapping", json!(-1)),
        ("grok2", "final_logit_softcapping", json!(-1)),
    ];
    for (name, key, value) in changes {
        assert_noticed(&changed(name, key, value), &format!("{name} {key}"));
    }
    for (name, suffix) in [("ernie4_5", "proj.bias"), ("ernie4_5_moe", "correction_bias"), ("qwen", "c_attn.bias")] {
        assert_noticed(&Altered::fixture(name).zeroed(suffix), &format!("{name} {suffix}"));
    }
}

#[test]
fn a_relative_that_is_not_implemented_is_refused_by_name() {
    let settings = [
        ("dbrx", "ffn_config.moe_normalize_expert_weights", json!(2), "moe_normalize_expert_weights"),
        ("dbrx", "ffn_config.ffn_hidden_size", json!(16), "experts.mlp.w1"),
        ("dbrx", "rope_parameters.rope_theta", json!(10000), "attn_config.rope_theta differs"),
        ("ernie4_5_moe", "moe_gate_act", json!("sigmoid"), "moe_gate_act"),
        ("qwen", "visual", json!({"layers": 48}), "visual"),
        ("qwen", "num_hidden_layers", json!(1), "transformer.h.1."),
        ("chatglm", "position_encoding_2d", json!(true), "the first ChatGLM-6B"),
        ("chatglm", "vision_config", json!({}), "GLM-4V"),
        ("chatglm", "quantization_bit", json!(4), "quantization_bit"),
        ("chatglm", "pre_seq_len", json!(128), "pre_seq_len"),
        ("chatglm", "rope_ratio", json!(16), "rope_scaling"),
        ("chatglm", "num_layers", Value::Null, "num_layers is missing"),
        ("grok1", "max_attn_value", json!(30), "hpcai-tech"),
        ("grok1", "architectures", json!(["Grok1VForCausalLM"]), "Grok1VForCausalLM"),
        ("grok2", "rope_type", json!("yarn_log"), "rope_type"),
        ("grok2", "residual_moe", json!(false), "mlp.down_proj"),
        ("marlin", "quantization_config.sym", json!(false), "sym"),
        ("marlin", "quantization_config.desc_act", json!(true), "desc_act"),
        ("marlin", "quantization_config.group_size", json!(48), "group_size of 48"),
        ("marlin", "quantization_config.checkpoint_format", json!("marlin_24"), "marlin_24"),
        ("marlin", "quantization_config", Value::Null, "has no quantization_config"),
    ];
    for (name, key, value, cause) in settings {
        assert_refused(changed(name, key, value).load(), cause);
    }
}

#[test]
fn qwens_context_ends_where_its_encoding_would_change() {
    let length = |model: Altered| model.load().unwrap().info().max_length;
    assert_eq!(length(Altered::fixture("qwen")), 256);
    let plain = json!({"use_dynamic_ntk": false, "use_logn_attn": false});
    assert_eq!(length(Altered::fixture("qwen").set("config.json", plain)), 1024);
}

#[test]
fn answers_end_at_the_tokens_that_only_the_makers_code_names() {
    let names = ["<|im_end|>", "<|user|>", "<|separator|>"];
    let special_id = |name: &str| names.iter().position(|known| *known == name).map(|id| id as u32);
    let ends = |name| Generation::read(&Fixture::named(name).folder, &Map::new(), None, special_id).unwrap().eos_ids;
    assert_eq!(["qwen", "chatglm", "grok2", "qwen2"].map(ends), [vec![0], vec![1], vec![2], vec![]]);
}

#[test]
fn the_first_checkpoints_of_ernie_name_their_class_otherwise() {
    assert_same_bits("ernie4_5", &changed("ernie4_5", "architectures", json!(["Ernie4_5_ForCausalLM"])));
}

#[test]
fn an_adapter_finds_layers_of_any_name() {
    for (name, module, outputs) in [
        ("qwen", "h.1.attn.c_attn", 192),
        ("chatglm", "encoder.layers.1.self_attention.query_key_value", 128),
        ("dbrx", "blocks.1.norm_attn_norm.attn.Wqkv", 128),
    ] {
        let factor = |side, shape: [usize; 2]| {
            let tensor = (Dtype::F32, shape.to_vec(), 0.5f32.to_le_bytes().repeat(shape[0] * shape[1]));
            (format!("base_model.model.transformer.{module}.lora_{side}.weight"), tensor)
        };
        let factors = Tensors::from([factor("A", [1, 64]), factor("B", [outputs, 1])]);
        let weights = fs::read(Fixture::named(name).folder.join("model.safetensors")).unwrap();
        let adapter = Altered::fixture(name)
            .set("adapter_config.json", json!({"lora_alpha": 1}))
            .bytes("adapter_model.safetensors", |_| weights)
            .tensors("adapter_model.safetensors", |tensors| *tensors = factors);
        let (fixture, mut driver) = (Fixture::named(name), Altered::fixture(name).load().unwrap());
        let mut sequences = fixture.sequences(&mut driver).unwrap();
        let plain = driver.score(&sequences, 40).unwrap();
        sequences[0].adapter = Some(driver.load_adapter(adapter.path()).unwrap().id);
        let adapted = driver.score(&sequences, 40).unwrap();
        assert!(adapted[0] != plain[0] && adapted[1] == plain[1], "{name}");
    }
}

#[test]
fn groks_slices_may_repeat_the_other_tensors_and_may_not_be_missing() {
    let mut common = Tensors::new();
    let mut repeated = Altered::fixture("grok2").tensors(COMMON, |tensors| common = std::mem::take(tensors));
    for slice in SLICES {
        repeated = repeated.tensors(slice, |tensors| tensors.extend(common.clone()));
    }
    assert_same_bits("grok2", &repeated);
    for (slice, cause) in SLICES.into_iter().zip(["w1.weight is missing", "has 1 slices"]) {
        let short = Altered::fixture("grok2");
        fs::remove_file(short.path().join(slice)).unwrap();
        assert_refused(short.load(), cause);
    }
}

#[test]
fn marlins_packing_gives_the_bits_of_the_gptq_checkpoint_that_it_came_from() {
    let marlin = Fixture::named("marlin");
    let gptq = marlin.run(&mut Driver::load(&marlin.folder.join("gptq"), &options()).unwrap(), 40).unwrap();
    assert!(outputs(&marlin, &options()).unwrap() == gptq);
    // Three ranks cut the outputs inside Marlin's tiles.
    assert!(marlin.run(&mut Driver::group(&marlin.folder, &options(), 3, 1).unwrap(), 40).unwrap() == gptq);

    let spelled = |settings: Value| changed("marlin", "quantization_config", settings);
    let newer = json!({"quant_method": "gptq", "bits": 4, "group_size": 64, "checkpoint_format": "marlin"});
    assert_same_bits("marlin", &spelled(newer));
    let awq = json!({"quant_method": "awq", "bits": 4, "group_size": 64, "version": "Marlin", "zero_point": false});
    let renamed = |name: String| match name.rsplit_once('.') {
        Some((stem, "B")) => format!("{stem}.qweight"),
        Some((stem, "s")) => format!("{stem}.scales"),
        _ => name,
    };
    let awq = spelled(awq).tensors("model.safetensors", |tensors| {
        *tensors = std::mem::take(tensors).into_iter().map(|(name, tensor)| (renamed(name), tensor)).collect();
    });
    assert_same_bits("marlin", &awq);
}
