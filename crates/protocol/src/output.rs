//! What a step is asked to give for a row, and what it gives.

use serde::{Deserialize, Serialize};

use crate::sampling::Sample;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Pick {
    /// No token; the reading's is 0.
    #[default]
    None,
    /// Score this token.
    Given(u32),
    Sample(Sample),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LogprobsWanted {
    /// How many of the likeliest tokens to list.
    pub top: u32,
    /// Also score these.
    pub ids: Vec<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OutputSpec {
    /// Within its chunk. Several reads may share a row.
    pub row: usize,
    pub pick: Pick,
    pub logprobs: Option<LogprobsWanted>,
    pub entropy: bool,
    pub hidden: bool,
}

impl OutputSpec {
    pub fn needs_logits(&self) -> bool {
        !matches!(self.pick, Pick::None) || self.logprobs.is_some() || self.entropy
    }
}

/// Taken from the raw logits: before masks, bias, penalties and temperature.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Logprobs {
    pub logprob: f32,
    /// 1 plus the number of likelier tokens.
    pub rank: u32,
    /// Likeliest first; ties by rising id.
    pub top: Vec<(u32, f32)>,
    /// One for each of [`LogprobsWanted::ids`].
    pub ids: Vec<f32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RowOutput {
    pub token: u32,
    pub logprobs: Option<Logprobs>,
    /// Of the raw distribution, in nats.
    pub entropy: Option<f32>,
    pub hidden: Option<Vec<f32>>,
}
