//! OpenAI's embeddings route, `POST /v1/embeddings`.

use std::io;

use base64::prelude::{BASE64_STANDARD, Engine};
use baton_request::{Answer, ApiError, OutputsWanted, PooledOutput, Request};
use half::{bf16, f16};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::options::ReplyOptions;
use super::pooled::read_pooled;
use crate::caller::Caller;
use crate::http::Dialect;
use crate::json::{JsonDocument, LazyList, Prompts};
use crate::usage::{TimingsMs, Usage};
use crate::writer::ReplyWriter;

#[derive(Deserialize, JsonSchema)]
pub struct EmbeddingFields {
    input: Prompts,
    encoding_format: Option<EncodingFormat>,
    /// The type of each value in `base64`.
    embed_dtype: Option<ValueType>,
    /// The byte order of each value in `base64`.
    endianness: Option<Endianness>,
    /// Only the model's width.
    dimensions: Option<u32>,
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Encoding")]
enum EncodingFormat {
    #[default]
    Float,
    Base64,
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ValueType {
    #[default]
    Float32,
    Float16,
    Bfloat16,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Endianness {
    #[default]
    Little,
    Big,
    /// The same as `little`.
    Native,
}

#[derive(Serialize, JsonSchema)]
pub struct EmbeddingsReply<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    data: LazyList<'a, EmbeddingEntry<'a>>,
    usage: Usage,
    timings: TimingsMs,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Embedding")]
struct EmbeddingEntry<'a> {
    object: &'static str,
    index: usize,
    /// The final hidden states, pooled and by default normalized as the checkpoint says.
    embedding: EmbeddingValues<'a>,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
#[schemars(rename = "Values")]
enum EmbeddingValues<'a> {
    Floats(&'a [f32]),
    Base64(String),
}

pub struct Embeddings {
    options: ReplyOptions,
    encoding: EncodingFormat,
    value_type: ValueType,
    endianness: Endianness,
}

impl Embeddings {
    fn encode<'a>(&self, values: &'a [f32]) -> EmbeddingValues<'a> {
        match (self.encoding, self.value_type) {
            (EncodingFormat::Float, _) => EmbeddingValues::Floats(values),
            (EncodingFormat::Base64, ValueType::Float32) => self.pack(values, f32::to_le_bytes),
            (EncodingFormat::Base64, ValueType::Float16) => {
                self.pack(values, |value| f16::from_f32(value).to_le_bytes())
            }
            (EncodingFormat::Base64, ValueType::Bfloat16) => {
                self.pack(values, |value| bf16::from_f32(value).to_le_bytes())
            }
        }
    }

    fn pack<const N: usize>(&self, values: &[f32], little_endian: fn(f32) -> [u8; N]) -> EmbeddingValues<'static> {
        let mut packed: Vec<_> = values.iter().copied().map(little_endian).collect();
        if self.endianness == Endianness::Big {
            for bytes in &mut packed {
                bytes.reverse();
            }
        }
        EmbeddingValues::Base64(BASE64_STANDARD.encode(packed.as_flattened()))
    }
}

impl Dialect for Embeddings {
    fn parse(document: JsonDocument, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let fields: EmbeddingFields = document.read()?;
        let pooled = Some(PooledOutput::Embedding);
        let outputs = OutputsWanted { pooled, dimensions: fields.dimensions, ..OutputsWanted::default() };
        let request = read_pooled(document, caller, "embd-", fields.input.0.into_vec(), outputs);
        let (request, options) = request.map_err(|error| error.respell(spell))?;
        let dialect = Self {
            options,
            encoding: fields.encoding_format.unwrap_or_default(),
            value_type: fields.embed_dtype.unwrap_or_default(),
            endianness: fields.endianness.unwrap_or_default(),
        };
        Ok((request, dialect))
    }

    fn spell(&self, field: &str) -> String {
        spell(field)
    }

    fn write_whole(&self, answer: &Answer, out: &mut ReplyWriter) -> io::Result<()> {
        let data = answer.prompts.iter().map(|prompt| self.encode(prompt.embedding())).enumerate();
        let reply = EmbeddingsReply {
            id: &self.options.id,
            object: "list",
            created: self.options.created,
            model: &answer.model.name,
            data: LazyList::new(data.map(|(index, embedding)| EmbeddingEntry {
                object: "embedding",
                index,
                embedding,
            })),
            usage: Usage::of(&answer.prompts),
            timings: TimingsMs::of(&answer.prompts),
        };
        out.json(&reply)
    }
}

fn spell(field: &str) -> String {
    if field == "prompt" { "input" } else { field }.to_owned()
}
