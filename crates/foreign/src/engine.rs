//! One engine, which has been asked what it is.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, bail};
use baton_kv::CacheGroups;
use baton_protocol::{AssignmentId, Capabilities, Load, ModelInfo, Order, Pairing, Report, WorkerInfo, WorkerKind};
use futures::stream::{self, BoxStream, StreamExt};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::Deserialize;
use tokio::sync::mpsc;

use crate::api::{EngineApi, EngineFacts};
use crate::assignment::EngineAccess;
use crate::cache::CacheMirror;
use crate::costs::{CostLearner, SharedCost};
use crate::frames::field;
use crate::http::{EngineFault, EngineHttp};
use crate::names::{PAGE_TOKENS, UNKNOWN};
use crate::queue::EngineQueue;
use crate::rooms::Meetings;
use crate::session::{EngineSession, SessionParts};
use crate::sglang::SglangApi;
use crate::vllm::VllmApi;

/// vLLM does not say how many sequences it runs at once. This is the least of its defaults on a GPU.
const DEFAULT_SLOTS: u32 = 256;
const NO_EVENTS: &str = "it publishes no KV events that can be followed, so routing goes by past prompts";

/// What the router has for all of its engines.
pub struct EngineCommons {
    /// Each engine adds its own name and context to this.
    pub model: ModelInfo,
    pub tokenizer_fingerprint: String,
    pub text_digest: String,
    pub slots: Option<u32>,
    pub max_waiting: u32,
    pub meetings: Arc<Meetings>,
    /// There is one for each kind and served name.
    pub costs: Mutex<FxHashMap<(WorkerKind, String), SharedCost>>,
}

#[derive(Deserialize)]
struct EngineModel {
    id: String,
    owned_by: String,
    /// An adapter names its base model here.
    parent: Option<String>,
    max_model_len: Option<u32>,
}

pub struct ForeignEngine {
    info: WorkerInfo,
    access: Arc<EngineAccess>,
    facts: Arc<EngineFacts>,
    commons: Arc<EngineCommons>,
    shown_load: Arc<Mutex<Load>>,
}

impl ForeignEngine {
    pub(crate) async fn meet(http: EngineHttp, commons: Arc<EngineCommons>) -> anyhow::Result<Self> {
        let models: Option<Vec<EngineModel>> = field(&http.get("/v1/models").await?, r#""data":"#).unwrap_or_default();
        let mut models = models.into_iter().flatten().filter(|model| model.parent.is_none());
        let listed = models.next().context("it lists no model at /v1/models")?;
        let (kind, api, mut facts): (_, Box<dyn EngineApi>, _) = match listed.owned_by.as_str() {
            "vllm" => {
                let (api, facts) = VllmApi::meet(http.clone()).await?;
                (WorkerKind::Vllm, Box::new(api), facts)
            }
            "sglang" => {
                let (api, facts) = SglangApi::meet(http.clone(), commons.model.eos_ids.clone()).await?;
                (WorkerKind::Sglang, Box::new(api), facts)
            }
            other => bail!("it is neither vLLM nor SGLang: its models are owned by {other:.64}"),
        };
        facts.warnings.extend(facts.events.is_none().then_some(NO_EVENTS));
        let max_length = listed.max_model_len.into_iter().chain(facts.max_length).min();
        let address = http.address.base().to_owned();
        let info = WorkerInfo {
            // Every router gives it the same id.
            id: blake3::hash(address.as_bytes()).to_hex()[..16].to_owned(),
            address,
            device: kind.name().into(),
            version: facts.version.clone(),
            capabilities: Capabilities {
                kind,
                whole_jobs: facts.whole_jobs,
                transfers: facts.transport.is_some(),
                training: false,
                token_rules: false,
                ..Capabilities::default()
            },
            pairing: Pairing {
                weights: UNKNOWN.into(),
                // This keeps a job that was prepared for Baton's own workers from being moved here.
                tokenizer: format!("{UNKNOWN} {}", commons.tokenizer_fingerprint),
                kv_type: UNKNOWN.into(),
                page_tokens: PAGE_TOKENS as u32,
                // A token counts as one byte, so the time of a byte is that of a token.
                page_bytes: PAGE_TOKENS as u64,
                groups: CacheGroups::full(PAGE_TOKENS),
                ..Pairing::default()
            },
            arithmetic: kind.name().into(),
            model: ModelInfo {
                served_name: listed.id,
                aliases: models.map(|model| model.id).collect(),
                max_length: max_length.context("it does not give its context length")?,
                ..commons.model.clone()
            },
            kv_tokens: facts.kv_tokens,
            max_running: commons.slots.or(facts.slots).unwrap_or(DEFAULT_SLOTS).max(1),
            max_waiting: commons.max_waiting,
            warning: facts.warnings.join("; "),
            text_digest: commons.text_digest.clone(),
            ..WorkerInfo::default()
        };
        let cache = Mutex::new(CacheMirror::new(facts.kv_tokens as usize / PAGE_TOKENS));
        let access = Arc::new(EngineAccess { kind, http, api, vocab_size: info.model.vocab_size, cache });
        Ok(Self { info, access, facts: Arc::new(facts), commons, shown_load: Arc::default() })
    }

    pub fn info(&self) -> &WorkerInfo {
        &self.info
    }

    /// The load in the latest report.
    pub fn load(&self) -> Load {
        self.shown_load.lock().clone()
    }

    /// Dropping the stream ends every assignment on the engine. An engine is met anew for each connection.
    pub fn connect(
        &self,
        orders: mpsc::UnboundedReceiver<(AssignmentId, Order)>,
    ) -> BoxStream<'static, anyhow::Result<Report>> {
        let key = (self.access.kind, self.info.model.served_name.clone());
        let shared_cost = self.commons.costs.lock().entry(key).or_default().clone();
        let parts = SessionParts {
            engine: self.access.clone(),
            facts: self.facts.clone(),
            meetings: self.commons.meetings.clone(),
            queue: EngineQueue::new(self.info.max_running, self.info.max_waiting),
            costs: CostLearner::new(shared_cost, Instant::now()),
            shown_load: self.shown_load.clone(),
        };
        let session = Box::new(EngineSession::start(parts, orders));
        stream::unfold(session, |mut session| async move { Some((session.next_report().await, session)) }).boxed()
    }

    /// The outer error means that the engine could not be reached, and the inner one that it refused.
    pub async fn flush_cache(&self) -> anyhow::Result<Result<(), String>> {
        match self.access.api.flush_cache().await {
            Ok(()) => self.access.cache.lock().forget_history(),
            Err(EngineFault::Refused { reason, .. }) => return Ok(Err(reason)),
            Err(fault) => bail!(fault),
        }
        Ok(Ok(()))
    }
}
