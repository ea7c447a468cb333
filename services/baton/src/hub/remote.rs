//! One model on the hub: its commits, its files, and what to do when a call fails.

use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::header::{LINK, RANGE, RETRY_AFTER};
use reqwest::{Client, Response, StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::cache::{self, is_set};

/// How often a call is tried while it makes no progress. The pause doubles each time.
const ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The hub counts calls in windows of five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection may be silent, unless `HF_HUB_DOWNLOAD_TIMEOUT` says otherwise.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// A page lists up to 1,000 files.
const MOST_PAGES: usize = 100;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RetryPolicy {
    Retry,
    /// One try is enough for a model that can start without the hub.
    Once,
}

/// A file or folder of a commit.
#[derive(Deserialize)]
pub struct ListedFile {
    pub path: String,
    pub size: u64,
    oid: String,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

impl ListedFile {
    /// The SHA-256 of a large file, or git's hash of a small one.
    pub fn hash(&self) -> &str {
        self.lfs.as_ref().map_or(&self.oid, |large| &large.oid)
    }

    pub fn is_large(&self) -> bool {
        self.lfs.is_some()
    }
}

pub enum HubFailure {
    /// Another attempt may succeed, after the pause that the hub asks for, if any.
    Transient(anyhow::Error, Option<Duration>),
    Final(anyhow::Error),
}

impl From<reqwest::Error> for HubFailure {
    /// The address is left out, since a redirected one carries a signature.
    fn from(error: reqwest::Error) -> Self {
        Self::Transient(error.without_url().into(), None)
    }
}

pub struct Remote {
    pub name: String,
    endpoint: Url,
    token: Option<String>,
    client: Client,
    retry_policy: RetryPolicy,
}

impl Remote {
    pub fn new(name: &str, retry_policy: RetryPolicy) -> Result<Self> {
        let variable = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let endpoint = Url::parse(&format!("{}/", endpoint.trim_end_matches('/'))).context("HF_ENDPOINT is no URL")?;
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").map(|seconds| seconds.parse::<u32>()).transpose();
        let seconds = seconds.context("HF_HUB_DOWNLOAD_TIMEOUT must be a whole number of seconds")?;
        let read_timeout = seconds.map_or(READ_TIMEOUT, |seconds| Duration::from_secs(seconds.into()));
        let client = Client::builder().user_agent(concat!("baton/", env!("CARGO_PKG_VERSION")));
        let client = client.connect_timeout(CONNECT_TIMEOUT).read_timeout(read_timeout).build();
        let saved = || {
            fs::read_to_string(cache::variable("HF_TOKEN_PATH").or(cache::home().map(|home| home.join("token")))?).ok()
        };
        let token = variable("HF_TOKEN").or_else(saved).map(|token| token.trim().to_owned());
        let token = token.filter(|token| !token.is_empty() && !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        Ok(Self {
            name: name.into(),
            endpoint,
            token,
            client: client.context("cannot set up the hub's client")?,
            retry_policy,
        })
    }

    pub async fn commit(&self, revision: &str) -> Result<String> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
        }

        let url = self.endpoint.join(&format!("api/models/{}/revision/{}", self.name, revision.replace('/', "%2F")))?;
        let (Info { sha }, _) = self.json(&url, &format!("such model at revision {revision}")).await?;
        ensure!(is_hash(&sha), "the hub gave {sha:?} as a commit of {}", self.name);
        Ok(sha)
    }

    pub async fn list(&self, commit: &str) -> Result<Vec<ListedFile>> {
        let mut url = self.endpoint.join(&format!("api/models/{}/tree/{commit}?recursive=true", self.name))?;
        let mut files = Vec::new();
        for _ in 0..MOST_PAGES {
            let (page, next): (Vec<ListedFile>, _) = self.json(&url, &format!("commit {commit}")).await?;
            files.extend(page);
            let Some(next) = next else { return Ok(files) };
            // A mirror may pass on the hub's own address, and the token must go to no other host.
            url.set_query(next.query());
        }
        Err(anyhow!("model {} lists its files on more than {MOST_PAGES} pages", self.name))
    }

    /// Asks for a file from byte `start` on. If the reply's status is not 206, it has the whole file.
    pub async fn open(&self, commit: &str, path: &str, start: u64) -> Result<Response, HubFailure> {
        let url = self.endpoint.join(&format!("{}/resolve/{commit}/{path}", self.name));
        self.get(&url.map_err(|error| HubFailure::Final(error.into()))?, start, path).await
    }

    /// Pauses before another attempt, or gives up. `failures` counts those since the last progress.
    pub async fn recover(&self, failure: HubFailure, failures: u32) -> Result<()> {
        let (error, asked) = match failure {
            HubFailure::Final(error) => return Err(error),
            HubFailure::Transient(error, asked) => (error, asked),
        };
        if self.retry_policy == RetryPolicy::Once || failures >= ATTEMPTS {
            let hub = self.endpoint.host_str().unwrap_or_default();
            return Err(error.context(format!("cannot download model {} from {hub}", self.name)));
        }
        let pause = asked.unwrap_or(FIRST_PAUSE * (1 << failures)).min(LONGEST_PAUSE);
        crate::process::warn(format!("trying the hub again in {pause:?}: {error:#}"));
        tokio::time::sleep(pause).await;
        Ok(())
    }

    /// Fetches JSON, with retries. Also returns the next page's address.
    async fn json<T: DeserializeOwned>(&self, url: &Url, wanted: &str) -> Result<(T, Option<Url>)> {
        let attempt = async || {
            let call = async {
                let response = self.get(url, 0, wanted).await?;
                let next = header(&response, LINK.as_str()).and_then(next_page);
                Ok((response.json().await?, next))
            };
            let limit = if self.retry_policy == RetryPolicy::Once { CONNECT_TIMEOUT } else { LONGEST_PAUSE };
            let late = |_| Err(HubFailure::Transient(anyhow!("there was no answer in {limit:?}"), None));
            tokio::time::timeout(limit, call).await.unwrap_or_else(late)
        };
        let mut failures = 0;
        loop {
            failures += 1;
            match attempt().await {
                Ok(found) => return Ok(found),
                Err(failure) => self.recover(failure, failures).await?,
            }
        }
    }

    async fn get(&self, url: &Url, start: u64, wanted: &str) -> Result<Response, HubFailure> {
        let mut request = self.client.get(url.clone());
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        if start > 0 {
            request = request.header(RANGE, format!("bytes={start}-"));
        }
        let (response, name) = (request.send().await?, &self.name);
        Err(match response.status() {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => return Ok(response),
            StatusCode::NOT_FOUND => {
                HubFailure::Final(anyhow!("model {name} is not a folder, and the hub has no {wanted}"))
            }
            // The hub answers alike for what is missing and for what is private.
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => HubFailure::Final(anyhow!(
                "model {name} is not a folder, and the hub refused it: check the name, accept the model's terms, or set \
                 HF_TOKEN; the token that `hf auth login` saves may have expired"
            )),
            status => HubFailure::Transient(anyhow!("the hub answered {status}"), asked_pause(&response)),
        })
    }
}

pub fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn next_page(links: &str) -> Option<Url> {
    let link = links.split(',').find(|link| link.contains("rel=\"next\""))?;
    Url::parse(link.split_once('<')?.1.split_once('>')?.0).ok()
}

/// The hub itself gives the time to its next window as in `RateLimit: "api";r=0;t=55`.
fn asked_pause(response: &Response) -> Option<Duration> {
    let is_limited = response.status() == StatusCode::TOO_MANY_REQUESTS;
    let window = || header(response, "ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t="));
    let seconds = header(response, RETRY_AFTER.as_str()).or_else(|| if is_limited { window() } else { None })?;
    seconds.trim().parse().ok().map(Duration::from_secs)
}
