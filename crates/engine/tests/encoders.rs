//! Compares text encoders and classification heads with transformers.

use std::fs;

use baton_engine::{EngineOptions, Isa, Quantize};
use baton_fixtures::Driver;
use baton_kv::PageId;
use baton_protocol::{Chunk, LabelActivation, ModelTask, OutputSpec, Pick, Pooler, Pooling, Step};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::{Altered, assert_refused, options};

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";

fn classifier(name: &str) -> Altered {
    Altered::of(&baton_fixtures::path("encoders").join(name))
}

/// The same encoder, without its head.
fn embedder(name: &str) -> Altered {
    classifier(name).set(CONFIG, json!({"architectures": null}))
}

fn all_models() -> [Altered; 5] {
    let decoder = classifier("qwen3_classifier");
    [classifier("bert"), embedder("bert"), classifier("xlm_roberta"), embedder("xlm_roberta"), decoder]
}

fn expected(model: &Altered) -> Value {
    serde_json::from_slice(&fs::read(model.path().join("expected.json")).unwrap()).unwrap()
}

/// Makes a chunk for each case, with an output for each token.
fn chunks(model: &Altered, driver: &Driver) -> Vec<Chunk> {
    let chunk = |(case, first_page): (&Value, u32)| {
        let tokens: Vec<u32> = serde_json::from_value(case["ids"].clone()).unwrap();
        let pages = if driver.info().is_encoder { 0..0 } else { first_page..first_page + 4 };
        Chunk {
            second_segment: case["second_segment"].as_u64().map(|position| position as u32),
            tables: vec![pages.map(PageId).collect()],
            outputs: (0..tokens.len()).map(|row| OutputSpec { row, hidden: true, ..OutputSpec::default() }).collect(),
            tokens,
            ..Chunk::default()
        }
    };
    expected(model)["cases"].as_array().unwrap().iter().zip((0..).step_by(4)).map(chunk).collect()
}

/// Returns each chunk's logits, or else its first, last and mean state.
fn pooled(driver: &mut Driver, chunks: &[Chunk]) -> Vec<Vec<f32>> {
    let outputs = driver.step(&Step { chunks: chunks.into(), ..Step::default() }).unwrap();
    let poolings = match driver.info().task {
        ModelTask::Classify(_) => vec![driver.info().pooling],
        _ => vec![Pooling::First, Pooling::Last, Pooling::Mean],
    };
    let of_chunks = chunks.iter().zip(outputs).map(|(chunk, rows)| {
        let pool = |&pooling: &Pooling| {
            let mut pooler = Pooler::new(pooling, &chunk.tokens);
            rows.iter().enumerate().find_map(|(at, row)| pooler.add(at, row.hidden.as_ref().unwrap())).unwrap()
        };
        poolings.iter().flat_map(pool).collect()
    });
    of_chunks.collect()
}

/// Returns the largest error, as a multiple of the largest that transformers makes in bfloat16.
fn error(model: &Altered, options: &EngineOptions) -> f64 {
    let (mut driver, expected) = (Driver::load(model.path(), options).unwrap(), expected(model));
    let kind = if driver.info().task == ModelTask::Embed { "states" } else { "logits" };
    let wanted = expected["cases"].as_array().unwrap().iter().flat_map(|case| case[kind].as_array().unwrap());
    let chunks = chunks(model, &driver);
    let found = pooled(&mut driver, &chunks).concat();
    assert!(found.len() == wanted.clone().count() && found.iter().all(|value| value.is_finite()));
    let errors = wanted.zip(found).map(|(wanted, found)| (wanted.as_f64().unwrap() - f64::from(found)).abs());
    let error = errors.fold(0.0, f64::max) / expected["bfloat16_errors"][kind].as_f64().unwrap();
    println!("{} {kind} on {}: {error:.2}", driver.info().model_type, driver.info().device);
    error
}

fn assert_same_bits(model: &Altered, options: &EngineOptions, groups: &[(usize, usize)]) {
    let mut driver = Driver::load(model.path(), options).unwrap();
    let chunks = chunks(model, &driver);
    let alone: Vec<_> = chunks.chunks(1).flat_map(|chunk| pooled(&mut driver, chunk)).collect();
    assert_eq!(pooled(&mut driver, &chunks), alone);
    for &(ranks, stages) in groups {
        let mut group = Driver::group(model.path(), &EngineOptions { threads: 2, ..options.clone() }, ranks, stages);
        assert_eq!(pooled(group.as_mut().unwrap(), &chunks), alone, "tp {ranks}, pp {stages}");
    }
}

#[test]
fn each_matches_transformers_on_every_instruction_set() {
    for model in all_models() {
        for isa in Isa::available() {
            assert!(error(&model, &EngineOptions { isa: Some(isa), ..options() }) < 2.0);
        }
    }
}

#[test]
fn the_bits_depend_neither_on_the_batch_nor_on_the_ranks() {
    for model in all_models() {
        assert_same_bits(&model, &options(), &[(2, 1), (3, 2)]);
    }
    assert_same_bits(&classifier("bert"), &EngineOptions { quantize: Some(Quantize::Int8), ..options() }, &[(2, 1)]);
}

#[test]
fn each_matches_transformers_and_keeps_its_bits_on_the_gpu() {
    let options = crate::cuda::options();
    let has_two_gpus = baton_cuda::probe().unwrap().gpus.len() >= 2;
    for model in [classifier("bert"), embedder("xlm_roberta"), classifier("qwen3_classifier")] {
        assert!(error(&model, &options) < 2.0);
    }
    assert_same_bits(&classifier("xlm_roberta"), &options, if has_two_gpus { &[(2, 1)] } else { &[] });
}

