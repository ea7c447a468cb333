//! Tests the drafters that run inside an engine, on the fixtures that `tests/models/drafters.py` trains.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use baton_engine::{Checkpoint, Device, DrafterSource, EngineOptions, GroupShape, Result};
use baton_fixtures::{Driver, Fixture};
use baton_kv::{KvType, PageId};
use baton_protocol::{Chunk, DraftWanted, LogprobsWanted, OutputSpec, Pick, RowOutput, Sample, SamplingParams, Step};
use serde::Deserialize;
use serde_json::json;

use crate::updates::{successor, update};
use crate::whole_experts::both_spreads;
use crate::{Altered, assert_refused, options};

const DRAFTERS: [&str; 3] = ["deepseek_v3", "specforge", "speculators"];
const CHAIN: DraftWanted = DraftWanted { tokens: 4, top_logprobs: 5 };
const TABLE_PAGES: u32 = 10;

#[derive(Deserialize)]
struct ExpectedDrafts {
    bfloat16: DraftErrors,
    cases: Vec<DraftCase>,
}

#[derive(Debug, Deserialize)]
struct DraftErrors {
    mean: f32,
    max: f32,
}

#[derive(Deserialize)]
struct DraftCase {
    tokens: Vec<u32>,
    drafts: Vec<u32>,
    top: Vec<Vec<f32>>,
}

fn folder(name: &str) -> PathBuf {
    baton_fixtures::path("drafters").join(name)
}

fn expected(name: &str) -> ExpectedDrafts {
    serde_json::from_slice(&std::fs::read(folder(name).join("expected.json")).unwrap()).unwrap()
}

fn model_of(name: &str) -> Checkpoint {
    Checkpoint::open(folder(if name == "deepseek_v3" { name } else { "llama" })).unwrap()
}

fn with_head(head: &Path) -> Result<Checkpoint> {
    model_of("llama").with_drafter(DrafterSource::in_folder(head).as_ref())
}

fn drafting(name: &str, options: &EngineOptions, ranks: usize, stages: usize) -> Driver {
    let source = DrafterSource::in_folder(&folder(name)).unwrap_or(DrafterSource::Mtp);
    Driver::of(&model_of(name).with_drafter(Some(&source)).unwrap(), options, ranks, stages).unwrap()
}

/// A sequence that is generated as the scheduler would do it, with each step verifying the last one's draft.
#[derive(Clone, Debug, Default, PartialEq)]
struct DraftedSequence {
    tokens: Vec<u32>,
    params: Arc<SamplingParams>,
    computed: usize,
    /// The output that gave each generated token. The last of each step has the draft that followed.
    outputs: Vec<RowOutput>,
}

impl DraftedSequence {
    fn new(prompt: &[u32], temperature: f32) -> Self {
        let params = Arc::new(SamplingParams { temperature, seed: prompt.len() as u64, ..SamplingParams::default() });
        Self { tokens: prompt.to_vec(), params, ..Self::default() }
    }

    fn chunk(&self, index: u32, most_tokens: usize) -> Chunk {
        let end = self.tokens.len().min(self.computed + most_tokens);
        let draft = self.outputs.last().map_or(&[][..], |output| &output.draft);
        let sample = |drafted: usize| OutputSpec {
            row: end - 1 - self.computed + drafted,
            pick: Pick::Sample(Sample { params: self.params.clone(), position: end + drafted, ..Sample::default() }),
            logprobs: Some(LogprobsWanted::default()),
            ..OutputSpec::default()
        };
        Chunk {
            sequence: (index.into(), 0),
            tokens: self.tokens[self.computed..end].iter().copied().chain(draft.iter().map(|it| it.token)).collect(),
            start: self.computed,
            tables: vec![(index * TABLE_PAGES..(index + 1) * TABLE_PAGES).rev().map(PageId).collect()],
            outputs: if end == self.tokens.len() { (0..=draft.len()).map(sample).collect() } else { Vec::new() },
            draft: CHAIN,
            ..Chunk::default()
        }
    }

