//! All of a router's engines: how they are found, and how one is opened.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use baton_protocol::ModelInfo;
use baton_text::TextFiles;
use baton_wire::Etcd;
use futures::stream::BoxStream;
use reqwest::Client;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::redirect::Policy;

use crate::address::EngineAddress;
use crate::args::ForeignArgs;
use crate::engine::{EngineCommons, ForeignEngine};
use crate::http::EngineHttp;
use crate::kubernetes::PodWatch;
use crate::listing::{EngineListing, listings};

/// Both engines close a connection that has been idle for five seconds, which would fail a request just sent on it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// What `--tokenizer` says of the model, since an engine gives neither its text files nor its settings.
pub struct ForeignModel {
    pub files: TextFiles,
    pub info: ModelInfo,
}

/// It is cheap to clone.
#[derive(Clone)]
pub struct ForeignEngines {
    client: Client,
    files: TextFiles,
    commons: Arc<EngineCommons>,
    listed: Vec<EngineAddress>,
    pods: Option<PodWatch>,
}

impl ForeignEngines {
    /// Checks the settings without connecting.
    pub fn new(args: &ForeignArgs, ForeignModel { files, info }: ForeignModel) -> anyhow::Result<Self> {
        let mut headers = HeaderMap::new();
        if let Some(key) = &args.engine_api_key {
            let mut value = HeaderValue::try_from(format!("Bearer {}", key.trim())).context("--engine-api-key")?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        let client = Client::builder().no_proxy().redirect(Policy::none()).http1_only().default_headers(headers);
        let commons = EngineCommons {
            model: ModelInfo { is_foreign: true, ..info },
            tokenizer_fingerprint: files.fingerprint(),
            text_digest: files.digest(),
            slots: args.engine_slots,
            max_waiting: args.engine_queue,
            meetings: Arc::default(),
            costs: Default::default(),
        };
        Ok(Self {
            client: client.pool_idle_timeout(IDLE_TIMEOUT).connect_timeout(CONNECT_TIMEOUT).build()?,
            files,
            commons: Arc::new(commons),
            listed: args.engines.clone(),
            pods: PodWatch::new(args).context("--engine-selector")?,
        })
    }

    pub fn text_files(&self) -> &TextFiles {
        &self.files
    }

    /// Gives the engines' addresses now, and again whenever they may have changed.
    pub fn listings(&self, etcd: Option<&Etcd>) -> BoxStream<'static, EngineListing> {
        listings(self.listed.clone(), self.pods.clone(), etcd)
    }

    pub async fn meet(&self, address: EngineAddress) -> anyhow::Result<ForeignEngine> {
        ForeignEngine::meet(EngineHttp { client: self.client.clone(), address }, self.commons.clone()).await
    }
}
