//! Adapters as trainers use them: loaded when a request first names them, evicted, and replaced under one name.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use baton_fixtures::Fixture;
use baton_tests::{Client, Cluster, Model, Reply, Worker};
use futures::future::join_all;
use serde_json::{Value, json};
use tempfile::TempDir;

const KEYS: &str = "
- {name: ops, key: secret-ops, admin: true}
- {name: trainer, key: secret-trainer, models: ['test-model:*']}
- {name: guest, key: secret-guest, models: [test-model, step-1]}
";

/// Overwrites the files where they are, as a trainer that reuses its folder does.
fn install(model: &Model, adapter: &str, folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    for file in ["adapter_config.json", "adapter_model.safetensors"] {
        fs::write(folder.join(file), fs::read(model.folder.join("adapters").join(adapter).join(file)).unwrap())
            .unwrap();
    }
}

/// Sends what SkyRL's Tinker server does.
async fn complete(client: &Client, model: &str) -> Reply {
    let body = json!({
        "model": model, "prompt": Vec::from_iter(40..80), "n": 1, "seed": 1, "max_tokens": 4, "temperature": 1.0,
        "top_p": 1.0, "top_k": -1, "logprobs": true, "stream": false, "return_token_ids": true, "ignore_eos": true,
    });
    client.post("/v1/completions", &body).await
}

fn scores(reply: &Reply) -> Vec<f64> {
    let scores: Vec<f64> =
        serde_json::from_value(reply.ok()["choices"][0]["logprobs"]["token_logprobs"].take()).unwrap();
    assert_eq!(scores.len(), 4);
    scores
}

fn cached_tokens(reply: &Reply) -> u64 {
    reply.ok()["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0)
}

fn loads(worker: &Worker, name: &str) -> usize {
    worker.log().lines().filter(|line| line.contains(" loaded ") && line.contains(name)).count()
}

#[tokio::test]
async fn adapters_are_loaded_on_first_use_evicted_and_replaced() {
    let (model, scratch) = (Model::at(Fixture::named("llama3").folder), TempDir::new().unwrap());
    let (folder, keys) = (scratch.path().join("adapters"), scratch.path().join("keys.yaml"));
    fs::write(&keys, KEYS).unwrap();
    for (name, adapter) in [("step-1", "attention"), ("step-2", "everything"), ("run/step-3", "attention")] {
        install(&model, adapter, &folder.join(name));
    }
    install(&model, "attention", &scratch.path().join("outside"));
    symlink(scratch.path().join("outside"), folder.join("link")).unwrap();
    install(&model, "attention", &folder.join("damaged"));
    fs::write(folder.join("damaged/adapter_model.safetensors"), "cut").unwrap();

    let keys = format!("--keys={}", keys.display());
    let mut cluster = Cluster::start(&model, &[&keys, "--on-demand-adapters=2", "--disaggregate=always"]).await;
    cluster.router.client = cluster.router.with_key("secret-ops");
    let flags = [&*format!("--adapter-dir={}", folder.display())];
    let ((prefill, decode), mut plain) =
        tokio::join!(cluster.pair(&flags), async { cluster.another_router(&[&keys]).await });
    plain.client = plain.with_key("secret-ops");
    tokio::join!(plain.sees(&prefill), plain.sees(&decode));
    let router = &cluster.router;
    let (trainer, guest) = (router.with_key("secret-trainer"), router.with_key("secret-guest"));
    let assert_loaded = async |names: Value| {
        for worker in router.workers().await {
            assert_eq!(worker["adapters"], names);
        }
    };

    // Nothing is loaded without the flag, for a key that may not use it, or from outside the folder.
    assert_eq!(complete(&plain, "step-1").await.status, 404);
    assert_eq!(complete(&guest, "step-2").await.status, 404);
    let absolute = folder.join("step-1").display().to_string();
    for name in ["missing", "run", "link", "../outside", "./step-1", "step-1/", "step-1\0", &absolute] {
        assert_eq!(complete(&trainer, name).await.status, 404, "{name}");
    }
    let damaged = complete(&trainer, "damaged").await;
    assert!(damaged.status == 400 && damaged.text.contains("truncated"), "{damaged:?}");
    assert_loaded(json!([])).await;

    let names = ["step-1", "test-model:step-1"].repeat(4);
    let burst = join_all(names.iter().map(|name| complete(&guest, name))).await;
    let first = scores(&burst[0]);
    assert!(burst.iter().all(|reply| scores(reply) == first));
    assert_ne!(first, scores(&complete(&guest, Model::NAME).await));
    assert_eq!([&prefill, &decode].map(|worker| loads(worker, "step-1")), [1, 1]);

    // The adapter of an admin call is never evicted, and does not count.
    let load = json!({"lora_name": "policy", "lora_path": folder.join("policy")});
    install(&model, "attention", &folder.join("policy"));
    router.post("/load_lora_adapter", &load).await.ok();
    let second = scores(&complete(&trainer, "step-2").await);
    assert_ne!(first, second);
    complete(&trainer, "step-1").await.ok();
    assert_eq!(scores(&complete(&trainer, "run/step-3").await), first);
    assert_loaded(json!(["policy", "run/step-3", "step-1"])).await;
    assert_eq!(scores(&complete(&trainer, "step-2").await), second);
    assert_loaded(json!(["policy", "run/step-3", "step-2"])).await;

    // Rewritten files serve only once they are loaded again. Their scale is new, so they can have no pages yet.
    let before = complete(&trainer, "policy").await;
    assert!(scores(&before) == first && cached_tokens(&before) > 0);
    install(&model, "everything", &folder.join("policy"));
    let config = folder.join("policy/adapter_config.json");
    let mut settings: Value = serde_json::from_slice(&fs::read(&config).unwrap()).unwrap();
    settings["lora_alpha"] = 7.into();
    fs::write(config, settings.to_string()).unwrap();
    assert_eq!(scores(&complete(&trainer, "policy").await), first);
    assert_eq!(router.post("/v1/load_lora_adapter", &load).await.status, 400);
    router.post("/load_lora_adapter", &load).await.ok();
    let after = complete(&trainer, "policy").await;
    assert!(scores(&after) != first && cached_tokens(&after) == 0);
    cluster.finish().await;
}