    fn record(&mut self, chunk: &Chunk, outputs: Vec<RowOutput>) {
        self.computed += chunk.outputs.first().map_or(chunk.tokens.len(), |spec| spec.row);
        for (spec, output) in chunk.outputs.iter().zip(outputs) {
            let was_drafted = chunk.tokens.get(spec.row + 1) == Some(&output.token);
            self.computed += 1;
            self.tokens.push(output.token);
            self.outputs.push(output);
            if !was_drafted {
                break;
            }
        }
    }

    fn answer(&self, tokens: usize) -> Vec<RowOutput> {
        self.outputs[..tokens].iter().map(|output| RowOutput { draft: Vec::new(), ..output.clone() }).collect()
    }
}

/// Runs the sequences side by side until each has generated at least `tokens` tokens.
fn generate(
    driver: &mut Driver,
    mut sequences: Vec<DraftedSequence>,
    chunk_tokens: usize,
    tokens: usize,
) -> Vec<DraftedSequence> {
    loop {
        let unfinished = (0..).zip(&mut sequences).filter(|(_, sequence)| sequence.outputs.len() < tokens);
        let (chunks, owners): (Vec<_>, Vec<_>) =
            unfinished.map(|(index, sequence)| (sequence.chunk(index, chunk_tokens), sequence)).unzip();
        if chunks.is_empty() {
            return sequences;
        }
        let step = Step { chunks, ..Step::default() };
        for ((sequence, chunk), outputs) in owners.into_iter().zip(&step.chunks).zip(driver.step(&step).unwrap()) {
            sequence.record(chunk, outputs);
        }
    }
}

fn prompts(name: &str, temperature: f32) -> Vec<DraftedSequence> {
    let prompt = |case: &DraftCase| DraftedSequence::new(&case.tokens[..case.tokens.len() - 1], temperature);
    expected(name).cases.iter().map(prompt).collect()
}

/// Passes drafts whose logprobs are within twice torch's own bfloat16 error.
fn assert_matches_torch(name: &str, driver: &mut Driver) {
    let ExpectedDrafts { bfloat16, cases } = expected(name);
    let mut errors = Vec::new();
    for (case, sequence) in cases.iter().zip(generate(driver, prompts(name, 0.0), 23, 1)) {
        let draft = &sequence.outputs[0].draft;
        assert_eq!(sequence.tokens, case.tokens, "{name}");
        assert_eq!(Vec::from_iter(draft.iter().map(|output| output.token)), case.drafts, "{name}");
        let top = draft.iter().flat_map(|output| &output.logprobs.as_ref().unwrap().top);
        errors.extend(top.zip(case.top.concat()).map(|((_, ours), exact)| (ours - exact).abs()));
    }
    assert_eq!(errors.len(), cases.len() * CHAIN.tokens * CHAIN.top_logprobs as usize);
    let mean = errors.iter().sum::<f32>() / errors.len() as f32;
    let ours = DraftErrors { mean, max: errors.into_iter().max_by(f32::total_cmp).unwrap() };
    println!("{name}: {ours:.4?}, and in torch's bfloat16 {bfloat16:.4?}");
    assert!(ours.mean <= 2.0 * bfloat16.mean && ours.max <= 2.0 * bfloat16.max, "{name}: {ours:?}");
}

#[test]
fn chains_match_torch() {
    for name in DRAFTERS {
        assert_matches_torch(name, &mut drafting(name, &options(), 1, 1));
    }
}

#[test]
fn answers_do_not_change_and_some_drafts_are_right() {
    for (name, temperature, kv_type) in DRAFTERS
        .into_iter()
        .flat_map(|name| [(name, 0.0, KvType::Bf16), (name, 1.0, KvType::Bf16), (name, 0.0, KvType::Fp8)])
    {
        let options = EngineOptions { kv_type, ..options() };
        let mut plain = Driver::of(&model_of(name), &options, 1, 1).unwrap();
        let plain = generate(&mut plain, prompts(name, temperature), 70, 60);
        let drafted = generate(&mut drafting(name, &options, 1, 1), prompts(name, temperature), 9, 60);
        for (drafted, plain) in drafted.iter().zip(&plain) {
            assert!(drafted.answer(60) == plain.outputs, "{name} at temperature {temperature}");
        }
        // Every step ends on the one output that has a draft, and the first of a sequence had none to verify.
        let outputs = || drafted.iter().flat_map(|sequence| &sequence.outputs[1..]);
        let steps = outputs().filter(|output| !output.draft.is_empty()).count();
        let share = (outputs().count() - steps) as f64 / (steps * CHAIN.tokens) as f64;
        println!("{name}, temperature {temperature}, {kv_type:?}: {:.0}% of draft tokens accepted", 100.0 * share);
        assert!((0.2..1.0).contains(&share), "{name} at temperature {temperature}: {share}");
    }
}

