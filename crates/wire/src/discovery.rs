//! Who is alive, according to etcd. It is only a hint: nothing here is on the path of a request.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use etcd_client::{
    Certificate, Client, ConnectOptions, Error, EventType, GetOptions, Identity, KeyValue, PutOptions, TlsOptions,
    WatchOptions,
};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::internal::Card;
use crate::{SetupError, read_pem, root_cause};

const RECORD_VERSION: u32 = 1;
const LEASE_SECONDS: i64 = 6;
const CALL_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// A watch can stay silent for ever, as after a wipe that moved the revision backwards.
const RELIST_INTERVAL: Duration = Duration::from_secs(15);
const MAX_LISTING_BYTES: usize = 64 << 20;

#[derive(Args, Clone)]
#[command(next_help_heading = "Discovery")]
pub struct EtcdArgs {
    /// etcd's client URLs, separated by commas
    #[arg(long, env = "BATON_ETCD", value_delimiter = ',', value_name = "URL")]
    pub etcd: Vec<String>,
    /// Clusters that share an etcd use different prefixes
    #[arg(long, env = "BATON_ETCD_PREFIX", default_value = "/baton", value_name = "KEY")]
    pub etcd_prefix: String,
    /// The authority that signed etcd's certificate (PEM); needed for https
    #[arg(long, env = "BATON_ETCD_CA", value_name = "FILE")]
    pub etcd_ca: Option<PathBuf>,
    /// A client certificate for etcd (PEM)
    #[arg(long, env = "BATON_ETCD_CERT", value_name = "FILE", requires_all = ["etcd_key", "etcd_ca"])]
    pub etcd_cert: Option<PathBuf>,
    /// That certificate's private key (PEM)
    #[arg(long, env = "BATON_ETCD_KEY", value_name = "FILE", requires = "etcd_cert")]
    pub etcd_key: Option<PathBuf>,
    /// The user to log in to etcd as
    #[arg(long, env = "BATON_ETCD_USER", value_name = "NAME", requires = "etcd_password")]
    pub etcd_user: Option<String>,
    /// That user's password
    #[arg(long, env = "BATON_ETCD_PASSWORD", hide_env_values = true, value_name = "PASSWORD", requires = "etcd_user")]
    pub etcd_password: Option<String>,
}

impl std::fmt::Debug for EtcdArgs {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("EtcdArgs").field("etcd", &self.etcd).finish_non_exhaustive()
    }
}

/// A worker's record, stored as JSON under `PREFIX/workers/ID`. Routers ask the worker itself for the rest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub version: u32,
    pub id: String,
    pub address: String,
    pub model: String,
    /// The role it started with.
    pub role: String,
}

#[derive(Clone)]
pub struct Etcd {
    urls: Vec<String>,
    options: ConnectOptions,
    folder: String,
}

/// Keeps a worker's record alive. Dropped without [`withdraw`](Self::withdraw), the record lapses with its lease.
pub struct Registration {
    etcd: Etcd,
    key: String,
    upkeep: JoinHandle<()>,
}

impl Etcd {
    /// Checks the settings without connecting. `None` when no URL was given.
    pub fn new(args: &EtcdArgs) -> Result<Option<Self>, SetupError> {
        let scheme = if args.etcd_ca.is_some() { "https" } else { "http" };
        for url in &args.etcd {
            let uri = url.parse::<tonic::transport::Uri>().map_err(|error| SetupError::new("--etcd", &error))?;
            if uri.host().is_none() || uri.scheme_str().is_some_and(|given| given != scheme) {
                return Err(SetupError(format!("--etcd {url}: expected http://HOST:PORT, or https with --etcd-ca")));
            }
        }
        let mut options = ConnectOptions::new()
            .with_connect_timeout(CALL_TIMEOUT)
            .with_timeout(CALL_TIMEOUT)
            // etcd hangs up on clients that ping more often than every five seconds.
            .with_keep_alive(Duration::from_secs(10), CALL_TIMEOUT)
            // A member without a quorum would otherwise keep a watch open and say nothing.
            .with_require_leader(true);
        if let Some(ca) = &args.etcd_ca {
            let mut tls = TlsOptions::new().ca_certificate(Certificate::from_pem(read_pem("--etcd-ca", ca)?));
            if let (Some(cert), Some(key)) = (&args.etcd_cert, &args.etcd_key) {
                tls = tls.identity(Identity::from_pem(read_pem("--etcd-cert", cert)?, read_pem("--etcd-key", key)?));
            }
            options = options.with_tls(tls);
        }
        if let (Some(user), Some(password)) = (&args.etcd_user, &args.etcd_password) {
            options = options.with_user(user, password).with_auto_token_refresh(true);
        }
        let folder = format!("{}/workers/", args.etcd_prefix.trim_end_matches('/'));
        Ok((!args.etcd.is_empty()).then(|| Self { urls: args.etcd.clone(), options, folder }))
    }

