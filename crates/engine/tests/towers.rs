//! Shows that the fixtures of LLaVA-NeXT, Yi-VL and Qwen3-ASR would notice a missing feature, and loads their other
//! layouts.

use std::fs;

use baton_engine::Checkpoint;
use baton_fixtures::{Driver, Fixture, Outcome};
use baton_protocol::TileSlice;
use serde_json::json;

use crate::families::assert_noticed;
use crate::qwen_vision::with_setting;
use crate::{Altered, assert_refused, options, outputs};

fn assert_same_bits(altered: &Altered, name: &str) {
    assert!(
        outputs(&Fixture::at(altered.path()), &options()).unwrap()
            == outputs(&Fixture::named(name), &options()).unwrap()
    );
}

#[test]
fn a_changed_setting_or_a_dropped_tensor_fails_the_comparison() {
    let changes = [
        ("llava_next", "vision_feature_layer", json!(-1)),
        ("yi_vl", "mm_vision_select_layer", json!(-1)),
        ("qwen3_asr", "audio_config.n_window_infer", json!(100)),
        ("qwen3_asr", "audio_config.n_window_infer", json!(300)),
    ];
    for (name, path, value) in changes {
        assert_noticed(&with_setting(name, path, value), &format!("{name} {path}"));
    }
    let tensors = [
        ("llava_next", "image_newline"),
        ("yi_vl", "mm_projector.1.bias"),
        ("yi_vl", "mm_projector.4.bias"),
        ("qwen3_asr", "conv2d1.weight"),
        ("qwen3_asr", "conv2d2.bias"),
        ("qwen3_asr", "ln_post.bias"),
    ];
    for (name, suffix) in tensors {
        assert_noticed(&Altered::fixture(name).zeroed(suffix), &format!("{name} {suffix}"));
    }
    // Each sample becomes its negative, which no spectrogram shows, or is halved, which it does.
    let scaled = |factor: f32| {
        Altered::fixture("qwen3_asr").bytes("long.wav", |mut file| {
            for sample in file[44..].as_chunks_mut::<2>().0 {
                *sample = ((f32::from(i16::from_le_bytes(*sample)) * factor) as i16).to_le_bytes();
            }
            file
        })
    };
    assert_same_bits(&scaled(-1.0), "qwen3_asr");
    assert_noticed(&scaled(0.5), "the loudness");
}

#[test]
fn a_canvas_that_is_read_with_its_margins_fails_the_comparison() {
    let fixture = Fixture::named("llava_next");
    let mut driver = Driver::load(&fixture.folder, &options()).unwrap();
    let mut sequences = fixture.sequences(&mut driver).unwrap();
    // Every run then starts at its tile's corner, as if the margins had not been cut off.
    sequences.iter_mut().flat_map(|sequence| &mut sequence.images).for_each(|(run, _)| {
        run.first_token = if run.first_token == 16 { 16 } else { run.first_token / 8 * 8 };
    });
    assert!(fixture.judge(&Outcome::of(&fixture, &driver.score(&sequences, 40).unwrap())).is_err());
}

#[test]
fn unsupported_settings_are_refused_by_name() {
    let changes = [
        ("llava_next", "vision_feature_select_strategy", json!("full")),
        ("llava_next", "image_grid_pinpoints", json!([[24, 48]])),
        ("yi_vl", "image_aspect_ratio", json!("anyres")),
        ("yi_vl", "mm_vision_select_feature", json!("cls_patch")),
        ("yi_vl", "mm_use_im_start_end", json!(true)),
        ("qwen3_asr", "audio_config.n_window", json!(100)),
        ("qwen3_asr", "audio_config.n_window_infer", json!(50)),
        ("qwen3_asr", "audio_config.scale_embedding", json!(true)),
    ];
    for (name, path, value) in changes {
        assert_refused(with_setting(name, path, value).load(), path.rsplit('.').next().unwrap());
    }
    for (key, value) in [("dither", json!(0.1)), ("feature_size", json!(80)), ("sampling_rate", json!(8000))] {
        let change = |settings: &mut serde_json::Value| settings["feature_extractor"][key] = value;
        assert_refused(Altered::fixture("qwen3_asr").json("processor_config.json", change).load(), key);
    }
    assert_refused(with_setting("yi_vl", "mm_vision_tower", json!("../absent")).load(), "vit/absent/config.json");
    assert_refused(with_setting("qwen3_asr", "audio_config.encoder_layers", json!(1)).load(), "audio_tower.layers.1");
}

#[test]
fn yi_vl_loads_as_it_is_converted_for_sglang() {
    // transformers adds these two sections, with its defaults, when it saves the configuration again.
    let converted = json!({
        "architectures": ["YiVLForCausalLM"], "image_token_index": 64002, "mm_vision_tower": "/models/yi/vit/clip/",
        "text_config": {"model_type": "llama"}, "vision_config": {"image_size": 336, "patch_size": 14},
    });
    assert_same_bits(&Altered::fixture("yi_vl").set("config.json", converted), "yi_vl");
}

#[test]
fn qwen3_asr_loads_as_its_maker_publishes_it() {
    let published = Altered::fixture("qwen3_asr")
        .json("config.json", |config| {
            config["text_config"]["model_type"] = json!("qwen3_asr_text");
            config["text_config"]["rope_parameters"]["mrope_section"] = json!([4, 2, 2]);
            *config =
                json!({"model_type": "qwen3_asr", "architectures": config["architectures"], "thinker_config": config});
        })
        .set(
            "preprocessor_config.json",
            json!({"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 20}),
        )
        .tensors("model.safetensors", |all| {
            let rename = |(name, tensor): (String, _)| {
                let name = name.replace("multi_modal_projector.linear_", "audio_tower.proj");
                (name.replacen("model.", "thinker.", 1).replace("language_model", "model"), tensor)
            };
            *all = std::mem::take(all).into_iter().map(rename).collect();
            all.insert("thinker.lm_head.weight".into(), all["thinker.model.embed_tokens.weight"].clone());
        });
    fs::remove_file(published.path().join("processor_config.json")).unwrap();
    assert_same_bits(&published, "qwen3_asr");
}

#[test]
fn a_slice_convolves_one_second_and_a_bad_tile_of_audio_fails_alone() {
    let checkpoint = Checkpoint::open(&Fixture::named("qwen3_asr").folder).unwrap();
    let mut engine = baton_engine::load(&checkpoint, &options()).unwrap();
    let tile = |width: usize, floats: usize| TileSlice::First { width, frames: 1, rgb: vec![0; 4 * floats].into() };
    for (width, floats) in [(0, 0), (100, 1999), (201, 201 * 20), (usize::MAX, 20)] {
        assert_refused(engine.encode(tile(width, floats)), "do not fit the encoder");
    }
    let mut made = vec![engine.encode(tile(101, 101 * 20)).unwrap()];
    while made[made.len() - 1].is_none() {
        made.push(engine.encode(TileSlice::Next { lane: 0 }).unwrap());
    }
    // Two seconds are followed by two slices for each of two layers, and one that projects.
    assert_eq!(made.len(), 2 + 2 * 2 + 1);
    let values = made.pop().unwrap().unwrap().values;
    let is_computed = values.chunks(engine.info().hidden_size).map(|row| row.iter().any(|value| *value != 0.0));
    assert!(is_computed.eq((0..26).map(|token| token < 14)));
}
