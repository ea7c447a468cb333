//! Admin calls that load and unload adapters hold while workers and routers are replaced.

use std::fs;
use std::path::{Path, PathBuf};

use baton_fixtures::Fixture;
use baton_tests::{Answer, Ask, Cluster, Model, Reply, Router, until};
use serde_json::json;
use tempfile::TempDir;
use tonic::Code;

const NAME: &str = "tuned";

fn model() -> Model {
    Model::at(Fixture::named("llama3").folder)
}

fn adapters() -> PathBuf {
    model().folder.join("adapters")
}

fn from_folder(folder: &Path) -> String {
    format!("--adapter-dir={}", folder.display())
}

fn at_start(adapter: &str) -> String {
    format!("--adapters={NAME}={}", adapters().join(adapter).display())
}

fn base_ask() -> Ask {
    Ask::new((40..80).collect())
}

fn ask() -> Ask {
    let mut ask = base_ask();
    ask.0.model = NAME.into();
    ask
}

/// The answer of one worker that was started with the adapter.
async fn expected(adapter: &str, ask: &Ask) -> Answer {
    let router = Router::serve(&model(), &["--prefill=0", "--decode=0", "--both=1", &at_start(adapter)]).await;
    router.generate(ask).await
}

async fn load(router: &Router, path: &str) -> Reply {
    router.post("/v1/load_lora_adapter", &json!({"lora_name": NAME, "lora_path": path})).await
}

async fn unload(router: &Router) -> Reply {
    router.post("/v1/unload_lora_adapter", &json!({"lora_name": NAME})).await
}

/// Both workers must have the adapter for a request to be split.
async fn assert_split(router: &Router, expected: &Answer) {
    let is_split = async || {
        let Ok(answer) = router.try_generate(&ask()).await else { return false };
        answer.assert_same(expected);
        let request = &router.get("/v1/cluster/requests").await.ok()["requests"][0];
        request["prefill_worker"] != request["decode_worker"]
    };
    until("both workers to serve the adapter", is_split).await;
}

async fn assert_gone(router: &Router) {
    let is_gone = async || {
        router.workers().await.iter().all(|worker| worker["adapters"] == json!([]))
            && router.try_generate(&ask()).await.is_err_and(|status| status.code() == Code::NotFound)
    };
    until("the adapter to be gone", is_gone).await;
}

#[tokio::test]
async fn a_loaded_adapter_outlives_every_worker_and_router() {
    let (ask, cluster) = (ask(), Cluster::split(&model()).await);
    let (first, second) = tokio::join!(expected("everything", &ask), expected("attention", &ask));
    assert!(first.difference(&second).is_some());
    let (prefill, decode) = cluster.pair(&[&from_folder(&adapters())]).await;
    let replace_workers = async |router: &Router| {
        prefill.kill();
        decode.kill();
        prefill.respawn();
        decode.respawn();
        tokio::join!(router.sees(&prefill), router.sees(&decode));
    };

    let called = cluster.another_router(&["--disaggregate", "always"]).await;
    tokio::join!(called.sees(&prefill), called.sees(&decode));
    load(&called, "everything").await.ok();
    assert_split(&called, &first).await;
    replace_workers(&called).await;
    assert_split(&called, &first).await;

    // A router that starts later has only the workers to learn from.
    drop(called);
    let router = &cluster.router;
    router.process.respawn();
    router.answers("/health").await;
    assert_split(router, &first).await;
    replace_workers(router).await;
    assert_split(router, &first).await;

    unload(router).await.ok();
    assert_gone(router).await;
    replace_workers(router).await;
    assert_gone(router).await;

    load(router, "attention").await.ok();
    assert_split(router, &second).await;

    let replacement = json!({"lora_name": NAME, "lora_path": "everything", "load_inplace": true});
    let keep_asking = async { while router.generate(&ask).await.difference(&second).is_none() {} };
    tokio::join!(async { router.post("/v1/load_lora_adapter", &replacement).await.ok() }, keep_asking);
    assert_split(router, &first).await;
    cluster.finish().await;
}

