//! Tests changing a running engine's weights: it must then give the bits of a fresh one, or else stay as it was.

use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use baton_cuda_stand_in::Counters;
use baton_engine::{
    Checkpoint, EngineOptions, Group, GroupShape, JoinToken, LocalRanks, MemoryParts, Quantize, RankConfig, Result,
    SelfTest, Shard, Spread, hold_weights, run_rank,
};
use baton_fixtures::generated::GeneratedLlama;
use baton_fixtures::{Driver, Fixture, Sequence, retrained};
use baton_protocol::{RowOutput, Step};
use baton_transport::{TransportConfig, TransportKind};
use safetensors::Dtype;
use serde_json::json;
use tempfile::TempDir;

use crate::graphs::count;
use crate::{Altered, assert_refused, options};

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const DOWN: &str = "model.layers.1.mlp.down_proj.weight";

pub fn successor(folder: &Path) -> TempDir {
    let next = TempDir::new().unwrap();
    retrained(folder, next.path(), 1).unwrap();
    next
}

fn prepare(driver: &mut Driver, folder: &Path) -> Result<String> {
    Ok(driver.on_each(|engine| engine.weight_updater().prepare(folder))?.remove(0))
}

fn commit(driver: &mut Driver, fingerprint: &str) -> Result<()> {
    driver.on_each(|engine| engine.commit_weights(fingerprint)).map(drop)
}

pub fn update(driver: &mut Driver, folder: &Path) -> Result<()> {
    let fingerprint = prepare(driver, folder)?;
    commit(driver, &fingerprint)
}

/// Returns all that tells one engine's weights from another's: their name, and what they compute from a short text.
pub fn behaviour(driver: &mut Driver) -> (String, Vec<Vec<RowOutput>>) {
    let sequence = Sequence { tokens: (1..12).collect(), prompt_length: 8, ..Sequence::default() };
    (driver.info().weights.clone(), driver.score(&[sequence], 8).unwrap())
}

pub fn fresh(folder: &Path, options: &EngineOptions) -> (String, Vec<Vec<RowOutput>>) {
    behaviour(&mut Driver::load(folder, options).unwrap())
}

#[test]
fn every_fixture_has_the_bits_of_a_fresh_engine_after_an_update_and_keeps_its_adapters() {
    for mut fixture in Fixture::all() {
        // One case of each kind is enough, since the outputs are compared with each other.
        fixture.cases.dedup_by_key(|case| (case.adapter.is_some(), case.image.is_some()));
        let (mut driver, next) = (Driver::load(&fixture.folder, &options()).unwrap(), successor(&fixture.folder));
        let mut sequences = fixture.sequences(&mut driver).unwrap();
        let before = driver.score(&sequences, 40).unwrap();
        update(&mut driver, next.path()).unwrap_or_else(|error| panic!("{}: {error}", fixture.name));
        if sequences.iter().any(|sequence| !sequence.images.is_empty()) {
            sequences = fixture.sequences(&mut driver).unwrap();
        }
        let (after, mut fresh) =
            (driver.score(&sequences, 40).unwrap(), Driver::load(next.path(), &options()).unwrap());
        assert!(after != before && after == fixture.run(&mut fresh, 40).unwrap(), "{}", fixture.name);
        assert_eq!(driver.info().weights, fresh.info().weights);
    }
}

#[test]
fn prepared_weights_change_nothing_until_the_commit_and_need_their_folder_no_more() {
    let folder = Fixture::named("llama3").folder;
    for (quantize, share_weights) in [(None, false), (Some(Quantize::Int8), true)] {
        let (options, next) = (EngineOptions { quantize, share_weights, ..options() }, successor(&folder));
        let expected = fresh(next.path(), &options);
        let mut driver = Driver::load(&folder, &options).unwrap();
        let before = behaviour(&mut driver);
        let fingerprint = prepare(&mut driver, next.path()).unwrap();
        fs::write(next.path().join(WEIGHTS), "").unwrap();
        drop(next);

        assert_refused(commit(&mut driver, &before.0), "are not prepared");
        driver.on_each(|engine| engine.submit(Step::default())).unwrap();
        assert_refused(commit(&mut driver, &fingerprint), "a step is in flight");
        driver.on_each(|engine| engine.complete()).unwrap();
        assert!(behaviour(&mut driver) == before);
        commit(&mut driver, &fingerprint).unwrap();
        assert!(behaviour(&mut driver) == expected);

        prepare(&mut driver, &folder).unwrap();
        driver.on_each(|engine| Ok(engine.weight_updater())).unwrap()[0].discard();
        assert_refused(commit(&mut driver, &before.0), "are not prepared");
        update(&mut driver, &folder).unwrap();
        assert!(behaviour(&mut driver) == before);
    }
}

