//! Models by hub name, from a small hub on loopback.

use std::collections::BTreeSet;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Mutex};

use axum::Json;
use axum::extract::{Path, State};
use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use axum::routing::get;
use baton_tests::{Ask, Host, Model, Program, Router, prompt, single_worker_answers};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpListener;

use crate::command_line::{fails_with, make_unsupported};

const NAME: &str = "example/tiny";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

/// One repository. `main` has three shards, and the tag `old` has other weights in one file.
struct Hub {
    revisions: [(&'static str, String, Model); 2],
    /// The path of each request, and whether it fetched a file's contents.
    requests: Mutex<Vec<(String, bool)>>,
    cache: TempDir,
    url: String,
}

type Shared = State<Arc<Hub>>;

impl Hub {
    async fn start() -> Arc<Self> {
        let main = Model::tiny().sharded(3);
        for unneeded in ["README.md", "pytorch_model.bin", "consolidated.safetensors"] {
            fs::write(main.folder.join(unneeded), unneeded).unwrap();
        }
        fs::create_dir(main.folder.join("additional_chat_templates")).unwrap();
        fs::write(main.folder.join(TOOL_TEMPLATE), "{{ tools }}").unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let hub = Arc::new(Self {
            revisions: [("main", "a".repeat(40), main), ("old", "b".repeat(40), Model::tiny_sibling())],
            requests: Mutex::default(),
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

async fn listing(State(hub): Shared, Path(revision): Path<String>) -> Result<Json<Value>, StatusCode> {
    let folder = &hub.find(&revision, "listing", false)?.1.folder;
    let names = fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    let files = names.chain([TOOL_TEMPLATE.into()]).filter(|name| folder.join(name).is_file());
    Ok(Json(files.map(|path| json!({"type": "file", "oid": "", "size": 0, "path": path})).collect()))
}

async fn file(
    State(hub): Shared,
    method: Method,
    Path((revision, file)): Path<(String, String)>,
) -> Result<impl IntoResponse, StatusCode> {
    let (commit, model) = hub.find(&revision, &file, method == Method::GET)?;
    let bytes = fs::read(model.folder.join(file)).map_err(|_| StatusCode::NOT_FOUND)?;
    let tag = BuildHasherDefault::<DefaultHasher>::default().hash_one(&bytes);
    Ok(([("etag", format!("\"{tag:x}\"")), ("x-repo-commit", commit.to_owned())], bytes))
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
    let (folder, shard) = (&hub.revisions[0].2.folder, "model-00003-of-00003.safetensors");
    fs::rename(folder.join(shard), folder.join("aside")).unwrap();
    fails_with(hub.baton("download").arg(NAME), &[NAME, shard]).await;
    fs::rename(folder.join("aside"), folder.join(shard)).unwrap();
    hub.take_requests();
    assert!(hub.baton("download").arg(NAME).output().await.0.success());
    assert_eq!(hub.take_fetched(), [shard]);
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
