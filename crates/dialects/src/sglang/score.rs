//! SGLang's form of `POST /v1/score`, which scores labels after a query that is joined to each of several items.

use std::io;

use baton_protocol::{LabelActivation, LogprobsWanted};
use baton_request::{
    Answer, ApiError, GenerationSettings, OneOrMany, OutputsWanted, PooledOutput, Prompt, PromptAnswer, Request,
    SamplingOptions, check_batch, limits, require,
};
use serde::{Deserialize, Serialize};

use crate::caller::Caller;
use crate::http::Dialect;
use crate::json::{JsonDocument, LazyList, Prompts, refuse_fields};
use crate::openai::options::Envelope;
use crate::usage::Usage;
use crate::writer::ReplyWriter;

#[derive(Deserialize)]
struct ItemFields {
    query: Prompts,
    items: Prompts,
    /// A model that generates scores these as the next token. Without them, the model must be a classifier.
    label_token_ids: Option<Vec<u32>>,
    apply_softmax: Option<bool>,
    item_first: Option<bool>,
}

refuse_fields! {
    UnsupportedItems: embed_override_token_id, item_embed_overrides, query_embed_overrides, return_pooled_hidden_states,
    return_routed_experts, return_weight_versions, stream,
}

#[derive(Serialize)]
struct ItemScoresReply<'a> {
    object: &'static str,
    model: &'a str,
    scores: LazyList<'a, Vec<f32>>,
    usage: Usage,
}

pub struct ScoreItems {
    applies_softmax: bool,
}

impl ScoreItems {
    fn scores(&self, prompt: &PromptAnswer) -> Vec<f32> {
        let logprobs = prompt.choices[0].produced.logprobs.first().map(|logprobs| &logprobs.ids[..]);
        match logprobs {
            _ if self.applies_softmax => LabelActivation::Softmax.apply(logprobs.unwrap_or(prompt.embedding())),
            Some(logprobs) => logprobs.iter().map(|logprob| logprob.exp()).collect(),
            None => prompt.embedding().to_vec(),
        }
    }
}

fn join(first: &Prompt, second: &Prompt) -> Result<Prompt, ApiError> {
    match (first, second) {
        (Prompt::Text(first), Prompt::Text(second)) => Ok(Prompt::Text([first.as_str(), second].concat())),
        (Prompt::Tokens(first), Prompt::Tokens(second)) => Ok(Prompt::Tokens([&first[..], second].concat())),
        _ => Err(ApiError::invalid("items", "must be texts if the query is a text, and token ids if it is token ids")),
    }
}

impl Dialect for ScoreItems {
    fn parse(document: JsonDocument, caller: &Caller) -> Result<(Request, Self), ApiError> {
        document.read::<UnsupportedItems>()?;
        let ItemFields { query, items, label_token_ids, apply_softmax, item_first } = document.read()?;
        let (query, query_bytes) = match &query.0 {
            OneOrMany::One(query @ Prompt::Text(text)) => (query, text.len()),
            OneOrMany::One(query @ Prompt::Tokens(ids)) => (query, size_of_val(&ids[..])),
            _ => return Err(ApiError::invalid("query", "must be one text, or one list of token ids")),
        };
        let (items, most_bytes) = (items.0.into_vec(), limits::COPIED_BYTES);
        check_batch(items.len()).map_err(|error| error.at("items"))?;
        let bytes = query_bytes * items.len();
        require!(bytes <= most_bytes, "query", "its copies for all items would be over {most_bytes} bytes");
        document.memory.add(bytes)?;
        let joined = |item: Prompt| if item_first == Some(true) { join(&item, query) } else { join(query, &item) };
        let prompts = items.into_iter().map(joined).collect::<Result<_, _>>()?;

        let outputs = match label_token_ids {
            Some(ids) => OutputsWanted { logprobs: Some(LogprobsWanted { top: 0, ids }), ..OutputsWanted::default() },
            None => OutputsWanted { pooled: Some(PooledOutput::Labels), ..OutputsWanted::default() },
        };
        let sampling = SamplingOptions { max_tokens: Some(1), temperature: Some(0.0), ..SamplingOptions::default() };
        let settings = GenerationSettings { sampling, ..GenerationSettings::default() };
        let (request, _) = document.read::<Envelope>()?.into_request(caller, "score-", prompts, settings, outputs)?;
        Ok((request, Self { applies_softmax: apply_softmax == Some(true) }))
    }

    fn spell(&self, field: &str) -> String {
        match field {
            "prompt" | "max_tokens" => "items",
            "logprobs" | "logprob_token_ids" => "label_token_ids",
            field => field,
        }
        .to_owned()
    }

    fn write_whole(&self, answer: &Answer, out: &mut ReplyWriter) -> io::Result<()> {
        let scores = LazyList::new(answer.prompts.iter().map(|prompt| self.scores(prompt)));
        out.json(&ItemScoresReply {
            object: "scoring",
            model: &answer.model.name,
            scores,
            usage: Usage::of(&answer.prompts),
        })
    }
}
