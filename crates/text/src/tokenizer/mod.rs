//! Turns text into ids and back, with the model's `tokenizer.json`.

mod framing;
mod marker;
mod steps;
mod truncation;
mod vocabulary;
mod words;

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use serde_json::Value;
use tokenizers::models::bpe::BPE;
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, TokenizerImpl,
};

pub use self::framing::EncodedInput;
use self::framing::Frame;
use self::marker::MediaMarkers;
pub use self::truncation::Truncation;
use self::vocabulary::Vocabulary;
use self::words::WordCache;
pub(crate) use self::words::{LLAMA3_WORDS, QWEN_WORDS};
use crate::files::{TOKENIZER, TOKENIZER_CONFIG};
use crate::{Error, RawFiles, Result};

/// A long text is first counted in windows of this many bytes, to stop as soon as it is over the limit.
const WINDOW: usize = 16 << 10;
/// This is more tokens than a cut between two windows could add.
const WINDOW_SLACK: usize = 32;

/// A tokenizer is cheap to clone.
#[derive(Clone)]
pub struct Tokenizer(Arc<TokenizerParts>);

struct TokenizerParts {
    encoder: tokenizers::Tokenizer,
    vocabulary: Vocabulary,
    words: Option<WordCache>,
    /// The special tokens that go before and after a bare prompt.
    before: Vec<u32>,
    after: Vec<u32>,
    eos_id: Option<u32>,
    media_markers: Option<MediaMarkers>,
    /// The tokenizer for chats in which a user wrote a marker of media. It is loaded when the first one comes.
    renamed: OnceLock<Result<Tokenizer>>,
}

impl Tokenizer {
    pub(crate) fn load(files: &RawFiles) -> Result<Self> {
        let broken = |error| Error::file(TOKENIZER, error);
        let json = files.text(TOKENIZER)?.ok_or_else(|| Error::file(TOKENIZER, "the model has none"))?;
        let mut encoder = parse(json).map_err(|error| unreadable(files, error))?;
        encoder.with_padding(None).with_truncation(None).map_err(broken)?;
        add_configured_tokens(&mut encoder, &files.json(TOKENIZER_CONFIG)?).map_err(broken)?;

        // Any one id stands in for the prompt: the mask tells it from what was added.
        let prompt = tokenizers::Encoding::from_tokens(vec![tokenizers::Token::new(0, String::new(), (0, 0))], 0);
        let framed = encoder.post_process(prompt, None, true).map_err(broken)?;
        let at = framed.get_special_tokens_mask().iter().position(|&special| special == 0);
        let at = at.ok_or_else(|| Error::file(TOKENIZER, "its post-processor drops the prompt"))?;
        let special_tokens = files.special_tokens()?;
        Ok(Self(Arc::new(TokenizerParts {
            eos_id: special_tokens.get("eos_token").and_then(|name| encoder.token_to_id(name.as_str()?)),
            media_markers: MediaMarkers::of(files, &encoder)?,
            renamed: OnceLock::new(),
            before: framed.get_ids()[..at].to_vec(),
            after: framed.get_ids()[at + 1..].to_vec(),
            vocabulary: Vocabulary::new(&encoder)?,
            words: WordCache::for_encoder(&encoder),
            encoder,
        })))
    }

    /// `add_special` adds what the model expects around a bare prompt (BOS, never doubled); pass false for a rendered
    /// chat. More than `limit` ids is `Error::TooLong`, found without tokenizing all of a huge text.
    pub fn encode(&self, text: &str, add_special: bool, limit: usize) -> Result<Vec<u32>> {
        let mut ids = Vec::with_capacity((text.len() / 3).min(limit));
        let encode = |piece: &str, ids: &mut Vec<u32>| self.encode_piece(piece, limit, ids);
        match &self.0.words {
            Some(words) => words.encode(text, limit, &mut ids, encode)?,
            None => encode(text, &mut ids)?,
        }
        if add_special {
            if !ids.starts_with(&self.0.before) {
                ids.splice(..0, self.0.before.iter().copied());
            }
            ids.extend(&self.0.after);
        }
        if ids.len() > limit { Err(Error::TooLong { limit }) } else { Ok(ids) }
    }

