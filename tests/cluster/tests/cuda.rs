//! Whole clusters on the CUDA back end: through the stand-in driver, or on a GPU with `BATON_TEST_GPU=1`.

use baton_cuda_stand_in::real_gpu;
use baton_fixtures::Fixture;
use baton_fixtures::generated::GeneratedLlama;
use baton_tests::{Answer, Ask, Cluster, Host, Model, Program, Router, prompt, single_worker, single_worker_answers};

use crate::command_line::{fails_with, serve};
use crate::reference::{MAX_ERROR, MEAN_ERROR};
use crate::{families, groups};

/// Ragged prompts that share a prefix, with every kind of output. Together they outgrow a pool of 256 tokens.
pub fn asks() -> Vec<Ask> {
    let ask = |index: u64| Ask::new([prompt(0, 35), prompt(1 + index, 9 + 23 * index as usize)].concat()).tokens(12);
    vec![
        ask(0),
        ask(1).seeded(1),
        ask(2).seeded(2).penalized().choices(2),
        ask(3).scoring_prompt(),
        ask(4).seeded(4).matching("[a-f]{9}"),
    ]
}

/// Has a CPU score each answer as part of a prompt, and returns the mean and the largest difference in logprobs.
async fn errors(cpu: &Router, asks: &[Ask], answers: &[Answer]) -> (f32, f32) {
    let mut errors = Vec::new();
    for (ask, answer) in asks.iter().zip(answers) {
        for choice in &answer.choices {
            let whole = Ask::new([&ask.0.token_ids[..], &choice.ids].concat()).tokens(1).scoring_prompt();
            let scores = cpu.generate(&whole).await.prompt.unwrap().logprobs;
            assert!(choice.logprobs.len() >= 9);
            let pairs = choice.logprobs.iter().rev().zip(scores.iter().rev());
            errors.extend(pairs.map(|(ours, theirs)| (ours.logprob - theirs.logprob).abs()));
        }
    }
    (errors.iter().sum::<f32>() / errors.len() as f32, errors.iter().copied().fold(0.0, f32::max))
}

pub async fn assert_accurate(cpu: &Router, asks: &[Ask], answers: &[Answer]) {
    let (mean, max) = errors(cpu, asks, answers).await;
    assert!(mean <= MEAN_ERROR && max <= MAX_ERROR, "mean error {mean}, largest {max}");
}

#[tokio::test]
async fn a_split_cluster_is_accurate_and_answers_as_one_worker_does() {
    let (model, asks) = (Model::tiny().on_gpu(), asks());
    let expected = single_worker_answers(&model, &asks).await;
    let cluster = Cluster::split(&model).await;
    let (_prefill, decode) = cluster.pair(&["--kv-tokens", "256", "--max-prefill-tokens", "40"]).await;
    let answers = cluster.router.generate_all(&asks).await;

    Answer::assert_all_same(&answers, &expected);
    assert_accurate(&single_worker(&Model::tiny()).await, &asks, &answers).await;
    assert!(cluster.router.view(&decode).await["device"].as_str().unwrap().starts_with("cuda/"));
    assert!(cluster.router.figure(&decode, "/transfer/bytes_received").await > 0);
    cluster.finish().await;
}

/// The stand-in has four.
fn gpus() -> usize {
    if real_gpu() { std::fs::read_dir("/proc/driver/nvidia/gpus").map_or(1, Iterator::count) } else { 4 }
}

/// The stand-in is slow, and the engine's tests run every family on it, on one rank and on two. So here it gets one
/// family for each kind of page and of input.
#[tokio::test]
async fn families_match_transformers_through_the_split_path() {
    let kinds = "llama3 gemma2 gemma4 gpt_oss deepseek_v3 deepseek_v32 minimax_m3 lfm2 qwen3_5_vision nemotron_h \
                 glm5_next qwen4_exp deepseek_v4 llava qwen3_asr";
    for fixture in if real_gpu() { Fixture::all() } else { kinds.split(' ').map(Fixture::named).collect() } {
        families::check(&fixture, &["--device=cuda", &format!("--tp={}", gpus().min(2))]).await;
    }
}

