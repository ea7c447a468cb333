//! The names of models that have lately had a worker. They outlive the workers' own records, so that a router which
//! starts while a model is scaled to zero still knows it.

use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use etcd_client::{Client, GetOptions, KeyValue};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::SetupError;
use crate::etcd::EtcdClient;

/// How long a model stays known after its last worker.
pub const MODEL_MEMORY: Duration = Duration::from_secs(24 * 3600);
const RECORD_VERSION: u32 = 1;
const RENEWAL_INTERVAL: Duration = Duration::from_secs(3600);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
const MAX_MODELS: i64 = 4096;

/// A model's record, stored as JSON under `PREFIX/models/NAME` with no lease.
#[derive(Serialize, Deserialize)]
struct KnownModel {
    version: u32,
    name: String,
    /// When a worker last wrote it, in seconds since 1970.
    seen: u32,
}

pub(crate) async fn known_models(etcd: &EtcdClient) -> Result<Vec<(String, SystemTime)>, SetupError> {
    let options = || Some(GetOptions::new().with_prefix().with_limit(MAX_MODELS));
    let list = |mut client: Client| async move { client.get(model_key(etcd, ""), options()).await };
    let (_, listing) = etcd.first_answer(list).await.map_err(|error| SetupError(format!("etcd: {error}")))?;
    let parse = |entry: &KeyValue| {
        let record = serde_json::from_slice::<KnownModel>(entry.value()).ok()?;
        let seen = SystemTime::UNIX_EPOCH + Duration::from_secs(record.seen.into());
        (record.version == RECORD_VERSION && SystemTime::now() < seen + MODEL_MEMORY).then_some((record.name, seen))
    };
    Ok(listing.kvs().iter().filter_map(parse).collect())
}

/// Writes the model's record every hour, and whenever the worker has `registered`, as it does after a wipe.
pub(crate) async fn keep_model_known(etcd: &EtcdClient, name: &str, registered: &Notify) -> Infallible {
    registered.notified().await;
    loop {
        let seen = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as u32;
        let record = &serde_json::json!(KnownModel { version: RECORD_VERSION, name: name.into(), seen }).to_string();
        let put = |mut client: Client| async move { client.put(model_key(etcd, name), &**record, None).await };
        // An outage is not logged here, since the task that keeps the worker's own record logs it.
        let pause = if etcd.first_answer(put).await.is_ok() { RENEWAL_INTERVAL } else { RETRY_INTERVAL };
        let _ = timeout(pause, registered.notified()).await;
    }
}

fn model_key(etcd: &EtcdClient, name: &str) -> String {
    format!("{}/models/{name}", etcd.prefix())
}
