//! The flags that steer placement and recovery.

use std::time::Duration;

use baton_protocol::MAX_ADAPTERS;
use baton_routing::{Disaggregate, Policy};
use clap::Args;
use clap::builder::RangedU64ValueParser;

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
    /// Let a request load the adapter that it names from the workers' --adapter-dir, and keep this many for each model
    #[arg(long, env = "BATON_ON_DEMAND_ADAPTERS", default_value_t = 0, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(0..=MAX_ADAPTERS as u64))]
    pub on_demand_adapters: usize,
    /// Resume a worker's streams elsewhere once it has been silent this long
    #[arg(long, env = "BATON_WORKER_TIMEOUT_MS", default_value = "3000", value_name = "MS", value_parser = worker_timeout)]
    pub worker_timeout_ms: Duration,
}

fn millis(text: &str) -> Result<Duration, String> {
    match text.parse::<u32>() {
        Ok(millis @ 1..) => Ok(Duration::from_millis(millis.into())),
        _ => Err(format!("expected a whole number of milliseconds from 1 to {}", u32::MAX)),
    }
}

fn served_name(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        "" => Err("a model's name cannot be empty"),
        name => Ok(name.to_owned()),
    }
}

fn worker_timeout(text: &str) -> Result<Duration, String> {
    let timeout = millis(text)?;
    if timeout < Duration::from_millis(1500) {
        return Err("an idle worker reports every 500 ms, so this must be at least 1500".to_owned());
    }
    Ok(timeout)
}
