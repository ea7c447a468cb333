//! Records that routers keep for each model and must agree on. They lie in etcd, or in memory where there is none.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use etcd_client::{Client, Compare, CompareOp, KeyValue, Txn, TxnOp, TxnOpResponse};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::discovery::Etcd;
use crate::etcd::{EtcdClient, EtcdError};
use crate::folder::{FolderEvent, follow_folder};

/// A writer waits this long for its own watch to show the change.
const WATCH_TIMEOUT: Duration = Duration::from_secs(2);
/// Only the text of etcd's refusal is left by the time that all members have been tried.
const PERMISSION_DENIED: &str = "etcdserver: permission denied";

/// A kind of record. It is stored under `PREFIX/FOLDER/MODEL` with no lease, as its JSON object with a `version` added.
pub trait ModelRecord: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {
    const FOLDER: &'static str;
    const VERSION: u32;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Revised<T> {
    pub record: T,
    /// This rises with every write.
    pub revision: i64,
}

/// The records as last seen.
#[derive(Clone, Debug)]
pub struct RecordsView<T> {
    /// The key is the model's served name.
    pub records: BTreeMap<String, Revised<T>>,
    /// This is false until etcd has first answered. A refusal counts as an answer, since it will not pass by itself.
    pub is_loaded: bool,
    /// Why the records are not being kept current, while that is so.
    pub error: Option<RecordError>,
}

/// The text is fit for a client.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordError {
    #[error("another call changed the record at the same time")]
    Conflict,
    #[error("etcd refuses this router's user, which needs to read and write the keys under {0}")]
    Denied(String),
    #[error("the record {0} in etcd is damaged, or from a later release")]
    Unreadable(String),
    /// A write that ends so may still have been carried out.
    #[error("cannot reach etcd: {0}")]
    Unavailable(String),
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    record: T,
}

/// The records of one kind. Clones share them.
#[derive(Clone)]
pub struct ModelRecords<T> {
    view: watch::Receiver<RecordsView<T>>,
    place: Arc<RecordPlace<T>>,
}

enum RecordPlace<T> {
    Memory { view: watch::Sender<RecordsView<T>>, last_revision: AtomicI64 },
    Etcd { client: Box<EtcdClient>, folder: String },
}

impl<T: ModelRecord> ModelRecords<T> {
    /// With etcd, this starts a watch that ends with the last clone and the last receiver.
    pub fn new(etcd: Option<&Etcd>) -> Self {
        let empty = RecordsView { records: BTreeMap::new(), is_loaded: etcd.is_none(), error: None };
        let (sender, view) = watch::channel(empty);
        let place = match etcd.map(Etcd::client) {
            None => RecordPlace::Memory { view: sender, last_revision: AtomicI64::new(0) },
            Some(client) => {
                let folder = format!("{}/{}/", client.prefix(), T::FOLDER);
                tokio::spawn(follow(client.clone(), folder.clone(), sender));
                RecordPlace::Etcd { client: Box::new(client.clone()), folder }
            }
        };
        Self { view, place: Arc::new(place) }
    }

    /// While etcd is down the last view stands.
    pub fn view(&self) -> watch::Ref<'_, RecordsView<T>> {
        self.view.borrow()
    }

    pub fn subscribe(&self) -> watch::Receiver<RecordsView<T>> {
        self.view.clone()
    }

    /// Gives the record as it is now, which the view may not show yet.
    pub async fn read(&self, model: &str) -> Result<Option<Revised<T>>, RecordError> {
        let RecordPlace::Etcd { client, folder } = &*self.place else {
            return Ok(self.view().records.get(model).cloned());
        };
        let key = &*format!("{folder}{model}");
        let found = client.first_answer(|mut client: Client| async move { client.get(key, None).await }).await;
        let (_, found) = found.map_err(|error| record_error(error, folder))?;
        found.kvs().first().map(|entry| parse(entry).ok_or_else(|| RecordError::Unreadable(key.into()))).transpose()
    }

    /// Writes `new`, or without it deletes the record, if the record's revision is `expected`. `None` expects that there
    /// is no record. It gives the revision of the change, and the view normally shows it by then.
    pub async fn swap(&self, model: &str, expected: Option<i64>, new: Option<&T>) -> Result<i64, RecordError> {
        let revision = match &*self.place {
            RecordPlace::Memory { view, last_revision } => swap_in_memory(view, last_revision, model, expected, new)?,
            RecordPlace::Etcd { client, folder } => swap_in_etcd(client, folder, model, expected, new).await?,
        };
        let shows_it =
            |view: &RecordsView<T>| view.records.get(model).map_or(new.is_none(), |it| it.revision >= revision);
        let _ = timeout(WATCH_TIMEOUT, async { self.subscribe().wait_for(shows_it).await.is_ok() }).await;
        Ok(revision)
    }
}