#[test]
fn whole_experts_change_no_draft() {
    let name = "deepseek_v3";
    let expected = generate(&mut drafting(name, &options(), 1, 1), prompts(name, 1.0), 9, 40);
    let checkpoint = model_of(name).with_drafter(Some(&DrafterSource::Mtp)).unwrap();
    for (spread, stages) in both_spreads(1).into_iter().zip([2, 1]) {
        let mut driver = Driver::spread(&checkpoint, &options(), GroupShape { ranks: 2, stages, spread }).unwrap();
        assert!(generate(&mut driver, prompts(name, 1.0), 9, 40) == expected, "{spread:?}");
    }
}

/// The model gets an index whose tensors are cut from its embedding table, and so does its MTP layer.
#[test]
fn an_mtp_layer_changes_no_answer_under_sparse_attention() {
    let name = "deepseek_v3";
    let indexed = |top: usize| {
        let settings = json!({"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"],
                              "index_topk": top, "index_n_heads": 2, "index_head_dim": 16});
        Altered::of(&folder(name)).set("config.json", settings).tensors("model.safetensors", |tensors| {
            let (dtype, _, table) = tensors["model.embed_tokens.weight"].clone();
            let parts: [(_, &[usize]); 5] = [
                ("wq_b.weight", &[32, 32]),
                ("wk.weight", &[16, 32]),
                ("weights_proj.weight", &[2, 32]),
                ("k_norm.weight", &[16]),
                ("k_norm.bias", &[16]),
            ];
            for (layer, (part, shape)) in (0..3).flat_map(|layer| parts.map(|part| (layer, part))) {
                let bytes = table[..shape.iter().product::<usize>() * dtype.bitsize() / 8].to_vec();
                tensors
                    .insert(format!("model.layers.{layer}.self_attn.indexer.{part}"), (dtype, shape.to_vec(), bytes));
            }
        })
    };
    let run = |model: &Path, source: Option<&DrafterSource>| {
        let checkpoint = Checkpoint::open(model).unwrap().with_drafter(source).unwrap();
        generate(&mut Driver::of(&checkpoint, &options(), 1, 1).unwrap(), prompts(name, 1.0), 9, 12)
    };
    let (mtp, sparse) = (Some(&DrafterSource::Mtp), indexed(6));
    let (dense, drafted) = (run(&folder(name), mtp), run(sparse.path(), mtp));
    assert!(run(indexed(2048).path(), mtp) == dense, "choosing every key changes some bit");
    assert!(drafted != dense);
    for (drafted, plain) in drafted.iter().zip(run(sparse.path(), None)) {
        assert!(drafted.answer(12) == plain.outputs);
    }
}

#[test]
fn a_draft_depends_only_on_the_tokens_before_it() {
    for name in DRAFTERS {
        let mut driver = drafting(name, &options(), 1, 1);
        let together = generate(&mut driver, prompts(name, 1.0), 5, 20);
        let sequence = together.last().unwrap();
        let prompt_tokens = sequence.tokens.len() - sequence.outputs.len();
        for (index, output) in sequence.outputs.iter().enumerate().filter(|(_, output)| !output.draft.is_empty()) {
            let (tokens, params) = (sequence.tokens[..prompt_tokens + index].to_vec(), sequence.params.clone());
            let alone = DraftedSequence { tokens, params, ..DraftedSequence::default() };
            assert_eq!(generate(&mut driver, vec![alone], 200, 1)[0].outputs[0], *output, "{name}");
        }
    }
}

#[test]
fn groups_draft_the_same_bits() {
    for name in DRAFTERS {
        let run = |ranks, stages| generate(&mut drafting(name, &options(), ranks, stages), prompts(name, 1.0), 23, 12);
        let whole = run(1, 1);
        // With seven stages the first has no tap to pass on, and others pass on what they did not take.
        let longest = (1, if name == "deepseek_v3" { 2 } else { 7 });
        for (ranks, stages) in [(2, 1), (3, 2), longest] {
            assert!(run(ranks, stages) == whole, "{name} at tp {ranks} and pp {stages}");
        }
    }
}

