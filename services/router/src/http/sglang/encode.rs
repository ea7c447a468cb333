//! `POST /encode`.

use std::sync::Arc;
use std::time::Instant;

use schemars::JsonSchema;
use serde::Serialize;

use super::inputs::Inputs;
use super::meta_info::MetaInfo;
use crate::answer::{Answer, Part};
use crate::front::ApiError;
use crate::http::dialect::{Dialect, write_json};
use crate::http::json::{Document, refuse_fields};
use crate::request::{Caller, Report, Request};

refuse_fields!(UnsupportedEncoding: dimensions, is_cross_encoder_request, return_pooled_hidden_states);

/// One prompt's embedding. A batch gets a list of these.
#[derive(Serialize, JsonSchema)]
pub struct EncodeReply<'a> {
    /// The last token's final hidden state, at unit length.
    embedding: &'a [f32],
    meta_info: MetaInfo<'a>,
}

pub struct Encode {
    inputs: Inputs,
    arrived: Instant,
}

impl Encode {
    fn reply<'a>(&self, id: &'a str, part: &'a Part) -> EncodeReply<'a> {
        let meta_info = MetaInfo::of(id, part, &part.choices[0], None, self.arrived.elapsed().as_secs_f64());
        EncodeReply { embedding: part.embedding(), meta_info }
    }
}

impl Dialect for Encode {
    fn parse(document: Document, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let (mut request, inputs) = Inputs::read(document, caller)?;
        document.read::<UnsupportedEncoding>()?;
        for item in &mut request.items {
            item.report = Arc::new(Report { embedding: true, ..Report::default() });
        }
        Ok((request, Self { inputs, arrived: Instant::now() }))
    }

    fn spell(&self, field: &str) -> String {
        self.inputs.spell(field)
    }

    fn write_whole(&self, answer: &Answer, out: &mut Vec<u8>) {
        let replies: Vec<_> =
            self.inputs.ids.iter().zip(&answer.parts).map(|(id, part)| self.reply(id, part)).collect();
        if self.inputs.is_batch { write_json(out, &replies) } else { write_json(out, &replies[0]) }
    }
}
