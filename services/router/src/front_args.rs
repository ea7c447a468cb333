//! The flags of the HTTP and gRPC fronts.

use std::fmt::Display;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use baton_text::{ReasoningFormat, ToolFormat};
use clap::builder::RangedU64ValueParser;

use super::keys::Key;
use crate::request::Alternatives;
use crate::sandbox::SandboxArgs;

/// Where the fronts listen, who may call them, and what they accept.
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
    pub api_key: Option<Key>,
    /// Key for what affects other users: flush, abort-all, roles, adapters, the cluster view [default: the API key]
    #[arg(long, env = "BATON_ADMIN_KEY", hide_env_values = true, value_name = "KEY")]
    pub admin_key: Option<Key>,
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
    /// A Jinja chat template to use in place of the model's
    #[arg(long, env = "BATON_CHAT_TEMPLATE", value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
    /// Variables for the chat template, as a JSON object; a request's own take precedence
    #[arg(long, env = "BATON_DEFAULT_CHAT_TEMPLATE_KWARGS", value_name = "JSON")]
    pub default_chat_template_kwargs: Option<serde_json::Map<String, serde_json::Value>>,
    /// How the model writes tool calls: hermes, llama or mistral [default: as its template does]
    #[arg(long, env = "BATON_TOOL_CALL_PARSER", value_name = "FORMAT")]
    pub tool_call_parser: Option<ToolFormat>,
    /// How the model marks reasoning: think or mistral [default: as its template does]
    #[arg(long, env = "BATON_REASONING_PARSER", value_name = "FORMAT")]
    pub reasoning_parser: Option<ReasoningFormat>,
    /// --chat-template for single models, where several are served
    #[arg(long, env = "BATON_MODEL_CHAT_TEMPLATE", value_delimiter = ',', value_name = "MODEL=FILE")]
    pub model_chat_template: Vec<ForModel<PathBuf>>,
    /// --tool-call-parser for single models
    #[arg(long, env = "BATON_MODEL_TOOL_CALL_PARSER", value_delimiter = ',', value_name = "MODEL=FORMAT")]
    pub model_tool_call_parser: Vec<ForModel<ToolFormat>>,
    /// --reasoning-parser for single models
    #[arg(long, env = "BATON_MODEL_REASONING_PARSER", value_delimiter = ',', value_name = "MODEL=FORMAT")]
    pub model_reasoning_parser: Vec<ForModel<ReasoningFormat>>,
    /// Accept a chat template sent with a request
    #[arg(long, env = "BATON_TRUST_REQUEST_CHAT_TEMPLATE")]
    pub trust_request_chat_template: bool,
    /// Hosts that images may be fetched from, as HOST or HOST:PORT [default: none, only data URLs]
    #[arg(long, env = "BATON_ALLOW_IMAGE_HOSTS", value_delimiter = ',', value_name = "LIST")]
    pub allow_image_hosts: Vec<String>,
    /// Most alternatives that a request may have listed for each token; -1 allows the whole vocabulary
    #[arg(long, env = "BATON_MAX_LOGPROBS", default_value = "128", value_name = "N", allow_negative_numbers = true)]
    pub max_logprobs: Alternatives,
    /// Largest request body or gRPC message
    #[arg(long, env = "BATON_MAX_BODY_BYTES", default_value_t = 32 << 20, value_name = "N",
          value_parser = RangedU64ValueParser::<usize>::new().range(1024..=1 << 30))]
    pub max_body_bytes: usize,
    /// Memory that open requests may hold together; one may hold half [default: 32 largest bodies, at least 1 GiB]
    #[arg(long, env = "BATON_REQUEST_MEMORY_BYTES", value_name = "N",
          value_parser = RangedU64ValueParser::<usize>::new().range(16 << 20..=1 << 44))]
    request_memory_bytes: Option<usize>,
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
    /// Seconds that open requests get to finish when the router stops
    #[arg(long = "shutdown-timeout-seconds", env = "BATON_SHUTDOWN_TIMEOUT_SECONDS")]
    #[arg(default_value = "25", value_name = "SECONDS", value_parser = seconds)]
    pub shutdown_timeout: Duration,
    #[command(flatten)]
    pub sandbox: SandboxArgs,
}

impl FrontArgs {
    pub fn request_memory_bytes(&self) -> usize {
        self.request_memory_bytes.unwrap_or(32 * self.max_body_bytes.max(32 << 20))
    }

    pub fn tool_call_parser_of(&self, model: &str) -> Option<ToolFormat> {
        ForModel::find(&self.model_tool_call_parser, model).copied().or(self.tool_call_parser)
    }

    pub fn reasoning_parser_of(&self, model: &str) -> Option<ReasoningFormat> {
        ForModel::find(&self.model_reasoning_parser, model).copied().or(self.reasoning_parser)
    }
}

/// A setting for the model of that served name, and its adapters.
#[derive(Clone, Debug)]
pub struct ForModel<T> {
    pub model: String,
    pub value: T,
}

impl<T> ForModel<T> {
    pub fn find<'a>(settings: &'a [Self], model: &str) -> Option<&'a T> {
        settings.iter().rfind(|setting| setting.model == model).map(|setting| &setting.value)
    }
}

impl<T: FromStr<Err: Display>> FromStr for ForModel<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (model, value) = text.split_once('=').ok_or("expected a model's served name, `=`, and the value")?;
        Ok(Self { model: model.to_owned(), value: value.parse().map_err(|error: T::Err| error.to_string())? })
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

fn seconds(text: &str) -> Result<Duration, String> {
    match text.parse() {
        Ok(seconds) if (0.001..=86_400.0).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected seconds between 0.001 and 86400".into()),
    }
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
