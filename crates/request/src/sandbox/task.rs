//! What the router asks of a child, and what comes back.
//!
//! A frame is a length of four bytes, and then that many bytes. A task is a frame with a [`SandboxTask`] as JSON, and
//! then a frame for each of its attachments. A reply is one frame with a `baton_text::Result` as JSON. Before it, a child may
//! name a program that it has started: four bytes with its id and [`PROGRAM_MARK`].

use base64::Engine;
use baton_media::{FrameSampling, VideoText};
use baton_text::{EncodedInput, GrammarSpec, ReasoningFormat, Rendered, Tokenizer, ToolFormat, Truncation};
use bytes::Bytes;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

use crate::media_source::BASE64;

/// No frame is so long that its length has this bit.
pub const PROGRAM_MARK: u32 = 1 << 31;
/// A share is one multiple of the limits that the flags set. A chat gets one more share for each this many bytes.
const CHAT_BYTES_PER_SHARE: usize = 16 << 20;
/// A text gets one share for each this many tokens that it may have.
const TOKENS_PER_SHARE: usize = 1 << 16;
/// The largest legal image takes 400 MB as 16-bit pixels with alpha.
const IMAGE_SHARES: usize = 3;
/// This holds FFmpeg, and the largest result both as bytes and as text.
const RECORDING_SHARES: usize = 4;
/// Video and audio get this many times their shares of processor time, since all of a file must be decoded.
const RECORDING_PATIENCE: u32 = 6;

/// `model` is the `ModelText::id` of a model that the child has loaded.
#[derive(Serialize, Deserialize)]
pub enum SandboxTask {
    /// The files are attached.
    Load { model: u64, files: Vec<String>, template: Option<String>, vocab_size: usize, eos_ids: Vec<u32> },
    /// Gives a [`RenderedChat`].
    Render { model: u64, chat: ChatTask },
    /// Gives a `TriedGrammar`.
    Compile { model: u64, spec: GrammarSpec },
    /// Gives the [`EncodedInput`] of the attached text.
    Encode { model: u64, encoding: TextEncoding },
    /// Gives the width and height of the attached image.
    Measure,
    /// Gives the [`DecodedVideo`] of the attached file or frames.
    Video { model: u64, video: VideoTask },
    /// Gives a [`DecodedFile`] with the samples of the attached file.
    Audio { rate: u32, most_samples: usize },
}

#[derive(Serialize, Deserialize)]
pub struct VideoTask {
    /// If the attachment is the files of frames, one after the other, this has the length of each.
    pub frame_bytes: Option<Vec<usize>>,
    pub sampling: FrameSampling,
    pub most_tokens: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DecodedVideo {
    pub text: VideoText,
    pub tiles: Vec<DecodedFile>,
}

impl DecodedVideo {
    pub fn bytes(&self) -> usize {
        self.tiles.iter().map(|tile| tile.0.len()).sum()
    }
}

/// What a worker gets of a video's tile or of a clip of audio. In JSON it is base64.
#[derive(Clone)]
pub struct DecodedFile(pub Bytes);

impl Serialize for DecodedFile {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for DecodedFile {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        BASE64.decode(<&str>::deserialize(deserializer)?).map(|bytes| Self(bytes.into())).map_err(D::Error::custom)
    }
}

#[derive(Serialize, Deserialize)]
pub struct ChatTask {
    /// The template that came with the request, if any did.
    pub template: Option<String>,
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub add_generation_prompt: bool,
    pub continue_final_message: bool,
    pub variables: Map<String, Value>,
    /// Also finds out whether the template shows the tools, which takes two more renderings.
    pub check_tools: bool,
}

#[derive(Serialize, Deserialize)]
pub struct RenderedChat {
    pub prompt: Rendered,
    pub tool_format: Option<ToolFormat>,
    pub reasoning_format: Option<ReasoningFormat>,
    pub ignores_tools: bool,
}

/// How a text is to be tokenized.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct TextEncoding {
    pub is_chat: bool,
    pub add_special: bool,
    /// The most tokens that the text may have.
    pub limit: usize,
    /// The text is a pair, whose second starts at this byte.
    pub document_start: Option<usize>,
    pub truncation: Truncation,
}

impl TextEncoding {
    pub fn apply(self, tokenizer: &Tokenizer, text: &str) -> baton_text::Result<EncodedInput> {
        let Self { is_chat, add_special, limit, document_start, truncation } = self;
        match document_start.map(|start| text.split_at(start)) {
            Some((query, document)) => tokenizer.encode_input(&[query, document], add_special, limit, truncation),
            None if truncation != Truncation::default() => {
                tokenizer.encode_input(&[text], add_special, limit, truncation)
            }
            None => {
                let encode = if is_chat { Tokenizer::encode_chat } else { Tokenizer::encode };
                Ok(EncodedInput { ids: encode(tokenizer, text, add_special, limit)?, second_segment: None })
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TaskKind {
    Template,
    Grammar,
    Text,
    Image,
    Video,
    Audio,
}

impl TaskKind {
    pub fn label(self) -> &'static str {
        match self {
            Self::Template => "template",
            Self::Grammar => "grammar",
            Self::Text => "text",
            Self::Image => "image",
            Self::Video => "video",
            Self::Audio => "audio",
        }
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::Template => "rendering the chat template",
            Self::Grammar => "compiling the grammar",
            Self::Text => "tokenizing the text",
            Self::Image => "decoding the image",
            Self::Video => "decoding the video",
            Self::Audio => "decoding the audio",
        }
    }

    /// A task gets this many times the processor time of its shares.
    pub fn patience(self) -> u32 {
        if matches!(self, Self::Video | Self::Audio) { RECORDING_PATIENCE } else { 1 }
    }
}

/// A task that is ready to be sent.
pub struct EncodedTask {
    pub(super) kind: TaskKind,
    /// The task may use this many times the limits that the flags set.
    pub(super) shares: u32,
    pub(super) frames: Vec<Bytes>,
}

impl EncodedTask {
    /// Takes time in proportion to the task's size, but not the attachment's.
    pub fn new(task: &SandboxTask, attachment: Option<Bytes>) -> Self {
        let json = task.to_json();
        let (kind, shares) = match task {
            SandboxTask::Render { .. } => (TaskKind::Template, 1 + json.len() / CHAT_BYTES_PER_SHARE),
            SandboxTask::Compile { .. } | SandboxTask::Load { .. } => (TaskKind::Grammar, 1),
            SandboxTask::Encode { encoding, .. } => (TaskKind::Text, encoding.limit.div_ceil(TOKENS_PER_SHARE)),
            SandboxTask::Measure => (TaskKind::Image, IMAGE_SHARES),
            SandboxTask::Video { .. } => (TaskKind::Video, RECORDING_SHARES),
            SandboxTask::Audio { .. } => (TaskKind::Audio, RECORDING_SHARES),
        };
        Self { kind, shares: shares as u32, frames: [json.into()].into_iter().chain(attachment).collect() }
    }

    /// Hashes the whole task, with its attachment.
    pub fn digest(&self) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new();
        for frame in &self.frames {
            hasher.update(frame);
        }
        hasher.finalize()
    }
}

impl SandboxTask {
    pub(super) fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a task has only string keys")
    }
}

pub fn read_reply<T: DeserializeOwned>(reply: &[u8]) -> baton_text::Result<T> {
    let unreadable = |error| baton_text::Error::Files { file: "a child's reply".into(), reason: format!("{error}") };
    serde_json::from_slice(reply).map_err(unreadable)?
}