fn swap_in_memory<T: Clone>(
    view: &watch::Sender<RecordsView<T>>,
    last_revision: &AtomicI64,
    model: &str,
    expected: Option<i64>,
    new: Option<&T>,
) -> Result<i64, RecordError> {
    let mut outcome = Err(RecordError::Conflict);
    view.send_if_modified(|view| {
        if view.records.get(model).map(|it| it.revision) == expected {
            let revision = last_revision.fetch_add(1, Ordering::Relaxed) + 1;
            match new {
                Some(record) => view.records.insert(model.to_owned(), Revised { record: record.clone(), revision }),
                None => view.records.remove(model),
            };
            outcome = Ok(revision);
        }
        outcome.is_ok()
    });
    outcome
}

async fn swap_in_etcd<T: ModelRecord>(
    etcd: &EtcdClient,
    folder: &str,
    model: &str,
    expected: Option<i64>,
    new: Option<&T>,
) -> Result<i64, RecordError> {
    let key = &*format!("{folder}{model}");
    let value = new.map(|record| serde_json::json!(Versioned { version: T::VERSION, record }).to_string());
    let change = value.as_deref().map_or_else(|| TxnOp::delete(key, None), |value| TxnOp::put(key, value, None));
    // To etcd, a key that does not exist has revision 0.
    let is_unchanged = Compare::mod_revision(key, CompareOp::Equal, expected.unwrap_or(0));
    let swap = &Txn::new().when([is_unchanged]).and_then([change]).or_else([TxnOp::get(key, None)]);
    let reply = etcd.first_answer(|mut client: Client| async move { client.txn(swap.clone()).await }).await;
    let (_, reply) = reply.map_err(|error| record_error(error, folder))?;
    let revision = reply.header().map_or(0, |header| header.revision());
    match reply.op_responses().first() {
        _ if reply.succeeded() => Ok(revision),
        // The call may have reached two members, and then the second finds what the first has written.
        Some(TxnOpResponse::Get(found)) => match (found.kvs().first(), value) {
            (Some(entry), Some(value)) if entry.value() == value.as_bytes() => Ok(entry.mod_revision()),
            (None, None) => Ok(revision),
            _ => Err(RecordError::Conflict),
        },
        _ => Err(RecordError::Conflict),
    }
}

async fn follow<T: ModelRecord>(etcd: EtcdClient, folder: String, view: watch::Sender<RecordsView<T>>) {
    let parse_named = |entry: &KeyValue| {
        let key = String::from_utf8_lossy(entry.key());
        let Some(record) = parse::<T>(entry) else {
            tracing::warn!(?key, "ignoring an unreadable record in etcd");
            return None;
        };
        Some((key.strip_prefix(&folder)?.to_owned(), record))
    };
    let show = |event: FolderEvent<(String, Revised<T>)>| match event {
        FolderEvent::Entries(entries) => {
            let records = entries.values().cloned().collect();
            view.send_replace(RecordsView { records, is_loaded: true, error: None });
        }
        FolderEvent::Watching => {}
        // An outage is not logged here, since the watch on the workers logs it.
        FolderEvent::Broken(error) => view.send_modify(|view| {
            let error = record_error(error, &folder);
            if matches!(error, RecordError::Denied(_)) && view.error.as_ref() != Some(&error) {
                tracing::warn!("{error}");
                view.is_loaded = true;
            }
            view.error = Some(error);
        }),
    };
    tokio::select! {
        _ = follow_folder(&etcd, &folder, parse_named, show) => {}
        () = view.closed() => {}
    }
}

fn parse<T: ModelRecord>(entry: &KeyValue) -> Option<Revised<T>> {
    let Versioned { version, record } = serde_json::from_slice(entry.value()).ok()?;
    (version == T::VERSION).then(|| Revised { record, revision: entry.mod_revision() })
}

fn record_error(EtcdError(cause): EtcdError, folder: &str) -> RecordError {
    if cause.contains(PERMISSION_DENIED) { RecordError::Denied(folder.into()) } else { RecordError::Unavailable(cause) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Count {
        count: u32,
    }

    impl ModelRecord for Count {
        const FOLDER: &'static str = "counts";
        const VERSION: u32 = 1;
    }

    #[tokio::test]
    async fn of_two_writers_that_read_one_revision_only_the_first_succeeds() {
        let records = ModelRecords::<Count>::new(None);
        let first = records.swap("m", None, Some(&Count { count: 1 })).await.unwrap();
        assert_eq!(records.swap("m", None, Some(&Count { count: 2 })).await, Err(RecordError::Conflict));
        let second = records.swap("m", Some(first), Some(&Count { count: 3 })).await.unwrap();
        assert_eq!(records.swap("m", Some(first), None).await, Err(RecordError::Conflict));
        assert_eq!(records.read("m").await, Ok(Some(Revised { record: Count { count: 3 }, revision: second })));
        records.swap("m", Some(second), None).await.unwrap();
        assert!(records.view().records.is_empty());
    }
}
