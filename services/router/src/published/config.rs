//! The value of `--kv-events-config`, which is JSON as vLLM and SGLang take it.

use std::net::IpAddr;
use std::num::NonZero;
use std::str::FromStr;

use baton_kv_events::{PublisherSettings, ZmqEndpoint};
use serde::Deserialize;
use serde::de::IgnoredAny;

const DEFAULT_ENDPOINT: &str = "tcp://*:5557";
const DEFAULT_BUFFER_STEPS: usize = 10_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct KvEventsFields {
    enable_kv_cache_events: Option<bool>,
    publisher: Option<PublisherKind>,
    endpoint: Option<String>,
    replay_endpoint: Option<String>,
    topic: Option<String>,
    buffer_steps: Option<NonZero<usize>>,
    /// These two size queues that Baton does not have: subscribers read from the replay buffer.
    #[serde(rename = "hwm")]
    _hwm: Option<IgnoredAny>,
    #[serde(rename = "max_queue_size")]
    _max_queue_size: Option<IgnoredAny>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum PublisherKind {
    Zmq,
    Null,
}

/// It is empty if the JSON turns events off.
#[derive(Clone, Debug)]
pub struct KvEventsConfig(Option<PublisherSettings>);

impl KvEventsConfig {
    /// Events show prompts, so `*` opens no address that the router's own `host` does not.
    pub fn settings(&self, host: IpAddr) -> Option<PublisherSettings> {
        let mut settings = self.0.clone()?;
        for endpoint in [&mut settings.endpoint].into_iter().chain(&mut settings.replay_endpoint) {
            if endpoint.host == "*" {
                endpoint.host = host.to_string();
            }
        }
        Some(settings)
    }
}

impl FromStr for KvEventsConfig {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let fields: KvEventsFields = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let endpoint: ZmqEndpoint = fields.endpoint.as_deref().unwrap_or(DEFAULT_ENDPOINT).parse()?;
        let settings = PublisherSettings {
            binds: endpoint.is_wildcard(),
            endpoint,
            replay_endpoint: fields.replay_endpoint.as_deref().map(str::parse).transpose()?,
            topic: fields.topic.unwrap_or_default(),
            buffer_steps: fields.buffer_steps.map_or(DEFAULT_BUFFER_STEPS, NonZero::get),
        };
        let is_off = fields.enable_kv_cache_events == Some(false) || fields.publisher == Some(PublisherKind::Null);
        Ok(Self((!is_off).then_some(settings)))
    }
}
