//! SGLang's embedding route, `POST /encode`, and its form of `POST /classify`.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use baton_request::{
    Answer, ApiError, GenerationSettings, OutputsWanted, PooledOutput, PromptAnswer, Request, require,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::inputs::Inputs;
use super::meta_info::MetaInfo;
use crate::caller::Caller;
use crate::http::Dialect;
use crate::json::{JsonDocument, LazyList, refuse_fields};
use crate::writer::ReplyWriter;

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

refuse_fields! {
    UnsupportedEncoding: embedding_max_tokens, is_cross_encoder_request, return_pooled_hidden_states,
    return_routed_experts,
}

/// One prompt's embedding. A batch gets a list of these.
#[derive(Serialize, JsonSchema)]
pub struct EncodeReply<'a> {
    /// The final hidden states, pooled and normalized as the checkpoint says, or a classifier's logits.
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
    fn reply<'a>(&self, id: &'a str, prompt: &'a PromptAnswer) -> EncodeReply<'a> {
        let meta_info = MetaInfo::of(id, prompt, &prompt.choices[0], None, None, self.arrived.elapsed().as_secs_f64());
        let prompt_token_ids = prompt.outputs.prompt.then_some(&*prompt.token_ids);
        EncodeReply { embedding: prompt.embedding(), prompt_token_ids, meta_info }
    }
}

impl Dialect for Encode {
    fn parse(document: JsonDocument, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let (mut request, inputs) = Inputs::read(document, caller)?;
        document.read::<UnsupportedEncoding>()?;
        let fields: EncodeFields = document.read()?;
        require!(fields.encoding_format.is_none_or(|kind| kind == "float"), "encoding_format", "can only be `float`");
        require!(fields.embedding_truncate.is_none_or(|end| end == "NONE"), "embedding_truncate", "can only be `NONE`");
        let (prompt, dimensions) = (fields.return_prompt_token_ids == Some(true), fields.dimensions);
        let outputs = Arc::new(OutputsWanted {
            pooled: Some(PooledOutput::Either),
            prompt,
            dimensions,
            ..OutputsWanted::default()
        });
        let add_special_tokens = fields.embedding_add_special_tokens;
        let settings = Arc::new(GenerationSettings { add_special_tokens, ..GenerationSettings::default() });
        for item in &mut request.items {
            (item.outputs, item.settings) = (outputs.clone(), settings.clone());
        }
        Ok((request, Self { inputs, arrived: Instant::now() }))
    }

    fn spell(&self, field: &str) -> String {
        self.inputs.spell(field)
    }

    fn write_whole(&self, answer: &Answer, out: &mut ReplyWriter) -> io::Result<()> {
        let mut replies = self.inputs.ids.iter().zip(&answer.prompts).map(|(id, prompt)| self.reply(id, prompt));
        if self.inputs.is_batch { out.json(&LazyList::new(replies)) } else { out.json(&replies.next()) }
    }
}
