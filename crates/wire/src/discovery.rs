//! Registers workers in etcd, and lists those that are alive. The list is only a hint: nothing here is on the path of a
//! request.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use etcd_client::{Client, Error, EventType, GetOptions, GetResponse, KeyValue, PutOptions, WatchOptions};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tonic::Code;

use crate::etcd::{EtcdClient, EtcdError, in_time};
use crate::internal::WorkerInfo;
use crate::known_models::{keep_model_known, known_models};
use crate::{EtcdArgs, SetupError};

const RECORD_VERSION: u32 = 1;
const LEASE_SECONDS: i64 = 6;
/// This counts from the start of one try to the next, so that a connection that had been working is replaced at once.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// The list is fetched anew this often, since a watch can stay silent for ever, as after a wipe that moved the revision
/// backwards.
const RELIST_INTERVAL: Duration = Duration::from_secs(15);
const WITHDRAW_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_LISTING_BYTES: usize = 64 << 20;

/// A worker's record, stored as JSON under `PREFIX/workers/ID`. Routers ask the worker itself for the rest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerRecord {
    pub version: u32,
    pub id: String,
    pub address: String,
    pub model: String,
    /// The role that the worker started with.
    pub role: String,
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
        let key = format!("{}{}", self.folder(), member.id);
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
            let mut outage = Outage::default();
            let follow = async {
                loop {
                    let began = Instant::now();
                    let Err(error) = etcd.follow(&view, &mut outage).await;
                    outage.note(&error);
                    view.send_modify(|listing| listing.outage = Some(error.0));
                    sleep_until(began + RETRY_INTERVAL).await;
                }
            };
            tokio::select! {
                () = follow => {}
                () = view.closed() => {}
            }
        });
        receiver
    }

    /// The registered workers right now.
    pub async fn members(&self) -> Result<Vec<WorkerRecord>, SetupError> {
        let listing = self.client.first_answer(|client| self.list(client)).await;
        let (_, listing) = listing.map_err(|error| SetupError(format!("etcd: {error}")))?;
        Ok(listing.kvs().iter().filter_map(parse).map(|(_, member)| member).collect())
    }

    fn folder(&self) -> String {
        format!("{}/workers/", self.client.prefix())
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

    async fn list(&self, client: Client) -> Result<GetResponse, Error> {
        let mut store = client.kv_client().max_decoding_message_size(MAX_LISTING_BYTES);
        store.get(self.folder(), Some(GetOptions::new().with_prefix())).await
    }

    async fn follow(&self, view: &watch::Sender<Listing>, outage: &mut Outage) -> Result<Infallible, EtcdError> {
        let show = |members: &BTreeMap<Vec<u8>, WorkerRecord>| {
            view.send_replace(Listing { members: members.values().cloned().collect(), outage: None });
        };
        let (mut client, mut listing) = self.client.first_answer(|client| self.list(client)).await?;
        loop {
            let mut members = listing.kvs().iter().filter_map(parse).collect();
            show(&members);
            let revision = listing.header().map_or(0, |header| header.revision());
            let options = WatchOptions::new().with_prefix().with_start_revision(revision + 1);
            let mut changes = in_time(client.watch(self.folder(), Some(options))).await?;
            outage.end();
            let apply = async {
                // Compaction arrives as a cancelled watch. Like any other break, it leads to a fresh listing.
                while let Some(response) = changes.message().await?.filter(|response| !response.canceled()) {
                    for (kind, entry) in response.events().iter().filter_map(|e| Some((e.event_type(), e.kv()?))) {
                        members.remove(entry.key());
                        if kind == EventType::Put {
                            members.extend(parse(entry));
                        }
                    }
                    show(&members);
                }
                Err(EtcdError("the watch ended".into()))
            };
            if let Ok(broken) = timeout(RELIST_INTERVAL, apply).await {
                return broken;
            }
            listing = in_time(self.list(client.clone())).await?;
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

fn parse(entry: &KeyValue) -> Option<(Vec<u8>, WorkerRecord)> {
    match serde_json::from_slice::<WorkerRecord>(entry.value()) {
        Ok(member) if member.version == RECORD_VERSION => Some((entry.key().to_vec(), member)),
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
