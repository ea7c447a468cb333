//! Compares every family and format with transformers, and shows that the comparison would notice a missing feature.

use baton_engine::{EngineOptions, Isa};
use baton_fixtures::Fixture;
use serde_json::{Value, json};

use crate::{Altered, options, outputs, verdict};

#[test]
fn every_fixture_matches_transformers_on_every_instruction_set() {
    let (fixtures, mut failures) = (Fixture::all(), Vec::new());
    assert!(!fixtures.is_empty());
    for isa in Isa::available() {
        for fixture in &fixtures {
            match verdict(fixture, &EngineOptions { isa: Some(isa), ..options() }) {
                Ok(report) => println!("{isa} {report}"),
                Err(report) => failures.push(format!("{isa} {report}")),
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[track_caller]
pub fn assert_noticed(altered: &Altered, what: &str) {
    let verdict = verdict(&Fixture::at(altered.path()), &options());
    assert!(verdict.is_err(), "dropping {what} goes unnoticed: {verdict:?}");
}

#[test]
fn a_dropped_setting_fails_the_comparison() {
    let unscaled = json!({"rope_parameters": {"rope_theta": 10000.0}});
    let changes = [
        ("llama_linear", unscaled.clone()),
        ("llama3", unscaled.clone()),
        ("llama_yarn", unscaled.clone()),
        ("deepseek_v2", unscaled.clone()),
        ("deepseek_v3", unscaled),
        ("mistral", json!({"sliding_window": null})),
        ("mistral", json!({"sliding_window": 21})),
        ("qwen2", json!({"sliding_window": null})),
        ("gemma2", json!({"sliding_window": null})),
        ("gemma2", json!({"attn_logit_softcapping": null})),
        ("gemma2", json!({"final_logit_softcapping": null})),
        ("gemma2", json!({"query_pre_attn_scalar": 16})),
        ("cohere", json!({"logit_scale": 1})),
        ("qwen3_moe", json!({"norm_topk_prob": false})),
        ("deepseek_v2", json!({"topk_method": "greedy"})),
        ("deepseek_v3", json!({"topk_group": 4})),
        ("deepseek_v3", json!({"routed_scaling_factor": 1})),
        ("lfm2", json!({"rope_parameters": {"rope_theta": 10000.0}})),
        ("lfm2", json!({"norm_eps": 1e-2})),
        ("llava", json!({"vision_feature_layer": -1})),
    ];
    for (name, change) in changes {
        assert_noticed(&Altered::fixture(name).set("config.json", change.clone()), &format!("{name} {change}"));
    }
}

#[test]
fn a_dropped_bias_fails_the_comparison() {
    let biases = [
        ("qwen2", "q_proj.bias"),
        ("qwen2", "k_proj.bias"),
        ("qwen2", "v_proj.bias"),
        ("qwen2_moe", "v_proj.bias"),
        ("glm", "q_proj.bias"),
        ("stablelm", "layernorm.bias"),
        ("gptq", "v_proj.bias"),
        ("deepseek_v3", "e_score_correction_bias"),
        ("lfm2_long_bias", "conv.in_proj.bias"),
        ("lfm2_long_bias", "conv.conv.bias"),
        ("lfm2_long_bias", "conv.out_proj.bias"),
        ("llava", "linear_1.bias"),
        ("idefics3", "patch_embedding.bias"),
    ];
    for (name, suffix) in biases {
        let altered = Altered::fixture(name).zeroed(suffix);
        assert_noticed(&altered, &format!("{name} {suffix}"));
    }
}

#[test]
fn a_dropped_adapter_fails_the_comparison() {
    for (name, adapter) in [("llama3", "attention"), ("llama3", "everything"), ("lfm2", "everything")] {
        let mut fixture = Fixture::named(name);
        fixture.cases.iter_mut().for_each(|case| drop(case.adapter.take_if(|name| name == adapter)));
        assert!(verdict(&fixture, &options()).is_err(), "{name} {adapter}");
    }
}

/// Rewrites a configuration as transformers 4 saved it, which is how nearly all checkpoints are published.
fn respell(config: &mut Value) {
    let config = config.as_object_mut().unwrap();
    // An encoding for each type of layer has other old spellings, which the family's own tests cover.
    if config.get("rope_parameters").is_some_and(|rope| rope.get("full_attention").is_some()) {
        return;
    }
    let Some(Value::Object(mut rope)) = config.remove("rope_parameters") else { return };
    if let Some(Value::Array(kinds)) = config.remove("layer_types")
        && config["model_type"] == "lfm2"
    {
        config.insert("full_attn_idxs".into(), (0..kinds.len()).filter(|&layer| kinds[layer] != "conv").collect());
    }
    for key in ["rope_theta", "partial_rotary_factor"] {
        config.extend(rope.remove_entry(key));
    }
    let kind = rope.remove("rope_type").unwrap();
    rope.insert("type".into(), kind.clone());
    config.insert("rope_scaling".into(), if kind == "default" { Value::Null } else { rope.into() });
}

#[test]
fn the_old_spelling_of_a_configuration_gives_the_same_bits() {
    for fixture in Fixture::all() {
        let old = Altered::of(&fixture.folder).json("config.json", respell);
        let same = outputs(&Fixture::at(old.path()), &options()).unwrap() == outputs(&fixture, &options()).unwrap();
        assert!(same, "{}", fixture.name);
    }
}

#[test]
fn an_embedding_checkpoint_without_a_head_gives_the_same_hidden_states() {
    let bare = Altered::fixture("mistral").set("config.json", json!({"architectures": ["MistralModel"]}));
    let bare = bare.tensors("model.safetensors", |tensors| {
        let unprefixed = |(name, tensor): (String, _)| Some((name.strip_prefix("model.")?.to_owned(), tensor));
        *tensors = std::mem::take(tensors).into_iter().filter_map(unprefixed).collect();
    });
    assert!(!bare.load().unwrap().info().has_head());
    let hidden = |fixture: &Fixture| -> Vec<_> {
        outputs(fixture, &options()).unwrap().concat().into_iter().map(|output| output.hidden.unwrap()).collect()
    };
    assert_eq!(hidden(&Fixture::at(bare.path())), hidden(&Fixture::named("mistral")));
}

#[test]
fn latent_attention_caches_only_the_compressed_vector() {
    let layout = Altered::fixture("deepseek_v3").load().unwrap().info().layout;
    assert_eq!((layout.kv_heads, layout.key_dim, layout.value_dim), (1, 32 + 16, 0));
}
