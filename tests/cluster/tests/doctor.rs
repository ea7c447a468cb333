//! `baton doctor` against a real etcd and real workers.

use baton_tests::{Cluster, Host, Model, Port, Program, Redis, Worker};
use serde_json::{Value, json};

/// The first line that mentions `subject`, and the next, where advice would be.
pub fn finding<'a>(output: &'a str, subject: &str) -> (&'a str, &'a str) {
    let mut lines = output.lines().skip_while(|line| !line.contains(subject));
    (lines.next().unwrap_or_else(|| panic!("nothing on {subject} in {output}")), lines.next().unwrap_or_default())
}

fn assert_problem(output: &str, subject: &str, advised: &str) {
    let (line, advice) = finding(output, subject);
    assert!(line.starts_with("PROBLEM") && advice.contains(advised), "{output}");
}

#[tokio::test]
async fn the_doctor_lists_the_gpus_and_nccl() {
    let driver = baton_cuda_stand_in::environment().into_iter();
    let (_, output) =
        driver.fold(Program::baton("doctor"), |doctor, (name, value)| doctor.env(name, value)).output().await;
    for subject in [" cuda ", " nvrtc ", " nccl ", " gpu 0 "] {
        assert!(finding(&output, subject).0.starts_with("ok"), "{output}");
    }
}

#[tokio::test]
async fn the_doctor_measures_each_worker_and_says_what_is_wrong() {
    let cluster = Cluster::start(&Model::tiny(), &["--cluster-secret", "ours"]).await;
    let (shared, plain) = tokio::join!(
        cluster.worker("prefill", &["--cluster-secret", "ours"]),
        cluster.worker("decode", &["--cluster-secret", "ours", "--transport", "tcp"]),
    );
    let doctor = |secret| Program::baton("doctor").flag("--etcd", &cluster.etcd.url).flag("--cluster-secret", secret);
    let place = |worker: &Worker| format!("{}:", worker.address);

    let (status, output) = doctor("ours").output().await;
    assert!(status.success(), "{output}");
    for subject in ["cpu", "memory", "ucx", "locked memory", "etcd"] {
        assert!(finding(&output, subject).0.starts_with("ok"), "{output}");
    }
    for (worker, transport) in [(&shared, "ucx/"), (&plain, "tcp")] {
        let (before, path) = finding(&output, &place(worker)).0.split_once(" GB/s over ").expect(&output);
        assert!(path.starts_with(transport), "{output}");
        assert!(before.rsplit(' ').next().unwrap().parse::<f64>().unwrap().is_finite(), "{output}");
        assert_eq!(cluster.router.figure(worker, "/transfer/bytes_sent").await, 0, "the pool has no part in it");
    }

    let (status, output) = doctor("theirs").output().await;
    assert_eq!(status.code(), Some(1), "{output}");
    assert_problem(&output, &place(&shared), "--cluster-secret");

    let (_, output) = doctor("ours").flag("--transport", "ucx").output().await;
    assert_problem(&output, &place(&plain), "--transport");
    assert!(finding(&output, &place(&shared)).0.starts_with("ok"), "{output}");
    cluster.finish().await;
}

#[tokio::test]
async fn the_doctor_fails_only_for_what_the_flags_need() {
    let (status, output) = Program::baton("doctor").output().await;
    assert!(status.success() && finding(&output, "etcd").0.starts_with("note"), "{output}");
    finding(&output, "cuda");

    let silent = Port::reserve();
    let doctor = Program::baton("doctor").flag("--etcd", Host::LOOPBACK.url(&silent));
    let (status, output) = doctor.flag("--rdma-devices", "absent_0:1").output().await;
    assert_eq!(status.code(), Some(1), "{output}");
    assert_problem(&output, "etcd", "--etcd");
    assert_problem(&output, "rdma", "->");
}

#[tokio::test]
async fn the_doctor_tries_redis_and_asks_how_it_evicts() {
    let cases = [
        (["100mb", "volatile-lru"], "ok", "evicts by volatile-lru"),
        (["100mb", "noeviction"], "PROBLEM", "once it is full"),
        (["1", "noeviction"], "PROBLEM", "OOM"),
    ];
    for ([memory, policy], mark, seen) in cases {
        let redis = Redis::with(&["--maxmemory", memory, "--maxmemory-policy", policy]).await;
        let (_, output) = Program::baton("doctor").flag("--cache-redis", &redis.url).output().await;
        let (line, _) = finding(&output, " redis ");
        assert!(line.starts_with(mark) && line.contains(seen), "{output}");
    }
}

#[tokio::test]
async fn the_doctor_says_from_a_configuration_whether_a_model_loads_and_what_it_needs() {
    let folder = tempfile::TempDir::new().unwrap();
    let doctor = async |config: &Value, flags: &[&str]| {
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let (status, output) = Program::baton("doctor").arg(folder.path().to_str().unwrap()).args(flags).output().await;
        (status.success(), output)
    };
    // This is the shape of Llama 3.1 8B.
    let mut config = json!({"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256,
                            "num_hidden_layers": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072});
    let cases = [
        (&[][..], ["14.96 GiB, for 8,029,995,008", "16.00 GiB for a sequence", "adds 128.00 KiB"]),
        (&["--max-model-len=8K", "--kv-type=fp8", "--quantize=int8"], ["8.40 GiB", "516.00 MiB for", "adds 64.50 KiB"]),
    ];
    for (flags, figures) in cases {
        let (passed, output) = doctor(&config, flags).await;
        assert!(passed && figures.iter().all(|figure| output.contains(figure)), "{output}");
    }

    let refusals = [("--tp=64", "32 attention heads"), ("--max-model-len=1M", "131072")];
    for (flag, cause) in refusals {
        let (passed, output) = doctor(&config, &[flag]).await;
        assert!(!passed && finding(&output, "PROBLEM").0.contains(cause), "{output}");
    }
    // Qwen's GPTQ checkpoints have rules that change nothing.
    let rules = json!({"lm_head": {}, "-:.*attn.*": {}});
    config["quantization_config"] = json!({"quant_method": "gptq", "group_size": 128, "dynamic": rules});
    assert!(finding(&doctor(&config, &[]).await.1, " weights ").0.contains("at least 5.4"));
    std::fs::write(folder.path().join("model.safetensors.index.json"), r#"{"metadata": {"total_size": 7516192768}}"#)
        .unwrap();
    std::fs::write(folder.path().join("chat_template.jinja"), "{% if %}").unwrap();
    let (passed, output) = doctor(&config, &[]).await;
    assert!(
        passed && output.contains("about 7.00 GiB") && finding(&output, " chat ").0.starts_with("note"),
        "{output}"
    );

    config["hidden_act"] = "mish".into();
    let (passed, output) = doctor(&config, &[]).await;
    assert!(!passed && finding(&output, "PROBLEM").0.contains("hidden_act"), "{output}");
}
