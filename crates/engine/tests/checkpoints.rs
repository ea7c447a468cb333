//! Tests what is refused at load, and what a checkpoint says about itself.

use std::fs;

use baton_engine::{Checkpoint, EngineOptions, KvCapacity, Quantize};
use baton_fixtures::generated::GeneratedLlama;
use baton_fixtures::{Driver, Fixture};
use safetensors::Dtype;
use serde_json::json;
use tempfile::TempDir;

use crate::{Altered, assert_refused, options, outputs};

const WEIGHTS: &str = "model.safetensors";
const ADAPTER: &str = "adapter_config.json";
const QUERIES: &str = "model.layers.1.self_attn.q_proj";

#[test]
fn an_unknown_architecture_or_setting_is_refused_by_name() {
    let refusals = [
        ("llama3", json!({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}), "MambaForCausalLM"),
        ("llama3", json!({"architectures": ["LlamaForTokenClassification"]}), "LlamaForTokenClassification"),
        ("llama3", json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), r#"rope_scaling.type = "dynamic""#),
        ("llama3", json!({"rope_parameters": {"rope_type": "longrope"}}), "short_factor is missing"),
        ("llama3", json!({"rope_parameters": {"rope_type": "llama3"}}), "low_freq_factor is missing"),
        ("llama3", json!({"hidden_act": "mish"}), "mish"),
        ("llama3", json!({"num_attention_heads": 0}), "num_attention_heads"),
        ("llama3", json!({"num_key_value_heads": 3}), "num_key_value_heads"),
        ("llama3", json!({"head_dim": 15}), "head_dim"),
        ("llama3", json!({"hidden_size": "wide"}), "hidden_size"),
        ("llama3", json!({"num_hidden_layers": 1u64 << 40}), "num_hidden_layers"),
        ("qwen2", json!({"is_causal": false}), "is_causal"),
        ("qwen2", json!({"layer_types": ["full_attention", "linear_attention"]}), "linear_attention"),
        ("gemma", json!({"use_bidirectional_attention": true}), "use_bidirectional_attention"),
        ("mixtral", json!({"num_experts_per_tok": 5}), "num_experts_per_tok"),
        ("deepseek_v3", json!({"scoring_func": "softmax"}), "scoring_func"),
        ("deepseek_v3", json!({"n_group": 3}), "n_group"),
        ("llava", json!({"vision_feature_layer": [-2, -1]}), "vision_feature_layer"),
        ("llava", json!({"vision_feature_select_strategy": "full"}), "vision_feature_select_strategy"),
    ];
    for (name, change, naming) in refusals {
        assert_refused(Checkpoint::check_config(Altered::fixture(name).set("config.json", change).path()), naming);
    }
}

