//! Tests what sets apart the families that only vary Llama's and DeepSeek's blocks.

use baton_engine::Checkpoint;
use baton_fixtures::{Driver, Fixture};
use serde_json::{Value, json};

use crate::families::assert_noticed;
use crate::{Altered, assert_refused, options, outputs};

/// Sets the value at a JSON pointer, which must exist.
fn changed(name: &str, pointer: &str, value: Value) -> Altered {
    Altered::fixture(name).json("config.json", |config| *config.pointer_mut(pointer).expect(pointer) = value)
}

#[test]
fn a_dropped_setting_fails_the_comparison() {
    let changes = [
        ("smollm3", "/no_rope_layers", json!([1, 1])),
        ("granite", "/embedding_multiplier", json!(1)),
        ("granite", "/residual_multiplier", json!(1)),
        ("granite", "/attention_multiplier", json!(0.25)),
        ("granite", "/logits_scaling", json!(1)),
        ("phi3", "/rope_parameters/short_factor", json!([1, 1, 1, 1, 1, 1])),
        ("phi3", "/max_position_embeddings", json!(128)),
        ("phi3", "/sliding_window", Value::Null),
        ("glm4_moe", "/rope_parameters/partial_rotary_factor", json!(1)),
        ("glm4_moe", "/routed_scaling_factor", json!(1)),
        ("glm4_moe", "/norm_topk_prob", json!(false)),
        ("minimax_m2", "/rotary_dim", json!(16)),
        ("ministral3", "/rope_parameters/llama_4_scaling_beta", json!(0)),
        ("mistral4", "/rope_parameters/llama_4_scaling_beta", json!(0)),
        ("mistral4", "/rope_parameters/mscale_all_dim", json!(0)),
        ("mistral4", "/rope_interleave", json!(false)),
    ];
    for (name, pointer, value) in changes {
        assert_noticed(&changed(name, pointer, value), &format!("{name} {pointer}"));
    }
    for (name, suffix) in
        [("glm4_moe", "q_proj.bias"), ("glm4_moe", "correction_bias"), ("minimax_m2", "correction_bias")]
    {
        let altered = Altered::fixture(name).zeroed(suffix);
        assert_noticed(&altered, &format!("{name} {suffix}"));
    }
}

#[test]
fn a_setting_that_is_not_implemented_is_refused_by_name() {
    let settings = [
        ("smollm3", "no_rope_layers", json!([1])),
        ("phi3", "lm_head_bias", json!(true)),
        ("glm4_moe", "scoring_func", json!("softmax")),
        ("minimax_m2", "qk_norm_type", json!("per_head")),
        ("minimax_m2", "attn_type_list", json!([0, 1])),
        ("minimax_m2", "shared_intermediate_size", json!(16)),
        ("ministral3", "rope_parameters", Value::Null),
    ];
    for (name, key, value) in settings {
        assert_refused(Altered::fixture(name).set("config.json", json!({ key: value })).load(), key);
    }
    assert_refused(changed("phi3", "/rope_parameters/long_factor", json!([1])).load(), "long_factor");
}

#[test]
fn longrope_takes_its_long_factors_only_for_a_longer_context() {
    let run = |altered: &Altered, max_length| {
        let checkpoint = Checkpoint::open(altered.path()).unwrap().with_context(max_length);
        let mut driver = Driver::of(&checkpoint, &options(), 1, 1).unwrap();
        (Fixture::named("phi3").run(&mut driver, 40).unwrap(), driver.info().max_length, driver.info().weights.clone())
    };
    let swapped = Altered::fixture("phi3").json("config.json", |config| {
        let rope = &mut config["rope_parameters"];
        (rope["short_factor"], rope["long_factor"]) = (rope["long_factor"].take(), rope["short_factor"].take());
    });
    let (short, long) = (run(&Altered::fixture("phi3"), None), run(&Altered::fixture("phi3"), Some(129)));
    assert_eq!((short.1, long.1), (128, 4096));
    assert!(short.0 != long.0 && short.2 != long.2, "pages of one must not serve the other");
    assert!(run(&Altered::fixture("phi3"), Some(128)) == short);
    assert!(run(&swapped, Some(129)).0 == short.0);
}

#[test]
fn a_decoder_in_a_multimodal_wrapper_serves_text_with_the_same_bits() {
    let wrappers = [
        ("ministral3", "ministral3", "mistral3", "Mistral3ForConditionalGeneration"),
        ("mistral4", "mistral4", "mistral3", "Mistral3ForConditionalGeneration"),
        ("deepseek_v3", "kimi_k2", "kimi_k25", "KimiK25ForConditionalGeneration"),
    ];
    for (name, text_type, model_type, architecture) in wrappers {
        let wrapped = Altered::fixture(name).json("config.json", |config| {
            config["model_type"] = text_type.into();
            *config = json!({"model_type": model_type, "architectures": [architecture], "text_config": config.take(),
                             "vision_config": {}});
        });
        let wrapped = wrapped.tensors("model.safetensors", |tensors| {
            let inner = std::mem::take(tensors);
            tensors.insert("vision_tower.ln_pre.weight".into(), inner["model.norm.weight"].clone());
            tensors.extend(inner.into_iter().map(|(name, tensor)| (format!("language_model.{name}"), tensor)));
        });
        assert!(!wrapped.load().unwrap().info().takes_images);
        let [wrapped, bare] = [Fixture::at(wrapped.path()), Fixture::named(name)];
        assert!(outputs(&wrapped, &options()).unwrap() == outputs(&bare, &options()).unwrap(), "{name}");
    }
}
