//! Registers workers in etcd, and lists those that are alive. The list is only a hint: nothing here is on the path of a
//! request.

use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use etcd_client::{Client, Error, KeyValue, PutOptions};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tonic::Code;

use crate::etcd::{EtcdClient, EtcdError, in_time};
use crate::folder::{FolderEvent, RETRY_INTERVAL, follow_folder, list_folder};
use crate::internal::{Role, WorkerInfo};
use crate::known_models::{keep_model_known, known_models};
use crate::{EtcdArgs, SetupError};

const RECORD_VERSION: u32 = 1;
const LEASE_SECONDS: i64 = 6;
const WITHDRAW_TIMEOUT: Duration = Duration::from_secs(2);
const WORKERS: &str = "workers";
/// Routers of earlier releases would send jobs to anything in the workers' folder.
const ENCODERS: &str = "encoders";

/// A worker's record, stored as JSON under `PREFIX/workers/ID`, or an encoder's under `PREFIX/encoders/ID`. Routers ask
/// the worker itself for the rest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerRecord {
    pub version: u32,
    pub id: String,
    pub address: String,
    pub model: String,
    /// The role that the worker started with.
    pub role: String,
}

impl WorkerRecord {
    fn is_encoder(&self) -> bool {
        self.role == Role::Encoder.name()
    }
}

/// The registered workers, as last seen.
#[derive(Clone, Debug, Default)]
pub struct Listing {
    pub members: Vec<WorkerRecord>,
    /// Why the list is not being kept current, while that is so.
    pub outage: Option<String>,
}

/// Keeps a worker's record alive. Dropped without [`withdraw`](Self::withdraw), the record lapses with its lease.
pub struct Registration {
    etcd: Etcd,
    key: String,
    upkeep: JoinHandle<()>,
}

/// A cluster's records in etcd.
#[derive(Clone)]
pub struct Etcd {
    client: EtcdClient,
}

impl Etcd {
    /// Checks the settings without connecting. Returns `None` if no URL was given.
    pub fn new(args: &EtcdArgs) -> Result<Option<Self>, SetupError> {
        Ok(EtcdClient::new(args)?.map(|client| Self { client }))
    }

    pub fn urls(&self) -> &[String] {
        self.client.urls()
    }

    /// Each model that has had a worker within [`MODEL_MEMORY`](crate::MODEL_MEMORY), and when it last had one.
    pub async fn known_models(&self) -> Result<Vec<(String, SystemTime)>, SetupError> {
        known_models(&self.client).await
    }

    /// Announces a worker in the background, and again whenever etcd has lost the record. `on_written` is called
    /// after each time.
    pub fn register(&self, info: &WorkerInfo, on_written: impl Fn() + Send + Sync + 'static) -> Registration {
        let member = WorkerRecord {
            version: RECORD_VERSION,
            id: info.id.clone(),
            address: info.address.clone(),
            model: info.model.as_ref().map(|model| model.served_name.clone()).unwrap_or_default(),
            role: info.role().name().to_owned(),
        };
        let key = self.folder(if info.role() == Role::Encoder { ENCODERS } else { WORKERS }) + &member.id;
        let (etcd, own_key, record) = (self.clone(), key.clone(), serde_json::json!(member).to_string());
        let upkeep = tokio::spawn(async move {
            let (mut outage, registered) = (Outage::default(), Notify::new());
            let on_written = || {
                on_written();
                registered.notify_one();
            };
            let keep = async {
                loop {
                    let began = Instant::now();
                    let Err(error) = etcd.keep_record(&own_key, &record, &on_written, &mut outage).await;
                    outage.note(&error);
                    sleep_until(began + RETRY_INTERVAL).await;
                }
            };
            tokio::select! {
                () = keep => {}
                _ = keep_model_known(&etcd.client, &member.model, &registered) => {}
            }
        });
        Registration { etcd: self.clone(), key, upkeep }
    }

    /// The registered workers, kept current until the receiver is dropped. While etcd is down the last view stands.
    pub fn watch(&self) -> watch::Receiver<Listing> {
        let (view, receiver) = watch::channel(Listing::default());
        let etcd = self.clone();
        tokio::spawn(async move {
            let (mut outage, [workers, encoders]) = (Outage::default(), [WORKERS, ENCODERS].map(|it| etcd.folder(it)));
            let show = |event: FolderEvent<WorkerRecord>| match event {
                FolderEvent::Entries(members) => view.send_modify(|listing| {
                    listing.members.retain(WorkerRecord::is_encoder);
                    listing.members.extend(members.values().filter(|member| !member.is_encoder()).cloned());
                    listing.outage = None;
                }),
                FolderEvent::Watching => outage.end(),
                FolderEvent::Broken(error) => {
                    outage.note(&error);
                    view.send_modify(|listing| listing.outage = Some(error.0));
                }
            };
            // A user of etcd that was set up without encoders in mind may not read their folder, which is no outage.
            let show_encoders = |event: FolderEvent<WorkerRecord>| {
                if let FolderEvent::Entries(members) = event {
                    view.send_modify(|listing| {
                        listing.members.retain(|member| !member.is_encoder());
                        listing.members.extend(members.values().filter(|member| member.is_encoder()).cloned());
                    });
                }
            };
            tokio::select! {
                _ = follow_folder(&etcd.client, &workers, parse, show) => {}
                _ = follow_folder(&etcd.client, &encoders, parse, show_encoders) => {}
                () = view.closed() => {}
            }
        });
        receiver
    }