#[test]
fn a_damaged_or_missing_file_is_named() {
    let sharded = || Altered::fixture("llama2");
    let mut names = fs::read_dir(Fixture::named("llama2").folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let shard = names.find(|name| name.starts_with("model-00002")).unwrap();
    for kept in [0, 5, 100, 20_000] {
        assert_refused(
            sharded().bytes(&shard, |bytes| bytes[..kept].to_vec()).load(),
            &format!("{shard} is truncated"),
        );
    }
    for file in [shard.as_str(), "config.json", "model.safetensors.index.json"] {
        let altered = sharded();
        fs::remove_file(altered.path().join(file)).unwrap();
        assert_refused(altered.load(), file);
    }
    assert_refused(sharded().bytes("config.json", |_| b"{".to_vec()).load(), "config.json is not a JSON object");
    let escaping = json!({"weight_map": {"lm_head.weight": "../model.safetensors"}});
    assert_refused(sharded().set("model.safetensors.index.json", escaping).load(), "outside its folder");
}

#[test]
fn a_missing_misshapen_or_surplus_tensor_is_named() {
    let (weight, bias) = (format!("{QUERIES}.weight"), format!("{QUERIES}.bias"));
    let llama = || Altered::fixture("llama3");
    assert_refused(llama().tensors(WEIGHTS, |all| drop(all.remove(&weight))).load(), &format!("{weight} is missing"));
    assert_refused(llama().tensors(WEIGHTS, |all| all.get_mut(&weight).unwrap().1 = vec![32, 128]).load(), &weight);
    assert_refused(llama().tensors(WEIGHTS, |all| all.get_mut(&weight).unwrap().0 = Dtype::I16).load(), "I16");
    assert_refused(llama().set("config.json", json!({"attention_bias": true})).load(), "q_proj.bias is missing");
    assert_refused(llama().set("config.json", json!({"num_hidden_layers": 1})).load(), "model.layers.1.");

    let with_bias =
        |byte| llama().tensors(WEIGHTS, |all| drop(all.insert(bias.clone(), (Dtype::BF16, vec![64], vec![byte; 128]))));
    assert_refused(with_bias(60).load(), &bias);
    assert!(with_bias(0).load().is_ok());
}

#[test]
fn options_that_cannot_be_met_are_refused() {
    let load = |name, options| Driver::load(&Fixture::named(name).folder, &options);
    assert_refused(load("awq", EngineOptions { quantize: Some(Quantize::Int8), ..options() }), "already quantized");
    assert_refused(load("llama3", EngineOptions { max_length: Some(257), ..options() }), "--max-model-len 257");
    assert_refused(load("llama3", EngineOptions { kv: KvCapacity::Bytes(10), ..options() }), "one page");
    assert_refused(load("llama3", EngineOptions { kv: KvCapacity::Tokens(usize::MAX), ..options() }), "too large");
}

#[test]
fn the_fingerprint_follows_every_tensor_and_setting() {
    let fingerprint = |altered: Altered| Checkpoint::open(altered.path()).unwrap().fingerprint().to_owned();
    let llama = || Altered::fixture("llama3");
    let original = fingerprint(llama());
    let resaved = llama().set("config.json", json!({"transformers_version": "4.0"})).tensors(WEIGHTS, |_| ());
    assert_eq!(fingerprint(resaved), original);
    assert_ne!(fingerprint(llama().set("config.json", json!({"rope_parameters": {"rope_theta": 500}}))), original);
    for index in 0..21 {
        let flipped = llama().tensors(WEIGHTS, |all| *all.values_mut().nth(index).unwrap().2.last_mut().unwrap() ^= 1);
        assert_ne!(fingerprint(flipped), original);
    }
    let rescaled = Altered::fixture("llava")
        .json("processor_config.json", |config| config["image_processor"]["resample"] = 2.into());
    assert_ne!(fingerprint(rescaled), fingerprint(Altered::fixture("llava")));
}

#[test]
fn the_fingerprint_covers_a_large_tensor_and_is_the_same_after_loading() {
    let folder = TempDir::new().unwrap();
    // Its embedding table has 12.8 MB, which several threads hash.
    GeneratedLlama { vocab: 100_000, ..GeneratedLlama::tiny(1) }.write(folder.path()).unwrap();
    let original = Checkpoint::open(folder.path()).unwrap().fingerprint().to_owned();
    assert_eq!(Driver::load(folder.path(), &options()).unwrap().info().weights, original);
    for byte in [0, 5_000_000, 9_000_000, 12_799_999] {
        let flipped = Altered::of(folder.path())
            .tensors(WEIGHTS, |all| all.get_mut("model.embed_tokens.weight").unwrap().2[byte] ^= 1);
        assert_ne!(Checkpoint::open(flipped.path()).unwrap().fingerprint(), original);
    }
}

#[test]
fn files_as_editors_and_other_tools_leave_them_give_the_same_bits() {
    let assert_same = |altered: Altered, name: &str| {
        let [found, expected] = [Fixture::at(altered.path()), Fixture::named(name)].map(|at| outputs(&at, &options()));
        assert!(found.unwrap() == expected.unwrap(), "{name}");
    };
    let by_python = |bytes: Vec<u8>| ["\u{feff}{\"unused\": -Infinity,\r\n".as_bytes(), &bytes[1..]].concat();
    assert_same(
        Altered::fixture("llava").bytes("config.json", by_python).bytes("processor_config.json", by_python),
        "llava",
    );
    let loose = json!({"max_position_embeddings": 256.0, "num_hidden_layers": 2.0, "architectures": null});
    assert_same(Altered::fixture("llama3").set("config.json", loose), "llama3");
    // Mistral publishes a second copy of the weights, under other names.
    let second_copy = fs::read(Fixture::named("qwen3").folder.join(WEIGHTS)).unwrap();
    assert_same(Altered::fixture("llama2").bytes("consolidated.safetensors", |_| second_copy), "llama2");
    // Trainers that shard a model save a tied head beside its table.
    let untied = Altered::fixture("gemma").tensors(WEIGHTS, |all| {
        assert!(all.insert("lm_head.weight".into(), all["model.embed_tokens.weight"].clone()).is_none());
    });
    assert_same(untied, "gemma");
    assert_same(Altered::fixture("llama2").set("config.json", json!({"tie_word_embeddings": true})), "llama2");

    let mut driver = Altered::fixture("llama3").load().unwrap();
    let adapter = || Altered::of(&Fixture::named("llama3").folder.join("adapters/attention"));
    let resaved = adapter().set(ADAPTER, json!({"init_lora_weights": "gaussian"})).bytes(ADAPTER, by_python);
    assert_eq!(
        driver.load_adapter(resaved.path()).unwrap().digest,
        driver.load_adapter(adapter().path()).unwrap().digest
    );

    let infinite = Altered::fixture("llama3").bytes("config.json", |bytes| {
        [bytes.trim_ascii_end().strip_suffix(b"}").unwrap(), b", \"rms_norm_eps\": NaN}"].concat()
    });
    assert_refused(infinite.load(), "rms_norm_eps");
}

#[test]
fn an_adapter_that_cannot_be_applied_is_refused_by_name() {
    let (config, weights) = (ADAPTER, "adapter_model.safetensors");
    let mut driver = Altered::fixture("llama3").load().unwrap();
    let adapter = || Altered::of(&Fixture::named("llama3").folder.join("adapters/attention"));
    let renamed = |from: &str, to: &str| {
        adapter()
            .tensors(weights, |all| *all = all.iter().map(|(name, t)| (name.replace(from, to), t.clone())).collect())
    };
    let refusals = [
        (adapter().set(config, json!({"use_dora": true})), "use_dora"),
        (adapter().set(config, json!({"peft_type": "IA3"})), "IA3"),
        (adapter().set(config, json!({"modules_to_save": ["lm_head"]})), "modules_to_save"),
        (adapter().set(config, json!({"init_lora_weights": "pissa_niter_4"})), "pissa_niter_4"),
        (adapter().set(config, json!({"init_lora_weights": "olora"})), "path_initial_model_for_weight_conversion"),
        (adapter().set(config, json!({"init_lora_weights": "loftq"})), "loftq"),
        (renamed("layers.1.self_attn.v_proj.lora_A", "embed_tokens.base_layer"), "embed_tokens.base_layer"),
        (renamed("layers.1", "layers.9"), "layers.9"),
        (renamed("v_proj", "w_proj"), "w_proj"),
        (renamed("v_proj", "o_proj"), "o_proj.lora_B.weight has shape"),
        (adapter().tensors(weights, |all| drop(all.pop_first())), "lora_A.weight is missing"),
        (adapter().tensors(weights, |all| drop(all.pop_last())), "lora_B.weight is missing"),
    ];
    for (altered, naming) in refusals {
        assert_refused(driver.load_adapter(altered.path()), naming);
    }

    let mut digest = |altered: Altered| driver.load_adapter(altered.path()).unwrap().digest;
    assert_eq!(digest(adapter()), digest(adapter()));
    assert_ne!(digest(adapter()), digest(adapter().set(config, json!({"lora_alpha": 9}))));
    assert_ne!(digest(adapter()), digest(adapter().tensors(weights, |all| all.values_mut().next().unwrap().2[0] ^= 1)));
}