fn llama() -> Altered {
    Altered::fixture("llama3")
}

/// Overwrites the last bytes of a tensor.
fn ending_in(model: Altered, name: &str, bytes: &[u8]) -> Altered {
    model.tensors(WEIGHTS, |tensors| {
        let data = &mut tensors.get_mut(name).unwrap().2;
        data.splice(data.len() - bytes.len().., bytes.iter().copied());
    })
}

/// Saves a bfloat16 model again as a trainer might: in float32, and with its settings spelled in another way.
fn in_float32(model: Altered) -> Altered {
    let resaved = json!({"dtype": "float32", "use_cache": false, "pad_token_id": 3, "transformers_version": "9"});
    model.set(CONFIG, resaved).tensors(WEIGHTS, |tensors| {
        for (dtype, _, data) in tensors.values_mut() {
            (*dtype, *data) = (Dtype::F32, data.chunks(2).flat_map(|half| [0, 0, half[0], half[1]]).collect());
        }
    })
}

#[test]
fn a_damaged_or_misshapen_checkpoint_is_refused_by_name_and_the_old_weights_serve_on() {
    let with_tensors = |change: fn(&mut crate::Tensors)| llama().tensors(WEIGHTS, change);
    let sharded =
        llama().json("model.safetensors.index.json", |it| *it = json!({"weight_map": {"a": "gone.safetensors"}}));
    fs::remove_file(sharded.path().join(WEIGHTS)).unwrap();
    let fp8 = json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}});
    let cases = [
        (llama().bytes(WEIGHTS, |bytes| bytes[..bytes.len() - 1].to_vec()), "model.safetensors is truncated"),
        (llama().bytes(WEIGHTS, |_| Vec::new()), "model.safetensors is truncated"),
        (llama().bytes(WEIGHTS, |bytes| [&bytes[..8], &b"?"[..], &bytes[9..]].concat()), "has a damaged header"),
        (sharded, "gone.safetensors"),
        (llama().bytes(CONFIG, |bytes| bytes[..20].to_vec()), "config.json is not a JSON object"),
        (with_tensors(|tensors| drop(tensors.remove(DOWN))), "down_proj.weight is missing"),
        (with_tensors(|tensors| tensors.get_mut(DOWN).unwrap().1 = vec![32, 128]), "down_proj.weight has shape"),
        (ending_in(llama(), DOWN, &[0xc0, 0x7f]), "down_proj.weight has a NaN or an infinity"),
        (ending_in(llama(), "model.norm.weight", &[0x80, 0xff]), "model.norm.weight has a NaN or an infinity"),
        (ending_in(in_float32(llama()), DOWN, &f32::MAX.to_le_bytes()), "down_proj.weight has a NaN or an infinity"),
        (llama().set(CONFIG, json!({"num_hidden_layers": 1})), "num_hidden_layers is 1 and not 2"),
        (llama().json(CONFIG, |it| it["rope_parameters"]["rope_theta"] = json!(5)), "rope_parameters.rope_theta is 5"),
        (llama().set(CONFIG, fp8), "quantization_config is new"),
    ];
    let mut driver = llama().load().unwrap();
    let before = behaviour(&mut driver);
    for (checkpoint, cause) in cases {
        assert_refused(update(&mut driver, checkpoint.path()), cause);
        assert!(behaviour(&mut driver) == before, "{cause}");
    }

    let untied = Altered::fixture("gemma2").tensors(WEIGHTS, |tensors| {
        tensors.insert("lm_head.weight".into(), (Dtype::BF16, vec![96, 64], vec![0; 96 * 64 * 2]));
    });
    assert_refused(update(&mut Altered::fixture("gemma2").load().unwrap(), untied.path()), "lm_head.weight");
    let fp8 = || Altered::fixture("deepseek_v3_fp8");
    let damaged = ending_in(fp8(), "model.layers.0.mlp.up_proj.weight", &[0xff]);
    assert_refused(update(&mut fp8().load().unwrap(), damaged.path()), "up_proj.weight has a NaN");
}

