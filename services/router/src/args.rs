//! The flags that steer placement and recovery.

use std::time::Duration;

use baton_routing::placement;
use clap::{Args, ValueEnum};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Disaggregate {
    /// Split, unless the decode worker can compute the prompt within the token-gap target
    Auto,
    /// Split whenever two workers can
    Always,
    /// The decode worker computes the prompt
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Policy {
    /// The lowest predicted time, from cache overlap and booked load
    PredictedTime,
    /// Each worker in turn
    RoundRobin,
    /// The fewest open requests
    ShortestQueue,
    /// The fewest tokens held or waiting
    FewestTokens,
}

impl From<Disaggregate> for placement::Disaggregate {
    fn from(flag: Disaggregate) -> Self {
        match flag {
            Disaggregate::Auto => Self::Auto,
            Disaggregate::Always => Self::Always,
            Disaggregate::Never => Self::Never,
        }
    }
}

impl From<Policy> for placement::Policy {
    fn from(flag: Policy) -> Self {
        match flag {
            Policy::PredictedTime => Self::PredictedTime,
            Policy::RoundRobin => Self::RoundRobin,
            Policy::ShortestQueue => Self::ShortestQueue,
            Policy::FewestTokens => Self::FewestTokens,
        }
    }
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Routing")]
pub struct RoutingArgs {
    /// When a prompt is computed on another worker than the one that decodes it
    #[arg(long, env = "BATON_DISAGGREGATE", default_value = "auto")]
    pub disaggregate: Disaggregate,
    /// How workers are chosen
    #[arg(long, env = "BATON_POLICY", default_value = "predicted-time")]
    pub policy: Policy,
    /// Move workers between the prefill and decode roles as the load changes
    #[arg(long, env = "BATON_BALANCE")]
    pub balance: bool,
    /// The time to first token that the balancer aims for
    #[arg(long, env = "BATON_FIRST_TOKEN_TARGET_MS", default_value = "2000", value_name = "MS", value_parser = millis)]
    pub first_token_target_ms: Duration,
    /// The longest gap between tokens that `--disaggregate auto` and the balancer aim for
    #[arg(long, env = "BATON_TOKEN_GAP_TARGET_MS", default_value = "100", value_name = "MS", value_parser = millis)]
    pub token_gap_target_ms: Duration,
    /// Refuse a request that has waited, or is predicted to wait, this long before it first runs
    #[arg(long, env = "BATON_QUEUE_TIMEOUT_MS", default_value = "300000", value_name = "MS", value_parser = millis)]
    pub queue_timeout_ms: Duration,
    /// Hold a request whose model has no worker until one comes, up to its queue timeout, instead of refusing it
    #[arg(long, env = "BATON_WAIT_FOR_WORKERS")]
    pub wait_for_workers: bool,
    /// Served names that exist even while they have no worker, so that they can be scaled from zero
    #[arg(long, env = "BATON_KNOWN_MODELS", value_delimiter = ',', value_name = "LIST", value_parser = served_name)]
    pub known_models: Vec<String>,
    /// Resume a worker's streams elsewhere once it has been silent this long
    #[arg(long, env = "BATON_WORKER_TIMEOUT_MS", default_value = "3000", value_name = "MS", value_parser = silence)]
    pub worker_timeout_ms: Duration,
}

fn millis(text: &str) -> Result<Duration, String> {
    match text.parse::<u32>() {
        Ok(millis @ 1..) => Ok(Duration::from_millis(millis.into())),
        _ => Err(format!("expected a whole number of milliseconds from 1 to {}", u32::MAX)),
    }
}

fn served_name(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned()).filter(|name| !name.is_empty()).ok_or("a model's name cannot be empty")
}

fn silence(text: &str) -> Result<Duration, String> {
    Some(millis(text)?)
        .filter(|timeout| *timeout >= Duration::from_millis(1500))
        .ok_or_else(|| "an idle worker reports every 500 ms, so this must be at least 1500".to_owned())
}
