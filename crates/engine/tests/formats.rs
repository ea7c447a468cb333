//! Tests FP8, FP4 and integer weights, as compressed-tensors, ModelOpt and transformers store them.

use baton_engine::Checkpoint;
use baton_fixtures::Fixture;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::families::assert_noticed;
use crate::quantized::{assert_same_bits, with_settings};
use crate::{Altered, Tensors, assert_refused, options, verdict};

/// Its projections are in eleven formats, which `families/formats.py` lists.
const MIXED: &str = "compressed_tensors";
const WEIGHTS: &str = "model.safetensors";

fn with_tensors(change: impl FnOnce(&mut Tensors)) -> Altered {
    Altered::fixture(MIXED).tensors(WEIGHTS, change)
}

fn with_weights(group: usize, settings: &Value) -> Altered {
    Altered::fixture(MIXED).json("config.json", |config| {
        let weights = &mut config["quantization_config"]["config_groups"][format!("group_{group}")]["weights"];
        weights.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    })
}

/// Renames the tensors of one layer that end in `old`.
fn rename(all: &mut Tensors, layer: &str, old: &str, new: &str) {
    let renamed = |name: String| match name.strip_suffix(old) {
        Some(stem) if name.contains(layer) => format!("{stem}{new}"),
        _ => name,
    };
    *all = std::mem::take(all).into_iter().map(|(name, tensor)| (renamed(name), tensor)).collect();
}

fn scalar(value: f32) -> (Dtype, Vec<usize>, Vec<u8>) {
    (Dtype::F32, Vec::new(), value.to_le_bytes().into())
}

#[test]
fn the_scales_and_zero_points_of_every_format_count() {
    let tensors = [
        "0.self_attn.q_proj.weight_scale",
        "0.self_attn.k_proj.weight_zero_point",
        "0.self_attn.v_proj.weight_zero_point",
        "0.self_attn.o_proj.weight_scale",
        "1.self_attn.q_proj.weight_scale",
        "1.self_attn.k_proj.weight_scale",
        "1.self_attn.v_proj.weight_scale",
        "1.self_attn.o_proj.weight_scale",
        "2.self_attn.o_proj.weight_scale",
    ];
    for name in tensors {
        // Each value moves to another's place.
        let moved = with_tensors(|all| all.get_mut(&format!("model.layers.{name}")).unwrap().2.rotate_left(4));
        assert_noticed(&moved, name);
    }
}

