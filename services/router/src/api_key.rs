//! An API key, as flags, the key file and callers give it.

use std::fmt;
use std::str::FromStr;

use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;

/// A secret that cannot be printed. Only its digest is kept, so the time of a comparison tells nothing about it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ApiKey([u8; 32]);

impl ApiKey {
    fn of(secret: &[u8]) -> Self {
        Self(blake3::hash(secret).into())
    }

    /// Reads the request's bearer token.
    pub fn from_bearer(headers: &HeaderMap) -> Option<Self> {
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