    /// Encodes one text or a pair as a model that pools takes them, and cuts them short if asked to. The special tokens
    /// count towards the lengths, and are never cut.
    pub fn encode_input(
        &self,
        texts: &[&str],
        add_special: bool,
        limit: usize,
        cut: Truncation,
    ) -> Result<EncodedInput> {
        let frame = Frame::of(&self.0.encoder, texts.len(), add_special)?;
        if cut.tokens.is_some_and(|tokens| tokens <= frame.special_tokens()) {
            let reason = format!("leaves no room for text beside the {} special tokens", frame.special_tokens());
            return Err(Error::Message { field: "truncate_prompt_tokens".into(), reason });
        }
        let room = cut.tokens.map(|tokens| tokens.min(limit).saturating_sub(frame.special_tokens()));
        let encode = |(text, own_limit): (&&str, Option<usize>)| {
            let Some(most) = own_limit.into_iter().chain(room).min() else { return self.encode(text, false, limit) };
            let ids = truncation::enough_of(text, most.min(limit), cut.keeps_end, |part| {
                self.encode(part, false, usize::MAX)
            })?;
            Ok(cut.shorten(ids, own_limit.unwrap_or(usize::MAX)))
        };
        let mut parts = texts.iter().zip(cut.each_text).map(encode).collect::<Result<Vec<_>>>()?;
        // As in `encode`, a single text's own BOS is not doubled.
        if let ([ids], true) = (&mut parts[..], add_special)
            && ids.starts_with(&self.0.before)
        {
            ids.drain(..self.0.before.len());
        }
        let input = frame.around(cut.share_out(parts, room.unwrap_or(usize::MAX)));
        if input.ids.len() > limit { Err(Error::TooLong { limit }) } else { Ok(input) }
    }

    /// Call this on a chat's messages before they are rendered, and [`encode_chat`](Self::encode_chat) afterwards. Only
    /// the markers that the template wrote then stand for media.
    pub fn hide_media_markers(&self, messages: &mut [Value]) {
        if let Some(marker) = &self.0.media_markers {
            for message in messages {
                marker.hide(message);
            }
        }
    }

    /// A rendered chat as its user should see it.
    pub fn show_media_markers(&self, rendered: String) -> String {
        match &self.0.media_markers {
            Some(marker) => marker.show(&rendered),
            None => rendered,
        }
    }

    pub fn encode_chat(&self, rendered: &str, add_special: bool, limit: usize) -> Result<Vec<u32>> {
        if let Some(marker) = &self.0.media_markers
            && let Some(text) = marker.for_encoding(rendered)
        {
            let renamed = self.0.renamed.get_or_init(|| Self::load(&marker.renamed_files()?));
            return renamed.as_ref().map_err(Clone::clone)?.encode(&text, add_special, limit);
        }
        self.encode(rendered, add_special, limit)
    }

    fn encode_piece(&self, piece: &str, limit: usize, ids: &mut Vec<u32>) -> Result<()> {
        let encode = |text: &str| self.0.encoder.encode_fast(text, false).map_err(|e| Error::Encode(e.to_string()));
        let (mut rest, mut at_least) = (piece, ids.len());
        while rest.len() > WINDOW && at_least + rest.len() > limit {
            let (window, after) = rest.split_at(rest.floor_char_boundary(WINDOW));
            at_least += encode(window)?.len().saturating_sub(WINDOW_SLACK);
            if at_least > limit {
                return Err(Error::TooLong { limit });
            }
            rest = after;
        }
        ids.extend(encode(piece)?.get_ids());
        Ok(())
    }

