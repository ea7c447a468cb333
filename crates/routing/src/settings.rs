//! The settings that steer placement. The comments on the enums' variants are also the command line's help.

use std::time::Duration;

use baton_kv::CacheGroups;

#[derive(Clone, Copy, Debug)]
pub struct RoutingSettings {
    pub policy: Policy,
    pub disaggregate: Disaggregate,
    /// The TTFT that the balancer aims for.
    pub first_token_target: Duration,
    /// The ITL that [`Disaggregate::Auto`] and the balancer aim for.
    pub token_gap_target: Duration,
    pub groups: CacheGroups,
    pub page_bytes: u64,
}

impl RoutingSettings {
    pub fn page_tokens(&self) -> u32 {
        self.groups.page_tokens() as u32
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum Disaggregate {
    /// Split, unless the decode worker can compute the prompt within the token-gap target
    Auto,
    /// Split whenever two workers can
    Always,
    /// The decode worker computes the prompt
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum Policy {
    /// The lowest predicted time, from cache overlap and reserved load
    PredictedTime,
    /// Each worker in turn
    RoundRobin,
    /// The fewest open requests
    ShortestQueue,
    /// The fewest tokens held or waiting
    FewestTokens,
}
