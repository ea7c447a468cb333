//! Where the steps of preparing a request run: in place, on a thread for heavy work, or in the sandbox.

use std::sync::Arc;

use baton_protocol::Tenant;
use baton_text::{Formats, TriedGrammar};
use serde::de::DeserializeOwned;

use super::fetch::MediaFetcher;
use super::templates::TemplateOverrides;
use crate::args::RequestArgs;
use crate::error::{ApiError, ErrorKind, text_error};
use crate::heavy_work::HeavyWork;
use crate::memory::{Charge, MemoryBudget};
use crate::model::ResolvedModel;
use crate::sandbox::{DecodedFile, DecodedVideo, EncodedTask, Memo, Sandbox, SandboxArgs, SandboxCall, read_reply};

/// Work on up to this many bytes is done in about the time that handing it to another thread would take.
const LIGHT_BYTES: usize = 4 << 10;

/// What the preparations of all requests share.
pub struct Preparer {
    pub args: Arc<RequestArgs>,
    pub templates: TemplateOverrides,
    pub heavy_work: HeavyWork,
    pub sandbox: Sandbox,
    pub fetcher: MediaFetcher,
    pub grammars: Memo<Arc<TriedGrammar>>,
    pub image_sizes: Memo<(u32, u32)>,
    /// A conversation sends its videos and its audio again in every turn.
    pub videos: Memo<DecodedVideo>,
    pub audio: Memo<DecodedFile>,
}

impl Preparer {
    pub fn new(args: &RequestArgs, sandbox: &SandboxArgs, memory: &Arc<MemoryBudget>) -> anyhow::Result<Self> {
        Ok(Self {
            args: Arc::new(args.clone()),
            templates: TemplateOverrides::new(args)?,
            heavy_work: HeavyWork::default(),
            sandbox: Sandbox::new(sandbox, memory),
            fetcher: MediaFetcher::new(&args.allow_image_hosts, args.max_body_bytes)?,
            grammars: Memo::new(32 << 20, |grammar| grammar.compiled.len()),
            image_sizes: Memo::new(4 << 20, |_| 0),
            videos: Memo::new(128 << 20, DecodedVideo::bytes),
            audio: Memo::new(32 << 20, |samples| samples.0.len()),
        })
    }

    pub fn formats(&self, model: &ResolvedModel) -> Formats {
        let name = &model.info.served_name;
        let replaced = self.templates.replacement_for(name).map(|source| Formats::of_source(&source));
        self.args.formats_of(name, replaced.unwrap_or(model.text.formats))
    }

    pub fn begin<'a>(
        &'a self,
        model: &'a Arc<ResolvedModel>,
        tenant: &'a Tenant,
        memory: &'a Charge,
        bytes: usize,
    ) -> Preparation<'a> {
        Preparation { preparer: self, model, tenant, memory, bytes }
    }
}

/// What every step needs to know about the request that it works on.
#[derive(Clone, Copy)]
pub struct Preparation<'a> {
    pub preparer: &'a Preparer,
    pub model: &'a Arc<ResolvedModel>,
    pub tenant: &'a Tenant,
    pub memory: &'a Charge,
    /// The size of the request's body.
    pub bytes: usize,
}

impl Preparation<'_> {
    /// Runs work on about `bytes` bytes: in place if it is light, and otherwise where it stalls no stream.
    pub async fn run<T: Send + 'static>(
        self,
        bytes: usize,
        work: impl FnOnce(&ResolvedModel) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        if bytes <= LIGHT_BYTES {
            return work(self.model);
        }
        let model = self.model.clone();
        Box::pin(self.preparer.heavy_work.run(self.tenant, bytes, move || work(&model))).await
    }

    /// Runs a task in the sandbox. The outer error is the sandbox's, and blames `field` if the task cost too much. The
    /// inner error is the task's own.
    pub async fn run_sandboxed<T: DeserializeOwned + Send + 'static>(
        self,
        field: &'static str,
        task: EncodedTask,
    ) -> Result<baton_text::Result<T>, ApiError> {
        let template = self.preparer.templates.replacement_for(&self.model.info.served_name);
        let call = SandboxCall { task, tenant: self.tenant.clone(), model: self.model.clone(), template };
        let reply = self.preparer.sandbox.run(call).await.map_err(|error| blame(field, error))?;
        // A template can make more of a request than its body has paid for.
        self.memory.add(reply.len().saturating_sub(self.bytes))?;
        self.run(reply.len(), move |_| Ok(read_reply(&reply))).await
    }

    /// Runs a task in the sandbox, unless `memo` has the result of the tenant's earlier task with the same `digest`.
    pub async fn run_sandboxed_once<T: DeserializeOwned + Clone + Send + 'static>(
        self,
        memo: &Memo<T>,
        field: &'static str,
        digest: blake3::Hash,
        task: EncodedTask,
    ) -> Result<T, ApiError> {
        let run = async { self.run_sandboxed(field, task).await?.map_err(|error| text_error(field, error)) };
        // A remembered error may name the field in which an earlier request sent the same thing.
        memo.get((self.tenant.name.clone(), digest), run).await.map_err(|error| blame(field, error))
    }
}

fn blame(field: &str, error: ApiError) -> ApiError {
    if error.kind == ErrorKind::Invalid { error.at(field) } else { error }
}
