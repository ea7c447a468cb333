//! Images: from URLs to files, and from files to their tokens in the prompt.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use baton_media::{MAX_IMAGE_BYTES, Processor};
use bytes::Bytes;
use reqwest::{Client, Url, redirect};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::preparation::Preparation;
use super::prepare::Preparer;
use super::too_long;
use crate::front::{ApiError, Kind, require};
use crate::memory::Charge;
use crate::sandbox::{Question, Task};

const FIELD: &str = "images";
const MAX_REDIRECTS: usize = 3;
/// For all images of one request.
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_FETCHING_REQUESTS: usize = 64;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

#[derive(Clone, Debug)]
pub enum Image {
    /// A data URL, bare base64, or the URL of an allowed host.
    Url(Arc<str>),
    File(Bytes),
}

impl Image {
    fn remote_url(&self) -> Option<&str> {
        let Self::Url(url) = self else { return None };
        url.starts_with("http").then_some(&**url).filter(|url| url.contains("://"))
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Url(url) => url.len(),
            Self::File(file) => file.len(),
        }
    }

    fn into_file(self) -> Result<Bytes, ApiError> {
        let url = match self {
            Self::File(file) => return Ok(file),
            Self::Url(url) => url,
        };
        let encoded =
            url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,")).map_or(&*url, |(_, data)| data);
        let encoded: Vec<u8> = encoded.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
        let unreadable = |_| ApiError::invalid(FIELD, "an image must be a base64 data URL, or an http or https URL");
        BASE64.decode(encoded).map(Bytes::from).map_err(unreadable)
    }
}

/// The hosts of `--allow-image-hosts`. One without a port stands for the default ports of http and https.
#[derive(Clone)]
struct AllowedHosts(Arc<[(String, Option<u16>)]>);

impl AllowedHosts {
    fn new(entries: &[String]) -> anyhow::Result<Self> {
        let parse = |entry: &String| {
            let context = || format!("--allow-image-hosts: `{entry}` is not HOST or HOST:PORT");
            // No port is the default of this scheme, so any that is given is kept.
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

pub struct ImageFetcher {
    allowed: AllowedHosts,
    /// `None` if no host is allowed.
    client: Option<Client>,
    /// What the fetched images of one request may add up to.
    max_bytes: usize,
    fetching: Semaphore,
}

impl ImageFetcher {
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
        let client = (!hosts.is_empty()).then(|| builder.build()).transpose().context("--allow-image-hosts")?;
        Ok(Self { allowed, client, max_bytes, fetching: Semaphore::new(MAX_FETCHING_REQUESTS) })
    }

    /// Replaces the images that are on other hosts by their files.
    pub(super) async fn fetch_all(&self, images: Vec<&mut Image>, memory: &Charge) -> Result<(), ApiError> {
        if images.iter().all(|image| image.remote_url().is_none()) {
            return Ok(());
        }
        let busy = |_| ApiError::new(Kind::Overloaded, "too many requests are fetching images");
        let _place = self.fetching.try_acquire().map_err(busy)?;
        let fetched = async {
            let mut room = self.max_bytes;
            for (index, image) in images.into_iter().enumerate() {
                let Some(url) = image.remote_url() else { continue };
                let file = self.fetch(index, url, room.min(MAX_IMAGE_BYTES), memory).await?;
                room -= file.len();
                *image = Image::File(file);
            }
            Ok(())
        };
        let slow = |_| ApiError::invalid(FIELD, format_args!("the images did not arrive within {FETCH_TIMEOUT:?}"));
        timeout(FETCH_TIMEOUT, fetched).await.map_err(slow)?
    }

    async fn fetch(&self, index: usize, url: &str, limit: usize, memory: &Charge) -> Result<Bytes, ApiError> {
        let refusal = |reason: &dyn Display| ApiError::invalid(FIELD, format!("cannot fetch image {index}: {reason}"));
        let url = Url::parse(url).map_err(|error| refusal(&error))?;
        let client = self.client.as_ref().filter(|_| self.allowed.allow(&url));
        let forbidden = "its host and port are not in --allow-image-hosts; send it as a data URL";
        let client = client.ok_or_else(|| refusal(&forbidden))?;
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

impl Preparation<'_> {
    /// Turns each image into its file, and returns their sizes. They are decoded in full, so that a damaged one is
    /// refused before it reaches a worker.
    pub(super) async fn measure(self, images: &mut [Image]) -> Result<Vec<(u32, u32)>, ApiError> {
        let mut sizes = Vec::new();
        for (index, image) in images.iter_mut().enumerate() {
            let given = image.clone();
            let unpack = move |_: Preparer| {
                let file = given.into_file()?;
                let question = Question::new(&Task::Measure, Some(file.clone()));
                Ok((file, (question.digest(), question)))
            };
            let (file, question) = self.run(image.bytes(), unpack).await?;
            *image = Image::File(file);
            let size = self.ask_once(&self.front.memos.image_sizes, FIELD, question).await;
            sizes.push(size.map_err(|error| error.about(format_args!("image {index}")))?);
        }
        Ok(sizes)
    }
}

impl Preparer<'_> {
    pub(super) fn image_processor(&self) -> Result<Processor, ApiError> {
        let processor = Processor::from_files(|name| self.text.files.get(name)).map_err(media_error)?;
        processor.ok_or_else(|| ApiError::invalid(FIELD, "this model takes no images"))
    }

    /// Replaces each image token of the prompt by the tokens that stand for its image.
    pub(super) fn place_images(
        &self,
        prompt: &mut Vec<u32>,
        images: Vec<Image>,
        sizes: &[(u32, u32)],
    ) -> Result<Vec<baton_protocol::Image>, ApiError> {
        if images.is_empty() {
            return Ok(Vec::new());
        }
        let context = self.context as usize;
        let tokenizer = self.front.tokenizer_for(FIELD, self.text)?;
        let files = images.into_iter().map(Image::into_file).collect::<Result<Vec<_>, _>>()?;
        let encode = |marker: &str| tokenizer.encode(marker, false, marker.len()).unwrap_or_default();
        let expanded = self.image_processor()?.expand_measured(prompt, sizes, encode).map_err(media_error)?;
        if expanded.tokens.len() > context {
            return Err(too_long("prompt", context, "the prompt with its images is longer"));
        }
        *prompt = expanded.tokens;
        let placed = files.into_iter().zip(expanded.spans);
        Ok(placed
            .map(|(data, span)| baton_protocol::Image { data, start: span.start as u32, length: span.len() as u32 })
            .collect())
    }
}

pub fn check_images(images: usize) -> Result<(), ApiError> {
    require!(images <= baton_media::MAX_IMAGES, FIELD, "a request may have at most {} images", baton_media::MAX_IMAGES);
    Ok(())
}

fn media_error(error: baton_media::Error) -> ApiError {
    match error {
        baton_media::Error::Input(reason) => ApiError::invalid(FIELD, reason),
        baton_media::Error::Config(reason) => ApiError::new(Kind::Internal, reason),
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
