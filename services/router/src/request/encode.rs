//! The first step of preparation: from each form of a prompt to token ids.

use baton_text::Error;

use super::chat::RenderedChat;
use super::prepare::Preparer;
use super::tools::Calling;
use super::{Image, Item, Parsing, Prompt, check_ids, check_images, decoded_bytes, limits, text_error};
use crate::front::{ApiError, require};
use crate::memory::Charge;

/// A prompt as ids, with what came of its other forms. Each image is still a single token.
#[derive(Default)]
pub(super) struct Encoded {
    pub ids: Vec<u32>,
    pub text: Option<String>,
    pub images: Vec<Image>,
    pub parsing: Option<Parsing>,
    pub calling: Option<Calling>,
}

impl Preparer<'_> {
    /// Moves each item's prompt and images to its encoded form.
    pub(super) fn encode_all(&self, items: Vec<Item>) -> Result<Vec<(Item, Encoded)>, ApiError> {
        let encode = |mut item: Item| {
            let prompt = std::mem::take(&mut item.prompt);
            let mut encoded = self.encode(prompt, item.settings.add_special_tokens, self.context as usize)?;
            require!(!encoded.ids.is_empty(), "prompt", "must have at least one token");
            encoded.images.append(&mut item.images);
            Ok((item, encoded))
        };
        let is_batch = items.len() > 1;
        let encoded = items.into_iter().enumerate().map(|(index, item)| {
            encode(item).map_err(|error: ApiError| if is_batch { error.in_entry(index) } else { error })
        });
        let batch: Vec<_> = encoded.collect::<Result<_, _>>()?;
        let images = batch.iter().map(|(_, encoded)| encoded.images.len()).sum();
        if images > 0 {
            check_images(images)?;
            // Nothing is fetched for a model that could not use it.
            self.image_processor()?;
        }
        Ok(batch)
    }

    /// Unlike a prompt to be run, this one may be longer than the context: clients ask in order to cut it.
    pub fn tokenize(&self, prompt: Prompt, add_special: Option<bool>) -> Result<Vec<u32>, ApiError> {
        Ok(self.encode(prompt, add_special, limits::TOKENIZED.max(self.context as usize))?.ids)
    }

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

    /// Refuses a prompt of more than `limit` tokens without tokenizing all of it.
    fn encode(&self, prompt: Prompt, add_special: Option<bool>, limit: usize) -> Result<Encoded, ApiError> {
        let refusal = |field, error| match error {
            Error::TooLong { limit } if limit > self.context as usize => {
                ApiError::invalid(field, format_args!("has more than {limit} tokens"))
            }
            error => text_error(field, error),
        };
        match prompt {
            Prompt::Tokens(ids) if ids.len() > limit => Err(refusal("prompt", Error::TooLong { limit })),
            Prompt::Tokens(ids) => {
                check_ids("prompt", ids.iter(), limit, self.model)?;
                Ok(Encoded { ids, ..Encoded::default() })
            }
            Prompt::Text(text) => {
                let ids =
                    self.front.tokenizer_for("prompt", self.text)?.encode(&text, add_special.unwrap_or(true), limit);
                Ok(Encoded {
                    ids: ids.map_err(|error| refusal("prompt", error))?,
                    text: Some(text),
                    ..Encoded::default()
                })
            }
            Prompt::Chat(mut conversation) => {
                let tokenizer = self.front.tokenizer_for("messages", self.text)?;
                tokenizer.hide_image_markers(&mut conversation.messages);
                let RenderedChat { prompt, parsing, calling } = conversation.render(self)?;
                let ids = tokenizer.encode_chat(&prompt.text, add_special.unwrap_or(false), limit);
                Ok(Encoded {
                    ids: ids.map_err(|error| refusal("messages", error))?,
                    text: Some(tokenizer.show_image_markers(prompt.text)),
                    images: prompt.images.into_iter().map(|url| Image::Url(url.into())).collect(),
                    parsing: Some(parsing),
                    calling,
                })
            }
        }
    }
}
