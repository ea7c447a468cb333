//! Request traces in Mooncake's format: a JSON object for each request, with a hash for each 512 tokens of its prompt.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Deserializer};
use serde_json::Number;

use crate::load::MAX_TOKENS;
use crate::{LoadRequest, PromptBlock, ScheduledRequest};

const BLOCK_TOKENS: u32 = 512;
/// Block ids that are made up for prompts without hashes have this bit, which keeps them away from small hashes of
/// either sign.
const UNSHARED: u64 = 1 << 62;

#[derive(Debug, Clone, Deserialize)]
struct TraceRecord {
    /// The time of arrival, in milliseconds.
    timestamp: f64,
    #[serde(deserialize_with = "length")]
    input_length: u32,
    #[serde(deserialize_with = "length")]
    output_length: u32,
    /// Without them, the prompt shares nothing.
    hash_ids: Option<Vec<HashId>>,
}

/// Python's hashes are signed, and pandas may write them as floats.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Number")]
struct HashId(u64);

impl TryFrom<Number> for HashId {
    type Error = String;

    fn try_from(number: Number) -> Result<Self, String> {
        let whole_float = || number.as_f64().filter(|float| float.fract() == 0.0).map(|float| float as i128);
        number.as_i128().or_else(whole_float).map(|id| Self(id as u64)).ok_or(format!("{number} is not a hash"))
    }
}

/// Takes `512.0` too, as pandas writes a column that was scaled.
fn length<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    let number = f64::deserialize(input)?;
    if f64::from(number as u32) != number {
        return Err(serde::de::Error::custom(format!("{number} is not a number of tokens")));
    }
    Ok(number as u32)
}

/// A trace's requests are in order of time, and there is at least one.
#[derive(Debug, Clone)]
pub struct Trace(Vec<TraceRecord>);

impl Trace {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&crate::files::read_text(path)?)
            .with_context(|| format!("{} is not a usable trace", path.display()))
    }

    /// Takes JSON Lines, or one array.
    pub fn parse(text: &str) -> Result<Self> {
        let mut records: Vec<TraceRecord> = if text.trim_start().starts_with('[') {
            serde_json::from_str(text)?
        } else {
            serde_json::Deserializer::from_str(text).into_iter().collect::<Result<_, _>>()?
        };
        ensure!(!records.is_empty(), "it holds no request");
        for (record, number) in records.iter().zip(1..) {
            record.check().with_context(|| format!("request {number}"))?;
        }
        records.sort_by(|a, b| a.timestamp.total_cmp(&b.timestamp));
        Ok(Self(records))
    }

    /// The largest block size with which every request fits, up to the trace's own.
    pub fn fitting_block_tokens(&self, max_length: u32) -> Result<u32> {
        // One token is left for a BOS.
        let fits =
            |block| self.0.iter().all(|r| scale(r.input_length, block) + scale(r.output_length, block) < max_length);
        (1..=BLOCK_TOKENS)
            .rev()
            .find(|&block| fits(block))
            .with_context(|| format!("the trace cannot fit {max_length} tokens"))
    }

    /// Prompts and answers shrink alike, by `block_tokens / 512`, and prompts share what they shared.
    pub fn arrivals(&self, block_tokens: u32, speedup: f64) -> impl Iterator<Item = ScheduledRequest> {
        self.0.iter().zip(0u64..).map(move |(record, number)| {
            let length = scale(record.input_length, block_tokens);
            let starts = (0..length).step_by(block_tokens as usize);
            let id = |index: usize| match &record.hash_ids {
                Some(ids) => ids[index].0,
                None => UNSHARED | number << 16 | index as u64,
            };
            let block =
                |(index, start): (usize, u32)| PromptBlock { id: id(index), tokens: block_tokens.min(length - start) };
            ScheduledRequest {
                at: Duration::from_secs_f64((record.timestamp - self.0[0].timestamp) / 1000.0 / speedup),
                request: LoadRequest {
                    prompt: starts.enumerate().map(block).collect(),
                    output_tokens: scale(record.output_length, block_tokens).max(1),
                },
            }
        })
    }
}

impl TraceRecord {
    fn check(&self) -> Result<()> {
        ensure!((0.0..1e14).contains(&self.timestamp), "`timestamp` must be in milliseconds, and not negative");
        ensure!((1..=MAX_TOKENS).contains(&self.input_length.into()), "`input_length` must be 1 to {MAX_TOKENS}");
        ensure!(i64::from(self.output_length) <= MAX_TOKENS, "`output_length` must be at most {MAX_TOKENS}");
        let blocks = self.input_length.div_ceil(BLOCK_TOKENS) as usize;
        let ids = self.hash_ids.as_ref().map_or(blocks, Vec::len);
        ensure!(
            ids == blocks,
            "{} tokens need {blocks} `hash_ids`, one for each {BLOCK_TOKENS}, not {ids}",
            self.input_length
        );
        Ok(())
    }
}

fn scale(tokens: u32, block_tokens: u32) -> u32 {
    (u64::from(tokens) * u64::from(block_tokens)).div_ceil(BLOCK_TOKENS.into()) as u32
}
