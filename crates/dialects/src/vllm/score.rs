//! vLLM's route for the scores of pairs, `POST /v1/score`.

use std::io;

use baton_request::{Answer, ApiError, OneOrMany, Request, pair_scores, require};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::pairs::{PairNames, TextPairs};
use crate::caller::Caller;
use crate::http::Dialect;
use crate::json::{JsonDocument, LazyList};
use crate::openai::options::ReplyOptions;
use crate::usage::{TimingsMs, Usage};
use crate::writer::ReplyWriter;

type Texts = Option<OneOrMany<String>>;

/// Give the queries and the documents, each under one of its names.
#[derive(Deserialize, JsonSchema)]
pub struct ScoreFields {
    /// One query for all documents, or one for each.
    queries: Texts,
    text_1: Texts,
    data_1: Texts,
    documents: Texts,
    text_2: Texts,
    data_2: Texts,
    items: Texts,
}

#[derive(Serialize, JsonSchema)]
pub struct ScoreReply<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    data: LazyList<'a, PairScore>,
    usage: Usage,
    timings: TimingsMs,
}

#[derive(Serialize, JsonSchema)]
struct PairScore {
    index: usize,
    object: &'static str,
    /// A cross-encoder's score, or the cosine of two embeddings.
    score: f32,
}

pub struct Score {
    options: ReplyOptions,
    names: PairNames,
}

/// Finds the one spelling that the request uses.
fn one_of<const N: usize>(spellings: [(&'static str, Texts); N]) -> Result<(&'static str, Vec<String>), ApiError> {
    let usual = spellings[0].0;
    let mut given = spellings.into_iter().filter_map(|(name, texts)| Some((name, texts?.into_vec())));
    let first = given.next().ok_or_else(|| ApiError::invalid(usual, "is required"))?;
    require!(given.next().is_none(), first.0, "is also given under another name");
    Ok(first)
}

impl Dialect for Score {
    fn parse(document: JsonDocument, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let ScoreFields { queries, text_1, data_1, documents, text_2, data_2, items } = document.read()?;
        let pairs = TextPairs {
            queries: one_of([("queries", queries), ("text_1", text_1), ("data_1", data_1)])?,
            documents: one_of([("documents", documents), ("text_2", text_2), ("data_2", data_2), ("items", items)])?,
        };
        let (request, options, names) = pairs.into_request(document, caller, "score-", false)?;
        Ok((request, Self { options, names }))
    }

    fn spell(&self, field: &str) -> String {
        self.names.spell(field)
    }

    fn write_whole(&self, answer: &Answer, out: &mut ReplyWriter) -> io::Result<()> {
        let data = pair_scores(&answer.prompts, &answer.model.info).enumerate().map(|(index, (score, _))| PairScore {
            index,
            object: "score",
            score,
        });
        out.json(&ScoreReply {
            id: &self.options.id,
            object: "list",
            created: self.options.created,
            model: &answer.model.name,
            data: LazyList::new(data),
            usage: Usage::of(&answer.prompts),
            timings: TimingsMs::of(&answer.prompts),
        })
    }
}
