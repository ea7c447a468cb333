//! Reads a request's body within its limits of size, time and memory.

use std::io::Read;
use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_ENCODING;
use baton_request::{ApiError, Charge, ErrorKind, limits};
use flate2::bufread::MultiGzDecoder;
use futures::StreamExt;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::error::{HttpError, HttpResult};
use crate::api::Api;
use crate::json::JsonDocument;

/// A body up to this size is parsed in place.
const SMALL_BYTES: usize = 64 << 10;
/// A body is in memory twice while its buffer grows, and again while one of its strings is being unescaped.
const COPIES: usize = 2;
/// An entry in the map of headers takes this much, besides its text.
const HEADER_BYTES: usize = 128;
/// Deflate cannot pack more than this many bytes into one.
const MAX_GZIP_RATIO: usize = 1032;

/// A request's body, and the charge that has paid for it.
pub struct RequestBody {
    bytes: Vec<u8>,
    pub memory: Charge,
}

/// Reads the body of a route that the router has opened a charge for.
impl<S: AsRef<Api> + Send + Sync> FromRequest<Arc<S>> for RequestBody {
    type Rejection = HttpError;

    async fn from_request(request: Request, state: &Arc<S>) -> HttpResult<Self> {
        let (mut head, body) = request.into_parts();
        let memory = head.extensions.remove::<Charge>();
        let memory = memory.ok_or_else(|| HttpError::new(ErrorKind::Internal, "this route takes no body"))?;
        Ok(Self::read_decoded((**state).as_ref(), &head.headers, body, memory).await?)
    }
}

impl RequestBody {
    /// Reads a body and undoes its `Content-Encoding`.
    pub async fn read_decoded(api: &Api, headers: &HeaderMap, body: Body, memory: Charge) -> Result<Self, ApiError> {
        match is_gzip(headers) {
            Ok(false) => Self::read(api, headers, body, memory).await,
            Ok(true) => Box::pin(async { Self::read(api, headers, body, memory).await?.inflate(api, 0).await }).await,
            Err(error) => {
                discard(body.into_data_stream());
                Err(error)
            }
        }
    }

    /// Reads a body as it is sent.
    pub async fn read(api: &Api, headers: &HeaderMap, body: Body, memory: Charge) -> Result<Self, ApiError> {
        let slow = |_| ApiError::new(ErrorKind::SlowClient, "the body did not arrive within --read-timeout-seconds");
        timeout(api.read_timeout, Self::collect(api, headers, body, memory)).await.map_err(slow)?
    }

    /// Bytes are paid for as they arrive, so that a client cannot hold memory by announcing them.
    async fn collect(api: &Api, headers: &HeaderMap, body: Body, memory: Charge) -> Result<Self, ApiError> {
        let limit = api.max_body_bytes;
        let announced = body.size_hint().lower();
        let mut chunks = body.into_data_stream();
        let collected = async {
            if announced > limit as u64 {
                return Err(too_large(limit));
            }
            let headers = headers.iter().map(|(name, value)| HEADER_BYTES + name.as_str().len() + value.len());
            memory.add(limits::REQUEST_BYTES + headers.sum::<usize>())?;
            let mut bytes = Vec::new();
            while let Some(chunk) = chunks.next().await {
                let chunk = chunk.map_err(|_| ApiError::new(ErrorKind::Invalid, "the body was cut short"))?;
                if bytes.len() + chunk.len() > limit {
                    return Err(too_large(limit));
                }
                memory.add(COPIES * chunk.len())?;
                bytes.extend_from_slice(&chunk);
            }
            Ok(bytes)
        };
        let bytes = collected.await.inspect_err(|_| discard(chunks))?;
        Ok(Self { bytes, memory })
    }

    /// Undoes gzip on all but the first `kept` bytes. What comes out has the bounds of a body that was sent plain.
    pub async fn inflate(self, api: &Api, kept: usize) -> Result<Self, ApiError> {
        let (Self { bytes: packed, memory }, limit) = (self, api.max_body_bytes);
        let (tenant, most_bytes) = (memory.tenant(), packed.len() * MAX_GZIP_RATIO);
        let inflate = move || {
            let (head, rest) = packed.split_at(kept.min(packed.len()));
            let (mut bytes, mut decoder) = (head.to_vec(), MultiGzDecoder::new(rest));
            let damaged =
                |error| ApiError::new(ErrorKind::Invalid, format_args!("the body is not valid gzip: {error}"));
            loop {
                match decoder.by_ref().take(SMALL_BYTES as u64).read_to_end(&mut bytes).map_err(damaged)? {
                    0 => return Ok(Self { bytes, memory }),
                    _ if bytes.len() > limit => return Err(too_large(limit)),
                    more => memory.add(COPIES * more)?,
                }
            }
        };
        api.requests.heavy_work().run(&tenant, most_bytes, inflate).await
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn starts_with(&self, prefix: &[u8]) -> bool {
        self.bytes.starts_with(prefix)
    }

    /// Runs `work` on the bytes. A large body is moved off the threads that carry streams for it.
    pub async fn process<T: Send + 'static>(
        self,
        api: &Api,
        work: impl FnOnce(Vec<u8>, &Charge) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let Self { bytes, memory } = self;
        if bytes.len() <= SMALL_BYTES {
            return work(bytes, &memory);
        }
        api.requests.heavy_work().run(&memory.tenant(), bytes.len(), move || work(bytes, &memory)).await
    }

    pub async fn parse<T: Send + 'static>(
        self,
        api: &Api,
        parse: impl FnOnce(JsonDocument) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        self.process(api, |mut bytes, memory| parse(JsonDocument::new(&mut bytes, memory)?)).await
    }
}

fn too_large(limit: usize) -> ApiError {
    ApiError::new(ErrorKind::TooLarge, format_args!("the body is larger than {limit} bytes"))
}

fn is_gzip(headers: &HeaderMap) -> Result<bool, ApiError> {
    let values = headers.get_all(CONTENT_ENCODING).iter().filter_map(|value| value.to_str().ok());
    let mut codings: Vec<_> = values.flat_map(|list| list.split(',')).map(|it| it.trim().to_lowercase()).collect();
    // Clients also put a character set, a media type or `none` here, over a plain body.
    codings.retain(|coding| matches!(coding.trim_start_matches("x-"), "gzip" | "deflate" | "br" | "zstd" | "compress"));
    match codings.as_slice() {
        [] => Ok(false),
        [coding] if coding == "gzip" || coding == "x-gzip" => Ok(true),
        _ => Err(ApiError::new(ErrorKind::UnknownEncoding, "can only be `gzip`").at("Content-Encoding")),
    }
}

/// Takes away and drains the body of a request that nothing will read.
pub fn without_body(request: Request) -> Request {
    request.map(|body| {
        if !body.is_end_stream() {
            discard(body.into_data_stream());
        }
        Body::empty()
    })
}

pub async fn read_fields<T: DeserializeOwned + Send + 'static>(api: &Api, body: RequestBody) -> Result<T, ApiError> {
    body.parse(api, |document| document.read()).await
}

/// Most clients read no reply until they have sent their body, and would see only a reset if we closed at once.
fn discard(chunks: axum::body::BodyDataStream) {
    let drained = chunks.take_while(|chunk| std::future::ready(chunk.is_ok())).count();
    tokio::spawn(timeout(std::time::Duration::from_secs(5), drained));
}
