//! What the commands that need the admin key share: their flags, their calls, and printing the answer.

use std::io::{Write, stdout};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use reqwest::{Method, RequestBuilder};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{RouterClient, printable};

const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Args)]
pub struct AdminClient {
    #[command(flatten)]
    router: RouterClient,
    /// The router's --admin-key, or an admin key of its --keys [default: the API key]
    #[arg(long, value_name = "KEY")]
    admin_key: Option<String>,
    /// Print the router's answer as it is
    #[arg(long)]
    json: bool,
}

impl AdminClient {
    pub async fn get(&self, path: &str, model: Option<&str>) -> Result<Value> {
        let (client, request) = self.request(Method::GET, path)?.build_split();
        let mut request = request?;
        if let Some(model) = model {
            request.url_mut().query_pairs_mut().append_pair("model", model);
        }
        self.send(RequestBuilder::from_parts(client, request)).await
    }

    pub async fn post(&self, path: &str, body: &Value) -> Result<Value> {
        self.send(self.request(Method::POST, path)?.json(body)).await
    }

    pub fn print<T: DeserializeOwned>(&self, reply: Value, describe: impl FnOnce(T) -> String) -> Result<()> {
        let text = if self.json {
            format!("{reply:#}")
        } else {
            describe(serde_json::from_value(reply).with_context(|| self.not_a_router())?)
        };
        Ok(writeln!(stdout(), "{}", printable(&text))?)
    }

    fn request(&self, method: Method, path: &str) -> Result<RequestBuilder> {
        let api_key = self.admin_key.clone().or_else(|| self.router.api_key.clone());
        Ok(RouterClient { url: self.router.url.clone(), api_key }.request(method, path)?.timeout(TIMEOUT))
    }

    async fn send(&self, request: RequestBuilder) -> Result<Value> {
        self.router.send(request).await?.json().await.with_context(|| self.not_a_router())
    }

    fn not_a_router(&self) -> String {
        format!("{} is not a Baton router", self.router.url)
    }
}
