//! Models by hub name, from a small hub on loopback.

use std::collections::{BTreeSet, VecDeque};
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use axum::Json;
use axum::body::Body;
use axum::extract::{Path, RawQuery, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use baton_tests::{Ask, Host, Model, Program, Router, prompt, single_worker_answers};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpListener;

use crate::command_line::{fails_with, make_unsupported};

const NAME: &str = "example/tiny";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

const WEIGHTS: &str = "model.safetensors";

/// What goes wrong with one fetch of a file.
#[derive(Clone, Copy)]
enum Fault {
    /// An error page, with a request to wait a second.
    Status(u16),
    /// The connection ends after 1,000 bytes.
    Cut,
    /// The connection falls silent after 1,000 bytes.
    Stall,
    FlippedBit,
    IgnoredRange,
}

/// One repository. `main` has three shards, and the tag `old` has other weights in one file.
struct Hub {
    revisions: [(&'static str, String, Model); 2],
    /// The path of each request, and whether it fetched a file's contents.
    requests: Mutex<Vec<(String, bool)>>,
    /// Those still to come, and the file that each waits for.
    faults: Mutex<VecDeque<(&'static str, Fault)>>,
    /// The byte from which each fetch of the single weights file was asked.
    starts: Mutex<Vec<usize>>,
    cache: TempDir,
    url: String,
}

type Shared = State<Arc<Hub>>;

impl Hub {
    async fn start() -> Arc<Self> {
        let main = Model::tiny().sharded(3);
        for unneeded in ["README.md", "pytorch_model.bin", "consolidated.safetensors", "tokenizer.model"] {
            fs::write(main.folder.join(unneeded), unneeded).unwrap();
        }
        fs::create_dir(main.folder.join("additional_chat_templates")).unwrap();
        fs::write(main.folder.join(TOOL_TEMPLATE), "{{ tools }}").unwrap();
        Self::with(main).await
    }

    async fn with(main: Model) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let hub = Arc::new(Self {
            revisions: [("main", "a".repeat(40), main), ("old", "b".repeat(40), Model::tiny_sibling())],
            requests: Mutex::default(),
            faults: Mutex::default(),
            starts: Mutex::default(),
            cache: TempDir::new().unwrap(),
            url: format!("http://{}", listener.local_addr().unwrap()),
        });
        let routes = axum::Router::new()
            .route(&format!("/api/models/{NAME}/revision/{{revision}}"), get(commit))
            .route(&format!("/api/models/{NAME}/tree/{{revision}}"), get(listing))
            .route(&format!("/{NAME}/resolve/{{revision}}/{{*file}}"), get(file));
        tokio::spawn(axum::serve(listener, routes.with_state(hub.clone())).into_future());
        hub
    }

    fn baton(&self, subcommand: &str) -> Program {
        // No token of the person who runs the tests goes to this hub.
        let program = Program::baton(subcommand).env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1").env("HF_HUB_OFFLINE", "0");
        program.env("HF_ENDPOINT", &self.url).env("HF_HUB_CACHE", self.cache.path())
    }

    fn find(&self, revision: &str, path: &str, is_fetch: bool) -> Result<(&str, &Model), StatusCode> {
        self.requests.lock().unwrap().push((path.to_owned(), is_fetch));
        let found = self.revisions.iter().find(|(name, commit, _)| revision == *name || revision == commit);
        found.map(|(_, commit, model)| (commit.as_str(), model)).ok_or(StatusCode::NOT_FOUND)
    }

    fn plan(&self, file: &'static str, faults: &[Fault]) {
        self.faults.lock().unwrap().extend(faults.iter().map(|&fault| (file, fault)));
    }

    fn download_old(&self) -> Program {
        self.baton("download").args(&[NAME, "--revision", "old"]).env("HF_HUB_DOWNLOAD_TIMEOUT", "3")
    }

    fn old_file(&self, file: &str) -> PathBuf {
        self.cache.path().join("models--example--tiny/snapshots").join("b".repeat(40)).join(file)
    }

    async fn assert_downloads_old(&self) {
        let (status, output) = self.download_old().output().await;
        assert!(status.success(), "{output}");
        for file in ["config.json", "tokenizer.json", "tokenizer_config.json", WEIGHTS] {
            let original = fs::read(self.revisions[1].2.folder.join(file)).unwrap();
            assert!(fs::read(self.old_file(file)).unwrap() == original, "{file} differs");
        }
    }

    fn take_requests(&self) -> Vec<(String, bool)> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }

    fn take_fetched(&self) -> Vec<String> {
        self.take_requests().into_iter().filter_map(|(path, is_fetch)| is_fetch.then_some(path)).collect()
    }
}

async fn commit(State(hub): Shared, Path(revision): Path<String>) -> Result<Json<Value>, StatusCode> {
    Ok(Json(json!({"sha": hub.find(&revision, "commit", false)?.0})))
}

/// In two pages.
async fn listing(
    State(hub): Shared,
    Path(revision): Path<String>,
    RawQuery(query): RawQuery,
) -> Result<Response, StatusCode> {
    let folder = &hub.find(&revision, "listing", false)?.1.folder;
    let names = fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    let names: BTreeSet<_> = names.chain([TOOL_TEMPLATE.into()]).filter(|name| folder.join(name).is_file()).collect();
    let hex = |hash: &[u8]| hash.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let entry = |path: String| {
        let bytes = fs::read(folder.join(&path)).unwrap();
        let in_git = [format!("blob {}\0", bytes.len()).as_bytes(), &bytes].concat();
        let large = path.ends_with(".safetensors").then(|| json!({"oid": hex(digest(&SHA256, &bytes).as_ref())}));
        let oid = hex(digest(&SHA1_FOR_LEGACY_USE_ONLY, &in_git).as_ref());
        json!({"type": "file", "oid": oid, "size": bytes.len(), "path": path, "lfs": large})
    };
    let files: Vec<Value> = names.into_iter().map(entry).collect();
    let next = [("link", format!("<{}/page?cursor=2>; rel=\"next\"", hub.url))];
    Ok(match query.as_deref() {
        Some("cursor=2") => Json(&files[2..]).into_response(),
        _ => (next, Json(&files[..2])).into_response(),
    })
}

async fn file(
    State(hub): Shared,
    headers: HeaderMap,
    Path((revision, file)): Path<(String, String)>,
) -> Result<Response, StatusCode> {
    let mut bytes = fs::read(hub.find(&revision, &file, true)?.1.folder.join(&file)).unwrap();
    let range = headers.get("range").map(|range| range.to_str().unwrap().trim_matches(|c: char| !c.is_ascii_digit()));
    let start = range.map_or(0, |start| start.parse().unwrap());
    if file == WEIGHTS {
        hub.starts.lock().unwrap().push(start);
    }
    let fault = hub.faults.lock().unwrap().pop_front_if(|(name, _)| *name == file).map(|(_, fault)| fault);
    let status = if start > 0 { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
    let first_part = || stream::iter([Ok(bytes[start..][..1000].to_vec())]);
    Ok(match fault {
        None => (status, bytes.split_off(start)).into_response(),
        Some(Fault::IgnoredRange) => bytes.into_response(),
        Some(Fault::Status(code)) => {
            (StatusCode::from_u16(code).unwrap(), [("retry-after", "1")], "an error page").into_response()
        }
        Some(Fault::FlippedBit) => {
            *bytes.last_mut().unwrap() ^= 1;
            (status, bytes.split_off(start)).into_response()
        }
        Some(Fault::Cut) => {
            // The pause lets the first part leave before the connection ends.
            let cut = stream::once(tokio::time::sleep(Duration::from_millis(100))).map(|()| Err("cut"));
            (status, Body::from_stream(first_part().chain(cut))).into_response()
        }
        Some(Fault::Stall) => (status, Body::from_stream(first_part().chain(stream::pending()))).into_response(),
    })
}

#[tokio::test]
async fn a_sharded_model_is_fetched_once_and_then_served_with_no_network() {
    let hub = Hub::start().await;
    let together = [(); 3].map(|()| hub.baton("download").arg(NAME).output());
    for (status, output) in futures::future::join_all(together).await {
        assert!(status.success() && output.trim().ends_with(&"a".repeat(40)), "{output}");
    }
    let fetched = hub.take_fetched();
    let shards = (1..=3).map(|index| format!("model-0000{index}-of-00003.safetensors"));
    let small =
        ["config.json", "model.safetensors.index.json", "tokenizer.json", "tokenizer_config.json", TOOL_TEMPLATE];
    assert_eq!(fetched.len(), 8, "{fetched:?}");
    assert_eq!(BTreeSet::from_iter(fetched), shards.chain(small.map(String::from)).collect());

    let serve = Router::spawn(Host::LOOPBACK, hub.baton("serve").arg(NAME));
    serve.answers("/ready").await;
    assert_eq!(serve.get("/v1/models").await.ok()["data"][0]["id"], NAME);
    let ask = [Ask::new(prompt(1, 50))];
    serve.generate(&ask[0]).await.assert_same(&single_worker_answers(&Model::tiny(), &ask).await[0]);
    assert_eq!(hub.take_requests(), []);
    serve.settle().await;
}

#[tokio::test]
async fn a_sliced_model_needs_no_index_and_a_tokenizer_comes_in_the_form_that_it_has() {
    let folder = TempDir::new().unwrap();
    baton_fixtures::retrained(&baton_fixtures::Fixture::named("grok2").folder, folder.path(), 1).unwrap();
    for tokenizer in ["tokenizer.tok.json", "tokenizer.model"] {
        fs::write(folder.path().join(tokenizer), tokenizer).unwrap();
    }
    fs::remove_file(folder.path().join("expected.json")).unwrap();
    let hub = Hub::with(Model::at(folder.path())).await;
    for files in [fs::read_dir(folder.path()).unwrap().count(), 0] {
        let (status, output) = hub.baton("download").arg(NAME).output().await;
        assert!(status.success(), "{output}");
        assert_eq!(hub.take_fetched().len(), files);
    }
}

#[tokio::test]
async fn serve_fetches_a_revision_and_a_draft_model() {
    let hub = Hub::start().await;
    let serve =
        Router::spawn(Host::LOOPBACK, hub.baton("serve").args(&[NAME, "--revision", "old", "--speculate", NAME]));
    serve.answers("/ready").await;
    let ask = [Ask::new(prompt(1, 50))];
    serve.generate(&ask[0]).await.assert_same(&single_worker_answers(&hub.revisions[1].2, &ask).await[0]);
    assert_eq!(hub.take_fetched().iter().filter(|file| file.ends_with(".safetensors")).count(), 4);
    serve.settle().await;
}

#[tokio::test]
async fn an_interrupted_download_goes_on_with_the_missing_shard() {
    let hub = Hub::start().await;
    let shard = "model-00003-of-00003.safetensors";
    // The pause lets the other shards arrive.
    hub.plan(shard, &[Fault::Status(503), Fault::Status(503), Fault::Status(404)]);
    let (status, output) = hub.baton("download").arg(NAME).output().await;
    assert!(!status.success() && output.contains(&format!("the hub has no {shard}")), "{output}");
    hub.take_requests();
    assert!(hub.baton("download").arg(NAME).output().await.0.success());
    assert_eq!(hub.take_fetched(), [shard]);
}

#[tokio::test]
async fn a_cut_a_stall_and_a_rate_limit_cost_no_bytes() {
    let (hub, started) = (Hub::start().await, Instant::now());
    hub.plan(WEIGHTS, &[Fault::Cut, Fault::Status(429), Fault::Stall, Fault::Status(503)]);
    hub.assert_downloads_old().await;
    assert_eq!(*hub.starts.lock().unwrap(), [0, 1000, 1000, 2000, 2000]);
    assert!(started.elapsed() > Duration::from_secs(5), "it did not wait as it was asked to");
}

#[tokio::test]
async fn wrong_bytes_never_enter_the_cache() {
    let hub = Hub::start().await;
    for (file, faults, cause) in [
        ("tokenizer_config.json", &[Fault::Status(403)][..], "hf auth login"),
        ("tokenizer_config.json", &[Fault::FlippedBit; 5], "another hash"),
        (WEIGHTS, &[Fault::Status(429); 5], "429"),
    ] {
        hub.plan(file, faults);
        let (status, output) = hub.download_old().output().await;
        assert!(!status.success() && output.lines().last().unwrap().contains(cause), "{output}");
        assert!(!hub.old_file(file).exists());
    }
    hub.plan(WEIGHTS, &[Fault::Cut, Fault::FlippedBit, Fault::Cut, Fault::IgnoredRange]);
    hub.assert_downloads_old().await;
    assert!(hub.starts.lock().unwrap().ends_with(&[0, 1000, 0, 1000]));
}

#[tokio::test]
async fn a_snapshot_of_another_program_is_completed_and_mended_once() {
    let hub = Hub::start().await;
    hub.assert_downloads_old().await;
    fs::remove_dir_all(hub.cache.path().join("models--example--tiny/.baton-v1")).unwrap();
    fs::remove_file(hub.old_file("tokenizer_config.json")).unwrap();
    fs::write(hub.old_file("tokenizer.json"), "an error page").unwrap();
    // Without the hub, what is there is used.
    hub.plan("tokenizer.json", &[Fault::Status(503)]);
    let (status, output) = hub.download_old().output().await;
    assert!(status.success() && output.contains("may not be all of them"), "{output}");

    hub.take_requests();
    hub.assert_downloads_old().await;
    assert_eq!(hub.take_fetched(), ["tokenizer.json"]);
    hub.assert_downloads_old().await;
    assert_eq!(hub.take_requests(), []);
}

#[tokio::test]
async fn the_single_weights_file_wins_over_a_leftover_index() {
    let hub = Hub::start().await;
    let index = "model.safetensors.index.json";
    fs::copy(hub.revisions[0].2.folder.join(index), hub.revisions[1].2.folder.join(index)).unwrap();
    hub.assert_downloads_old().await;
}

#[tokio::test]
async fn an_unsupported_architecture_is_refused_before_its_weights_are_fetched() {
    let hub = Hub::start().await;
    hub.revisions[0].2.clone().edited("config.json", make_unsupported);
    fails_with(hub.baton("serve").arg(NAME), &[NAME, "amba"]).await;
    assert!(!hub.take_fetched().iter().any(|file| file.ends_with(".safetensors")));
}

#[tokio::test]
async fn what_the_hub_lacks_is_named() {
    let hub = Hub::start().await;
    fails_with(hub.baton("serve").arg("example/absent"), &["example/absent"]).await;
    fails_with(hub.baton("serve").args(&[NAME, "--revision", "v9"]), &[NAME, "v9"]).await;
    hub.take_requests();
    fails_with(hub.baton("serve").arg(NAME).env("HF_HUB_OFFLINE", "1"), &[NAME, "HF_HUB_OFFLINE"]).await;
    assert_eq!(hub.take_requests(), []);
}

#[tokio::test]
async fn the_doctor_checks_a_model_without_fetching_its_weights() {
    let hub = Hub::start().await;
    let (status, output) = hub.baton("doctor").arg(NAME).output().await;
    assert!(status.success() && output.contains("llama loads"), "{output}");
    assert!(hub.take_fetched().iter().all(|file| !file.ends_with(".safetensors")));

    // What it left in the cache is not taken for a whole model.
    assert!(hub.baton("download").arg(NAME).output().await.0.success());
    assert_eq!(hub.take_fetched().iter().filter(|file| file.ends_with(".safetensors")).count(), 3);
}
