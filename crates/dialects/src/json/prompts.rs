//! The JSON field that holds one prompt or a batch, each as a text or as token ids.

use std::borrow::Cow;
use std::fmt;

use baton_request::{OneOrMany, Prompt, whole_number};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde::de::{Deserializer, Error, IntoDeserializer, SeqAccess, Unexpected, Visitor};

/// A text, a list of token ids, or a list of either.
#[derive(Clone, Debug)]
pub struct Prompts(pub OneOrMany<Prompt>);

impl<'de> Deserialize<'de> for Prompts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match deserializer.deserialize_any(PromptVisitor { may_be_batch: true })? {
            PromptPart::Id(_) => Err(D::Error::custom("expected a text, a list of token ids, or a list of either")),
            PromptPart::Prompt(prompt) => Ok(Self(OneOrMany::One(prompt))),
            PromptPart::Batch(prompts) => Ok(Self(OneOrMany::Many(prompts))),
        }
    }
}

enum PromptPart {
    Id(u32),
    Prompt(Prompt),
    Batch(Vec<Prompt>),
}

struct PromptVisitor {
    may_be_batch: bool,
}

impl<'de> Deserialize<'de> for PromptPart {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(PromptVisitor { may_be_batch: false })
    }
}

impl<'de> Visitor<'de> for PromptVisitor {
    type Value = PromptPart;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a text or token ids")
    }

    fn visit_u64<E: Error>(self, id: u64) -> Result<PromptPart, E> {
        u32::deserialize(id.into_deserializer()).map(PromptPart::Id)
    }

    fn visit_f64<E: Error>(self, id: f64) -> Result<PromptPart, E> {
        let id = whole_number(id).ok_or_else(|| E::invalid_type(Unexpected::Float(id), &self))?;
        u32::deserialize(id.into_deserializer()).map(PromptPart::Id)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<PromptPart, E> {
        Ok(PromptPart::Prompt(Prompt::Text(text.to_owned())))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<PromptPart, A::Error> {
        let (mut ids, mut prompts) = (Vec::new(), Vec::new());
        while let Some(item) = items.next_element()? {
            match item {
                PromptPart::Id(id) if prompts.is_empty() => ids.push(id),
                PromptPart::Prompt(prompt) if self.may_be_batch && ids.is_empty() => prompts.push(prompt),
                _ => return Err(A::Error::custom("a list must hold only token ids or only prompts")),
            }
        }
        Ok(if prompts.is_empty() { PromptPart::Prompt(Prompt::Tokens(ids)) } else { PromptPart::Batch(prompts) })
    }
}

impl JsonSchema for Prompts {
    fn schema_name() -> Cow<'static, str> {
        "Prompts".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let texts = generator.subschema_for::<OneOrMany<String>>();
        let ids = generator.subschema_for::<OneOrMany<Vec<u32>>>();
        json_schema!({ "description": "A text, a list of token ids, or a list of either.", "anyOf": [texts, ids] })
    }
}