#[test]
fn a_dropped_setting_or_tensor_fails_the_comparison() {
    let zeroed = |model: Altered, suffix: &str| model.zeroed(suffix);
    let one_type = |file: &mut Value| file["cases"][1]["second_segment"] = Value::Null;
    let altered = [
        embedder("bert").json("expected.json", one_type),
        embedder("bert").set(CONFIG, json!({"layer_norm_eps": 1e-12})),
        embedder("bert").set(CONFIG, json!({"hidden_act": "silu"})),
        embedder("xlm_roberta").set(CONFIG, json!({"model_type": "bert"})),
        embedder("xlm_roberta").set(CONFIG, json!({"pad_token_id": 0})),
        classifier("qwen3_classifier").set(CONFIG, json!({"pad_token_id": null})),
        zeroed(embedder("bert"), "embeddings.LayerNorm.beta"),
        zeroed(embedder("xlm_roberta"), "token_type_embeddings.weight"),
        zeroed(classifier("bert"), "pooler.dense.bias"),
        zeroed(classifier("xlm_roberta"), "out_proj.bias"),
    ];
    for (number, model) in altered.iter().enumerate() {
        assert!(error(model, &options()) > 2.0, "change {number} goes unnoticed");
    }
}

#[test]
fn roberta_is_xlm_roberta_under_another_name() {
    let names = json!({"model_type": "roberta", "architectures": ["RobertaForMaskedLM"]});
    let model = classifier("xlm_roberta").set(CONFIG, names);
    assert!(error(&model, &options()) < 2.0);
    assert_eq!(model.load().unwrap().info().max_length, 46);
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    for (change, naming) in [
        (json!({"position_embedding_type": "relative_key"}), "position_embedding_type"),
        (json!({"is_decoder": true}), "is_decoder"),
        (json!({"add_cross_attention": true}), "add_cross_attention"),
        (json!({"architectures": ["BertForTokenClassification"]}), "BertForTokenClassification"),
        (json!({"num_hidden_layers": 1}), "encoder.layer.1."),
        (json!({"num_labels": 4}), "classifier.weight"),
        (json!({"problem_type": "ranking"}), "problem_type"),
        (json!({"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}), "activation_fn"),
    ] {
        assert_refused(classifier("bert").set(CONFIG, change).load(), naming);
    }
    let extra = "bert.encoder.layer.0.attention.self.distance_embedding.weight";
    let add = |tensors: &mut crate::Tensors| _ = tensors.insert(extra.into(), (Dtype::F32, vec![1], vec![1; 4]));
    assert_refused(classifier("bert").tensors(WEIGHTS, add).load(), extra);

    let mut driver = embedder("bert").load().unwrap();
    let chunk = Chunk { tokens: vec![1, 2], ..Chunk::default() };
    let scored = vec![OutputSpec { pick: Pick::Given(1), ..OutputSpec::default() }];
    for (chunk, naming) in
        [(Chunk { start: 2, ..chunk.clone() }, "whole"), (Chunk { outputs: scored, ..chunk }, "head")]
    {
        assert_refused(driver.step(&Step { chunks: vec![chunk], ..Step::default() }), naming);
    }
}

#[test]
fn the_activation_is_the_one_that_the_checkpoint_names() {
    use LabelActivation::{Identity, Sigmoid, Softmax};
    let identity = "torch.nn.modules.linear.Identity";
    for (name, file, change, wanted) in [
        ("bert", CONFIG, json!({}), Softmax),
        ("bert", CONFIG, json!({"problem_type": "multi_label_classification"}), Sigmoid),
        ("xlm_roberta", CONFIG, json!({}), Sigmoid),
        ("xlm_roberta", CONFIG, json!({"problem_type": "regression"}), Identity),
        ("xlm_roberta", CONFIG, json!({"sbert_ce_default_activation_function": identity}), Identity),
        ("xlm_roberta", CONFIG, json!({"sentence_transformers": {"activation_fn": identity}}), Identity),
        ("xlm_roberta", "config_sentence_transformers.json", json!({"activation_fn": identity}), Identity),
    ] {
        let driver = classifier(name).set(file, change.clone()).load().unwrap();
        assert_eq!(driver.info().task.classifier().unwrap().activation, wanted, "{name} {change}");
    }
}

#[test]
fn an_encoder_embeds_as_its_modules_say() {
    let describe = |model: Altered| {
        let info = model.load().unwrap().info().clone();
        assert_eq!((info.task, info.pages), (ModelTask::Embed, 1));
        (info.pooling, info.unnormalized, info.max_length)
    };
    let with_modules = |classes: &[&str]| {
        let module = |class: &&str| json!({"path": "pool", "type": format!("sentence_transformers.models.{class}")});
        let model = classifier("bert").json("modules.json", |file| *file = classes.iter().map(module).collect());
        fs::create_dir(model.path().join("pool")).unwrap();
        let model = model.set("tokenizer_config.json", json!({"model_max_length": 40}));
        model.set("pool/config.json", json!({"pooling_mode_cls_token": true}))
    };
    let unlimited = embedder("bert").set("tokenizer_config.json", json!({"model_max_length": 1e30}));
    assert_eq!(describe(unlimited), (Pooling::Mean, false, 48));
    assert_eq!(describe(with_modules(&["Pooling"])), (Pooling::First, true, 40));
    let input = json!({"max_seq_length": 30, "do_lower_case": true});
    let normalized = with_modules(&["Pooling", "Normalize"]).set("sentence_bert_config.json", input);
    assert_eq!(describe(normalized), (Pooling::First, false, 30));
}