#[test]
fn the_cuda_back_end_drafts_as_torch_does_and_keeps_its_answers() {
    baton_cuda_stand_in::load();
    let options = EngineOptions { device: Device::Cuda, ..options() };
    for name in DRAFTERS {
        assert_matches_torch(name, &mut drafting(name, &options, 1, 1));
        let some = prompts(name, 1.0)[2..5].to_vec();
        let plain = generate(&mut Driver::of(&model_of(name), &options, 1, 1).unwrap(), some.clone(), 40, 12);
        let drafted = generate(&mut drafting(name, &options, 1, 1), some.clone(), 40, 12);
        assert!(drafted.iter().zip(&plain).all(|(drafted, plain)| drafted.answer(12) == plain.outputs), "{name}");
        if baton_cuda::probe().unwrap().gpus.len() >= 2 {
            assert!(generate(&mut drafting(name, &options, 2, 1), some, 40, 12) == drafted, "{name} at tp 2");
        }
    }
}

/// Makes a head that fits the fixtures, and knows nothing of them.
fn head_for_fixtures() -> Altered {
    let head = Altered::of(&folder("speculators")).json("config.json", |config| {
        config["transformer_layer_config"]["vocab_size"] = json!(96);
        config["target_hidden_size"] = json!(64);
        config["eagle_aux_hidden_state_layer_ids"] = json!([0, 2]);
    });
    head.tensors("model.safetensors", |tensors| {
        for (name, shape) in [("fc.weight", [48, 128]), ("embed_tokens.weight", [96, 48])] {
            let (_, stored, bytes) = tensors.get_mut(name).unwrap();
            (*stored, *bytes) = (shape.into(), bytes.iter().copied().cycle().take(2 * shape[0] * shape[1]).collect());
        }
        tensors.get_mut("d2t").unwrap().2.fill(0);
    })
}

#[test]
fn a_head_changes_no_bit_under_windows_recurrences_or_adapters() {
    let head = head_for_fixtures();
    for fixture in ["gemma2", "lfm2", "llama3"].map(Fixture::named) {
        let source = DrafterSource::in_folder(head.path());
        let checkpoint = Checkpoint::open(&fixture.folder).unwrap().with_drafter(source.as_ref()).unwrap();
        let mut driver = Driver::of(&checkpoint, &options(), 1, 1).unwrap();
        let outputs = fixture.run(&mut driver, 40).unwrap();
        assert!(outputs == crate::outputs(&fixture, &options()).unwrap(), "{}", fixture.name);

        let tables = (0..driver.info().groups.attention() as u32).map(|page| [PageId(page)][..].into()).collect();
        let chunks = vec![Chunk { tables, ..DraftedSequence::new(&[1, 2, 3], 0.0).chunk(0, 3) }];
        assert_eq!(driver.step(&Step { chunks, ..Step::default() }).unwrap()[0][0].draft.len(), CHAIN.tokens);
    }
}

#[test]
fn a_chain_ends_where_its_block_table_does() {
    let mut driver = drafting("specforge", &options(), 1, 1);
    let lengths = [12, 13, 15, 16].map(|tokens| {
        let chunk = DraftedSequence::new(&vec![97; tokens], 0.0).chunk(0, 16);
        let chunks = vec![Chunk { tables: vec![[PageId(0)].into_iter().collect()], ..chunk }];
        driver.step(&Step { chunks, ..Step::default() }).unwrap()[0][0].draft.len()
    });
    assert_eq!(lengths, [4, 3, 1, 0]);
}

