//! Reading a request body within its bounds of size, time and memory.

use std::io::Read;
use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::header::CONTENT_ENCODING;
use flate2::bufread::MultiGzDecoder;
use futures::StreamExt;
use serde::de::DeserializeOwned;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::json::Document;
use crate::front::{ApiError, Front, Kind};

/// A body up to this size is parsed in place, and needs no share of the memory for bodies.
const SMALL_BYTES: usize = 64 << 10;
/// The large bodies in hand may add up to this many of the largest allowed.
const LARGEST_BODIES_AT_ONCE: usize = 16;
/// What a JSON value may take once parsed, however short its text is.
const PARSED_VALUE_BYTES: usize = 72;

/// The memory that large bodies share.
#[derive(Clone)]
pub struct BodyBudget {
    kibibytes: Arc<Semaphore>,
    /// No body is charged more, so that any legal one can be served.
    largest_share: usize,
}

impl BodyBudget {
    pub fn new(max_body_bytes: usize) -> Self {
        let total = LARGEST_BODIES_AT_ONCE * max_body_bytes.div_ceil(1024);
        Self { kibibytes: Arc::new(Semaphore::new(total)), largest_share: total / 4 }
    }

    /// Grows `share` to cover a body of `bytes`.
    fn cover(&self, share: &mut Option<OwnedSemaphorePermit>, bytes: usize) -> Result<(), ApiError> {
        let missing =
            bytes.div_ceil(1024).min(self.largest_share) - share.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        let more = self.kibibytes.clone().try_acquire_many_owned(missing as u32);
        let more = more.map_err(|_| ApiError::new(Kind::Overloaded, "too many large requests are being read"))?;
        match share {
            Some(share) => share.merge(more),
            None => *share = Some(more),
        }
        Ok(())
    }
}

/// A request's body. Keep it until the request is admitted: its share of memory stands for all that is made of it.
pub struct Received {
    bytes: Vec<u8>,
    share: Option<OwnedSemaphorePermit>,
}

impl Received {
    pub async fn read(front: &Front, body: Body) -> Result<Self, ApiError> {
        let slow = |_| ApiError::new(Kind::SlowClient, "the body did not arrive within --read-timeout-seconds");
        timeout(front.args.read_timeout, Self::collect(front, body)).await.map_err(slow)?
    }

    async fn collect(front: &Front, body: Body) -> Result<Self, ApiError> {
        let limit = front.args.max_body_bytes;
        let announced = body.size_hint().lower();
        let mut chunks = body.into_data_stream();
        if announced > limit as u64 {
            discard(chunks);
            return Err(too_large(limit));
        }
        let mut received = Self { bytes: Vec::with_capacity(SMALL_BYTES.min(announced as usize)), share: None };
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|_| ApiError::new(Kind::Invalid, "the body was cut short"))?;
            let fits = match received.bytes.len() + chunk.len() {
                length if length > limit => Err(too_large(limit)),
                length if length > SMALL_BYTES => front.bodies.cover(&mut received.share, length),
                _ => Ok(()),
            };
            if let Err(error) = fits {
                discard(chunks);
                return Err(error);
            }
            received.bytes.extend_from_slice(&chunk);
        }
        Ok(received)
    }

    /// Undoes gzip on all but the first `kept` bytes. What comes out has the bounds of a body that was sent plain.
    pub async fn inflate(self, front: &Front, kept: usize) -> Result<Self, ApiError> {
        let Self { bytes: packed, mut share } = self;
        let (budget, limit) = (front.bodies.clone(), front.args.max_body_bytes);
        let inflate = move || {
            let (head, rest) = packed.split_at(kept.min(packed.len()));
            let (mut bytes, mut decoder) = (head.to_vec(), MultiGzDecoder::new(rest));
            let damaged = |error| ApiError::new(Kind::Invalid, format_args!("the body is not valid gzip: {error}"));
            while decoder.by_ref().take(SMALL_BYTES as u64).read_to_end(&mut bytes).map_err(damaged)? > 0 {
                match bytes.len() {
                    length if length > limit => return Err(too_large(limit)),
                    length if length >= SMALL_BYTES => budget.cover(&mut share, packed.len() + length)?,
                    _ => {}
                }
            }
            Ok(Self { bytes, share })
        };
        front.heavy_work.run(inflate).await
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn starts_with(&self, prefix: &[u8]) -> bool {
        self.bytes.starts_with(prefix)
    }

    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.bytes)
    }

    /// Parses the body, away from the threads that carry streams if it is large.
    pub async fn parse<T: Send + 'static>(
        &mut self,
        front: &Front,
        parse: impl FnOnce(Document) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let mut bytes = self.take();
        if bytes.len() <= SMALL_BYTES {
            return parse(Document::new(&mut bytes)?);
        }
        let (budget, mut share) = (front.bodies.clone(), self.share.take());
        let parsed = front.heavy_work.run(move || {
            let length = bytes.len();
            let document = Document::new(&mut bytes)?;
            budget.cover(&mut share, length + document.values * PARSED_VALUE_BYTES)?;
            Ok((parse(document)?, share))
        });
        let (parsed, share) = parsed.await?;
        self.share = share;
        Ok(parsed)
    }
}

fn too_large(limit: usize) -> ApiError {
    ApiError::new(Kind::TooLarge, format_args!("the body is larger than {limit} bytes"))
}

/// The request with its `Content-Encoding` undone.
pub async fn decompressed(front: &Front, request: Request) -> Result<Request, ApiError> {
    let values = request.headers().get_all(CONTENT_ENCODING).iter().filter_map(|value| value.to_str().ok());
    let mut codings: Vec<_> = values.flat_map(|list| list.split(',')).map(|it| it.trim().to_lowercase()).collect();
    // Clients also put a character set, a media type or `none` here, over a plain body.
    codings.retain(|coding| matches!(coding.trim_start_matches("x-"), "gzip" | "deflate" | "br" | "zstd" | "compress"));
    let (head, body) = request.into_parts();
    let body = match codings.as_slice() {
        [] => body,
        [coding] if coding == "gzip" || coding == "x-gzip" => {
            Box::pin(async { Received::read(front, body).await?.inflate(front, 0).await }).await?.take().into()
        }
        _ => {
            discard(body.into_data_stream());
            return Err(ApiError::new(Kind::UnknownEncoding, "can only be `gzip`").at("Content-Encoding"));
        }
    };
    Ok(Request::from_parts(head, body))
}

/// For a request whose body nothing will read.
pub fn without_body(request: Request) -> Request {
    request.map(|body| {
        if !body.is_end_stream() {
            discard(body.into_data_stream());
        }
        Body::empty()
    })
}

pub async fn read_fields<T: DeserializeOwned + Send + 'static>(front: &Front, body: Body) -> Result<T, ApiError> {
    Received::read(front, body).await?.parse(front, |document| document.read()).await
}

/// Most clients read no reply until they have sent their body, and would see only a reset if we closed at once.
fn discard(chunks: axum::body::BodyDataStream) {
    let drained = chunks.take_while(|chunk| std::future::ready(chunk.is_ok())).count();
    tokio::spawn(timeout(std::time::Duration::from_secs(5), drained));
}
