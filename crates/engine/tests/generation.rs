//! Tests the generation config, and an operator's overrides of it.

use baton_engine::{Generation, Result};
use baton_protocol::SamplingDefaults;
use serde_json::{Value, json};

use crate::{Altered, assert_refused};

const FILE: &str = "generation_config.json";

/// The tokenizer's `eos_token` is 5, and its one special token is `<end>`, which is 6.
fn read(model: &Altered, overrides: Value) -> Result<Generation> {
    Generation::read(model.path(), overrides.as_object().unwrap(), Some(5), |name| (name == "<end>").then_some(6))
}

fn saved(settings: Value) -> Altered {
    Altered::fixture("llama3")
        .set("config.json", json!({"eos_token_id": 7}))
        .bytes(FILE, |_| settings.to_string().into())
}

fn defaults(settings: Value, overrides: Value) -> SamplingDefaults {
    read(&saved(settings), overrides).unwrap().defaults
}

#[test]
fn stop_ids_come_from_every_file_that_names_them() {
    let model = saved(json!({"eos_token_id": [8, 9.0, 7, -1, 1_000_000], "stop_strings": "<end>"}));
    assert_eq!(read(&model, json!({})).unwrap().eos_ids, [8, 9, 7, 5, 6]);
    assert_eq!(read(&model, json!({"eos_token_id": 3, "stop_strings": null})).unwrap().eos_ids, [3, 7, 5]);
}

#[test]
fn saved_settings_become_defaults_and_overrides_replace_them_one_by_one() {
    let settings = json!({"temperature": 0.5, "top_k": 1.0, "max_new_tokens": 3, "num_beams": 1, "typical_p": 1.0});
    let expected =
        SamplingDefaults { temperature: Some(0.5), top_k: Some(1), max_tokens: Some(3), ..Default::default() };
    assert_eq!(defaults(settings.clone(), json!({})), expected);
    let overridden = defaults(settings.clone(), json!({"top_k": -1, "max_new_tokens": null}));
    assert_eq!(overridden, SamplingDefaults { top_k: Some(0), max_tokens: None, ..expected });
    assert_eq!(read(&saved(settings.clone()), json!({})).unwrap().most_tokens, None);
    assert_eq!(read(&saved(settings.clone()), json!({"max_new_tokens": 9})).unwrap().most_tokens, Some(9));

    let older = Altered::fixture("llama3").set("config.json", settings);
    assert_eq!(read(&older, json!({})).unwrap().defaults, expected);

    let greedy = json!({"do_sample": false, "temperature": 0.5});
    for (overrides, temperature) in
        [(json!({}), 0.0), (json!({"do_sample": true}), 0.5), (json!({"temperature": 2}), 2.0)]
    {
        assert_eq!(defaults(greedy.clone(), overrides).temperature, Some(temperature));
    }

    let suppressing = saved(json!({"suppress_tokens": [1, 2], "bad_words_ids": [[2], [3], [7]]}));
    assert_eq!(read(&suppressing, json!({})).unwrap().suppressed_ids, [1, 2, 3]);
}

#[test]
fn a_setting_that_is_not_applied_is_refused_until_the_operator_unsets_it() {
    for (key, value) in [
        ("no_repeat_ngram_size", json!(3)),
        ("num_beams", json!(4)),
        ("typical_p", json!(0.9)),
        ("forced_eos_token_id", json!(0)),
        ("begin_suppress_tokens", json!([1])),
        ("bad_words_ids", json!([[1, 2]])),
        ("stop_strings", json!(["User:"])),
        ("top_p", json!(1.5)),
        ("top_k", json!(0.5)),
        ("temperature", json!(-1)),
        ("repetition_penalty", json!(0)),
        ("max_new_tokens", json!(0)),
    ] {
        let model = saved(json!({key: value}));
        assert_refused(read(&model, json!({})), &format!("{FILE}: {key}"));
        assert!(read(&model, json!({key: null})).is_ok(), "{key}");
        assert_refused(read(&saved(json!({})), json!({key: value})), &format!("--override-generation-config: {key}"));
    }
    assert_refused(read(&saved(json!({"use_cache": true})), json!({"max_tokens": 5})), "max_tokens");
}