    /// Announces a worker in the background, and again whenever etcd has lost the record.
    pub fn register(&self, card: &Card) -> Registration {
        let member = Member {
            version: RECORD_VERSION,
            id: card.id.clone(),
            address: card.address.clone(),
            model: card.model.as_ref().map(|model| model.served_name.clone()).unwrap_or_default(),
            role: card.role().name().to_owned(),
        };
        let key = format!("{}{}", self.folder, member.id);
        let (etcd, own_key, record) = (self.clone(), key.clone(), serde_json::json!(member).to_string());
        let upkeep = tokio::spawn(async move {
            let mut outage = Outage::default();
            loop {
                let Err(error) = etcd.hold_lease(&own_key, &record, &mut outage).await;
                outage.pause(&error).await;
            }
        });
        Registration { etcd: self.clone(), key, upkeep }
    }

    /// The registered workers, kept current until the receiver is dropped. While etcd is down the last view stands.
    pub fn watch(&self) -> watch::Receiver<Vec<Member>> {
        let (view, receiver) = watch::channel(Vec::new());
        let etcd = self.clone();
        tokio::spawn(async move {
            let mut outage = Outage::default();
            let follow = async {
                loop {
                    let Err(error) = etcd.follow(&view, &mut outage).await;
                    outage.pause(&error).await;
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
    pub async fn members(&self) -> Result<Vec<Member>, SetupError> {
        let listing = async { self.list(&self.connect().await?).await };
        let (members, _) = listing.await.map_err(|error| SetupError(format!("etcd: {}", explain(&error))))?;
        Ok(members.into_values().collect())
    }

    async fn connect(&self) -> Result<Client, Error> {
        in_time(Client::connect(&self.urls, Some(self.options.clone()))).await
    }

    async fn hold_lease(&self, key: &str, record: &str, outage: &mut Outage) -> Result<Infallible, Error> {
        let mut client = self.connect().await?;
        let lease = in_time(client.lease_grant(LEASE_SECONDS, None)).await?;
        in_time(client.put(key, record, Some(PutOptions::new().with_lease(lease.id())))).await?;
        let (mut keeper, mut replies) = in_time(client.lease_keep_alive(lease.id())).await?;
        outage.end();
        // The server chooses the lifetime, and answers 0 for a lease that it no longer has.
        let mut seconds = lease.ttl();
        while seconds > 0 {
            sleep(Duration::from_secs(seconds.unsigned_abs()) / 3).await;
            keeper.keep_alive().await?;
            seconds = in_time(replies.message()).await?.map_or(0, |reply| reply.ttl());
        }
        Err(Error::LeaseKeepAliveError("the lease was lost".into()))
    }

    async fn list(&self, client: &Client) -> Result<(BTreeMap<Vec<u8>, Member>, i64), Error> {
        let mut store = client.kv_client().max_decoding_message_size(MAX_LISTING_BYTES);
        let listing = in_time(store.get(&*self.folder, Some(GetOptions::new().with_prefix()))).await?;
        Ok((listing.kvs().iter().filter_map(parse).collect(), listing.header().map_or(0, |header| header.revision())))
    }

    async fn follow(&self, view: &watch::Sender<Vec<Member>>, outage: &mut Outage) -> Result<Infallible, Error> {
        let mut client = self.connect().await?;
        loop {
            let (mut members, revision) = self.list(&client).await?;
            view.send_replace(members.values().cloned().collect());
            let options = WatchOptions::new().with_prefix().with_start_revision(revision + 1);
            let mut changes = in_time(client.watch(&*self.folder, Some(options))).await?;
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
                    view.send_replace(members.values().cloned().collect());
                }
                Err(Error::WatchError("the watch ended".into()))
            };
            if let Ok(broken) = timeout(RELIST_INTERVAL, apply).await {
                return broken;
            }
        }
    }
}

impl Registration {
    /// Removes the record. If etcd does not answer within a second, it lapses with its lease.
    pub async fn withdraw(self) {
        self.upkeep.abort();
        let delete = async { self.etcd.connect().await?.delete(&*self.key, None).await };
        if !matches!(timeout(Duration::from_secs(1), delete).await, Ok(Ok(_))) {
            tracing::warn!("could not deregister from etcd; the record will lapse");
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.upkeep.abort();
    }
}

fn parse(entry: &KeyValue) -> Option<(Vec<u8>, Member)> {
    match serde_json::from_slice::<Member>(entry.value()) {
        Ok(member) if member.version == RECORD_VERSION => Some((entry.key().to_vec(), member)),
        _ => {
            tracing::warn!(key = ?String::from_utf8_lossy(entry.key()), "ignoring an unreadable record in etcd");
            None
        }
    }
}

async fn in_time<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    timeout(CALL_TIMEOUT, call).await.map_err(|_| Error::IoError(std::io::ErrorKind::TimedOut.into()))?
}

fn explain(error: &Error) -> String {
    match error {
        Error::GRpcStatus(status) => root_cause(status),
        Error::TransportError(error) => root_cause(error),
        other => other.to_string(),
    }
}

/// Logs each cause of an outage once, not at every retry.
#[derive(Default)]
struct Outage(Option<String>);

impl Outage {
    async fn pause(&mut self, error: &Error) {
        let cause = explain(error);
        if self.0.as_ref() != Some(&cause) {
            tracing::warn!("etcd is unavailable, retrying: {cause}");
        }
        self.0 = Some(cause);
        sleep(RETRY_PAUSE).await;
    }

    fn end(&mut self) {
        if self.0.take().is_some() {
            tracing::info!("etcd is back");
        }
    }
}
