//! `POST /encode`.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::inputs::Inputs;
use super::meta_info::MetaInfo;
use crate::answer::{Answer, Part};
use crate::front::{ApiError, require};
use crate::http::dialect::Dialect;
use crate::http::json::{Document, refuse_fields};
use crate::http::lazy::Lazy;
use crate::http::writer::Writer;
use crate::request::{Caller, Report, Request, Settings};

#[derive(Deserialize, JsonSchema)]
pub struct EncodeFields {
    /// Only the model's width.
    dimensions: Option<u32>,
    /// Only `float`.
    encoding_format: Option<String>,
    /// Only `NONE`.
    embedding_truncate: Option<String>,
    embedding_add_special_tokens: Option<bool>,
    return_prompt_token_ids: Option<bool>,
}

refuse_fields!(UnsupportedEncoding: embedding_max_tokens, is_cross_encoder_request, return_pooled_hidden_states);

/// One prompt's embedding. A batch gets a list of these.
#[derive(Serialize, JsonSchema)]
pub struct EncodeReply<'a> {
    /// The final hidden states, pooled as the checkpoint says, at unit length.
    embedding: &'a [f32],
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
    meta_info: MetaInfo<'a>,
}

pub struct Encode {
    inputs: Inputs,
    arrived: Instant,
}

impl Encode {
    fn reply<'a>(&self, id: &'a str, part: &'a Part) -> EncodeReply<'a> {
        let meta_info = MetaInfo::of(id, part, &part.choices[0], None, self.arrived.elapsed().as_secs_f64());
        let prompt_token_ids = part.report.prompt.then_some(&*part.prompt_ids);
        EncodeReply { embedding: part.embedding(), prompt_token_ids, meta_info }
    }
}

impl Dialect for Encode {
    fn parse(document: Document, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let (mut request, inputs) = Inputs::read(document, caller)?;
        document.read::<UnsupportedEncoding>()?;
        let fields: EncodeFields = document.read()?;
        require!(fields.encoding_format.is_none_or(|kind| kind == "float"), "encoding_format", "can only be `float`");
        require!(fields.embedding_truncate.is_none_or(|end| end == "NONE"), "embedding_truncate", "can only be `NONE`");
        let (prompt, dimensions) = (fields.return_prompt_token_ids == Some(true), fields.dimensions);
        let report = Arc::new(Report { embedding: true, prompt, dimensions, ..Report::default() });
        let add_special_tokens = fields.embedding_add_special_tokens;
        let settings = Arc::new(Settings { add_special_tokens, ..Settings::default() });
        for item in &mut request.items {
            (item.report, item.settings) = (report.clone(), settings.clone());
        }
        Ok((request, Self { inputs, arrived: Instant::now() }))
    }

    fn spell(&self, field: &str) -> String {
        self.inputs.spell(field)
    }

    fn write_whole(&self, answer: &Answer, out: &mut Writer) -> io::Result<()> {
        let mut replies = self.inputs.ids.iter().zip(&answer.parts).map(|(id, part)| self.reply(id, part));
        if self.inputs.is_batch { out.json(&Lazy::new(replies)) } else { out.json(&replies.next()) }
    }
}
