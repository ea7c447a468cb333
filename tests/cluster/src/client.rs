//! HTTP and server-sent events.

use reqwest::header::HeaderMap;
use reqwest::{Method, RequestBuilder, Response};
use serde_json::Value;

use crate::{TIMEOUT, within};

#[derive(Clone)]
pub struct Client {
    pub url: String,
    key: Option<String>,
    http: reqwest::Client,
}

impl Client {
    pub fn new(url: &str) -> Self {
        // No kept connections: servers here get restarted.
        let builder = reqwest::Client::builder().no_proxy().tls_certs_only([]).pool_max_idle_per_host(0);
        Self { url: url.to_owned(), key: None, http: builder.read_timeout(TIMEOUT).build().unwrap() }
    }

    pub fn with_key(&self, key: &str) -> Self {
        Self { key: Some(key.to_owned()), ..self.clone() }
    }

    /// For what the other methods cannot say, such as headers.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}{path}", self.url));
        match &self.key {
            Some(key) => request.bearer_auth(key),
            None => request,
        }
    }

    pub async fn get(&self, path: &str) -> Reply {
        Reply::read(self.request(Method::GET, path).send().await.unwrap()).await
    }

    pub async fn post(&self, path: &str, body: &Value) -> Reply {
        Reply::read(self.request(Method::POST, path).json(body).send().await.unwrap()).await
    }

    /// The status of a GET, or `None` while nothing answers.
    pub async fn status(&self, path: &str) -> Option<u16> {
        Some(self.request(Method::GET, path).send().await.ok()?.status().as_u16())
    }

    /// Posts `body` with `"stream": true`, and expects to be admitted.
    pub async fn events(&self, path: &str, body: &Value) -> Events {
        let mut body = body.clone();
        body["stream"] = true.into();
        let response = self.request(Method::POST, path).json(&body).send().await.unwrap();
        if !response.status().is_success() {
            panic!("{path} was refused: {:?}", Reply::read(response).await);
        }
        Events { response, unread: Vec::new() }
    }

    /// The sum of the series in `/metrics` whose name and labels start with `prefix`.
    pub async fn metric(&self, prefix: &str) -> f64 {
        let text = self.get("/metrics").await.text;
        let series = text.lines().filter(|line| line.starts_with(prefix));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Reply {
    pub async fn read(response: Response) -> Self {
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Self { status, headers, text: response.text().await.unwrap() }
    }

    /// The body, or null if it is not JSON.
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_default()
    }

    /// The body of a reply that must have succeeded.
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        self.json()
    }
}

/// Dropping it hangs up.
pub struct Events {
    response: Response,
    unread: Vec<u8>,
}

impl Events {
    /// The next event, or `None` at `[DONE]`. A stream that just stops is a failure.
    pub async fn next(&mut self) -> Option<Value> {
        loop {
            while let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let line = String::from_utf8(self.unread.drain(..=end).collect()).unwrap();
                if let Some(data) = line.strip_prefix("data:").map(str::trim) {
                    return (data != "[DONE]").then(|| serde_json::from_str(data).unwrap());
                }
            }
            let bytes = within("an event", self.response.chunk()).await.unwrap();
            self.unread.extend(bytes.expect("the stream ended without [DONE]"));
        }
    }

    pub async fn rest(mut self) -> Vec<Value> {
        let mut events = Vec::new();
        while let Some(event) = self.next().await {
            events.push(event);
        }
        events
    }
}
