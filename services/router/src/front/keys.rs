//! Who may call what.

use std::fmt;
use std::str::FromStr;

use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use subtle::ConstantTimeEq;

use super::error::{ApiError, Kind};

/// A secret that cannot be printed, kept as a digest so that comparing it reveals not even its length.
#[derive(Clone)]
pub struct Key([u8; 32]);

impl Key {
    fn of(secret: &[u8]) -> Self {
        Self(blake3::hash(secret).into())
    }

    fn equals(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl FromStr for Key {
    type Err = &'static str;

    fn from_str(secret: &str) -> Result<Self, Self::Err> {
        // A key read from a file often ends in a newline, which no header can carry.
        match secret.trim() {
            "" => Err("a key cannot be empty"),
            secret => Ok(Self::of(secret.as_bytes())),
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Key(hidden)")
    }
}

/// What a caller may do. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Open,
    Client,
    Admin,
}

impl Access {
    pub fn require(self, needed: Access) -> Result<(), ApiError> {
        match self {
            _ if self >= needed => Ok(()),
            Access::Open => {
                Err(ApiError::new(Kind::Unauthenticated, "send a valid key as `Authorization: Bearer KEY`"))
            }
            _ => Err(ApiError::new(Kind::Forbidden, "this needs the admin key")),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Keys {
    api: Option<Key>,
    admin: Option<Key>,
}

impl Keys {
    pub fn new(api: Option<Key>, admin: Option<Key>) -> Self {
        Self { admin: admin.or_else(|| api.clone()), api }
    }

    pub fn access(&self, headers: &HeaderMap) -> Access {
        let Some(admin) = &self.admin else { return Access::Admin };
        let offered = bearer_token(headers).map(Key::of);
        let offers = |key: &Key| offered.as_ref().is_some_and(|offered| offered.equals(key));
        if offers(admin) {
            Access::Admin
        } else if self.api.as_ref().is_none_or(offers) {
            Access::Client
        } else {
            Access::Open
        }
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.as_bytes().split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then(|| token.trim_ascii())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn access(api: Option<&str>, admin: Option<&str>, header: &str) -> Access {
        let key = |secret: Option<&str>| secret.map(|secret| secret.parse().unwrap());
        let headers = HeaderMap::from_iter([(AUTHORIZATION, header.parse().unwrap())]);
        Keys::new(key(api), key(admin)).access(&headers)
    }

    #[test]
    fn each_key_opens_its_level() {
        assert_eq!(access(None, None, ""), Access::Admin);
        assert_eq!(access(Some("user\n"), None, "bearer user"), Access::Admin);
        assert_eq!(access(Some("user"), Some("root"), "Bearer user"), Access::Client);
        assert_eq!(access(Some("user"), Some("root"), "Bearer root"), Access::Admin);
        assert_eq!(access(None, Some("root"), ""), Access::Client);
        for wrong in ["", "user", "Bearer ", "Bearer use", "Bearer users", "Basic  user"] {
            assert_eq!(access(Some("user"), Some("root"), wrong), Access::Open, "{wrong}");
        }
    }
}
