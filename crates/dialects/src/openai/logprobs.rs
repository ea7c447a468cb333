//! The shapes in which OpenAI and vLLM clients read logprobs.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};

use baton_protocol::{Logprobs, LogprobsWanted};
use baton_request::{ChoiceOutput, PromptAnswer};
use baton_text::Tokenizer;
use schemars::JsonSchema;
use serde::{Serialize, Serializer};

use crate::json::LazyList;

/// JSON has no infinity. This is what OpenAI sends for an impossible token.
const FLOOR: f32 = -9999.0;

pub fn floored(logprob: f32) -> f32 {
    logprob.max(FLOOR)
}

/// Names tokens by their text, or as `token_id:N` if asked to or without a tokenizer.
#[derive(Clone, Copy)]
pub struct TokenNames<'a>(pub Option<&'a Tokenizer>);

impl<'a> TokenNames<'a> {
    fn text(self, id: u32) -> Cow<'a, str> {
        self.0.map_or_else(|| format!("token_id:{id}").into(), |tokenizer| tokenizer.token_text(id))
    }
}

/// Lists the id, logprob and rank of the likeliest tokens, and then of the ids that were asked for and are not among
/// them.
fn alternatives<'a>(
    scores: &'a Logprobs,
    wanted: &'a LogprobsWanted,
) -> impl Iterator<Item = (u32, f32, Option<u32>)> + 'a {
    let top = scores.top.iter().zip(1..);
    let asked = wanted.ids.iter().zip(&scores.ids).filter(|(id, _)| scores.top.iter().all(|(top, _)| top != *id));
    let top = top.map(|(&(id, logprob), rank)| (id, floored(logprob), Some(rank)));
    top.chain(asked.map(|(&id, &logprob)| (id, floored(logprob), None)))
}

/// For chat and for vLLM's tokens route. It has the keys that each of their clients reads.
#[derive(Serialize, JsonSchema)]
pub struct TokenLogprobs<'a> {
    content: LazyList<'a, ChosenToken<'a>>,
}

#[derive(Serialize, JsonSchema)]
struct ChosenToken<'a> {
    #[serde(flatten)]
    token: ScoredToken<'a>,
    top_logprobs: LazyList<'a, ScoredToken<'a>>,
}

#[derive(Serialize, JsonSchema)]
struct ScoredToken<'a> {
    token: Cow<'a, str>,
    token_id: u32,
    logprob: f32,
    rank: Option<u32>,
    bytes: Option<&'a [u8]>,
}

impl<'a> TokenLogprobs<'a> {
    pub fn of(prompt: &'a PromptAnswer, produced: &'a ChoiceOutput, names: TokenNames<'a>) -> Option<Self> {
        let wanted = prompt.outputs.logprobs.as_ref()?;
        let scored = move |(token_id, logprob, rank)| {
            let bytes = names.0.map(|tokenizer| tokenizer.token_bytes(token_id));
            ScoredToken { token: names.text(token_id), token_id, logprob, rank, bytes }
        };
        let chosen = move |(&id, scores): (&u32, &'a Logprobs)| ChosenToken {
            token: scored((id, floored(scores.logprob), Some(scores.rank))),
            top_logprobs: LazyList::new(alternatives(scores, wanted).map(scored)),
        };
        Some(Self { content: LazyList::new(produced.ids.iter().zip(&produced.logprobs).map(chosen)) })
    }
}

/// For completions: parallel lists with an entry for each token.
#[derive(Serialize, JsonSchema)]
pub struct CompletionLogprobs<'a> {
    tokens: LazyList<'a, Cow<'a, str>>,
    token_logprobs: LazyList<'a, Option<f32>>,
    #[schemars(with = "Vec<Option<BTreeMap<String, f32>>>")]
    top_logprobs: LazyList<'a, Option<TextScores<'a>>>,
    text_offset: Vec<usize>,
}

/// Is written as a JSON object that keeps its order, with the likeliest token first.
struct TextScores<'a>(Vec<(Cow<'a, str>, f32)>);

impl Serialize for TextScores<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(text, logprob)| (text, logprob)))
    }
}

impl<'a> CompletionLogprobs<'a> {
    /// With `echo`, the prompt's tokens come first. `text_offset` is only called if logprobs are wanted.
    pub fn of(
        prompt: &'a PromptAnswer,
        produced: &'a ChoiceOutput,
        echo: bool,
        names: TokenNames<'a>,
        text_offset: impl FnOnce() -> Vec<usize>,
    ) -> Option<Self> {
        let wanted = prompt.outputs.logprobs.as_ref()?;
        let unscored = prompt.token_ids.first().map(|&id| (id, None));
        let scored = prompt.scored_tokens().1.map(|(id, scores)| (id, Some(scores)));
        let echoed = unscored.into_iter().chain(scored).take(if echo { usize::MAX } else { 0 });
        let generated = produced.ids.iter().copied().zip(produced.logprobs.iter().map(Some));
        let positions = echoed.chain(generated);
        let top = move |(id, scores): (u32, Option<&Logprobs>)| Some(TextScores::of(id, scores?, wanted, names));
        Some(Self {
            tokens: LazyList::new(positions.clone().map(move |(id, _)| names.text(id))),
            token_logprobs: LazyList::new(positions.clone().map(|(_, scores)| Some(floored(scores?.logprob)))),
            top_logprobs: LazyList::new(positions.map(top)),
            text_offset: text_offset(),
        })
    }
}

impl<'a> TextScores<'a> {
    fn of(chosen: u32, scores: &Logprobs, wanted: &LogprobsWanted, names: TokenNames<'a>) -> Self {
        let (mut entries, mut keys) = (Vec::new(), HashSet::new());
        for (id, logprob, _) in alternatives(scores, wanted).chain([(chosen, floored(scores.logprob), None)]) {
            // Tokens that are part of a character all read as U+FFFD. The likeliest keeps that key, because evaluation
            // harnesses take the map's maximum.
            let text = names.text(id);
            if keys.insert(text.clone()) {
                entries.push((text, logprob));
            }
        }
        Self(entries)
    }
}

/// vLLM's `prompt_logprobs`: null for the first position, then the scores at each position by token id.
#[derive(Serialize, JsonSchema)]
pub struct PromptLogprobs<'a>(LazyList<'a, Option<BTreeMap<u32, RankedToken<'a>>>>);

#[derive(Serialize, JsonSchema)]
struct RankedToken<'a> {
    logprob: f32,
    rank: Option<u32>,
    decoded_token: Option<Cow<'a, str>>,
}

impl<'a> PromptLogprobs<'a> {
    pub fn of(prompt: &'a PromptAnswer, tokenizer: Option<&'a Tokenizer>) -> Option<Self> {
        let wanted = prompt.outputs.prompt_logprobs.as_ref()?;
        let ranked = move |(id, logprob, rank)| {
            (id, RankedToken { logprob, rank, decoded_token: tokenizer.map(|tokenizer| tokenizer.token_text(id)) })
        };
        let position = move |(id, scores): (u32, &Logprobs)| {
            Some(
                alternatives(scores, wanted)
                    .chain([(id, floored(scores.logprob), Some(scores.rank))])
                    .map(ranked)
                    .collect(),
            )
        };
        Some(Self(LazyList::new([None].into_iter().chain(prompt.scored_tokens().1.map(position)))))
    }
}
