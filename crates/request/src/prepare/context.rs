//! Where each step of preparing a request runs: in place, on a lane for heavy work, or in the sandbox.
//!
//! The steps are awaited one after another. So a request holds one lane at most, and a hang-up ends it between two.

use std::sync::Arc;

use baton_protocol::Tenant;
use baton_text::TriedGrammar;
use serde::de::DeserializeOwned;

use super::prepare::{Prepared, Preparer};
use super::{Item, text_error};
use crate::cluster::ServedModel;
use crate::front::{ApiError, BRIEF_BYTES, Front, Kind};
use crate::memory::Charge;
use crate::sandbox::{Job, Memo, Question, read_reply};

/// Work on up to this many bytes is done in about the time that handing it to another thread would take.
const LIGHT_BYTES: usize = 4 << 10;
/// About how many bytes a token takes when it is written out.
pub const TOKEN_BYTES: usize = 8;

/// What the sandbox has made for earlier requests.
pub struct Memos {
    pub(super) grammars: Memo<Arc<TriedGrammar>>,
    pub(super) image_sizes: Memo<(u32, u32)>,
}

impl Default for Memos {
    fn default() -> Self {
        Self { grammars: Memo::new(32 << 20, |grammar| grammar.compiled.len()), image_sizes: Memo::new(4 << 20, |_| 0) }
    }
}

/// One request's way through the steps.
#[derive(Clone, Copy)]
pub struct Preparation<'a> {
    pub front: &'a Arc<Front>,
    pub model: &'a ServedModel,
    pub tenant: &'a Tenant,
    pub memory: &'a Charge,
    /// The size of the request.
    pub bytes: usize,
}

impl Preparation<'_> {
    pub(super) async fn prepare(self, items: Vec<Item>) -> Result<Vec<Prepared>, ApiError> {
        let mut batch = self.encode_items(items).await?;
        let mut bytes = self.bytes + self.compile_all(&mut batch).await?;
        let images: Vec<_> = batch.iter_mut().flat_map(|(_, encoded)| &mut encoded.images).collect();
        if !images.is_empty() {
            Box::pin(self.front.images.fetch_all(images, self.memory)).await?;
            for (_, encoded) in &mut batch {
                encoded.image_sizes = Box::pin(self.measure(&mut encoded.images)).await?;
            }
            // An image can stand for thousands of tokens, however small its file is.
            bytes = bytes.max(BRIEF_BYTES);
        }
        self.run(bytes, |preparer| preparer.prepare(batch)).await
    }

    /// Runs work on about `bytes` bytes: here if it is light, and otherwise where it stalls no stream.
    pub async fn run<T: Send + 'static>(
        self,
        bytes: usize,
        work: impl FnOnce(Preparer) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        if bytes <= LIGHT_BYTES {
            return work(Preparer::new(self.front, self.model));
        }
        let (front, model) = (self.front.clone(), self.model.clone());
        Box::pin(self.front.heavy_work.run(self.tenant, bytes, move || work(Preparer::new(&front, &model)))).await
    }

    /// Puts a question to the sandbox. A refusal for its cost names `field`.
    pub(super) async fn ask<T: DeserializeOwned + Send + 'static>(
        self,
        field: &'static str,
        question: Question,
    ) -> Result<baton_text::Result<T>, ApiError> {
        let template = self.front.templates.replacement_for(&self.model.info().served_name);
        let job = Job { question, tenant: self.tenant.clone(), model: self.model.clone(), template };
        let reply = self.front.sandbox.run(job).await.map_err(|error| blame(field, error))?;
        // A template can make more of a request than its body has paid for.
        self.memory.add(reply.len().saturating_sub(self.bytes))?;
        self.run(reply.len(), move |_| Ok(read_reply(&reply))).await
    }

    /// Like [`ask`](Self::ask), unless the tenant has asked the same before. `digest` is the question's.
    pub(super) async fn ask_once<T: DeserializeOwned + Clone + Send + 'static>(
        self,
        memo: &Memo<T>,
        field: &'static str,
        (digest, question): (blake3::Hash, Question),
    ) -> Result<T, ApiError> {
        let ask = async { self.ask(field, question).await?.map_err(|error| text_error(field, error)) };
        // An earlier request may have sent it in another field.
        memo.get((self.tenant.name.clone(), digest), ask).await.map_err(|error| blame(field, error))
    }
}

fn blame(field: &str, error: ApiError) -> ApiError {
    if error.kind == Kind::Invalid { error.at(field) } else { error }
}
