//! Pages outlive their worker in a folder or in Redis, and any doubt about one is a miss.

use std::fs;
use std::path::{Path, PathBuf};

use baton_tests::{Ask, Cluster, Host, Model, Redis, Router, Worker, prompt};
use serde_json::json;
use tempfile::TempDir;

/// On a loaded machine the usual deadline would turn hits into misses.
const PATIENT: [&str; 2] = ["--cache-deadline-ms", "60000"];
const FAILURES: &str = "baton_worker_storage_failures_total";

pub fn tier(folder: &TempDir) -> [&str; 4] {
    ["--cache-dir", folder.path().to_str().unwrap(), PATIENT[0], PATIENT[1]]
}

/// Sixty whole pages, and the token that a worker always runs itself.
fn ask() -> Ask {
    Ask::new(prompt(1, 961)).seeded(1).tokens(8)
}

async fn survives_a_restart(flags: &[&str]) {
    let cluster = Cluster::split(&Model::tiny()).await;
    let (router, (prefill, decode)) = (&cluster.router, cluster.pair(flags).await);
    let cold = router.generate(&ask().salted("ours")).await;
    assert_eq!(cold.usage.cached_tokens, 0);

    tokio::join!(prefill.stop(), decode.stop());
    tokio::join!(cluster.restart(&prefill), cluster.restart(&decode));
    for (salt, cached) in [("", 0), ("theirs", 0), ("ours", 960)] {
        let answer = router.generate(&ask().salted(salt)).await;
        answer.assert_same(&cold);
        assert_eq!(answer.usage.cached_tokens, cached, "with salt {salt:?}");
    }
    cluster.finish().await;
}

#[tokio::test]
async fn a_folder_keeps_pages_across_a_restart_for_the_same_salt_only() {
    let folder = TempDir::new().unwrap();
    survives_a_restart(&tier(&folder)).await;
}

#[tokio::test]
async fn redis_keeps_pages_across_a_restart_for_the_same_salt_only() {
    let redis = Redis::start().await;
    survives_a_restart(&["--cache-redis", &redis.url, PATIENT[0], PATIENT[1]]).await;
}

/// Thirty shared pages, then ten of its own and a last token.
fn chat(turn: u64) -> Ask {
    Ask::new([prompt(0, 480), prompt(turn, 161)].concat()).tokens(1)
}

#[tokio::test]
async fn a_shared_prefix_outlasts_a_full_folder_and_a_redis_that_is_emptied() {
    let (folder, redis) = (TempDir::new().unwrap(), Redis::start().await);
    let cluster = Cluster::start(&Model::tiny(), &[]).await;
    let cap = (80 * Model::TINY_PAGE_BYTES).to_string();
    let places = [
        [&tier(&folder)[..], &["--cache-dir-size", &cap]].concat(),
        vec!["--cache-redis", &redis.url, PATIENT[0], PATIENT[1]],
    ];
    for flags in places {
        let worker = cluster.worker("both", &flags).await;
        for turn in 1..=12 {
            cluster.router.generate(&chat(turn)).await;
            if turn == 6 {
                cluster.router.settle().await;
                redis.flush().await;
            }
        }
        worker.stop().await;
        cluster.restart(&worker).await;
        assert_eq!(cluster.router.generate(&chat(12)).await.usage.cached_tokens, 640, "{}", flags[0]);
        cluster.router.settle().await;
    }
    cluster.finish().await;
}

