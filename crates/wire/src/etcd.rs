//! Connects to etcd: reads its settings, logs in, and finds a member that answers.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use etcd_client::{Client, ConnectOptions, Error, TlsOptions};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};

use crate::tls::etcd_tls;
use crate::{SetupError, Watched, root_cause};

const CALL_TIMEOUT: Duration = Duration::from_secs(3);
/// How long one member is waited for before the next is asked too. Waiting out a frozen one would outlast a lease.
const HEAD_START: Duration = Duration::from_millis(200);
/// etcd tells this refusal from others only by its text.
const AUTHENTICATION_IS_OFF: &str = "etcdserver: authentication is not enabled";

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

/// Why etcd gave no answer.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct EtcdError(pub String);

impl From<Error> for EtcdError {
    fn from(error: Error) -> Self {
        Self(match error {
            Error::GRpcStatus(status) => root_cause(&status),
            Error::TransportError(error) => root_cause(&error),
            other => other.to_string(),
        })
    }
}

#[derive(Clone)]
pub(crate) struct EtcdClient {
    urls: Vec<String>,
    options: ConnectOptions,
    tls: Option<Watched<TlsOptions>>,
    /// The user and the password.
    login: Option<(String, String)>,
    prefix: String,
}

impl EtcdClient {
    /// Checks the settings without connecting. Returns `None` if no URL was given.
    pub fn new(args: &EtcdArgs) -> Result<Option<Self>, SetupError> {
        let scheme = if args.etcd_ca.is_some() { "https" } else { "http" };
        for url in &args.etcd {
            let uri = url.parse::<tonic::transport::Uri>().map_err(|error| SetupError::new("--etcd", &error))?;
            if uri.host().is_none() || uri.scheme_str().is_some_and(|given| given != scheme) {
                return Err(SetupError(format!("--etcd {url}: expected http://HOST:PORT, or https with --etcd-ca")));
            }
        }
        let options = ConnectOptions::new()
            .with_connect_timeout(CALL_TIMEOUT)
            .with_timeout(CALL_TIMEOUT)
            // etcd hangs up on clients that ping more often than every five seconds.
            .with_keep_alive(Duration::from_secs(10), CALL_TIMEOUT)
            // A member without a quorum would otherwise keep a watch open and say nothing.
            .with_require_leader(true);
        let identity = args.etcd_cert.as_deref().zip(args.etcd_key.as_deref());
        let tls = args.etcd_ca.as_deref().map(|ca| etcd_tls(ca, identity)).transpose()?;
        let login = args.etcd_user.clone().zip(args.etcd_password.clone());
        let prefix = args.etcd_prefix.trim_end_matches('/').to_owned();
        if args.etcd.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self { urls: args.etcd.clone(), options, tls, login, prefix }))
    }

    pub fn urls(&self) -> &[String] {
        &self.urls
    }

    /// The start of every key, without a closing slash.
    pub(crate) fn prefix(&self) -> &str {
        &self.prefix
    }

    /// Makes a call on the members in turn, and gives the first answer with a client for that member alone. The call
    /// may reach several members, so repeating it must do no harm.
    ///
    /// A client for all the URLs would not do: it also sends calls to members that are down or frozen.
    pub(crate) async fn first_answer<T, F>(&self, call: impl Fn(Client) -> F) -> Result<(Client, T), EtcdError>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut attempts = FuturesUnordered::new();
        for (turn, url) in (0..).zip(&self.urls) {
            let attempt = async {
                let client = self.connect(url).await?;
                Ok((client.clone(), call(client).await?))
            };
            attempts.push(async move {
                sleep(HEAD_START * turn).await;
                (url, in_time(attempt).await)
            });
        }
        let mut causes = BTreeMap::new();
        while let Some((url, outcome)) = attempts.next().await {
            match outcome {
                Ok(answer) => return Ok(answer),
                Err(error) => _ = causes.insert(url, EtcdError::from(error)),
            }
        }
        let causes: Vec<String> = causes.into_iter().map(|(url, cause)| format!("{cause} ({url})")).collect();
        Err(EtcdError(causes.join("; ")))
    }

    async fn connect(&self, url: &str) -> Result<Client, Error> {
        let mut options = self.options.clone();
        if let Some(tls) = &self.tls {
            options = options.with_tls(TlsOptions::clone(&tls.current()));
        }
        if let Some((user, password)) = &self.login {
            let options = options.clone().with_user(user, password).with_auto_token_refresh(true);
            match Client::connect([url], Some(options)).await {
                // Credentials are rolled out before authentication is turned on.
                Err(Error::GRpcStatus(status)) if status.message() == AUTHENTICATION_IS_OFF => {}
                outcome => return outcome,
            }
        }
        Client::connect([url], Some(options)).await
    }
}

pub(crate) async fn in_time<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    timeout(CALL_TIMEOUT, call).await.map_err(|_| Error::IoError(std::io::ErrorKind::TimedOut.into()))?
}