#[test]
fn a_head_is_known_by_its_weights_and_its_taps() {
    let load = |head: Altered| Driver::of(&with_head(head.path()).unwrap(), &options(), 1, 1).unwrap();
    let head = || Altered::of(&folder("specforge"));
    let named =
        |outputs| head().set("config.json", json!({"eagle_config": {"eagle_aux_hidden_state_layer_ids": outputs}}));
    // SpecForge names the layers whose outputs are the usual taps.
    assert_matches_torch("specforge", &mut load(named([1, 2, 3])));

    let retrained = head().tensors("model.safetensors", |tensors| tensors.get_mut("fc.weight").unwrap().2[0] ^= 1);
    let mut formats = [head(), named([0, 2, 6]), retrained].map(|head| load(head).info().page_format()).to_vec();
    formats.push(Driver::of(&model_of("llama"), &options(), 1, 1).unwrap().info().page_format());
    assert!(formats[0].starts_with("bf16+eagle3-") && formats[3] == "bf16", "{formats:?}");
    assert!(formats[0] != formats[1] && formats[0] != formats[2], "{formats:?}");
}

#[test]
fn a_drafter_that_cannot_be_run_is_refused_by_name() {
    let load = |head: Altered| Driver::of(&with_head(head.path())?, &options(), 1, 1);
    let head = || Altered::of(&folder("specforge"));
    for (change, naming) in [
        (json!({"num_key_value_heads": 4}), "it has 4 KV heads of 16 dimensions, and the model has 2 KV heads"),
        (json!({"head_dim": 8}), "does not fit"),
        (json!({"vocab_size": 300}), "vocab_size is 300"),
        (json!({"hidden_size": 64}), "hidden_size of 64"),
        (json!({"num_hidden_layers": 2}), "num_hidden_layers = 2"),
        (json!({"draft_vocab_size": 5}), "d2t"),
        (json!({"norm_before_fc": true}), "norm_before_fc"),
        (json!({"speculators_model_type": "dflash"}), "dflash"),
        (json!({"eagle_config": {"use_aux_hidden_state": false}}), "use_aux_hidden_state"),
        (json!({"eagle_aux_hidden_state_layer_ids": [1, 2, 8]}), "within the model's 7"),
        (json!({"eagle_aux_hidden_state_layer_ids": [1, 2]}), "fc.weight"),
    ] {
        assert_refused(load(head().set("config.json", change)), naming);
    }
    let stray = head().tensors("model.safetensors", |tensors| {
        tensors.insert("input_norm.weight".into(), tensors["norm.weight"].clone());
    });
    assert_refused(load(stray), "input_norm.weight");
    let outside = head().tensors("model.safetensors", |tensors| tensors.get_mut("d2t").unwrap().2[2] = 1);
    assert_refused(load(outside), "outside the vocabulary");

    let source = DrafterSource::Eagle3(folder("specforge"));
    assert_refused(model_of("deepseek_v3").with_drafter(Some(&source)), "latent attention");
    assert_refused(model_of("llama").with_drafter(Some(&DrafterSource::Mtp)), "num_nextn_predict_layers");
    let stripped = Checkpoint::open(baton_fixtures::path("fixtures/deepseek_v3")).unwrap();
    assert_refused(stripped.with_drafter(Some(&DrafterSource::Mtp)), "without its MTP layer");
    assert_refused(Checkpoint::open(folder("specforge")), "--speculate");
    // A head is still downloaded.
    Checkpoint::check_config(folder("specforge")).unwrap();
}

#[test]
fn drafts_after_an_update_are_those_of_a_fresh_engine() {
    for (name, model) in [("deepseek_v3", "deepseek_v3"), ("specforge", "llama")] {
        let drafted = |driver: &mut Driver| generate(driver, prompts(name, 0.0), 23, 2);
        let (mut driver, next) = (drafting(name, &options(), 1, 1), successor(&folder(model)));
        let before = drafted(&mut driver);
        update(&mut driver, next.path()).unwrap();
        let source = DrafterSource::in_folder(&folder(name)).unwrap_or(DrafterSource::Mtp);
        let fresh = Checkpoint::open(next.path()).unwrap().with_drafter(Some(&source)).unwrap();
        let after = drafted(&mut driver);
        assert!(after != before && after == drafted(&mut Driver::of(&fresh, &options(), 1, 1).unwrap()), "{name}");
    }
}

#[test]
fn an_update_is_refused_once_the_drafters_own_files_have_changed() {
    let head = Altered::of(&folder("specforge"));
    let mut driver = Driver::of(&with_head(head.path()).unwrap(), &options(), 1, 1).unwrap();
    let _changed = head.zeroed("fc.weight");
    assert_refused(update(&mut driver, &folder("llama")), "the drafter has changed");
}
