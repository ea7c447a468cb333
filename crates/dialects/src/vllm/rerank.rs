//! The route that sorts documents by their scores, `POST /v1/rerank`, as vLLM, Cohere and Jina have it.

use std::io;

use baton_request::{Answer, ApiError, OneOrMany, Request, pair_scores};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::pairs::{PairNames, TextPairs};
use crate::caller::Caller;
use crate::http::Dialect;
use crate::json::{JsonDocument, LazyList};
use crate::openai::options::ReplyOptions;
use crate::usage::{TimingsMs, Usage};
use crate::writer::ReplyWriter;

#[derive(Deserialize, JsonSchema)]
pub struct RerankFields {
    query: String,
    documents: OneOrMany<GivenDocument>,
    /// Return only this many of the best documents. 0 returns all.
    top_n: Option<u32>,
    /// False leaves the texts out of the reply.
    return_documents: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a text, or an object with `text` and no `image`")]
enum GivenDocument {
    Text(String),
    Object {
        text: String,
        /// An image would change the score, so only null is taken.
        #[serde(default, rename = "image")]
        #[schemars(skip)]
        _image: (),
    },
}

#[derive(Serialize, JsonSchema)]
pub struct RerankReply<'a> {
    id: &'a str,
    model: &'a str,
    /// The best document comes first. Equal ones keep their order.
    results: LazyList<'a, RankedDocument<'a>>,
    usage: Usage,
    timings: TimingsMs,
}

#[derive(Serialize, JsonSchema)]
struct RankedDocument<'a> {
    /// The document's place in the request.
    index: usize,
    /// A cross-encoder's score, or the cosine of two embeddings.
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<DocumentText<'a>>,
}

#[derive(Serialize, JsonSchema)]
struct DocumentText<'a> {
    text: &'a str,
}

pub struct Rerank {
    options: ReplyOptions,
    names: PairNames,
    top_n: usize,
}

impl Dialect for Rerank {
    fn parse(document: JsonDocument, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let RerankFields { query, documents, top_n, return_documents } = document.read()?;
        let texts = documents.map(|(GivenDocument::Text(text) | GivenDocument::Object { text, .. })| text);
        let pairs = TextPairs { queries: ("query", vec![query]), documents: ("documents", texts.into_vec()) };
        let keeps_documents = return_documents != Some(false);
        let (request, options, names) = pairs.into_request(document, caller, "rerank-", keeps_documents)?;
        let top_n = top_n.filter(|&count| count > 0).map_or(usize::MAX, |count| count as usize);
        Ok((request, Self { options, names, top_n }))
    }

    fn spell(&self, field: &str) -> String {
        self.names.spell(field)
    }

    fn write_whole(&self, answer: &Answer, out: &mut ReplyWriter) -> io::Result<()> {
        let results =
            pair_scores(&answer.prompts, &answer.model.info).enumerate().map(|(index, (relevance_score, prompt))| {
                let document = prompt.text.as_deref().map(|text| DocumentText { text });
                RankedDocument { index, relevance_score, document }
            });
        let mut results: Vec<_> = results.collect();
        results.sort_by(|first, second| second.relevance_score.total_cmp(&first.relevance_score));
        out.json(&RerankReply {
            id: &self.options.id,
            model: &answer.model.name,
            results: LazyList::new(results.into_iter().take(self.top_n)),
            usage: Usage::of(&answer.prompts),
            timings: TimingsMs::of(&answer.prompts),
        })
    }
}