#[test]
fn a_checkpoint_may_come_in_float32_or_with_its_experts_stacked_and_one_bit_changes_its_fingerprint() {
    let mut driver = llama().load().unwrap();
    let before = behaviour(&mut driver);
    update(&mut driver, in_float32(llama()).path()).unwrap();
    let after = behaviour(&mut driver);
    assert!(after.0 != before.0 && after.1 == before.1);
    let nudged = in_float32(llama()).tensors(WEIGHTS, |tensors| tensors.get_mut(DOWN).unwrap().2[4000] ^= 1);
    assert_ne!(prepare(&mut driver, nudged.path()).unwrap(), after.0);

    let stacked = Altered::fixture("qwen3_moe").tensors(WEIGHTS, |tensors| {
        let experts = |name: &String| Some(name.strip_suffix(".0.down_proj.weight")?.to_owned());
        for experts in Vec::from_iter(tensors.keys().filter_map(experts)) {
            for (stack, sides) in [("gate_up_proj", &["gate_proj", "up_proj"][..]), ("down_proj", &["down_proj"][..])] {
                let names = (0..4).flat_map(|number| sides.iter().map(move |side| format!("{number}.{side}.weight")));
                let parts = Vec::from_iter(names.map(|name| tensors.remove(&format!("{experts}.{name}")).unwrap()));
                let shape = vec![4, sides.len() * parts[0].1[0], parts[0].1[1]];
                let data = parts.into_iter().flat_map(|part| part.2).collect();
                tensors.insert(format!("{experts}.{stack}"), (Dtype::BF16, shape, data));
            }
        }
    });
    let mut driver = Altered::fixture("qwen3_moe").load().unwrap();
    let before = behaviour(&mut driver);
    update(&mut driver, stacked.path()).unwrap();
    assert!(behaviour(&mut driver).1 == before.1);
}

#[test]
fn a_checkpoint_that_is_rewritten_while_it_is_read_is_refused_or_read_whole() {
    let folder = TempDir::new().unwrap();
    GeneratedLlama { intermediate: 2048, ..GeneratedLlama::tiny(1) }.write(folder.path()).unwrap();
    let mut driver = Driver::load(folder.path(), &options()).unwrap();
    let (before, file) = (behaviour(&mut driver), folder.path().join(WEIGHTS));
    let (bytes, is_done) = (fs::read(&file).unwrap(), AtomicBool::new(false));
    let outcomes = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                fs::write(&file, &bytes).unwrap();
                thread::sleep(std::time::Duration::from_micros(500));
            }
        });
        let outcomes =
            Vec::from_iter((0..40).map(|_| update(&mut driver, folder.path()).map(|()| behaviour(&mut driver))));
        is_done.store(true, Ordering::Relaxed);
        outcomes
    });
    for outcome in outcomes {
        match outcome {
            Ok(after) => assert!(after == before),
            Err(error) => assert!(error.to_string().contains(WEIGHTS), "{error}"),
        }
    }
}

#[test]
fn neighbours_share_the_next_weights_and_the_last_to_change_frees_the_old_ones() {
    let options = EngineOptions { share_weights: true, ..options() };
    let (first, next) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    GeneratedLlama::tiny(1).write(first.path()).and_then(|()| GeneratedLlama::tiny(2).write(next.path())).unwrap();
    let is_held = |folder: &TempDir| {
        hold_weights(&Checkpoint::open(folder.path()).unwrap(), Shard::WHOLE, None, None).unwrap().is_some()
    };
    let [mut one, mut other] = [(); 2].map(|()| Driver::load(first.path(), &options).unwrap());
    let before = behaviour(&mut other);
    update(&mut one, next.path()).unwrap();
    assert!(is_held(&first) && is_held(&next) && behaviour(&mut other) == before);
    update(&mut other, next.path()).unwrap();
    drop(one);
    assert!(!is_held(&first) && is_held(&next) && behaviour(&mut other) == fresh(next.path(), &crate::options()));
}