    /// The registered workers right now.
    pub async fn members(&self) -> Result<Vec<WorkerRecord>, SetupError> {
        let mut members = self.list(WORKERS).await.map_err(|error| SetupError(format!("etcd: {error}")))?;
        members.extend(self.list(ENCODERS).await.unwrap_or_default());
        Ok(members)
    }

    async fn list(&self, name: &str) -> Result<Vec<WorkerRecord>, EtcdError> {
        let folder = self.folder(name);
        let (_, listing) = self.client.first_answer(|client| list_folder(client, &folder)).await?;
        Ok(listing.kvs().iter().filter_map(parse).collect())
    }

    pub(crate) fn client(&self) -> &EtcdClient {
        &self.client
    }

    fn folder(&self, name: &str) -> String {
        format!("{}/{name}/", self.client.prefix())
    }

    async fn keep_record(
        &self,
        key: &str,
        record: &str,
        on_written: &impl Fn(),
        outage: &mut Outage,
    ) -> Result<Infallible, EtcdError> {
        let grant = |mut client: Client| async move { client.lease_grant(LEASE_SECONDS, None).await };
        let (mut client, lease) = self.client.first_answer(grant).await?;
        let leased = || Some(PutOptions::new().with_lease(lease.id()));
        in_time(client.put(key, record, leased())).await?;
        on_written();
        let (mut keeper, mut replies) = in_time(client.lease_keep_alive(lease.id())).await?;
        outage.end();
        // The server chooses the lifetime, and answers 0 for a lease that it no longer has.
        let mut seconds = lease.ttl();
        loop {
            sleep(Duration::from_secs(seconds.unsigned_abs()) / 3).await;
            keeper.keep_alive().await?;
            seconds = in_time(replies.message()).await?.map_or(0, |reply| reply.ttl());
            if seconds <= 0 {
                return Err(EtcdError("the lease was lost".into()));
            }
            // Deleting or replacing a key leaves its lease alive.
            let is_intact = |entry: &KeyValue| entry.value() == record.as_bytes() && entry.lease() == lease.id();
            match in_time(client.get(key, None)).await {
                // A user that may only write can still register.
                Err(Error::GRpcStatus(status)) if status.code() == Code::PermissionDenied => {}
                Err(error) => return Err(error.into()),
                Ok(found) if found.kvs().iter().any(is_intact) => {}
                Ok(_) => {
                    tracing::warn!(key, "this worker's record in etcd was deleted or changed; writing it again");
                    in_time(client.put(key, record, leased())).await?;
                    on_written();
                }
            }
        }
    }
}

impl Registration {
    /// Removes the record. If no member of etcd answers soon, it lapses with its lease.
    pub async fn withdraw(self) {
        self.upkeep.abort();
        let key = &*self.key;
        let delete = self.etcd.client.first_answer(|mut client| async move { client.delete(key, None).await });
        if !matches!(timeout(WITHDRAW_TIMEOUT, delete).await, Ok(Ok(_))) {
            tracing::warn!("could not deregister from etcd; the record will lapse");
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.upkeep.abort();
    }
}

fn parse(entry: &KeyValue) -> Option<WorkerRecord> {
    match serde_json::from_slice::<WorkerRecord>(entry.value()) {
        Ok(member) if member.version == RECORD_VERSION => Some(member),
        _ => {
            tracing::warn!(key = ?String::from_utf8_lossy(entry.key()), "ignoring an unreadable record in etcd");
            None
        }
    }
}

/// Logs each cause of an outage once, not at every retry.
#[derive(Default)]
struct Outage(Option<String>);

impl Outage {
    fn note(&mut self, EtcdError(cause): &EtcdError) {
        if self.0.replace(cause.clone()).as_ref() != Some(cause) {
            tracing::warn!("etcd is unavailable, retrying: {cause}");
        }
    }

    fn end(&mut self) {
        if self.0.take().is_some() {
            tracing::info!("etcd is back");
        }
    }
}
