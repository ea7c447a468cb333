//! What a step is asked to give for a row, and what it gives.

use serde::{Deserialize, Serialize};

use crate::sampling::{LogprobsMode, Sample};

/// Which token a row's output is about.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Pick {
    /// There is no token, and the output's is 0.
    #[default]
    None,
    /// This token is scored.
    Given(u32),
    Sample(Sample),
    /// This token is scored as if the sample had given it.
    GivenUnder(u32, Sample),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LogprobsWanted {
    /// How many of the likeliest tokens to list.
    pub top: u32,
    /// These tokens are scored too.
    pub ids: Vec<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OutputSpec {
    /// The row counts from the start of its chunk. Several outputs may share one.
    pub row: usize,
    pub pick: Pick,
    pub logprobs: Option<LogprobsWanted>,
    pub entropy: bool,
    pub hidden: bool,
    /// The model gives these, and a back end's sampler ignores this.
    pub routed_experts: bool,
}

impl OutputSpec {
    pub fn needs_logits(&self) -> bool {
        !matches!(self.pick, Pick::None) || self.logprobs.is_some() || self.entropy
    }

    /// The sample whose settings its logprobs follow, unless they are raw or unwanted.
    pub fn scaled_by(&self) -> Option<&Sample> {
        let (Pick::Sample(sample) | Pick::GivenUnder(_, sample)) = &self.pick else { return None };
        (self.logprobs.is_some() && sample.params.logprobs_mode != LogprobsMode::Raw).then_some(sample)
    }
}

/// These follow the [`LogprobsMode`] of the pick's sample, and are raw without one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Logprobs {
    pub logprob: f32,
    /// This is 1 plus the number of likelier tokens.
    pub rank: u32,
    /// The likeliest token comes first, and ties go by rising id.
    pub top: Vec<(u32, f32)>,
    /// There is one for each of [`LogprobsWanted::ids`].
    pub ids: Vec<f32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RowOutput {
    pub token: u32,
    pub logprobs: Option<Logprobs>,
    /// The entropy of the raw distribution, in nats.
    pub entropy: Option<f32>,
    pub hidden: Option<Vec<f32>>,
    /// The experts that the row went through, in the model's [`ExpertShape`](crate::ExpertShape).
    pub routed_experts: Option<Vec<u16>>,
    /// What the engine's drafter expects to follow this token.
    pub draft: Vec<RowOutput>,
}
