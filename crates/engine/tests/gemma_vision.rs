//! Tests the encoders of Gemma 3 and 4, and their decoders' attention within an image.

use std::fs;

use baton_engine::{Checkpoint, EngineOptions};
use baton_fixtures::{Driver, Fixture};
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::families::assert_noticed;
use crate::gemma::{ONE, filled};
use crate::{Altered, assert_refused, options, outputs};

/// Sets the value at a path of a JSON file.
fn with_setting(fixture: &str, file: &str, path: &str, value: Value) -> Altered {
    Altered::fixture(fixture).json(file, |config| *path.split('.').fold(config, |part, key| &mut part[key]) = value)
}

#[test]
fn placeholders_expand_as_in_transformers() {
    for fixture in ["gemma3", "gemma4"].map(Fixture::named) {
        let processor = Checkpoint::open(&fixture.folder).unwrap().image_processor().unwrap();
        let tokenizer = Tokenizer::from_file(fixture.folder.join("tokenizer.json")).unwrap();
        let encode = |text: &str| tokenizer.encode(text, false).unwrap().get_ids().to_vec();
        for case in &fixture.cases {
            let image = case.image.as_ref().unwrap();
            let file = fs::read(fixture.folder.join(&image.file)).unwrap();
            let expanded = processor.expand(&encode(&image.text), &[file], encode).unwrap();
            assert_eq!(expanded.tokens, case.tokens[..case.prompt_length]);
        }
    }
}

#[test]
fn a_changed_setting_fails_the_comparison() {
    let changes = [
        ("gemma3", "vision_config.layer_norm_eps", json!(0.5)),
        ("gemma4", "text_config.use_bidirectional_attention", json!(null)),
        ("gemma4", "text_config.pad_token_id", json!(256)),
        ("gemma4", "vision_config.rope_parameters.rope_theta", json!(2)),
    ];
    for (name, path, value) in changes {
        assert_noticed(&with_setting(name, "config.json", path, value), &format!("{name} {path}"));
    }
}

#[test]
fn a_dropped_tensor_fails_the_comparison() {
    let (infinity, minus_infinity) = ([0x80, 0x7f], [0x80, 0xff]);
    let tensors = [
        ("gemma3", "mm_soft_emb_norm.weight", [0; 2]),
        ("gemma3", "post_layernorm.bias", [0; 2]),
        ("gemma4", "position_embedding_table", [0; 2]),
        ("gemma4", "std_bias", [0; 2]),
        ("gemma4", "std_scale", ONE),
        ("gemma4", "input_min", minus_infinity),
        ("gemma4", "input_max", infinity),
        ("gemma4", "output_min", minus_infinity),
        ("gemma4", "output_max", infinity),
    ];
    for (name, suffix, value) in tensors {
        assert_noticed(&filled(name, suffix, value), &format!("{name} {suffix}"));
    }
}

#[test]
fn unsupported_settings_are_refused_by_name() {
    let (model, images) = ("config.json", "processor_config.json");
    let changes = [
        ("gemma3", model, "mm_tokens_per_image", json!(24)),
        ("gemma3", model, "mm_tokens_per_image", json!(0)),
        ("gemma3", model, "vision_config.model_type", json!("clip_vision_model")),
        ("gemma3", images, "image_processor.do_pan_and_scan", json!(true)),
        ("gemma3", images, "image_processor.size", json!({"height": 40, "width": 80})),
        ("gemma4", model, "vision_config.num_key_value_heads", json!(1)),
        ("gemma4", model, "vision_config.head_dim", json!(32)),
        ("gemma4", model, "vision_config.position_embedding_size", json!(139)),
        ("gemma4", model, "vision_config.rope_parameters.rope_type", json!("yarn")),
        ("gemma4", images, "image_processor.do_normalize", json!(true)),
        ("gemma4", images, "image_processor.do_resize", json!(false)),
        ("gemma4", images, "image_processor.max_soft_tokens", json!(64)),
        ("gemma4", images, "image_processor.pooling_kernel_size", json!(3)),
    ];
    for (name, file, path, value) in changes {
        assert_refused(with_setting(name, file, path, value).load(), path.rsplit('.').next().unwrap());
    }
    assert_refused(with_setting("gemma4", model, "vision_config.standardize", json!(false)).load(), "std_");
    assert_refused(filled("gemma4", "input_max", [0xff; 2]).load(), "input_max");
}