#[tokio::test]
async fn with_nccl_groups_of_different_shapes_pair_and_give_one_gpus_bits() {
    assert!(gpus() >= 2, "this needs two GPUs");
    let (model, asks) = (groups::model().on_gpu(), &asks()[..4]);
    let expected = single_worker_answers(&model, asks).await;
    // As (tp, pp). Stages may share a GPU, and the ranks of one stage may not.
    for shapes in [[(4, 1), (1, 2)], [(1, 2), (2, 2)]] {
        let [prefill, decode] = shapes.map(|(tp, pp)| [format!("--tp={}", gpus().min(tp)), format!("--pp={pp}")]);
        let [prefill, decode] = [&prefill, &decode].map(|[tp, pp]| [tp, pp, "--max-prefill-tokens=40"]);
        let cluster = Cluster::split(&model).await;
        let (_prefill, decode) = tokio::join!(cluster.worker("prefill", &prefill), cluster.worker("decode", &decode));
        Answer::assert_all_same(&cluster.router.generate_all(asks).await, &expected);
        assert!(cluster.router.figure(&decode, "/transfer/bytes_received").await > 0);
        cluster.finish().await;
    }
}

/// A GPU has two steps in flight, so its ranks come to their meetings at different points of a step.
#[tokio::test]
async fn ranks_with_their_own_sequences_give_one_gpus_bits() {
    let model = Model::generate(GeneratedLlama { latent: false, ..GeneratedLlama::deepseek(1) }).on_gpu();
    let asks =
        [(1, 20, 12), (2, 9, 3), (3, 5, 6)].map(|(seed, length, count)| Ask::new(prompt(seed, length)).tokens(count));
    let flags = ["--prefill=0", "--decode=0", "--both=1", "--tp=2", "--dp-attention", "--spare-experts=1"];
    let (router, expected) = tokio::join!(Router::serve(&model, &flags), single_worker_answers(&model, &asks));
    Answer::assert_all_same(&router.generate_all(&asks).await, &expected);
}

#[tokio::test]
async fn ranks_that_share_a_gpu_gather_through_the_host_and_give_its_bits() {
    let (model, asks) = (groups::model().on_gpu(), &asks()[..2]);
    let serve = model.served_by("serve").flag("--tp", 2).env("STAND_IN_DEVICES", "1").env("CUDA_VISIBLE_DEVICES", "0");
    let router = Router::spawn(Host::LOOPBACK, serve);
    router.answers("/ready").await;
    Answer::assert_all_same(&router.generate_all(asks).await, &single_worker_answers(&model, asks).await);
    assert_logs(&router, &["WARN", "ranks share a GPU"]);
}

#[tokio::test]
async fn int8_weights_cost_no_more_accuracy_than_on_the_cpu() {
    let (asks, exact, mut means) = (&asks()[..3], single_worker(&Model::tiny()).await, Vec::new());
    for model in [Model::tiny().on_gpu(), Model::tiny()] {
        let int8 = Router::serve(&model, &["--quantize", "int8", "--disaggregate", "always"]).await;
        means.push(errors(&exact, asks, &int8.generate_all(asks).await).await.0);
    }
    // The CPU rounds activations as well as weights.
    assert!(means[0] <= means[1], "mean errors of {means:?}");
}

#[tokio::test]
async fn cpu_and_gpu_workers_pair() {
    let (cpu, asks) = (single_worker(&Model::tiny()).await, &asks()[..3]);
    for [first, second] in [["cpu", "cuda"], ["cuda", "cpu"]].map(|pair| pair.map(|device| ["--device", device])) {
        let cluster = Cluster::split(&Model::tiny().on_gpu()).await;
        let (_prefill, decode) = tokio::join!(cluster.worker("prefill", &first), cluster.worker("decode", &second));
        assert_accurate(&cpu, asks, &cluster.router.generate_all(asks).await).await;
        assert!(cluster.router.figure(&decode, "/transfer/bytes_received").await > 0);
        cluster.finish().await;
    }
}

pub fn assert_logs(router: &Router, words: &[&str]) {
    let log = router.process.log();
    assert!(log.lines().any(|line| words.iter().all(|word| line.contains(word))), "no {words:?} in {log}");
}

/// In the log, in `/v1/cluster` and in `baton status`.
pub async fn assert_warns_of_the_cpu(router: &Router, words: &[&str]) {
    assert_logs(router, &[&["WARN", "using the CPU"], words].concat());
    let (_, status) = Program::baton("status").arg(&router.url).output().await;
    for worker in router.workers().await {
        let [id, device, warning] = ["id", "device", "warning"].map(|field| worker[field].as_str().unwrap());
        assert!(device.starts_with("cpu/") && words.iter().all(|word| warning.contains(word)), "{worker}");
        assert!(status.contains(&format!("{id} warns: {warning}")), "{status}");
    }
}