#[tokio::test]
async fn a_disk_that_fills_below_the_cap_makes_room_for_new_pages() {
    let (folder, model) = (TempDir::new().unwrap(), Model::tiny());
    // A small file system that only this process sees. An entry takes a little more than its page.
    let mount = format!(r#"mount -t tmpfs -o size={} tmpfs "$0" && exec "$@""#, 150 * Model::TINY_PAGE_BYTES);
    let program =
        model.served_by("serve").args(&["--prefill", "0", "--decode", "0", "--both", "1"]).args(&tier(&folder));
    let router =
        Router::spawn(Host::LOOPBACK, program.under(&["unshare", "-rm", "sh", "-c", &mount, tier(&folder)[1]]));
    router.answers("/ready").await;
    let ask = |seed| Ask::new(prompt(seed, 641)).tokens(1);
    let from_storage = async |seed| {
        router.settle().await;
        router.post("/flush_cache", &json!({})).await.ok();
        router.generate(&ask(seed)).await.usage.cached_tokens
    };
    for seed in 1..=5 {
        assert_eq!(from_storage(seed).await, 0);
    }
    assert_eq!([from_storage(5).await, from_storage(1).await], [640, 0]);
}

#[tokio::test]
async fn another_model_or_arithmetic_finds_nothing_in_a_shared_folder() {
    let folder = TempDir::new().unwrap();
    let cluster = Cluster::start(&Model::tiny(), &[]).await;
    let other_rotation = Model::tiny().edited("config.json", |config| config["rope_theta"] = 500_000.0.into());
    let turns: [(&Model, &[&str], u32); 5] = [
        (&cluster.model, &[], 0),
        (&Model::tiny_sibling(), &[], 0),
        (&other_rotation, &[], 0),
        (&cluster.model, &["--quantize", "int8"], 0),
        (&Model::tiny(), &[], 960),
    ];
    for (turn, (model, flags, cached)) in turns.into_iter().enumerate() {
        let worker = Worker::spawn(Host::LOOPBACK, &cluster.etcd.url, model, "both", &[&tier(&folder), flags].concat());
        cluster.router.sees(&worker).await;
        assert_eq!(cluster.router.generate(&ask()).await.usage.cached_tokens, cached, "in turn {turn}");
        cluster.router.settle().await;
        worker.stop().await;
    }
    cluster.finish().await;
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let is_page = |path: &PathBuf| path.metadata().unwrap().len() >= Model::TINY_PAGE_BYTES;
    paths
        .flat_map(|path| if path.is_dir() { entries(&path) } else { Vec::from_iter(Some(path).filter(is_page)) })
        .collect()
}

#[tokio::test]
async fn a_damaged_entry_is_a_counted_miss() {
    let damages: [fn(&mut [Vec<u8>]); 3] =
        [|files| files[0].truncate(100), |files| *files[0].last_mut().unwrap() ^= 1, |files| files.swap(0, 1)];
    let cluster = Cluster::start(&Model::tiny(), &[]).await;
    for damage in damages {
        let folder = TempDir::new().unwrap();
        let flags = tier(&folder);
        let worker = cluster.worker("both", &flags).await;
        let cold = cluster.router.generate(&ask()).await;
        worker.stop().await;

        let paths = entries(folder.path());
        assert_eq!(paths.len(), 60);
        let mut files: Vec<Vec<u8>> = paths.iter().map(|path| fs::read(path).unwrap()).collect();
        damage(&mut files);
        paths.iter().zip(files).for_each(|(path, bytes)| fs::write(path, bytes).unwrap());

        cluster.restart(&worker).await;
        let answer = cluster.router.generate(&ask()).await;
        answer.assert_same(&cold);
        assert!(answer.usage.cached_tokens < 960);
        assert!(worker.probes.metric(r#"baton_worker_storage_pages_total{result="damaged"}"#).await > 0.0);
        cluster.router.settle().await;
    }
    cluster.finish().await;
}

#[tokio::test]
async fn a_frozen_or_dead_redis_is_a_counted_miss() {
    let (redis, cluster) = (Redis::start().await, Cluster::start(&Model::tiny(), &[]).await);
    let worker = cluster.worker("both", &["--cache-redis", &redis.url]).await;
    let expected = cluster.router.generate(&ask()).await;
    redis.process.freeze();
    cluster.router.generate(&ask().salted("frozen")).await.assert_same(&expected);
    redis.process.kill();
    cluster.router.generate(&ask().salted("dead")).await.assert_same(&expected);
    worker.until("to count an error", async || worker.probes.metric(FAILURES).await > 0.0).await;
    cluster.finish().await;
}

#[tokio::test]
async fn a_write_that_fails_is_counted_and_changes_no_answer() {
    let (folder, cluster) = (TempDir::new().unwrap(), Cluster::start(&Model::tiny(), &[]).await);
    let cache = folder.path().join("cache");
    let worker = cluster.worker("both", &["--cache-dir", cache.to_str().unwrap()]).await;
    // Permissions would not stop root; a file in the folder's place does.
    fs::rename(&cache, folder.path().join("aside")).unwrap();
    fs::write(&cache, "").unwrap();
    let first = cluster.router.generate(&ask()).await;
    worker.until("to count a failure", async || worker.probes.metric(FAILURES).await > 0.0).await;
    worker
        .until("to count its pages", async || cluster.router.figure(&worker, "/storage/pages_dropped").await >= 60)
        .await;
    assert!(cluster.router.figure(&worker, "/storage/failures").await > 0);
    assert!(worker.probes.metric(r#"baton_worker_storage_pages_total{result="dropped"}"#).await >= 60.0);
    cluster.router.post("/flush_cache", &json!({})).await.ok();
    cluster.router.generate(&ask()).await.assert_same(&first);
    cluster.finish().await;
}

#[tokio::test]
async fn an_adapters_pages_go_by_its_weights_and_never_by_its_name() {
    let folder = TempDir::new().unwrap();
    let model = Model::at(concat!(env!("CARGO_MANIFEST_DIR"), "/../models/fixtures/llama3"));
    let cluster = Cluster::start(&model, &[]).await;
    let turns = [
        ("attention", "tuned", "", 0),
        ("attention", Model::NAME, "tuned", 0),
        ("everything", "tuned", "", 0),
        ("attention", "tuned", "", 80),
    ];
    for (weights, served_name, salt, cached) in turns {
        let adapter = format!("tuned={}/adapters/{weights}", model.path());
        let worker = cluster.worker("both", &[&tier(&folder)[..], &["--adapters", &adapter]].concat()).await;
        let mut ask = Ask::new((1..=81).collect()).tokens(4).salted(salt);
        ask.0.model = served_name.to_owned();
        assert_eq!(cluster.router.generate(&ask).await.usage.cached_tokens, cached, "{weights} as {served_name}");
        cluster.router.settle().await;
        worker.stop().await;
    }
    cluster.finish().await;
}
