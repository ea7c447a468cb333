//! Follows the keys under one prefix in etcd, through outages, compactions and wipes.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use etcd_client::{Client, Error, EventType, GetOptions, GetResponse, KeyValue, WatchOptions};
use tokio::time::{Instant, sleep_until, timeout};

use crate::etcd::{EtcdClient, EtcdError, in_time};

/// This counts from the start of one try to the next, so that a connection that had been working is replaced at once.
pub(crate) const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// The keys are fetched anew this often, since a watch can stay silent for ever, as after a wipe that moved the
/// revision backwards.
const RELIST_INTERVAL: Duration = Duration::from_secs(15);
const MAX_LISTING_BYTES: usize = 64 << 20;

pub(crate) enum FolderEvent<'a, T> {
    /// These are all the readable entries, by key.
    Entries(&'a BTreeMap<Vec<u8>, T>),
    /// Changes will be seen from now on.
    Watching,
    /// The last entries stand until etcd answers again.
    Broken(EtcdError),
}

pub(crate) async fn list_folder(client: Client, folder: &str) -> Result<GetResponse, Error> {
    let mut store = client.kv_client().max_decoding_message_size(MAX_LISTING_BYTES);
    store.get(folder, Some(GetOptions::new().with_prefix())).await
}

/// `parse` gives `None` for an entry that is to be left out.
pub(crate) async fn follow_folder<T>(
    etcd: &EtcdClient,
    folder: &str,
    parse: impl Fn(&KeyValue) -> Option<T>,
    mut on_event: impl FnMut(FolderEvent<T>),
) -> Infallible {
    loop {
        let began = Instant::now();
        let Err(error) = follow_until_broken(etcd, folder, &parse, &mut on_event).await;
        on_event(FolderEvent::Broken(error));
        sleep_until(began + RETRY_INTERVAL).await;
    }
}

async fn follow_until_broken<T>(
    etcd: &EtcdClient,
    folder: &str,
    parse: &impl Fn(&KeyValue) -> Option<T>,
    on_event: &mut impl FnMut(FolderEvent<T>),
) -> Result<Infallible, EtcdError> {
    let keyed = |entry: &KeyValue| Some((entry.key().to_vec(), parse(entry)?));
    let (mut client, mut listing) = etcd.first_answer(|client| list_folder(client, folder)).await?;
    loop {
        let mut entries = listing.kvs().iter().filter_map(keyed).collect();
        on_event(FolderEvent::Entries(&entries));
        let revision = listing.header().map_or(0, |header| header.revision());
        let options = WatchOptions::new().with_prefix().with_start_revision(revision + 1);
        let mut changes = in_time(client.watch(folder, Some(options))).await?;
        on_event(FolderEvent::Watching);
        let apply = async {
            // Compaction arrives as a cancelled watch. Like any other break, it leads to a fresh listing.
            while let Some(response) = changes.message().await?.filter(|response| !response.canceled()) {
                for (kind, entry) in response.events().iter().filter_map(|e| Some((e.event_type(), e.kv()?))) {
                    entries.remove(entry.key());
                    if kind == EventType::Put {
                        entries.extend(keyed(entry));
                    }
                }
                on_event(FolderEvent::Entries(&entries));
            }
            Err(EtcdError("the watch ended".into()))
        };
        if let Ok(broken) = timeout(RELIST_INTERVAL, apply).await {
            return broken;
        }
        listing = in_time(list_folder(client.clone(), folder)).await?;
    }
}