#[tokio::test]
async fn stand_in_an_unusable_gpu_is_one_line_or_a_reason_to_use_the_cpu() {
    let model = Model::tiny().on_gpu();
    let faults = [
        ("LD_LIBRARY_PATH", "", "no NVIDIA driver", None),
        ("STAND_IN_DRIVER_VERSION", "11080", "driver is for CUDA 11.8", Some("install driver 525")),
        ("STAND_IN_DEVICES", "0", "no CUDA-capable device", Some("check CUDA_VISIBLE_DEVICES")),
        ("STAND_IN_CAPABILITY", "75", "compute capability 7.5", Some("choose a GPU of 8.0")),
        ("STAND_IN_MEMORY_MB", "4", "out of memory", Some("free the GPU's memory")),
    ];
    // Only a machine without NVIDIA's driver can show its absence.
    let has_driver = std::path::Path::new("/proc/driver/nvidia").exists();
    for (variable, value, reason, cure) in faults.into_iter().skip(has_driver.into()) {
        fails_with(serve(&model).env(variable, value), &["--device cuda", reason]).await;

        let auto = model.served_by("serve").env(variable, value).flag("--device", "auto");
        let router = Router::spawn(Host::LOOPBACK, auto);
        router.answers("/ready").await;
        if let Some(cure) = cure {
            assert_warns_of_the_cpu(&router, &[reason, cure]).await;
        } else {
            assert_logs(&router, &["INFO", "using the CPU", reason]);
            assert!(router.workers().await.iter().all(|worker| worker.get("warning").is_none()));
        }
    }
    let too_large = serve(&model).env("STAND_IN_MEMORY_MB", "32").flag("--kv-tokens", 1 << 18);
    fails_with(too_large, &["out of memory", "KV pool", "MiB free"]).await;
}

#[tokio::test]
async fn stand_in_serve_gives_each_worker_a_gpu_and_sizes_its_pool_from_free_memory() {
    let mut pools = Vec::new();
    for (gpus, devices) in [("2", ["cuda/0/", "cuda/1/"]), ("1", ["cuda/0/", "cuda/0/"])] {
        let model = Model::tiny().on_gpu();
        let serve = model.served_by("serve").flag("--prefill", 1);
        let serve = serve.env("STAND_IN_DEVICES", gpus).env("STAND_IN_MEMORY_MB", "64");
        let router = Router::spawn(Host::LOOPBACK, serve.under(&["env", "-u", "BATON_KV_TOKENS"]));
        router.answers("/ready").await;
        let mut workers = router.workers().await;
        workers.sort_by_key(|worker| worker["device"].to_string());
        assert!(
            workers.iter().zip(devices).all(|(worker, device)| worker["device"].as_str().unwrap().starts_with(device))
        );
        pools.push((workers[0]["pages"]["total"].as_u64().unwrap() * Model::TINY_PAGE_BYTES) >> 20);
    }
    assert!((32..64).contains(&pools[0]) && (8..32).contains(&pools[1]), "pools of {pools:?} MiB");
}

#[tokio::test]
async fn stand_in_plain_serve_holds_the_weights_once_on_each_gpu() {
    let (model, one, pair) = (Model::tiny().on_gpu(), &["both"][..], &["decode", "prefill"][..]);
    let cases: [(_, &[&str], _); 6] = [
        ("1", &[], one),
        ("2", &[], pair),
        ("3", &["--tp", "2"], one),
        ("1", &["--decode", "1"], pair),
        ("1", &["--disaggregate", "always"], pair),
        ("1", &["--device", "cpu"], pair),
    ];
    for (gpus, flags, expected) in cases {
        let router = Router::spawn(Host::LOOPBACK, model.served_by("serve").env("STAND_IN_DEVICES", gpus).args(flags));
        router.answers("/ready").await;
        let workers = router.workers().await;
        let mut roles: Vec<_> = workers.iter().map(|worker| worker["role"].as_str().unwrap()).collect();
        roles.sort_unstable();
        assert_eq!(roles, expected, "{gpus} GPUs and {flags:?}");
        assert_eq!(router.process.log().contains("one worker will prefill and decode"), expected == one);
        assert_eq!(router.generate(&Ask::new(prompt(1, 20)).tokens(3)).await.choices[0].ids.len(), 3);
    }
}

#[tokio::test]
async fn stand_in_a_large_gpu_gets_large_steps_and_its_ranks_agree_on_them() {
    let model = Model::tiny().on_gpu();
    // In the second, two of the four ranks share a GPU and two do not.
    for (flags, sizes) in [
        (&[][..], "max_running=512 max_prefill_tokens=8192"),
        (&["--tp=2", "--pp=2"], "max_running=256 max_prefill_tokens=4096"),
    ] {
        let serve = model.served_by("serve").args(&["--prefill=0"]).args(flags);
        let router =
            Router::spawn(Host::LOOPBACK, serve.env("STAND_IN_DEVICES", "3").env("STAND_IN_MEMORY_MB", "81559"));
        router.answers("/ready").await;
        assert_logs(&router, &[sizes]);
    }
}
