//! Calls to one engine, and the ways in which they fail.

use std::fmt;

use baton_wire::root_cause;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, RequestBuilder, Response};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::address::EngineAddress;
use crate::frames::MAX_LINE_BYTES;

const MAX_REASON_LETTERS: usize = 500;

#[derive(Debug, PartialEq, Eq)]
pub enum EngineFault {
    /// The engine said no. In a stream, it does so after a status of 200.
    Refused { status: u16, reason: String },
    /// Nothing listens at its address.
    Gone(String),
    /// The connection broke, or the reply made no sense.
    Broken(String),
}

impl EngineFault {
    pub fn refused(status: u16, reason: &str) -> Self {
        Self::Refused { status, reason: reason.chars().take(MAX_REASON_LETTERS).collect() }
    }

    /// Reads an error in any of the engines' shapes. `status` counts unless the body gives one.
    pub fn of_body(status: u16, body: &[u8]) -> Self {
        let whole: Value = serde_json::from_slice(body).unwrap_or_default();
        let error = whole.get("error").unwrap_or(&whole);
        let status = error["code"].as_u64().and_then(|code| code.try_into().ok()).unwrap_or(status);
        let reason = [&error["message"], &error["detail"], error].into_iter().find_map(Value::as_str);
        Self::refused(status, reason.unwrap_or("it gave no reason"))
    }

    pub fn unreadable() -> Self {
        Self::Broken("its reply cannot be read".into())
    }
}

impl From<reqwest::Error> for EngineFault {
    fn from(error: reqwest::Error) -> Self {
        if error.is_connect() { Self::Gone(root_cause(&error)) } else { Self::Broken(root_cause(&error)) }
    }
}

impl From<serde_json::Error> for EngineFault {
    fn from(error: serde_json::Error) -> Self {
        Self::Broken(format!("its reply cannot be read: {error}"))
    }
}

impl fmt::Display for EngineFault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused { status: 401, .. } => formatter.write_str("it wants another --engine-api-key"),
            Self::Refused { status, reason } => write!(formatter, "{reason} ({status})"),
            Self::Gone(reason) | Self::Broken(reason) => formatter.write_str(reason),
        }
    }
}

impl std::error::Error for EngineFault {}

#[derive(Clone)]
pub struct EngineHttp {
    pub client: Client,
    pub address: EngineAddress,
}

impl EngineHttp {
    pub async fn get(&self, path: &str) -> Result<Vec<u8>, EngineFault> {
        whole_body(send(self.client.get(format!("{}{path}", self.address.base()))).await?).await
    }

    pub async fn get_json<T: DeserializeOwned>(&self, path: &str) -> Result<T, EngineFault> {
        Ok(serde_json::from_slice(&self.get(path).await?)?)
    }

    pub fn post(&self, path: &str, body: Vec<u8>) -> RequestBuilder {
        self.client.post(format!("{}{path}", self.address.base())).header(CONTENT_TYPE, "application/json").body(body)
    }
}

/// Gives the response only if its status is one of success.
pub async fn send(request: RequestBuilder) -> Result<Response, EngineFault> {
    let response = request.send().await?;
    match response.status() {
        status if status.is_success() => Ok(response),
        status => Err(EngineFault::of_body(status.as_u16(), &whole_body(response).await?)),
    }
}

pub async fn whole_body(mut response: Response) -> Result<Vec<u8>, EngineFault> {
    let mut body = Vec::new();
    while let Some(piece) = response.chunk().await? {
        body.extend_from_slice(&piece);
        if body.len() > MAX_LINE_BYTES {
            return Err(EngineFault::Broken(format!("its reply is longer than {MAX_LINE_BYTES} bytes")));
        }
    }
    Ok(body)
}
