//! Calls that only turn text into token ids or back, and never reach a worker.

use std::sync::Arc;

use baton_protocol::Tenant;

use crate::answer::decoded_bytes;
use crate::conversation::Conversation;
use crate::error::ApiError;
use crate::limits;
use crate::memory::Charge;
use crate::model::ResolvedModel;
use crate::prepare::{Preparation, Preparer, VideoMarkers, charge_for_tokenizing, count_with_media, tokenize_all};
use crate::quota::QuotaReservation;
use crate::request::{GenerationSettings, Prompt, RequestItem};
use crate::sampling::check_ids;

/// About how many bytes a token takes when it is written out.
const TOKEN_BYTES: usize = 8;

/// A call that converts between text and token ids. It counts as an open request of its key until it is dropped.
pub struct Conversion<'a> {
    pub model: Arc<ResolvedModel>,
    pub(crate) preparer: &'a Preparer,
    pub(crate) tenant: &'a Tenant,
    pub(crate) memory: &'a Charge,
    pub(crate) _reservation: QuotaReservation,
}

impl Conversion<'_> {
    /// Tokenizes prompts that came as `bytes` bytes. They may be longer than the context, since clients ask in order to
    /// cut them.
    pub async fn tokenize(
        &self,
        prompts: Vec<Prompt>,
        add_special_tokens: Option<bool>,
        bytes: usize,
    ) -> Result<Vec<Vec<u32>>, ApiError> {
        charge_for_tokenizing(&prompts, self.memory)?;
        let settings = Arc::new(GenerationSettings { add_special_tokens, ..GenerationSettings::default() });
        let shared = RequestItem { settings, ..RequestItem::default() };
        let items = prompts.into_iter().map(|prompt| RequestItem { prompt, ..shared.clone() }).collect();
        let context = self.model.max_length as usize;
        let (limit, batch_limit) = (limits::TOKENIZED.max(context), limits::TOKENIZED_IN_BATCH.max(context));
        let tokenized = tokenize_all(self.preparation(bytes), items, limit, batch_limit, VideoMarkers::Kept).await?;
        Ok(tokenized.into_iter().map(|prompt| prompt.ids).collect())
    }

    /// Counts the tokens of a conversation's prompt, with those that stand for its media.
    pub async fn count_tokens(&self, conversation: Conversation, bytes: usize) -> Result<usize, ApiError> {
        let item = RequestItem { prompt: Prompt::Chat(Box::new(conversation)), ..RequestItem::default() };
        charge_for_tokenizing([&item.prompt], self.memory)?;
        let limit = limits::TOKENIZED.max(self.model.max_length as usize);
        let prompt =
            tokenize_all(self.preparation(bytes), vec![item], limit, limit, VideoMarkers::Replaced).await?.remove(0);
        count_with_media(self.preparation(bytes), prompt).await
    }

    /// Runs `work` on up to `tokens` ids where it stalls no stream.
    pub async fn detokenize<T: Send + 'static>(
        &self,
        tokens: usize,
        work: impl FnOnce(Detokenizer) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (bytes, memory) = (TOKEN_BYTES * tokens, self.memory.clone());
        self.preparation(bytes).run(bytes, move |model| work(Detokenizer { model, memory })).await
    }

    fn preparation(&self, bytes: usize) -> Preparation<'_> {
        self.preparer.begin(&self.model, self.tenant, self.memory, bytes)
    }
}

/// Decodes ids, after checking them and paying for their text.
pub struct Detokenizer<'a> {
    model: &'a ResolvedModel,
    memory: Charge,
}

impl Detokenizer<'_> {
    pub fn decode(&self, field: &str, ids: &[u32], skip_special_tokens: bool) -> Result<String, ApiError> {
        check_ids(field, ids.iter(), limits::TOKENIZED.max(self.model.max_length as usize), &self.model.info)?;
        let tokenizer = self.model.tokenizer_for(field)?;
        self.memory.add(decoded_bytes(tokenizer, ids))?;
        Ok(tokenizer.decode(ids, skip_special_tokens))
    }
}