#[test]
fn the_published_layouts_give_the_same_bits() {
    let saved = fs::read(Fixture::named("gemma3").folder.join("processor_config.json")).unwrap();
    let saved: Value = serde_json::from_slice(&saved).unwrap();
    let gemma3 = Altered::fixture("gemma3")
        .set("preprocessor_config.json", saved["image_processor"].clone())
        .set("processor_config.json", json!({"image_processor": null}))
        .tensors("model.safetensors", |all| {
            let nest = |name: String| name.replace("vision_tower.", "vision_tower.vision_model.");
            *all = std::mem::take(all).into_iter().map(|(name, tensor)| (nest(name), tensor)).collect();
        });
    // Baton takes no sound, and leaves that encoder unread.
    let audio = Altered::fixture("gemma4").set("config.json", json!({"audio_config": {"model_type": "gemma4_audio"}}));
    let gemma4 = audio.tensors("model.safetensors", |all| {
        let tensor = all["model.vision_tower.std_bias"].clone();
        all.insert("model.audio_tower.layers.0.norm_out.weight".into(), tensor);
    });
    for (name, other) in [("gemma3", gemma3), ("gemma4", gemma4)] {
        let expected = outputs(&Fixture::named(name), &options()).unwrap();
        assert!(outputs(&Fixture::at(other.path()), &options()).unwrap() == expected, "{name}");
    }
}

/// The larger models do not clip.
#[test]
fn projections_without_bounds_give_the_bits_of_infinite_ones() {
    let is_bound = |name: &str| name.ends_with("_min") || name.ends_with("_max");
    let infinite = Altered::fixture("gemma4").tensors("model.safetensors", |all| {
        for (name, tensor) in all.iter_mut().filter(|(name, _)| is_bound(name)) {
            tensor.2 = vec![0x80, if name.ends_with("_min") { 0xff } else { 0x7f }];
        }
    });
    let unclipped = with_setting("gemma4", "config.json", "vision_config.use_clipped_linears", json!(false))
        .tensors("model.safetensors", |all| all.retain(|name, _| !is_bound(name)));
    let [infinite, unclipped] = [infinite, unclipped].map(|it| outputs(&Fixture::at(it.path()), &options()).unwrap());
    assert!(infinite == unclipped);
}

/// A hit in the prefix cache may end at any page of an image.
fn assert_resumes_inside_an_image(options: &EngineOptions, names: &[&str]) {
    for fixture in names.iter().copied().map(Fixture::named) {
        let mut driver = Driver::load(&fixture.folder, options).unwrap();
        let mut sequences = fixture.sequences(&mut driver).unwrap();
        let expected = driver.score(&sequences, 512).unwrap();
        for cached in [32, 45] {
            assert!(sequences.iter().all(|sequence| sequence.images[0].0.positions.contains(&cached)));
            sequences.iter_mut().for_each(|sequence| sequence.cached = cached);
            let rest = Vec::from_iter(expected.iter().map(|outputs| outputs[cached..].to_vec()));
            assert!(driver.score(&sequences, 512).unwrap() == rest, "{} from {cached}", fixture.name);
        }
    }
}

#[test]
fn a_chunk_that_starts_inside_an_image_changes_no_bit() {
    assert_resumes_inside_an_image(&options(), &["gemma3", "gemma4"]);
}

#[test]
fn a_chunk_that_starts_inside_an_image_changes_no_bit_on_a_gpu() {
    assert_resumes_inside_an_image(&crate::cuda::options(), &["gemma3"]);
}

#[test]
fn the_size_of_the_encoders_slices_changes_no_bit() {
    for fixture in ["gemma3", "gemma4"].map(Fixture::named) {
        let small = EngineOptions { max_prefill_tokens: Some(70), ..options() };
        assert!(outputs(&fixture, &small).unwrap() == outputs(&fixture, &options()).unwrap(), "{}", fixture.name);
    }
}