#[test]
fn model_opt_and_mistral_store_the_same_weights_under_other_names() {
    let renamed = || {
        with_tensors(|all| {
            rename(all, "layers.2.", "weight_packed", "weight");
            rename(all, "layers.2.", "weight_global_scale", "weight_scale_2");
            rename(all, "layers.0.mlp.", "weight_scale", "weight_scale_inv");
            for (name, tensor) in all.iter_mut() {
                if name.ends_with("weight_scale_2") {
                    *tensor = scalar(f32::from_le_bytes(tensor.2[..].try_into().unwrap()).recip());
                } else if name.ends_with("weight_scale_inv") {
                    tensor.1.clear();
                }
            }
            for unused in ["q_proj.input_scale", "q_proj.activation_scale", "k_proj.k_scale", "v_proj.v_scale"] {
                all.insert(format!("model.layers.2.self_attn.{unused}"), scalar(0.5));
            }
        })
    };
    let mistral = json!({"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": [16, 32]});
    assert_same_bits(&renamed().set("config.json", json!({"quantization_config": mistral})), MIXED);

    // ModelOpt has no blocks of the size that the second layer's experts have, so they get a scale for each row.
    let by_rows = || {
        renamed().tensors(WEIGHTS, |all| {
            let scales = all.iter_mut().filter(|(name, _)| name.contains("layers.1.mlp.") && name.ends_with("scale"));
            for (_, (_, shape, bytes)) in scales {
                *bytes = bytes.chunks(bytes.len() / shape[0]).flat_map(|row| row.repeat(16)).collect();
                shape[0] *= 16;
            }
        })
    };
    let layers = json!({"model.layers.0.mlp.experts": {"quant_algo": "FP8"},
                        "model.layers.2.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}});
    let beside = json!({"producer": {"name": "modelopt"},
                        "quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}});
    let within = json!({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"],
                        "kv_cache_scheme": {"num_bits": 8, "type": "float"}});
    assert_same_bits(&by_rows().set("config.json", json!({"quantization_config": within})), MIXED);
    let unstated = by_rows().set("config.json", json!({"quantization_config": null}));
    assert_refused(unstated.load(), "config.json has no quantization_config");
    assert_same_bits(&unstated.set("hf_quant_config.json", beside), MIXED);
}

#[test]
fn inputs_may_belong_to_any_group() {
    const QUERY: &str = "model.layers.0.self_attn.q_proj";
    // The two groups change their numbers, which is right only if their scales change places too.
    let reordered = |swaps_scales: bool| {
        with_tensors(|all| {
            let groups = (0..64).flat_map(|input: i32| (1 - input / 32).to_le_bytes()).collect();
            all.insert(format!("{QUERY}.weight_g_idx"), (Dtype::I32, vec![64], groups));
            if swaps_scales {
                all.get_mut(&format!("{QUERY}.weight_scale"))
                    .unwrap()
                    .2
                    .chunks_mut(4)
                    .for_each(|row| row.rotate_left(2));
            }
        })
    };
    let swapped = reordered(true);
    verdict(&Fixture::at(swapped.path()), &options()).unwrap();
    assert_noticed(&reordered(false), "the order of the scales");
}

#[test]
fn settings_for_activations_and_calibration_are_accepted() {
    let settings = json!({"version": "0.13.0", "sparsity_config": {"format": "dense", "global_sparsity": 0.1},
                          "transform_config": {}, "kv_cache_scheme": {"num_bits": 8, "type": "float"}});
    assert_same_bits(&with_settings(MIXED, &settings), MIXED);
    assert_same_bits(&with_weights(0, &json!({"actorder": "static", "observer": "mse", "dynamic": false})), MIXED);
}

#[test]
fn settings_that_change_the_arithmetic_are_refused_by_name() {
    let settings = [
        (json!({"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}}), "transform_config"),
        (json!({"sparsity_config": {"format": "sparse-24-bitmask"}}), "sparse-24-bitmask"),
        (json!({"format": "marlin-24"}), "marlin-24"),
        (json!({"moe_sparsity_config": {"method": "prune"}}), "moe_sparsity_config"),
    ];
    for (settings, naming) in settings {
        assert_refused(with_settings(MIXED, &settings).load(), naming);
    }
    let weights = [
        (0, "num_bits", json!(3)),
        (0, "type", json!("codebook")),
        (0, "strategy", json!("tensor")),
        (0, "dynamic", json!(true)),
        (3, "symmetric", json!(false)),
        (3, "actorder", json!("group")),
        (10, "group_size", json!(64)),
    ];
    for (group, key, value) in weights {
        assert_refused(with_weights(group, &json!({key: value})).load(), &format!("group_{group}.weights.{key}"));
    }
    let model_opt = [
        (json!({"quant_algo": "NVFP4_AWQ"}), "NVFP4_AWQ"),
        (json!({"quant_algo": "NVFP4", "group_size": 32}), "group_size"),
        (json!({"quant_algo": "FP8", "pre_quant_scale": true}), "pre_quant_scale"),
        (json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}}), "W4A8_AWQ"),
    ];
    for (settings, naming) in model_opt {
        let altered = Altered::fixture("mistral").set("hf_quant_config.json", json!({"quantization": settings}));
        assert_refused(altered.load(), naming);
    }
}

#[test]
fn a_tensor_that_a_format_needs_or_cannot_use_is_named() {
    for name in ["2.self_attn.q_proj.weight_global_scale", "0.self_attn.q_proj.weight_scale"] {
        let without = with_tensors(|all| drop(all.remove(&format!("model.layers.{name}")).unwrap()));
        assert_refused(without.load(), &format!("{name} is missing"));
    }
    for name in ["2.self_attn.q_proj.pre_quant_scale", "1.self_attn.q_proj.weight_zero_point"] {
        let with = with_tensors(|all| drop(all.insert(format!("model.layers.{name}"), scalar(2.0))));
        assert_refused(with.load(), name);
    }
    assert_refused(with_weights(0, &json!({"symmetric": false})).load(), "q_proj.weight_zero_point is missing");
    assert_refused(with_weights(9, &json!({"block_structure": [32, 32]})).load(), "weight_scale has shape");
}

#[test]
fn the_configuration_tells_how_many_bits_a_weight_takes() {
    for (fixture, bits) in [("awq", 5.0), ("deepseek_v3_fp8", 8.25), (MIXED, 4.0)] {
        let checkpoint = Checkpoint::open(Fixture::named(fixture).folder).unwrap();
        assert_eq!(checkpoint.config().quantization.unwrap().bits_per_weight(), bits, "{fixture}");
    }
}
