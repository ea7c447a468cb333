//! Shows that the fixtures of Qwen's vision models would notice a missing feature, and loads their other layouts.

use baton_engine::EngineOptions;
use baton_fixtures::{Driver, Fixture, Outcome};
use serde_json::{Value, json};

use crate::families::assert_noticed;
use crate::{Altered, assert_refused, options, outputs, verdict};

/// Sets the value at a path of `config.json`.
pub fn with_setting(fixture: &str, path: &str, value: Value) -> Altered {
    Altered::fixture(fixture)
        .json("config.json", |config| *path.split('.').fold(config, |part, key| &mut part[key]) = value)
}

#[test]
fn a_changed_setting_fails_the_comparison() {
    let changes = [
        ("qwen2_vl", "vision_config.hidden_act", json!("silu")),
        ("qwen2_5_vl", "vision_config.fullatt_block_indexes", json!([0, 1])),
        ("qwen2_5_vl", "vision_config.fullatt_block_indexes", json!([])),
        ("qwen2_5_vl", "vision_config.window_size", json!(32)),
        ("qwen2_5_vl", "vision_config.rope_theta", json!(10)),
        ("qwen2_5_vl", "rope_scaling.mrope_section", json!([3, 2, 3])),
        ("qwen3_vl_moe", "vision_config.rope_parameters.rope_theta", json!(2)),
        ("qwen3_vl_moe", "text_config.rope_parameters.mrope_section", json!([6, 1, 1])),
        ("qwen3_5_vision", "text_config.rope_parameters.mrope_section", json!([8, 0, 0])),
    ];
    for (name, path, value) in changes {
        assert_noticed(&with_setting(name, path, value), &format!("{name} {path}"));
    }
    let grey = json!({"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]});
    assert_noticed(&Altered::fixture("qwen2_5_vl").set("preprocessor_config.json", grey), "the normalization");
}

#[test]
fn a_dropped_tensor_fails_the_comparison() {
    let tensors = [
        ("qwen2_vl", "ln_q.bias"),
        ("qwen2_5_vl", "attn.qkv.bias"),
        ("qwen2_5_vl", "mlp.gate_proj.bias"),
        ("qwen3_vl_moe", "pos_embed.weight"),
        ("qwen3_vl_moe", "patch_embed.proj.bias"),
        ("qwen3_vl_moe", "deepstack_merger_list.0.linear_fc2.weight"),
        ("qwen3_vl_moe", "deepstack_merger_list.1.linear_fc2.weight"),
    ];
    for (name, suffix) in tensors {
        let altered = Altered::fixture(name).zeroed(suffix);
        assert_noticed(&altered, &format!("{name} {suffix}"));
    }
}

#[test]
fn plain_positions_fail_the_comparison() {
    for fixture in ["qwen2_5_vl", "qwen3_vl_moe", "qwen3_5_vision"].map(Fixture::named) {
        let mut driver = Driver::load(&fixture.folder, &options()).unwrap();
        let mut sequences = fixture.sequences(&mut driver).unwrap();
        sequences.iter_mut().for_each(|sequence| sequence.grids.clear());
        let outcomes = Outcome::of(&fixture, &driver.score(&sequences, 40).unwrap());
        assert!(fixture.judge(&outcomes).is_err(), "{}", fixture.name);
    }
}

#[test]
fn unsupported_settings_are_refused_by_name() {
    let changes = [
        ("qwen2_vl", "vision_config.in_chans", json!(1)),
        ("qwen2_5_vl", "vision_config.window_size", json!(4)),
        ("qwen2_5_vl", "vision_config.out_hidden_size", json!(32)),
        ("qwen2_5_vl", "vision_config.patch_size", json!(8)),
        ("qwen2_5_vl", "rope_scaling.mrope_section", json!([2, 2, 2])),
        ("qwen2_5_vl", "rope_scaling.mrope_interleaved", json!(true)),
        ("qwen3_vl_moe", "text_config.rope_parameters.mrope_interleaved", json!(false)),
        ("qwen3_vl_moe", "text_config.norm_topk_prob", json!(false)),
        ("qwen3_vl_moe", "vision_config.rope_parameters.rope_type", json!("yarn")),
        ("qwen3_vl_moe", "vision_config.num_position_embeddings", json!(24)),
        ("qwen3_vl_moe", "vision_config.deepstack_visual_indexes", json!([1, 0])),
        ("qwen3_vl_moe", "vision_config.deepstack_visual_indexes", json!([0, 2])),
        ("qwen3_5_vision", "vision_config.deepstack_visual_indexes", json!([0])),
    ];
    for (name, path, value) in changes {
        assert_refused(with_setting(name, path, value).load(), path.rsplit('.').next().unwrap());
    }
    let fewer_taps = with_setting("qwen3_vl_moe", "vision_config.deepstack_visual_indexes", json!([0]));
    assert_refused(fewer_taps.load(), "deepstack_merger_list.1");
    let unscaled = Altered::fixture("qwen2_5_vl").set("preprocessor_config.json", json!({"do_resize": false}));
    assert_refused(unscaled.load(), "do_resize");
}

#[test]
fn the_newer_layout_of_qwen2_5_vl_gives_the_same_bits() {
    let newer = Altered::fixture("qwen2_5_vl")
        .json("config.json", |config| {
            let mut text = config.clone();
            text["model_type"] = json!("qwen2_5_vl_text");
            let kept = ["model_type", "architectures", "image_token_id", "vision_config"];
            config.as_object_mut().unwrap().retain(|key, _| kept.contains(&key.as_str()));
            config["text_config"] = text;
        })
        .tensors("model.safetensors", |all| {
            let rename =
                |name: String| name.replace("model.", "model.language_model.").replace("visual.", "model.visual.");
            *all = std::mem::take(all).into_iter().map(|(name, tensor)| (rename(name), tensor)).collect();
        });
    let expected = outputs(&Fixture::named("qwen2_5_vl"), &options()).unwrap();
    assert!(outputs(&Fixture::at(newer.path()), &options()).unwrap() == expected);
}

#[test]
fn qwen3s_decoders_serve_text_from_a_wrapper_that_has_no_image_processor() {
    for (name, model_type, class) in [("qwen3", "qwen3_vl", "Qwen3VL"), ("qwen3_moe", "qwen3_vl_moe", "Qwen3VLMoe")] {
        let wrapped = Altered::fixture(name).json("config.json", |config| {
            let mut text = config.take();
            text.as_object_mut().unwrap().retain(|key, _| !["model_type", "norm_topk_prob"].contains(&key.as_str()));
            let architectures = [format!("{class}ForConditionalGeneration")];
            *config = json!({"model_type": model_type, "architectures": architectures, "text_config": text});
        });
        assert!(!wrapped.load().unwrap().info().takes_images);
        verdict(&Fixture::at(wrapped.path()), &options()).unwrap();
    }
}

#[test]
fn each_stage_adds_the_features_of_its_own_layer() {
    let fixture = Fixture::named("qwen3_vl_moe");
    let mut group = Driver::group(&fixture.folder, &options(), 2, 3).unwrap();
    assert!(fixture.run(&mut group, 23).unwrap() == outputs(&fixture, &options()).unwrap());
}

#[test]
fn a_gpu_gives_the_same_bits_in_small_slices_and_without_graphs() {
    let (fixture, options) = (Fixture::named("qwen2_5_vl"), crate::cuda::options());
    let graphs = || baton_cuda_stand_in::load().map(|stand_in| stand_in.counters().graph_launches);
    let eager = EngineOptions { cuda_graphs: false, max_prefill_tokens: Some(52), ..options.clone() };
    let (expected, before) = (outputs(&fixture, &eager).unwrap(), graphs());
    assert!(outputs(&fixture, &options).unwrap() == expected);
    assert!(before.is_none() || graphs() > before);
}
