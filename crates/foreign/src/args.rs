//! The flags that say where the engines are, and how much to send them.

use std::path::PathBuf;

use clap::{Args, value_parser};
use reqwest::Url;

use crate::address::EngineAddress;

#[derive(Args, Clone)]
#[command(next_help_heading = "vLLM and SGLang")]
pub struct ForeignArgs {
    /// Servers of vLLM or SGLang to use as workers, each as prefill=URL, decode=URL or both=URL
    #[arg(long, env = "BATON_ENGINES", value_delimiter = ',', value_name = "LIST")]
    pub engines: Vec<EngineAddress>,
    /// Also use the ready Kubernetes pods that have these labels, such as app=vllm
    #[arg(long, env = "BATON_ENGINE_SELECTOR", value_name = "LABELS", value_parser = labels)]
    pub engine_selector: Option<String>,
    /// The namespace of those pods [default: the router's own]
    #[arg(long, env = "BATON_ENGINE_NAMESPACE", value_name = "NAME")]
    pub engine_namespace: Option<String>,
    /// The port of those pods, unless they have one named http
    #[arg(long, env = "BATON_ENGINE_PORT", default_value_t = 8000, value_name = "PORT")]
    pub engine_port: u16,
    /// The API server that lists them [default: that of the router's own pod]
    #[arg(long, env = "BATON_KUBERNETES_API", value_name = "URL")]
    pub kubernetes_api: Option<Url>,
    /// The folder with the service account's token, ca.crt and namespace
    #[arg(long, env = "BATON_KUBERNETES_ACCOUNT", value_name = "DIR")]
    #[arg(default_value = "/var/run/secrets/kubernetes.io/serviceaccount")]
    pub kubernetes_account: PathBuf,
    /// The key that the engines were started with
    #[arg(long, env = "BATON_ENGINE_API_KEY", hide_env_values = true, value_name = "KEY")]
    pub engine_api_key: Option<String>,
    /// Most sequences that this router runs on one engine at once; give vLLM's --max-num-seqs [default: SGLang's own limit, or 256]
    #[arg(long, env = "BATON_ENGINE_SLOTS", value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 16))]
    pub engine_slots: Option<u32>,
    /// Most requests that wait on this router for one engine
    #[arg(long, env = "BATON_ENGINE_QUEUE", default_value_t = 1024, value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(0..=1 << 16))]
    pub engine_queue: u32,
}

impl ForeignArgs {
    /// Whether they find engines without etcd.
    pub fn name_engines(&self) -> bool {
        !self.engines.is_empty() || self.engine_selector.is_some()
    }
}

fn labels(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        "" => Err("an empty selector would match every pod"),
        text => Ok(text.to_owned()),
    }
}
