//! Tests what sets gpt-oss apart.

use baton_fixtures::Fixture;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::families::assert_noticed;
use crate::quantized::assert_same_bits;
use crate::{Altered, Tensors, assert_refused, options, verdict};

const WEIGHTS: &str = "model.safetensors";

fn with_setting(key: &str, value: Value) -> Altered {
    Altered::fixture("gpt_oss").set("config.json", json!({ key: value }))
}

#[test]
fn a_dropped_setting_or_tensor_fails_the_comparison() {
    let settings = [
        ("swiglu_limit", json!(100)),
        ("swiglu_alpha", json!(1)),
        ("sliding_window", Value::Null),
        ("layer_types", json!(["full_attention", "sliding_attention"])),
        ("rope_parameters", json!({"rope_theta": 10000})),
    ];
    for (key, value) in settings {
        assert_noticed(&with_setting(key, value), key);
    }
    for suffix in ["router.bias", "gate_up_proj_bias", "down_proj_bias", "q_proj.bias", "o_proj.bias", "sinks"] {
        let zeroed = Altered::fixture("gpt_oss").zeroed(suffix);
        assert_noticed(&zeroed, suffix);
    }
}

#[test]
fn every_other_layer_slides_unless_they_are_listed() {
    assert_same_bits(&with_setting("layer_types", Value::Null), "gpt_oss");
}

#[test]
fn a_setting_that_is_not_implemented_is_refused_by_name() {
    for (key, value) in [("hidden_act", json!("gelu")), ("swiglu_limit", json!(0)), ("rope_parameters", Value::Null)] {
        assert_refused(with_setting(key, value).load(), key);
    }
    assert_refused(with_setting("quantization_config", Value::Null).load(), "no quantization_config");
}

/// Rewrites the experts as transformers saves them in bfloat16, which is `[experts][inputs][outputs]`.
fn dequantize(all: &mut Tensors) {
    let stacks: Vec<_> = all.keys().filter_map(|name| Some(name.strip_suffix("_blocks")?.to_owned())).collect();
    for name in stacks {
        let [(_, shape, codes), (_, _, scales)] =
            ["blocks", "scales"].map(|it| all.remove(&format!("{name}_{it}")).unwrap());
        let (experts, outputs, inputs) = (shape[0], shape[1], 32 * shape[2]);
        let weight = |place: usize| {
            let index = (place / (inputs * outputs) * outputs + place % outputs) * inputs + place / outputs % inputs;
            let code = codes[index / 2] >> (index % 2 * 4);
            let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)];
            let value: f32 = magnitude * 2f32.powi(i32::from(scales[index / 32]) - 127);
            ((value.to_bits() >> 16) as u16 | u16::from(code & 8) << 12).to_le_bytes()
        };
        let weights = (0..experts * inputs * outputs).flat_map(weight).collect();
        all.insert(name, (Dtype::BF16, vec![experts, inputs, outputs], weights));
    }
}

#[test]
fn experts_in_bfloat16_match_transformers_too() {
    let dense = with_setting("quantization_config", Value::Null).tensors(WEIGHTS, dequantize);
    verdict(&Fixture::at(dense.path()), &options()).unwrap();
}
