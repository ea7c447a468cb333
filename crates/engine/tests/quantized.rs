//! Tests the settings that quantized checkpoints are published with.

use baton_fixtures::generated::GeneratedLlama;
use baton_fixtures::{Driver, Fixture, Sequence};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Altered, assert_refused, options, outputs};

const WEIGHTS: &str = "model.safetensors";

pub fn with_settings(fixture: &str, settings: &Value) -> Altered {
    Altered::fixture(fixture).json("config.json", |config| {
        config["quantization_config"].as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    })
}

#[track_caller]
pub fn assert_same_bits(altered: &Altered, fixture: &str) {
    let [found, expected] = [Fixture::at(altered.path()), Fixture::named(fixture)].map(|at| outputs(&at, &options()));
    assert!(found.unwrap() == expected.unwrap(), "{fixture}");
}

#[test]
fn settings_that_change_no_arithmetic_are_accepted() {
    let published = [
        ("awq", json!({"version": "GEMM", "backend": "autoawq", "do_fuse": false, "modules_to_not_convert": ["gate"]})),
        ("awq", json!({"method": "awq", "format": "gemm", "checkpoint_format": "gemm", "zero_point": false})),
        ("gptq", json!({"damp_percent": 0.01, "model_file_base_name": "model", "is_marlin_format": false})),
        ("gptq", json!({"exllama_config": {"version": 1}, "modules_in_block_to_quantize": [["mlp.up_proj"]]})),
        ("gptq", json!({"dynamic": {"-:.*gate$": {}}, "meta": {"mse": 0}, "pack_dtype": "int32", "rotation": null})),
        ("gptq", json!({"autoround_version": "0.5.1", "act_bits": 16, "data_type": "int", "iters": 1000})),
        ("awq", json!({"provider": "auto-round", "to_quant_block_names": "model.layers", "bits": 4.0})),
        ("gptq", json!({"provider": "auto-round", "pack_impl": "cpu", "calibration_sort": "desc"})),
        ("deepseek_v3_fp8", json!({"fmt": "float8_e4m3fn", "scale_fmt": "ue8m0", "ignored_layers": ["lm_head"]})),
        ("deepseek_v3_fp8", json!({"activation_scheme": "static"})),
    ];
    for (fixture, settings) in published {
        assert_same_bits(&with_settings(fixture, &settings), fixture);
    }
}

#[test]
fn any_other_setting_is_refused_by_name() {
    let refusals = [
        ("awq", json!({"quant_method": "bitsandbytes"}), "bitsandbytes"),
        ("awq", json!({"version": "gemv"}), "gemv"),
        ("awq", json!({"backend": "llm-awq"}), "llm-awq"),
        ("gptq", json!({"bits": 8}), "bits = 8"),
        ("gptq", json!({"act_bits": 8}), "act_bits = 8"),
        ("gptq", json!({"rotation": "hadamard"}), "quantization_config.rotation"),
        ("gptq", json!({"is_marlin_format": true}), "sym"),
        ("gptq", json!({"checkpoint_format": "bitblas"}), "bitblas"),
        ("gptq", json!({"checkpoint_format": "gptq", "format": "gptq_v2"}), "format"),
        ("gptq", json!({"dynamic": {"+:.*down_proj": {"bits": 8}}}), "dynamic"),
        ("deepseek_v3_fp8", json!({"weight_block_size": null}), "weight_block_size"),
        ("deepseek_v3_fp8", json!({"activation_scheme": "offline"}), "offline"),
        ("deepseek_v3_fp8", json!({"weight_scale_semantics": "inverse"}), "weight_scale_semantics"),
    ];
    for (fixture, settings, naming) in refusals {
        assert_refused(with_settings(fixture, &settings).load(), naming);
    }
    let unstated = Altered::fixture("awq").set("config.json", json!({"quantization_config": null}));
    assert_refused(unstated.load(), "config.json has no quantization_config");
}

#[test]
fn tensors_that_contradict_the_settings_are_named() {
    let without = |fixture, suffix: &str| {
        Altered::fixture(fixture).tensors(WEIGHTS, |all| all.retain(|name, _| !name.ends_with(suffix))).load()
    };
    assert_refused(without("awq", "scales"), "q_proj.scales is missing");
    assert_refused(without("gptq_act_order", "g_idx"), "q_proj.g_idx is missing");
    assert!(without("gptq", "g_idx").is_ok());
    assert_refused(with_settings("gptq", &json!({"quant_method": "awq"})).load(), "q_proj.qweight has shape");
    assert_refused(with_settings("awq", &json!({"group_size": -1})).load(), "q_proj.qzeros has shape");
}

#[test]
fn the_second_gptq_format_stores_zero_points_as_they_are() {
    let converted = with_settings("gptq", &json!({"checkpoint_format": "gptq_v2"})).tensors(WEIGHTS, |all| {
        let zeros = all.iter_mut().filter(|(name, _)| name.ends_with("qzeros"));
        zeros.flat_map(|(_, tensor)| &mut tensor.2).for_each(|pair| *pair += 0x11);
    });
    assert_same_bits(&converted, "gptq");
}

#[test]
fn ranks_that_cut_packed_words_apart_change_no_bit() {
    let folder = TempDir::new().unwrap();
    GeneratedLlama { hidden: 136, intermediate: 280, awq: true, ..GeneratedLlama::tiny(1) }
        .write(folder.path())
        .unwrap();
    let sequences = [Sequence { tokens: (0..40).collect(), prompt_length: 37, ..Sequence::default() }];
    let score = |ranks| Driver::group(folder.path(), &options(), ranks, 1).unwrap().score(&sequences, 20).unwrap();
    assert!(score(3) == score(1));
}
