//! The first step of preparation: from each form of a prompt to token ids.

use baton_text::Error;
use bytes::Bytes;

use super::grammar::Enforced;
use super::preparation::Preparation;
use super::prepare::Preparer;
use super::tools::Calling;
use super::{Image, Item, Parsing, Prompt, check_ids, check_images, decoded_bytes, limits, text_error};
use crate::front::{ApiError, BRIEF_BYTES, require};
use crate::memory::Charge;
use crate::sandbox::{Encoding, Question, Task};

/// A batch gives up its lane after prompts of about this size.
const TURN_BYTES: usize = 64 << 10;

/// A prompt as ids, with what came of its other forms. Each image is still a single token.
#[derive(Default)]
pub(super) struct Encoded {
    pub ids: Vec<u32>,
    pub text: Option<String>,
    pub images: Vec<Image>,
    /// The width and height of each image, from a later step.
    pub image_sizes: Vec<(u32, u32)>,
    pub parsing: Option<Parsing>,
    /// A later step makes `grammar` of this and of the request's own.
    pub calling: Option<Calling>,
    pub grammar: Option<Enforced>,
}

/// A prompt whose text is yet to be tokenized, or whose ids are yet to be checked.
struct Draft {
    encoded: Encoded,
    encoding: Encoding,
}

impl Draft {
    fn bytes(&self) -> usize {
        self.encoded.text.as_ref().map_or(self.encoded.ids.len(), String::len)
    }

    /// One word of a megabyte takes the tokenizer seconds and hundreds of megabytes, and it cannot be interrupted.
    fn needs_sandbox(&self) -> bool {
        self.encoded.text.is_some() && self.bytes() > BRIEF_BYTES
    }

    fn field(&self) -> &'static str {
        if self.encoding.is_chat { "messages" } else { "prompt" }
    }
}

impl Preparation<'_> {
    /// Moves each item's prompt and images to its encoded form.
    pub(super) async fn encode_items(self, mut items: Vec<Item>) -> Result<Vec<(Item, Encoded)>, ApiError> {
        let prompts = items.iter_mut().map(|item| (std::mem::take(&mut item.prompt), item.settings.add_special_tokens));
        let encoded = self.encode_all(prompts.collect(), self.model.max_length() as usize, usize::MAX).await?;
        if let Some(empty) = encoded.iter().position(|encoded| encoded.ids.is_empty()) {
            return Err(in_entry(ApiError::invalid("prompt", "must have at least one token"), empty, encoded.len()));
        }
        let mut batch: Vec<_> = items.into_iter().zip(encoded).collect();
        batch.iter_mut().for_each(|(item, encoded)| encoded.images.append(&mut item.images));
        let images = batch.iter().map(|(_, encoded)| encoded.images.len()).sum();
        if images > 0 {
            check_images(images)?;
            // Nothing is fetched for a model that could not use it.
            Preparer::new(self.front, self.model).image_processor()?;
        }
        Ok(batch)
    }

    /// Unlike prompts to be run, these may be longer than the context: clients ask in order to cut them.
    pub async fn tokenize(self, prompts: Vec<Prompt>, add_special: Option<bool>) -> Result<Vec<Vec<u32>>, ApiError> {
        let context = self.model.max_length() as usize;
        let prompts = prompts.into_iter().map(|prompt| (prompt, add_special)).collect();
        let encoded = self.encode_all(prompts, limits::TOKENIZED.max(context), limits::TOKENIZED_IN_BATCH.max(context));
        Ok(encoded.await?.into_iter().map(|encoded| encoded.ids).collect())
    }

    /// Refuses a prompt of more than `limit` tokens, or a batch of more than `batch_limit`, without tokenizing it all.
    async fn encode_all(
        self,
        prompts: Vec<(Prompt, Option<bool>)>,
        limit: usize,
        batch_limit: usize,
    ) -> Result<Vec<Encoded>, ApiError> {
        let (count, mut tokens) = (prompts.len(), 0);
        let mut drafts = Vec::with_capacity(count);
        for (prompt, add_special) in prompts {
            let is_chat = matches!(prompt, Prompt::Chat(_));
            let encoded = match prompt {
                Prompt::Tokens(ids) => Encoded { ids, ..Encoded::default() },
                Prompt::Text(text) => Encoded { text: Some(text), ..Encoded::default() },
                Prompt::Chat(conversation) => Box::pin(self.render(*conversation)).await?,
            };
            let encoding = Encoding { is_chat, add_special: add_special.unwrap_or(!is_chat), limit };
            drafts.push(Draft { encoded, encoding });
        }
        let (mut drafts, mut batch) = (drafts.into_iter().peekable(), Vec::with_capacity(count));
        while let Some(first) = drafts.next() {
            let results = if first.needs_sandbox() {
                vec![Box::pin(self.encode_in_sandbox(first)).await]
            } else {
                let (mut bytes, mut turn) = (first.bytes(), vec![first]);
                while let Some(next) = drafts.next_if(|next| bytes + next.bytes() <= TURN_BYTES) {
                    bytes += next.bytes();
                    turn.push(next);
                }
                // Light turns that alternate with long prompts must not add up on this thread.
                let bytes = bytes.max(self.bytes.min(TURN_BYTES));
                self.run(bytes, |preparer| Ok(turn.into_iter().map(|it| preparer.encode(it)).collect())).await?
            };
            for result in results {
                let encoded = result.map_err(|error| in_entry(error, batch.len(), count))?;
                tokens += encoded.ids.len();
                require!(tokens <= batch_limit, "prompt", "the batch has more than {batch_limit} tokens");
                batch.push(encoded);
            }
        }
        Ok(batch)
    }

    async fn encode_in_sandbox(self, mut draft: Draft) -> Result<Encoded, ApiError> {
        self.front.tokenizer_for(draft.field(), self.model.text())?;
        let text = Bytes::from(draft.encoded.text.take().unwrap_or_default());
        let task = Task::Encode { model: self.model.text().id, encoding: draft.encoding };
        let ids = self.ask(draft.field(), Question::new(&task, Some(text.clone()))).await?;
        let finish = move |preparer: Preparer| {
            draft.encoded.text = String::from_utf8(text.into()).ok();
            preparer.with_ids(draft, ids)
        };
        self.run(BRIEF_BYTES, finish).await
    }
}

