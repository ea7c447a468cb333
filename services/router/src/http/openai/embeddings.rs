//! `POST /v1/embeddings`.

use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::answer::{Answer, Timings, Usage};
use crate::front::ApiError;
use crate::http::dialect::{Dialect, write_json};
use crate::http::json::{Document, Prompts, refuse_fields};
use crate::http::options::{Envelope, ReplyOptions};
use crate::request::{Caller, Report, Request, Settings};

#[derive(Deserialize, JsonSchema)]
pub struct EmbeddingFields {
    input: Prompts,
    encoding_format: Option<Encoding>,
    add_special_tokens: Option<bool>,
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Encoding {
    #[default]
    Float,
    /// Little-endian 32-bit floats.
    Base64,
}

refuse_fields!(UnsupportedEmbedding: dimensions, embed_overrides, stream, truncate_prompt_tokens);

#[derive(Serialize, JsonSchema)]
pub struct EmbeddingsReply<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    data: Vec<Embedding<'a>>,
    usage: Usage,
    timings: Timings,
}

#[derive(Serialize, JsonSchema)]
struct Embedding<'a> {
    object: &'static str,
    index: usize,
    /// The last token's final hidden state, at unit length.
    embedding: Values<'a>,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum Values<'a> {
    Floats(&'a [f32]),
    Base64(String),
}

impl Encoding {
    fn encode(self, values: &[f32]) -> Values<'_> {
        match self {
            Self::Float => Values::Floats(values),
            Self::Base64 => {
                let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
                Values::Base64(BASE64_STANDARD.encode(bytes))
            }
        }
    }
}

pub struct Embeddings {
    options: ReplyOptions,
    encoding: Encoding,
}

impl Dialect for Embeddings {
    fn parse(document: Document, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let fields: EmbeddingFields = document.read()?;
        document.read::<UnsupportedEmbedding>()?;
        let settings = Settings { add_special_tokens: fields.add_special_tokens, ..Settings::default() };
        let report = Report { embedding: true, ..Report::default() };
        let request =
            document.read::<Envelope>()?.into_request(caller, "embd-", fields.input.0.into_vec(), settings, report);
        let (request, options) = request.map_err(|error| error.respell(spell))?;
        Ok((request, Self { options, encoding: fields.encoding_format.unwrap_or_default() }))
    }

    fn spell(&self, field: &str) -> String {
        spell(field)
    }

    fn write_whole(&self, answer: &Answer, out: &mut Vec<u8>) {
        let data = answer.parts.iter().map(|part| self.encoding.encode(part.embedding())).enumerate();
        let reply = EmbeddingsReply {
            id: &self.options.id,
            object: "list",
            created: self.options.created,
            model: answer.model.name(),
            data: data.map(|(index, embedding)| Embedding { object: "embedding", index, embedding }).collect(),
            usage: Usage::of(&answer.parts),
            timings: Timings::of(&answer.parts),
        };
        write_json(out, &reply);
    }
}

fn spell(field: &str) -> String {
    if field == "prompt" { "input" } else { field }.to_owned()
}
