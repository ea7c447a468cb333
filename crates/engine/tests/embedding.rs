//! Tests the files that sentence-transformers saves beside a model.

use baton_protocol::Pooling;
use serde_json::{Value, json};

use crate::{Altered, assert_refused};

fn with_modules(last_class: &str, pooling: Value) -> Altered {
    let model = Altered::fixture("qwen3");
    std::fs::create_dir(model.path().join("1_Pooling")).unwrap();
    let modules = json!([
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
        {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
        {"idx": 2, "name": "2", "path": "2_Last", "type": last_class},
    ]);
    model.json("modules.json", |file| *file = modules).json("1_Pooling/config.json", |file| *file = pooling)
}

fn pooled(pooling: Value) -> Altered {
    with_modules("sentence_transformers.base.modules.normalize.Normalize", pooling)
}

#[test]
fn the_pooling_and_the_length_are_read_in_old_and_new_spellings() {
    assert_eq!(Altered::fixture("qwen3").load().unwrap().info().pooling, Pooling::Last);
    for (file, expected) in [
        (json!({"pooling_mode_mean_tokens": true, "pooling_mode_lasttoken": false}), Pooling::Mean),
        (json!({"pooling_mode_mean_tokens": false, "pooling_mode_lasttoken": true}), Pooling::Last),
        (json!({"pooling_mode": "weightedmean", "include_prompt": true}), Pooling::WeightedMean),
        (json!({"pooling_mode": ["cls"]}), Pooling::First),
        (json!({"embedding_dimension": 64}), Pooling::Mean),
    ] {
        assert_eq!(pooled(file).load().unwrap().info().pooling, expected);
    }
    let prompts = json!({"prompts": {"query": "Query: ", "document": ""}, "default_prompt_name": "document"});
    let short = pooled(json!({}))
        .set("sentence_bert_config.json", json!({"max_seq_length": 40, "do_lower_case": false}))
        .set("config_sentence_transformers.json", prompts);
    assert_eq!(short.load().unwrap().info().max_length, 40);
}

#[test]
fn any_other_step_of_an_embedding_is_refused_by_name() {
    let (input, model) = ("sentence_bert_config.json", "config_sentence_transformers.json");
    let mean = || pooled(json!({}));
    let refusals = [
        (with_modules("sentence_transformers.models.Dense", json!({})), "Dense"),
        (with_modules("custom.Normalize", json!({})), "custom.Normalize"),
        (pooled(json!({"pooling_mode_cls_token": true, "pooling_mode_max_tokens": true})), "cls with max"),
        (pooled(json!({"pooling_mode": "median"})), "median"),
        (mean().set(input, json!({"do_lower_case": true})), "do_lower_case"),
        (mean().set(input, json!({"modality_config": {"message": {"method": "forward"}}})), "modality_config.message"),
        (mean().set(model, json!({"truncate_dim": 8})), "truncate_dim"),
        (mean().set(model, json!({"prompts": {"q": "Query: "}, "default_prompt_name": "q"})), "default_prompt_name"),
    ];
    for (altered, naming) in refusals {
        assert_refused(altered.load(), naming);
    }
}
