//! Fetches media from the hosts that `--allow-image-hosts` lists, within limits of time and size.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use baton_media::{MAX_IMAGE_BYTES, MediaKind};
use bytes::Bytes;
use reqwest::{Client, Url, redirect};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::error::{ApiError, ErrorKind};
use crate::media_source::{MediaSource, field_of};
use crate::memory::Charge;

const MAX_REDIRECTS: usize = 3;
/// All the files of one kind that a request has must arrive within this time.
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_FETCHING_REQUESTS: usize = 64;

/// The hosts of `--allow-image-hosts`. One without a port stands for the default ports of http and https.
#[derive(Clone)]
struct AllowedHosts(Arc<[(String, Option<u16>)]>);

impl AllowedHosts {
    fn new(entries: &[String]) -> anyhow::Result<Self> {
        let parse = |entry: &String| {
            let context = || format!("--allow-image-hosts: `{entry}` is not HOST or HOST:PORT");
            // This made-up scheme has no default port, so the parser keeps any port that is given.
            let url = Url::parse(&format!("any://{}", entry.trim().to_lowercase())).with_context(context)?;
            ensure!(url.path().is_empty() && url.username().is_empty() && !entry.contains('*'), context());
            Ok((url.host_str().with_context(context)?.to_owned(), url.port()))
        };
        entries.iter().map(parse).collect::<anyhow::Result<_>>().map(Self)
    }

    fn allow(&self, url: &Url) -> bool {
        let matches = |(host, port): &(String, Option<u16>)| {
            url.host_str() == Some(host) && (*port == url.port() || *port == url.port_or_known_default())
        };
        matches!(url.scheme(), "http" | "https") && self.0.iter().any(matches)
    }
}

pub struct MediaFetcher {
    allowed: AllowedHosts,
    /// `None` if no host is allowed.
    client: Option<Client>,
    /// The fetched files of one kind in one request may add up to this much.
    max_bytes: usize,
    fetching: Semaphore,
}

impl MediaFetcher {
    pub fn new(hosts: &[String], max_bytes: usize) -> anyhow::Result<Self> {
        let allowed = AllowedHosts::new(hosts)?;
        let redirect_targets = allowed.clone();
        let redirects = redirect::Policy::custom(move |attempt| {
            if attempt.previous().len() > MAX_REDIRECTS {
                attempt.error("it redirects too often")
            } else if redirect_targets.allow(attempt.url()) {
                attempt.follow()
            } else {
                attempt.error("it redirects to a host that is not in --allow-image-hosts")
            }
        });
        let builder = Client::builder().redirect(redirects).no_proxy().referer(false).user_agent("baton");
        let client = if hosts.is_empty() { None } else { Some(builder.build().context("--allow-image-hosts")?) };
        Ok(Self { allowed, client, max_bytes, fetching: Semaphore::new(MAX_FETCHING_REQUESTS) })
    }

    /// Replaces the media that are on other hosts by their files.
    pub(super) async fn fetch_all(
        &self,
        kind: MediaKind,
        sources: Vec<&mut MediaSource>,
        memory: &Charge,
    ) -> Result<(), ApiError> {
        if sources.iter().all(|source| remote_url(source).is_none()) {
            return Ok(());
        }
        let busy = |_| ApiError::new(ErrorKind::Overloaded, "too many requests are fetching media");
        let _permit = self.fetching.try_acquire().map_err(busy)?;
        let fetched = async {
            let mut bytes_left = self.max_bytes;
            for (index, source) in sources.into_iter().enumerate() {
                let Some(url) = remote_url(source) else { continue };
                let limit = if kind == MediaKind::Image { bytes_left.min(MAX_IMAGE_BYTES) } else { bytes_left };
                let file = self.fetch(kind, index, url, limit, memory).await?;
                bytes_left -= file.len();
                *source = MediaSource::File(file);
            }
            Ok(())
        };
        let files = field_of(kind).replace('_', " ");
        let slow =
            |_| ApiError::invalid(field_of(kind), format_args!("the {files} did not arrive within {FETCH_TIMEOUT:?}"));
        timeout(FETCH_TIMEOUT, fetched).await.map_err(slow)?
    }

    async fn fetch(
        &self,
        kind: MediaKind,
        index: usize,
        url: &str,
        limit: usize,
        memory: &Charge,
    ) -> Result<Bytes, ApiError> {
        let refusal = |reason: &dyn Display| {
            ApiError::invalid(field_of(kind), format!("cannot fetch {} {index}: {reason}", kind.name()))
        };
        let url = Url::parse(url).map_err(|error| refusal(&error))?;
        let (Some(client), true) = (&self.client, self.allowed.allow(&url)) else {
            return Err(refusal(&"its host and port are not in --allow-image-hosts; send it as a data URL"));
        };
        let failed = |error: reqwest::Error| refusal(&baton_wire::root_cause(&error.without_url()));
        let mut response = client.get(url).send().await.and_then(|reply| reply.error_for_status()).map_err(failed)?;
        let mut file = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            if file.len() + chunk.len() > limit {
                return Err(refusal(&format_args!("it is larger than {limit} bytes")));
            }
            memory.add(2 * chunk.len())?;
            file.extend_from_slice(&chunk);
        }
        Ok(file.into())
    }
}

fn remote_url(source: &MediaSource) -> Option<&str> {
    match source {
        MediaSource::Url(url) if url.starts_with("http") && url.contains("://") => Some(url),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_hosts_and_ports_are_allowed() {
        let hosts = AllowedHosts::new(&["Img.example".into(), "cdn.example:8443".into(), "[::1]:80".into()]).unwrap();
        let allows = |url: &str| hosts.allow(&Url::parse(url).unwrap());
        for url in ["http://img.example/a", "https://IMG.example:443/", "https://cdn.example:8443/", "http://[::1]/"] {
            assert!(allows(url), "{url}");
        }
        for url in [
            "http://img.example:8080/",
            "https://cdn.example/",
            "http://img.example@other.example/",
            "http://img.example.other.example/",
            "http://sub.img.example/",
            "ftp://img.example/",
        ] {
            assert!(!allows(url), "{url}");
        }
        for entry in ["", "https://img.example", "img.example/pictures", "*.example"] {
            assert!(AllowedHosts::new(&[entry.into()]).is_err(), "{entry}");
        }
    }
}