/// Starts a group whose ranks are threads, and otherwise all that they are in a worker.
pub fn lead(folder: &Path, shape: GroupShape) -> Driver {
    let (listener, token, options) = (TcpListener::bind("127.0.0.1:0").unwrap(), JoinToken::random(), options());
    for member in 0..shape.members() {
        let config = RankConfig {
            leader: listener.local_addr().unwrap().to_string(),
            token,
            shape,
            member,
            reports: false,
            model: folder.into(),
            drafter: None,
            draft: None,
            options: options.clone(),
            transport: TransportConfig { kind: TransportKind::Tcp, ..TransportConfig::default() },
        };
        thread::spawn(move || run_rank(config));
    }
    let no_processes = LocalRanks::start(&mut Command::new("true"), std::iter::empty()).unwrap();
    let checkpoint = Checkpoint::open(folder).unwrap();
    let group = Group::assemble(&checkpoint, shape, options.kv_type, &listener, token, no_processes, |_| {});
    Driver::over(Box::new(group.unwrap()), &checkpoint)
}

#[test]
fn a_group_changes_on_every_rank_or_on_none_also_while_it_is_released() {
    let folder = Fixture::named("llama3").folder;
    let (mut driver, next) =
        (lead(&folder, GroupShape { ranks: 2, stages: 2, spread: Spread::Slices }), successor(&folder));
    let before = behaviour(&mut driver);
    // Only the second stage misses this tensor, and the first would take the checkpoint.
    let damaged = Altered::of(next.path()).tensors(WEIGHTS, |tensors| drop(tensors.remove(DOWN)));
    assert_refused(prepare(&mut driver, damaged.path()), &format!("rank 2: tensor {DOWN} is missing"));
    assert_refused(commit(&mut driver, Checkpoint::open(damaged.path()).unwrap().fingerprint()), "are not prepared");

    let updater = driver.on_each(|engine| Ok(engine.weight_updater())).unwrap().remove(0);
    let fingerprint = thread::scope(|scope| {
        let preparing = scope.spawn(|| updater.prepare(next.path()).unwrap());
        assert!(behaviour(&mut driver) == before);
        preparing.join().unwrap()
    });
    commit(&mut driver, &fingerprint).unwrap();
    assert!(behaviour(&mut driver) == fresh(next.path(), &options()));

    let release = driver.on_each(|engine| engine.release_memory(MemoryParts::ALL).map(|()| engine.released()));
    assert_eq!(release.unwrap(), [MemoryParts::ALL]);
    assert_refused(driver.step(&Step::default()), "the weights are released");
    update(&mut driver, &folder).unwrap();
    driver.on_each(|engine| engine.resume_memory(MemoryParts::ALL)).unwrap();
    assert!(behaviour(&mut driver) == before);
}

#[test]
fn a_gpu_changes_its_weights_where_they_lie_and_goes_on_replaying_its_graphs() {
    // These have cuBLASLt's products, reordered 4-bit inputs, and weights among their kernels' parameters, which call for
    // new graphs.
    for (name, self_test, keeps_graphs) in [
        ("llama3", SelfTest::InProcess, true),
        ("gptq_act_order", SelfTest::Skip, true),
        ("gemma4_text", SelfTest::Skip, false),
    ] {
        let (folder, options) = (Fixture::named(name).folder, EngineOptions { self_test, ..crate::cuda::options() });
        let (mut driver, next) = (Driver::load(&folder, &options).unwrap(), successor(&folder));
        let graphs = |counters: Counters| [counters.captures, counters.graph_launches];
        let (mut before, mut after) = ((String::new(), Vec::new()), (String::new(), Vec::new()));
        let at_first = count(graphs, || before = behaviour(&mut driver));
        let allocations = driver.on_each(|engine| {
            let change = || engine.commit_weights(&engine.weight_updater().prepare(next.path()).unwrap()).unwrap();
            Ok(count(|counters| [counters.allocations], change))
        });
        assert!(allocations.unwrap()[0].is_none_or(|count| count == [0]), "{name}");
        let later = count(graphs, || after = behaviour(&mut driver));
        assert!(after == fresh(next.path(), &options) && after.1 != before.1, "{name}");
        // A step that is new runs eagerly, so all four are replayed only if the first run's recordings still hold.
        let is_right = |[_, replays]: [u64; 2]| if keeps_graphs { replays == 4 } else { later == at_first };
        assert!(later.is_none_or(is_right), "{name}: {at_first:?} captures and replays, and then {later:?}");
    }
}