#[tokio::test]
async fn a_call_outranks_the_flag_on_a_restarted_worker() {
    let (expected, cluster) = (expected("attention", &ask()).await, Cluster::split(&model()).await);
    let (_prefill, decode) = cluster.pair(&[&at_start("attention")]).await;
    unload(&cluster.router).await.ok();
    cluster.restart(&decode).await;
    assert_gone(&cluster.router).await;

    // With no --adapter-dir, only the flag's own folder may be loaded.
    let path = |adapter| adapters().join(adapter).display().to_string();
    assert_eq!(load(&cluster.router, &path("everything")).await.status, 400);
    load(&cluster.router, &path("attention")).await.ok();
    cluster.restart(&decode).await;
    assert_split(&cluster.router, &expected).await;
    cluster.finish().await;
}

#[tokio::test]
async fn files_that_have_changed_are_not_served_under_the_old_name() {
    let folder = TempDir::new().unwrap();
    let install = |adapter: &str| {
        for file in ["adapter_config.json", "adapter_model.safetensors"] {
            fs::copy(adapters().join(adapter).join(file), folder.path().join(file)).unwrap();
        }
    };
    install("attention");
    let (expected, cluster) = (expected("attention", &ask()).await, Cluster::split(&model()).await);
    let (router, worker) = (&cluster.router, cluster.worker("both", &[&from_folder(folder.path())]).await);
    load(router, ".").await.ok();

    install("everything");
    cluster.restart(&worker).await;
    assert_eq!(router.try_generate(&ask()).await.unwrap_err().code(), Code::Unavailable);
    router.generate(&base_ask()).await;

    install("attention");
    until("the adapter to be back", async || router.status(&format!("/v1/models/{NAME}")).await == Some(200)).await;
    router.generate(&ask()).await.assert_same(&expected);
    cluster.finish().await;
}

#[tokio::test]
async fn a_worker_that_cannot_follow_a_replacement_does_not_serve_its_flags_adapter() {
    // Both ways round, since neither digest may win by its order.
    for (old, new) in [("attention", "everything"), ("everything", "attention")] {
        let (expected, cluster) = (expected(new, &ask()).await, Cluster::start(&model(), &[]).await);
        let (router, able) =
            (&cluster.router, cluster.worker("both", &[&at_start(old), &from_folder(&adapters())]).await);
        unload(router).await.ok();
        load(router, new).await.ok();

        let unable = cluster.worker("both", &[&at_start(old)]).await;
        router.generate(&ask()).await.assert_same(&expected);
        until("the old adapter to go", async || router.view(&unable).await["adapters"] == json!([])).await;
        able.stop().await;
        assert_eq!(router.try_generate(&ask()).await.unwrap_err().code(), Code::Unavailable);
        cluster.finish().await;
    }
}

#[tokio::test]
async fn a_stream_moves_to_a_later_worker_and_ends_as_it_began_though_its_adapter_is_replaced_and_unloaded() {
    let ask = ask().tokens(200).seeded(1).choices(32);
    let expected = expected("everything", &ask).await;
    let cluster = Cluster::start(&model(), &["--worker-timeout-ms", "600000"]).await;
    let (router, flags) = (&cluster.router, [&*from_folder(&adapters()), "--max-running=32"]);
    let doomed = cluster.worker("both", &flags).await;
    load(router, "everything").await.ok();
    let mut stream = doomed.crawl(router.open(&ask)).await;
    doomed.crawl(stream.read(1)).await;

    let heir = doomed.crawl(cluster.worker("both", &flags)).await;
    heir.freeze();
    doomed.kill();
    until("the stream to move", async || router.failovers().await == 1).await;
    let received = router.metric("baton_generated_tokens_total").await as usize;
    heir.crawl(stream.read(received + 1)).await;
    let replacement = json!({"lora_name": NAME, "lora_path": "attention"});
    heir.crawl(router.post("/load_lora_adapter", &replacement)).await.ok();
    heir.crawl(unload(router)).await.ok();
    assert_eq!(router.metric("baton_requests_open").await, 1.0);
    heir.thaw();
    stream.finish().await.assert_same(&expected);
    cluster.finish().await;
}
