//! Follows a new grammar for a while, as a worker would. Some grammars compile at once, and show only some tokens
//! into an answer that their automaton explodes or that each mask takes longer than the last.

use std::collections::BTreeSet;
use std::time::Duration;

use llguidance::api::TopLevelGrammar;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Matcher;
use super::refusal::invalid;
use crate::{Error, Result};

const TOKENS: u32 = 128;
/// The processor time after which a grammar that has shown no fault is trusted.
const TRIAL_TIME: Duration = Duration::from_millis(500);
/// A large grammar has a slow token now and then. From some point on, an ambiguous one has only slow tokens.
const SLOW_TOKENS_IN_A_ROW: u32 = 8;
pub const SLOW_TOKEN: Duration = Duration::from_millis(50);
/// A shorter pattern without a counted repetition has a small automaton.
const PLAIN_PATTERN_BYTES: usize = 64;

/// A grammar that has passed its trial.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TriedGrammar {
    /// What `GrammarEngine::matcher` takes.
    pub compiled: String,
    /// If every token came to take longer than [`SLOW_TOKEN`], the length of the trial answer by then.
    pub slow_after: Option<u32>,
}

pub(super) struct Trial<'a> {
    pub vocab_size: u32,
    pub eos_ids: &'a [u32],
}

impl Trial<'_> {
    /// `build` makes the matcher for a compiled grammar.
    pub fn run(&self, compiled: String, build: impl Fn(&str) -> Result<Matcher>) -> Result<TriedGrammar> {
        let matcher = build(&compiled)?;
        let end = processor_time() + TRIAL_TIME;
        let slow_after = self.write_answer(matcher, end)?;
        // One answer visits few of a schema's strings, so each doubtful pattern gets an answer of its own.
        let mut patterns = BTreeSet::new();
        let grammar: Value = serde_json::from_str(&compiled).map_err(invalid)?;
        doubtful_patterns(&grammar, &mut patterns);
        for pattern in patterns.into_iter().take_while(|_| processor_time() < end) {
            let alone = TopLevelGrammar::from_json_schema(json!({"type": "string", "pattern": pattern}));
            // The whole grammar did compile, so a part that cannot do so alone is no fault of the schema.
            if let Ok(matcher) = build(&json!(alone).to_string()) {
                self.write_answer(matcher, end).map_err(|error| explain("one of its patterns is too costly", error))?;
            }
        }
        Ok(TriedGrammar { compiled, slow_after })
    }

    /// Returns the number of tokens after which the answer was given up as too slow, if it was.
    fn write_answer(&self, mut matcher: Matcher, end: Duration) -> Result<Option<u32>> {
        let mut slow_tokens = 0;
        for length in 1..=TOKENS {
            let start = processor_time();
            let failed = |error| explain(&format!("an answer would fail at its token {length}"), error);
            let Some(token) = self.pick(&matcher.mask().map_err(failed)?, length) else { break };
            matcher.accept(token).map_err(failed)?;
            let now = processor_time();
            slow_tokens = if now - start > SLOW_TOKEN { slow_tokens + 1 } else { 0 };
            if slow_tokens == SLOW_TOKENS_IN_A_ROW {
                return Ok(Some(length));
            } else if matcher.is_finished() || slow_tokens == 0 && now > end {
                break;
            }
        }
        Ok(None)
    }

    /// Picks an allowed token that does not end the answer. The choice is scattered, but the same on every router.
    fn pick(&self, mask: &[u32], position: u32) -> Option<u32> {
        let size = self.vocab_size;
        let start = position.wrapping_mul(0x9E37_79B9) % size;
        let is_allowed = |id: &u32| mask[*id as usize / 32] >> (id % 32) & 1 == 1 && !self.eos_ids.contains(id);
        (start..size).chain(0..start).find(is_allowed)
    }
}

fn doubtful_patterns<'a>(value: &'a Value, found: &mut BTreeSet<&'a str>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| doubtful_patterns(item, found)),
        Value::Object(fields) => {
            let of_keys = value["patternProperties"].as_object().into_iter().flat_map(|patterns| patterns.keys());
            let patterns = of_keys.map(String::as_str).chain(value["pattern"].as_str());
            found.extend(patterns.filter(|pattern| pattern.contains('{') || pattern.len() > PLAIN_PATTERN_BYTES));
            fields.values().for_each(|field| doubtful_patterns(field, found));
        }
        _ => {}
    }
}

fn explain(context: &str, error: Error) -> Error {
    match error {
        Error::Grammar(reason) => invalid(format!("{context}: {reason}")),
        other => other,
    }
}

fn processor_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}