    /// Ids beyond the tokenizer's vocabulary give no text.
    pub fn decode(&self, ids: &[u32], skip_special: bool) -> String {
        let shown = ids.iter().filter(|&&id| !(skip_special && self.is_special(id)));
        let bytes: Vec<u8> = shown.flat_map(|&id| self.token_bytes(id)).copied().collect();
        let start = usize::from(self.drops_first_space() && bytes.starts_with(b" "));
        String::from_utf8_lossy(&bytes[start..]).into_owned()
    }

    /// The bytes that a token adds to a text (OpenAI's `bytes`).
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.0.vocabulary.bytes(id)
    }

    /// The text that a token adds, as a string (OpenAI's `token`).
    pub fn token_text(&self, id: u32) -> Cow<'_, str> {
        String::from_utf8_lossy(self.token_bytes(id))
    }

    /// The vocabulary's spelling, such as `Ġthe` (vLLM's `token_strs`).
    pub fn token_name(&self, id: u32) -> Option<String> {
        self.0.encoder.id_to_token(id)
    }

    pub fn token_id(&self, name: &str) -> Option<u32> {
        self.0.encoder.token_to_id(name)
    }

    pub fn vocab_size(&self) -> usize {
        self.0.vocabulary.len()
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.0.vocabulary.is_special(id)
    }

    /// The id of the `eos_token` that the tokenizer's configuration names.
    pub fn eos_id(&self) -> Option<u32> {
        self.0.eos_id
    }

    pub fn special_id(&self, name: &str) -> Option<u32> {
        self.token_id(name).filter(|&id| self.is_special(id))
    }

    /// The offset, length and id of the longest special token's name at each place in `text` where one begins.
    pub(crate) fn specials_in<'a>(&'a self, text: &'a str) -> impl Iterator<Item = (usize, usize, u32)> + 'a {
        text.bytes().enumerate().filter_map(move |(at, byte)| {
            let mut lengths = self.0.vocabulary.special_lengths.get(&byte)?.iter().rev();
            lengths.find_map(|&length| Some((at, length, self.special_id(text.get(at..at + length)?)?)))
        })
    }

    /// Whether decoding drops a leading space. SentencePiece models put one before the first word when encoding.
    pub(crate) fn drops_first_space(&self) -> bool {
        self.0.vocabulary.drops_first_space
    }
}

/// Nearly every model is BPE. Saying so spares the library from building the file's JSON tree twice to find out.
fn parse(json: &str) -> serde_json::Result<tokenizers::Tokenizer> {
    type Bpe = TokenizerImpl<BPE, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;
    serde_json::from_str::<Bpe>(json).map(Into::into).or_else(|_| serde_json::from_str(json))
}

/// Explains why the tokenizer did not parse. A file of a later format fails as bad syntax, which would mislead.
fn unreadable(files: &RawFiles, error: serde_json::Error) -> Error {
    match files.json(TOKENIZER).as_ref().map(|file| &file["version"]) {
        Ok(version) if !version.is_null() && version != "1.0" => Error::file(
            TOKENIZER,
            format!(
                "its format has version {version}, and only 1.0 is read; save it with a `tokenizers` older than 1.0"
            ),
        ),
        _ => Error::file(TOKENIZER, error),
    }
}

/// Fine-tunes often list their new tokens in the configuration alone, and transformers adds them from there.
fn add_configured_tokens(encoder: &mut tokenizers::Tokenizer, config: &Value) -> tokenizers::Result<()> {
    let listed = config["added_tokens_decoder"].as_object().into_iter().flatten();
    let mut missing: Vec<(u32, AddedToken)> = listed
        .filter_map(|(id, token)| Some((id.parse().ok()?, serde_json::from_value::<AddedToken>(token.clone()).ok()?)))
        .filter(|(_, token)| !encoder.get_added_vocabulary().get_vocab().contains_key(&token.content))
        .collect();
    if !missing.is_empty() {
        missing.sort_by_key(|(id, _)| *id);
        encoder.add_tokens(missing.into_iter().map(|(_, token)| token))?;
    }
    Ok(())
}
