//! An API key, as flags, the key file and callers give it.

use std::fmt;
use std::str::FromStr;

use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;

pub const API_KEY_HEADER: &str = "x-api-key";

/// A secret that cannot be printed. Only its digest is kept, so the time of a comparison tells nothing about it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ApiKey([u8; 32]);

impl ApiKey {
    fn of(secret: &[u8]) -> Self {
        Self(blake3::hash(secret).into())
    }

    /// Lists the keys that a request offers: its bearer token, and then its `x-api-key`. A client of Anthropic's may
    /// send both, with only one of them meant for this server.
    pub fn offered(headers: &HeaderMap) -> impl Iterator<Item = Self> {
        let plain = headers.get(API_KEY_HEADER).map(|key| Self::of(key.as_bytes().trim_ascii()));
        Self::from_bearer(headers).into_iter().chain(plain)
    }

    fn from_bearer(headers: &HeaderMap) -> Option<Self> {
        let (scheme, token) = headers.get(AUTHORIZATION)?.as_bytes().split_at_checked("Bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"Bearer ").then(|| Self::of(token.trim_ascii()))
    }
}

impl FromStr for ApiKey {
    type Err = &'static str;

    fn from_str(secret: &str) -> Result<Self, Self::Err> {
        // A key read from a file often ends in a newline, which no header can carry.
        match secret.trim() {
            "" => Err("a key cannot be empty"),
            secret => Ok(Self::of(secret.as_bytes())),
        }
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Key(hidden)")
    }
}