fn in_entry(error: ApiError, index: usize, prompts: usize) -> ApiError {
    if prompts > 1 { error.in_entry(index) } else { error }
}

impl Preparer<'_> {
    pub fn detokenize(
        &self,
        field: &str,
        ids: &[u32],
        skip_special: bool,
        memory: &Charge,
    ) -> Result<String, ApiError> {
        check_ids(field, ids.iter(), limits::TOKENIZED.max(self.context as usize), self.model)?;
        let tokenizer = self.front.tokenizer_for(field, self.text)?;
        memory.add(decoded_bytes(tokenizer, ids))?;
        Ok(tokenizer.decode(ids, skip_special))
    }

    fn encode(&self, mut draft: Draft) -> Result<Encoded, ApiError> {
        let limit = draft.encoding.limit;
        let ids = match &draft.encoded.text {
            Some(text) => draft.encoding.apply(self.front.tokenizer_for(draft.field(), self.text)?, text),
            None if draft.encoded.ids.len() > limit => Err(Error::TooLong { limit }),
            None => {
                check_ids("prompt", draft.encoded.ids.iter(), limit, self.model)?;
                Ok(std::mem::take(&mut draft.encoded.ids))
            }
        };
        self.with_ids(draft, ids)
    }

    fn with_ids(&self, draft: Draft, ids: baton_text::Result<Vec<u32>>) -> Result<Encoded, ApiError> {
        let ids = ids.map_err(|error| match error {
            Error::TooLong { limit } if limit > self.context as usize => {
                ApiError::invalid(draft.field(), format_args!("has more than {limit} tokens"))
            }
            error => text_error(draft.field(), error),
        })?;
        let text = match self.front.tokenizer(self.text).filter(|_| draft.encoding.is_chat) {
            Some(tokenizer) => draft.encoded.text.map(|text| tokenizer.show_image_markers(text)),
            None => draft.encoded.text,
        };
        Ok(Encoded { ids, text, ..draft.encoded })
    }
}
