//! Tells a router whether a name that a client gave is an adapter in `--adapter-dir`. No step waits for the answer.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use baton_wire::internal::adapter_folder_server::{AdapterFolder, AdapterFolderServer};
use baton_wire::internal::{FindAdapterReply, FindAdapterRequest};
use serde_json::Value;
use tokio::sync::Semaphore;
use tonic::{Request, Response, Status};

/// Storage that hangs can take no more threads than this.
const LOOKUPS_AT_ONCE: usize = 8;
const MAX_CONFIG_BYTES: u64 = 1 << 20;

pub struct AdapterFinder {
    folder: Option<PathBuf>,
    turns: Arc<Semaphore>,
}

pub fn service(folder: Option<PathBuf>) -> AdapterFolderServer<AdapterFinder> {
    AdapterFolderServer::new(AdapterFinder { folder, turns: Arc::new(Semaphore::new(LOOKUPS_AT_ONCE)) })
}

#[tonic::async_trait]
impl AdapterFolder for AdapterFinder {
    async fn find(&self, call: Request<FindAdapterRequest>) -> Result<Response<FindAdapterReply>, Status> {
        let Some(folder) = self.folder.clone() else { return Ok(Response::new(FindAdapterReply::default())) };
        let turn = self.turns.clone().acquire_owned().await;
        let lookup = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            base_model_of(&folder, &call.get_ref().name)
        });
        let base_model = lookup.await.map_err(|error| Status::internal(error.to_string()))?;
        Ok(Response::new(FindAdapterReply { base_model }))
    }
}

/// Gives `None` unless `name` is the one plain spelling of an adapter's folder inside `folder`.
fn base_model_of(folder: &Path, name: &str) -> Option<String> {
    if name.split('/').any(|part| part.is_empty() || part.starts_with('.')) {
        return None;
    }
    let folder = folder.canonicalize().ok()?;
    let adapter = folder.join(name).canonicalize().ok().filter(|adapter| adapter.starts_with(&folder))?;
    let config = Some(adapter.join("adapter_config.json")).filter(|config| config.is_file())?;
    // Loading the adapter says what is wrong with a file that cannot be read here.
    let read = |file: File| serde_json::from_reader(BufReader::new(file.take(MAX_CONFIG_BYTES))).ok();
    let config: Option<Value> = File::open(config).ok().and_then(read);
    Some(config.unwrap_or_default()["base_model_name_or_path"].as_str().unwrap_or_default().to_owned())
}
