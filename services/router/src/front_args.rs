//! The flags of the HTTP and gRPC ports.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use baton_request::{RequestArgs, SandboxArgs};
use clap::builder::RangedU64ValueParser;

use crate::api_key::ApiKey;

/// Where the router listens, who may call it, and what it accepts.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "API")]
pub struct FrontArgs {
    /// Address to listen on
    #[arg(long, env = "BATON_HOST", default_value = "127.0.0.1")]
    pub host: IpAddr,
    /// HTTP port (0 picks a free one)
    #[arg(long, env = "BATON_PORT", default_value_t = 8000)]
    pub port: u16,
    /// gRPC port (0 picks a free one)
    #[arg(long, env = "BATON_GRPC_PORT", default_value_t = 8001)]
    pub grpc_port: u16,
    /// Also serve every HTTP route below this path, for a proxy that routes by path and does not rewrite it
    #[arg(long, env = "BATON_ROOT_PATH", value_name = "PATH", value_parser = root_path)]
    pub root_path: Option<String>,
    /// Web pages that may call the router from a browser, as SCHEME://HOST[:PORT] or * [default: only its own]
    #[arg(long, env = "BATON_ALLOW_ORIGINS", value_delimiter = ',', value_name = "LIST", value_parser = origin)]
    pub allow_origins: Vec<String>,
    /// Key that clients must send as a bearer token
    #[arg(long, env = "BATON_API_KEY", hide_env_values = true, value_name = "KEY")]
    pub api_key: Option<ApiKey>,
    /// Key for what affects other users: flush, abort-all, roles, adapters, the cluster view [default: the API key]
    #[arg(long, env = "BATON_ADMIN_KEY", hide_env_values = true, value_name = "KEY")]
    pub admin_key: Option<ApiKey>,
    /// Named keys with their limits, in YAML or JSON; read again whenever it changes
    #[arg(long, env = "BATON_KEYS", hide_env_values = true, value_name = "FILE")]
    pub keys: Option<PathBuf>,
    /// Show every key's name and usage in /metrics to all who ask [default: only to an admin key]
    #[arg(long, env = "BATON_OPEN_KEY_METRICS")]
    pub open_key_metrics: bool,
    /// Serve HTTP and gRPC over TLS with this PEM certificate chain
    #[arg(long, env = "BATON_TLS_CERT", requires = "tls_key", value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, env = "BATON_TLS_KEY", requires = "tls_cert", value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
    /// Take and give only token ids, even if the model has a tokenizer
    #[arg(long, env = "BATON_TOKENS_ONLY")]
    pub tokens_only: bool,
    #[command(flatten)]
    pub requests: RequestArgs,
    /// Most client connections on each port
    #[arg(long, env = "BATON_MAX_CONNECTIONS", default_value_t = 16_384, value_name = "N",
          value_parser = RangedU64ValueParser::<usize>::new().range(1..=1 << 24))]
    pub max_connections: usize,
    /// Seconds a client has to send a request's headers, and again to send its body; idle connections close as well
    #[arg(long = "read-timeout-seconds", env = "BATON_READ_TIMEOUT_SECONDS")]
    #[arg(default_value = "75", value_name = "SECONDS", value_parser = seconds)]
    pub read_timeout: Duration,
    /// Seconds a client has to take each 64 KiB of its reply, before its request is dropped
    #[arg(long = "write-timeout-seconds", env = "BATON_WRITE_TIMEOUT_SECONDS")]
    #[arg(default_value = "60", value_name = "SECONDS", value_parser = seconds)]
    pub write_timeout: Duration,
    /// Seconds a reply may be silent before a comment, a space or a ping is sent to keep proxies waiting; 0 for never
    #[arg(long = "keep-alive-seconds", env = "BATON_KEEP_ALIVE_SECONDS")]
    #[arg(default_value = "30", value_name = "SECONDS", value_parser = seconds_or_zero)]
    keep_alive: Duration,
    /// Send keep-alives before the first token on every route, which turns a later refusal into an error in a 200
    #[arg(long, env = "BATON_KEEP_ALIVE_EARLY")]
    pub keep_alive_early: bool,
    /// Seconds that open requests get to finish when the router stops
    #[arg(long = "shutdown-timeout-seconds", env = "BATON_SHUTDOWN_TIMEOUT_SECONDS")]
    #[arg(default_value = "25", value_name = "SECONDS", value_parser = seconds)]
    pub shutdown_timeout: Duration,
    #[command(flatten)]
    pub sandbox: SandboxArgs,
}

impl FrontArgs {
    pub fn keep_alive(&self) -> Option<Duration> {
        Some(self.keep_alive).filter(|interval| !interval.is_zero())
    }
}

/// Gives the path with a slash at its start and none at its end, so the root itself is empty.
fn root_path(text: &str) -> Result<String, &'static str> {
    let is_plain = |letter: char| letter.is_ascii_graphic() && !"?#:\\".contains(letter);
    match text.trim_matches('/') {
        "" => Ok(String::new()),
        path if path.chars().all(is_plain) => Ok(format!("/{path}")),
        _ => Err("expected a path such as /llm"),
    }
}

/// Gives the origin as a browser writes it.
fn origin(text: &str) -> Result<String, &'static str> {
    let is_bare = |url: &reqwest::Url| url.has_host() && matches!(url.path(), "" | "/") && url.query().is_none();
    match reqwest::Url::parse(text) {
        _ if text.trim() == "*" => Ok("*".to_owned()),
        Ok(url) if is_bare(&url) && !text.contains('*') => Ok(url.as_str().trim_end_matches('/').to_owned()),
        _ => Err("expected * or an origin such as http://localhost:5173"),
    }
}

pub(crate) fn seconds(text: &str) -> Result<Duration, String> {
    match text.parse() {
        Ok(seconds) if (0.001..=86_400.0).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected seconds between 0.001 and 86400".into()),
    }
}

fn seconds_or_zero(text: &str) -> Result<Duration, String> {
    if text.parse() == Ok(0.0) { Ok(Duration::ZERO) } else { seconds(text).map_err(|error| error + ", or 0") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_and_origins_are_put_in_the_form_that_requests_have() {
        assert_eq!(["llm", "/a/b/", "/"].map(|path| root_path(path).unwrap()), ["/llm", "/a/b", ""]);
        assert!(root_path("https://example.com/llm").is_err() && root_path("/a b").is_err());
        let written = ["HTTPS://Example.com:443/", "http://localhost:5173", "chrome-extension://abc"];
        let expected = ["https://example.com", "http://localhost:5173", "chrome-extension://abc"];
        assert_eq!(written.map(|text| origin(text).unwrap()), expected);
        for wrong in ["localhost:5173", "example.com", "http://example.com/app", "https://*.example.com"] {
            assert!(origin(wrong).is_err(), "{wrong}");
        }
    }
}
