//! Serves a path that vLLM and SGLang both have, with different bodies.

use std::io;

use baton_request::{Answer, ApiError, Request};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::caller::Caller;
use crate::http::Dialect;
use crate::json::JsonDocument;
use crate::writer::ReplyWriter;

/// Only SGLang's bodies have these.
#[derive(Deserialize)]
struct SglangMarks {
    text: Option<IgnoredAny>,
    input_ids: Option<IgnoredAny>,
    query: Option<IgnoredAny>,
}

/// Neither dialect may stream.
pub enum SharedPath<V, S> {
    Vllm(V),
    Sglang(S),
}

impl<V: Dialect, S: Dialect> Dialect for SharedPath<V, S> {
    fn parse(document: JsonDocument, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let SglangMarks { text, input_ids, query } = document.read()?;
        if text.or(input_ids).or(query).is_some() {
            S::parse(document, caller).map(|(request, dialect)| (request, Self::Sglang(dialect)))
        } else {
            V::parse(document, caller).map(|(request, dialect)| (request, Self::Vllm(dialect)))
        }
    }

    fn spell(&self, field: &str) -> String {
        match self {
            Self::Vllm(dialect) => dialect.spell(field),
            Self::Sglang(dialect) => dialect.spell(field),
        }
    }

    fn write_whole(&self, answer: &Answer, out: &mut ReplyWriter) -> io::Result<()> {
        match self {
            Self::Vllm(dialect) => dialect.write_whole(answer, out),
            Self::Sglang(dialect) => dialect.write_whole(answer, out),
        }
    }
}
