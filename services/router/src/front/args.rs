//! The flags of the HTTP and gRPC fronts.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use baton_text::{ReasoningFormat, ToolFormat};
use clap::builder::RangedU64ValueParser;

use super::keys::Key;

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
    /// Key that clients must send as a bearer token
    #[arg(long, env = "BATON_API_KEY", hide_env_values = true, value_name = "KEY")]
    pub api_key: Option<Key>,
    /// Key for what affects other users: flush, abort-all, roles, adapters, the cluster view [default: the API key]
    #[arg(long, env = "BATON_ADMIN_KEY", hide_env_values = true, value_name = "KEY")]
    pub admin_key: Option<Key>,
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
    /// How the model writes tool calls: hermes, llama or mistral [default: as its template does]
    #[arg(long, env = "BATON_TOOL_CALL_PARSER", value_name = "FORMAT")]
    pub tool_call_parser: Option<ToolFormat>,
    /// How the model marks reasoning: think or mistral [default: as its template does]
    #[arg(long, env = "BATON_REASONING_PARSER", value_name = "FORMAT")]
    pub reasoning_parser: Option<ReasoningFormat>,
    /// Accept a chat template sent with a request
    #[arg(long, env = "BATON_TRUST_REQUEST_CHAT_TEMPLATE")]
    pub trust_request_chat_template: bool,
    /// Hosts that images may be fetched from, as HOST or HOST:PORT [default: none, only data URLs]
    #[arg(long, env = "BATON_ALLOW_IMAGE_HOSTS", value_delimiter = ',', value_name = "LIST")]
    pub allow_image_hosts: Vec<String>,
    /// Largest request body or gRPC message
    #[arg(long, env = "BATON_MAX_BODY_BYTES", default_value_t = 32 << 20, value_name = "N",
          value_parser = RangedU64ValueParser::<usize>::new().range(1024..=1 << 30))]
    pub max_body_bytes: usize,
    /// Most client connections on each port
    #[arg(long, env = "BATON_MAX_CONNECTIONS", default_value_t = 16_384, value_name = "N",
          value_parser = RangedU64ValueParser::<usize>::new().range(1..=1 << 24))]
    pub max_connections: usize,
    /// Seconds a client has to send a request's headers, and again to send its body; idle connections close as well
    #[arg(long = "read-timeout-seconds", env = "BATON_READ_TIMEOUT_SECONDS")]
    #[arg(default_value = "75", value_name = "SECONDS", value_parser = seconds)]
    pub read_timeout: Duration,
    /// Seconds that open requests get to finish when the router stops
    #[arg(long = "shutdown-timeout-seconds", env = "BATON_SHUTDOWN_TIMEOUT_SECONDS")]
    #[arg(default_value = "25", value_name = "SECONDS", value_parser = seconds)]
    pub shutdown_timeout: Duration,
}

fn seconds(text: &str) -> Result<Duration, String> {
    match text.parse() {
        Ok(seconds) if (0.001..=86_400.0).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected seconds between 0.001 and 86400".into()),
    }
}
