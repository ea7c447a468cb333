//! Shows that the fixtures of Gemma 3, Gemma 4 and Muse would notice a missing feature, and loads their other layouts.

use baton_fixtures::{Driver, Fixture, Sequence};
use baton_protocol::RowOutput;
use serde_json::{Value, json};

use crate::families::assert_noticed;
use crate::{Altered, assert_refused, options, outputs};

/// The bytes of 1 in bfloat16.
pub const ONE: [u8; 2] = [0x80, 0x3f];

/// Changes the decoder's settings, inside a wrapper or not.
fn with_text(fixture: &str, change: impl FnOnce(&mut Value)) -> Altered {
    Altered::fixture(fixture).json("config.json", |config| match config.get_mut("text_config") {
        Some(text) => change(text),
        None => change(config),
    })
}

/// Sets the value at a path of the decoder's settings.
fn with_setting(fixture: &str, path: &str, value: Value) -> Altered {
    with_text(fixture, |text| *path.split('.').fold(text, |part, key| &mut part[key]) = value)
}

/// Gives one value to every element of the tensors whose names end so.
pub fn filled(fixture: &str, suffix: &str, value: [u8; 2]) -> Altered {
    Altered::fixture(fixture).tensors("model.safetensors", |tensors| {
        let chosen: Vec<_> = tensors.iter_mut().filter(|(name, _)| name.ends_with(suffix)).collect();
        assert!(!chosen.is_empty(), "{fixture} has no {suffix}");
        chosen.into_iter().for_each(|(_, tensor)| tensor.2 = value.repeat(tensor.2.len() / 2));
    })
}

/// Takes the decoder out of a fixture's wrapper, as those who tune it on text do.
fn bare(fixture: &str, class: &str) -> Altered {
    let unwrapped = Altered::fixture(fixture).json("config.json", |config| {
        *config = config["text_config"].take();
        config["architectures"] = json!([format!("{class}ForCausalLM")]);
    });
    unwrapped.tensors("model.safetensors", |all| {
        let prefixes = ["language_model.model.", "model.language_model."];
        let rename = |name: &str| Some(format!("model.{}", prefixes.iter().find_map(|it| name.strip_prefix(it))?));
        *all = std::mem::take(all).into_iter().filter_map(|(name, tensor)| Some((rename(&name)?, tensor))).collect();
    })
}

fn texts(first_output: usize) -> [Sequence; 2] {
    [70, 45].map(|length| Sequence {
        tokens: (0..length as u32).map(|index| (index * index * 31 + 7) % 96).collect(),
        prompt_length: length - 3,
        first_output,
        ..Sequence::default()
    })
}

fn on_text(model: &Altered) -> Vec<Vec<RowOutput>> {
    model.load().unwrap().score(&texts(0), 40).unwrap()
}

#[test]
fn a_changed_setting_fails_the_comparison() {
    let changes = [
        ("gemma3", "sliding_window", json!(21)),
        ("gemma3", "query_pre_attn_scalar", json!(16)),
        ("gemma3", "rope_parameters.full_attention.rope_type", json!("default")),
        ("gemma3", "rope_parameters.full_attention.rope_theta", json!(100)),
        ("gemma3", "rope_parameters.sliding_attention.rope_theta", json!(10000)),
        ("gemma4_text", "sliding_window", json!(21)),
        ("gemma4_text", "final_logit_softcapping", json!(null)),
        ("gemma4_text", "top_k_experts", json!(3)),
        ("gemma4_text", "rope_parameters.full_attention.rope_type", json!("default")),
        ("gemma4_text", "rope_parameters.full_attention.partial_rotary_factor", json!(0.125)),
        ("gemma4_text", "rope_parameters.full_attention.factor", json!(2)),
        ("gemma4_text", "rope_parameters.sliding_attention.rope_theta", json!(1e6)),
        ("gemma4", "sliding_window", json!(24)),
        ("muse_glimmer", "sliding_window", json!(21)),
        ("muse_glimmer", "qk_scale_factor", json!(1)),
        ("muse_glimmer", "post_norm_eps", json!(1e-5)),
        ("muse_glimmer", "output_multiplier", json!(1)),
        ("muse_glimmer", "final_logit_softcapping", json!(20)),
        ("muse_glimmer", "layer_rope_theta", json!([0, 1e4, 1e4, 1e4, 1e4])),
    ];
    for (name, path, value) in changes {
        assert_noticed(&with_setting(name, path, value), &format!("{name} {path}"));
    }
}

#[test]
fn a_dropped_tensor_fails_the_comparison() {
    let tensors = [
        ("gemma3", "q_norm.weight", [0; 2]),
        ("gemma3", "k_norm.weight", [0; 2]),
        ("gemma4_text", "layer_scalar", ONE),
        ("gemma4_text", "k_norm.weight", ONE),
        ("gemma4_text", "router.scale", ONE),
        ("gemma4_text", "per_expert_scale", ONE),
        ("gemma4_text", "post_feedforward_layernorm_1.weight", ONE),
        ("gemma4_text", "pre_feedforward_layernorm_2.weight", ONE),
        ("gemma4_text", "post_feedforward_layernorm_2.weight", ONE),
        ("gemma4", "embed_tokens_per_layer.weight", [0; 2]),
        ("gemma4", "per_layer_model_projection.weight", [0; 2]),
        ("gemma4", "layers.5.self_attn.o_proj.weight", [0; 2]),
        ("muse_glimmer", "self_attn.gate_proj.weight", [0; 2]),
    ];
    for (name, suffix, value) in tensors {
        assert_noticed(&filled(name, suffix, value), &format!("{name} {suffix}"));
    }
}

