//! The commands that talk to a running router.

mod admin;
pub mod batch;
pub mod chat;
pub mod rollout;
pub mod status;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Client, Method, RequestBuilder, Response, Url};
use serde_json::Value;

const DEFAULT_URL: &str = "http://127.0.0.1:8000";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A router closes an idle connection after 75 s, and a request that is sent just then would fail.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct RouterClient {
    /// The router's HTTP address
    #[arg(default_value = DEFAULT_URL, value_parser = parse_url)]
    url: Url,
    /// The key that the router was given as --api-key
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
}

impl RouterClient {
    /// A client that sends the key with every request.
    fn client(&self) -> Result<Client> {
        let mut headers = HeaderMap::new();
        if let Some(key) = &self.api_key {
            // The key is trimmed as the router trims its own, since one read from a file often ends in a newline.
            let mut value = HeaderValue::try_from(format!("Bearer {}", key.trim())).context("the key is not valid")?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        let client = baton_bench::client_for(&self.url).default_headers(headers);
        Ok(client.connect_timeout(CONNECT_TIMEOUT).pool_idle_timeout(IDLE_TIMEOUT).build()?)
    }

    fn base(&self) -> &str {
        self.url.as_str().trim_end_matches('/').trim_end_matches("/v1")
    }

    fn request(&self, method: Method, path: &str) -> Result<RequestBuilder> {
        Ok(self.client()?.request(method, format!("{}{path}", self.base())))
    }

    /// Sends the request, and turns a refusal into the router's own words.
    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(|error| {
            anyhow!("cannot reach a router at {}: {}", self.url, anyhow::Error::from(error).root_cause())
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body: Value = response.json().await.unwrap_or_default();
        match body["error"]["message"].as_str() {
            Some(message) => bail!("{} ({status})", printable(message)),
            None => bail!("{} answered {status}", self.url),
        }
    }
}

fn parse_url(text: &str) -> Result<Url> {
    let text = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
    text.parse().context("not a URL")
}

/// Keeps a model's or a server's text from steering the terminal.
pub fn printable(text: &str) -> String {
    text.chars().filter(|&c| !c.is_control() || c == '\n' || c == '\t').collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_lose_their_escape() {
        assert_eq!(printable("a\u{1b}[2J\r\u{9b}é\n\t"), "a[2Jé\n\t");
    }

    #[test]
    fn an_address_may_omit_the_scheme_or_end_in_v1() {
        for url in ["localhost:9", "http://localhost:9/", "http://localhost:9/v1"] {
            let router = RouterClient { url: parse_url(url).unwrap(), api_key: None };
            let request = router.request(Method::GET, "/v1/models").unwrap().build().unwrap();
            assert_eq!(request.url().as_str(), "http://localhost:9/v1/models");
        }
    }
}