#[test]
fn unsupported_settings_are_refused_by_name() {
    let changes = [
        ("gemma3", "use_bidirectional_attention", json!(true)),
        ("gemma3", "attn_logit_softcapping", json!(50)),
        ("gemma3", "rope_parameters.rope_theta", json!(100)),
        ("gemma3", "rope_parameters.full_attention.rope_type", json!("dynamic")),
        ("gemma3", "per_layer_config", json!({"0": {"head_dim": 8}})),
        ("gemma4", "use_bidirectional_attention", json!("all")),
        ("gemma4", "vocab_size_per_layer_input", json!(256)),
        ("gemma4", "pad_token_id", json!(272)),
        ("gemma4", "num_kv_shared_layers", json!(5)),
        ("gemma4", "num_kv_shared_layers", json!(7)),
        ("gemma4_text", "layer_types", json!(["full_attention", "sliding_attention"])),
        ("gemma4_text", "per_layer_config", json!({"1": {"sliding_window": 8}})),
        ("gemma4_text", "per_layer_config", json!({"2": {"head_dim": 32}})),
        ("gemma4_text", "rope_scaling", json!({"rope_type": "linear", "factor": 2})),
        ("gemma4_text", "top_k_experts", json!(5)),
        ("muse_glimmer", "layer_rope_theta", json!([0, 500, 500, 500, 0])),
        ("llama3", "rope_parameters.sliding_attention", json!({"rope_theta": 100})),
    ];
    for (name, path, value) in changes {
        assert_refused(with_setting(name, path, value).load(), path.rsplit('.').next().unwrap());
    }
}

#[test]
fn the_published_spellings_give_the_same_bits() {
    let gemma3 = with_text("gemma3", |text| {
        text.as_object_mut().unwrap().retain(|key, _| key != "rope_parameters" && key != "layer_types");
        (text["rope_theta"], text["rope_local_base_freq"]) = (json!(50000), json!(100));
        (text["rope_scaling"], text["sliding_window_pattern"]) =
            (json!({"rope_type": "linear", "factor": 4}), json!(3));
    });
    let gemma4 = with_text("gemma4_text", |text| {
        text.as_object_mut().unwrap().retain(|key, _| key != "rope_parameters" && key != "per_layer_config");
        (text["global_head_dim"], text["num_global_key_value_heads"]) = (json!(32), json!(1));
    });
    let muse = with_text("muse_glimmer", |text| {
        text.as_object_mut().unwrap().retain(|key, _| key != "layer_rope_theta" && key != "layer_types");
    });
    // The small Gemma 4 models keep weights for the keys of layers that never compute any.
    let with_idle_keys = Altered::fixture("gemma4").tensors("model.safetensors", |all| {
        for part in ["k_proj", "v_proj", "k_norm"] {
            let name = |layer: usize| format!("model.language_model.layers.{layer}.self_attn.{part}.weight");
            all.insert(name(5), all[&name(1)].clone());
        }
    });
    for (name, other) in
        [("gemma3", gemma3), ("gemma4_text", gemma4), ("muse_glimmer", muse), ("gemma4", with_idle_keys)]
    {
        let expected = outputs(&Fixture::named(name), &options()).unwrap();
        assert!(outputs(&Fixture::at(other.path()), &options()).unwrap() == expected, "{name}");
    }
}

#[test]
fn a_decoder_gives_the_same_bits_outside_its_wrapper_and_in_any_group() {
    for (name, class) in [("gemma3", "Gemma3"), ("gemma4", "Gemma4")] {
        let (bare, expected) = (bare(name, class), on_text(&Altered::fixture(name)));
        assert!(!bare.load().unwrap().info().takes_images);
        for (ranks, stages) in [(1, 1), (3, 1), (4, 2)] {
            let mut group = Driver::group(bare.path(), &options(), ranks, stages).unwrap();
            assert!(group.score(&texts(0), 9).unwrap() == expected, "{name} at tp {ranks}, pp {stages}");
        }
    }
}

/// Chunks that give no output stop at the last layer that has KV of its own, and others narrow the last layer's input.
#[test]
fn rows_that_are_not_read_change_no_bit_with_shared_kv_and_per_layer_embeddings() {
    let mut expected = on_text(&Altered::fixture("gemma4"));
    expected.iter_mut().for_each(|outputs| drop(outputs.drain(..37)));
    for (ranks, stages) in [(1, 1), (2, 2)] {
        let mut group = Driver::group(&Fixture::named("gemma4").folder, &options(), ranks, stages).unwrap();
        assert!(group.score(&texts(37), 16).unwrap() == expected, "at tp {ranks}, pp {stages}");
    }
}

#[test]
fn per_layer_embeddings_follow_a_token_that_the_host_does_not_know() {
    let mut group = Driver::group(&Fixture::named("gemma4").folder, &options(), 2, 1).unwrap();
    let (expected, steps) = crate::following::generate(&mut group, 4);
    assert!(group.overlap(&steps).unwrap() == expected);
}

#[test]
fn a_pipeline_is_not_cut_between_a_layer_and_the_kv_that_it_shares() {
    assert_refused(Driver::group(&Fixture::named("gemma4").folder, &options(), 1, 3), "--pp 3 is more than");
}
