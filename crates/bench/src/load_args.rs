//! The flags that describe a load, and the load that they give.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum, value_parser};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::load::{MAX_TOKENS, RequestShape, positive};
use crate::{Clients, ScheduledRequest, Trace, Workload};

const MAX_REQUESTS: i64 = 1_000_000;
const MAX_CLIENTS: i64 = 100_000;
const DEFAULT_REQUESTS: u32 = 32;
/// In a mixed load the streams get this long to settle before anything is measured.
const SETTLING: Duration = Duration::from_secs(2);

#[derive(ValueEnum, Debug, Clone, Copy, PartialEq, Eq)]
pub enum LoadKind {
    /// A fixed number of clients, each sending a request when its last one ends
    Fixed,
    /// Requests arrive at random, --rate a second
    Poisson,
    /// Prompts start with one of a few prefixes; from fixed clients, or at --rate
    SharedPrefix,
    /// Steady streams, disturbed by a long prompt at regular times
    Mixed,
}

#[derive(Args, Debug, Clone)]
#[command(next_help_heading = "Load")]
pub struct LoadArgs {
    /// The kind of load
    #[arg(long, default_value = "fixed")]
    pub load: LoadKind,
    /// Replay a trace in Mooncake's format instead
    #[arg(long, value_name = "FILE", conflicts_with_all = [
        "load", "concurrency", "rate", "prompt_tokens", "output_tokens", "prefix_tokens", "prefixes"])]
    pub trace: Option<PathBuf>,
    /// How many requests to send [default: 32, or a whole trace, or as many as --duration-seconds allows; for a plan, enough for a steady state]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_REQUESTS))]
    pub requests: Option<u32>,
    /// Start no request after this long [default for mixed: 45]
    #[arg(long = "duration-seconds", value_name = "SECONDS", value_parser = positive)]
    pub duration: Option<f64>,
    /// Clients, or the steady streams of a mixed load [default: 1; for mixed, 4]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_CLIENTS))]
    pub concurrency: Option<u32>,
    /// Requests a second [default for mixed: a long prompt every 3 s]
    #[arg(long, value_parser = positive)]
    pub rate: Option<f64>,
    /// The length of a prompt, prefix included [default: 512; for mixed, 1024]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_TOKENS))]
    pub prompt_tokens: Option<u32>,
    /// The length of an answer [default: 128; for mixed streams, 256]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_TOKENS))]
    pub output_tokens: Option<u32>,
    /// The length of a shared prefix [default: three quarters of the prompt]
    #[arg(long, value_name = "N")]
    pub prefix_tokens: Option<u32>,
    /// How many different prefixes there are [default: 4]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub prefixes: Option<u32>,
    /// Tokens for each 512-token block of a trace [default: the most with which every request fits the model]
    #[arg(long, value_name = "N", requires = "trace", value_parser = value_parser!(u32).range(1..=512))]
    pub block_tokens: Option<u32>,
    /// Replay a trace this many times faster; below 1, slower [default: 1]
    #[arg(long, value_name = "FACTOR", requires = "trace", value_parser = positive)]
    pub speedup: Option<f64>,
    /// Decides the random arrival times
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

impl LoadArgs {
    pub fn read_trace(&self) -> Result<Option<Trace>> {
        self.trace.as_deref().map(Trace::read).transpose()
    }

    /// Builds the load. `trace` is what `read_trace` gave, and `max_length` is the model's longest sequence, if that is
    /// known.
    pub fn build(&self, trace: Option<&Trace>, max_length: Option<u32>) -> Result<Workload> {
        let shares = self.load == LoadKind::SharedPrefix;
        ensure!(shares || self.prefixes.or(self.prefix_tokens).is_none(), "prefixes need --load shared-prefix");
        if let Some(trace) = trace {
            return self.replay(trace, max_length);
        }
        if self.load == LoadKind::Mixed {
            return self.mixed();
        }
        let mut shape = RequestShape::unshared(1, self.prompt_tokens.unwrap_or(512), self.output_tokens.unwrap_or(128));
        let mut lengths = format!("{} in, {} out", shape.prompt_tokens, shape.output_tokens);
        if shares {
            shape.prefixes = self.prefixes.unwrap_or(4);
            shape.prefix_tokens = self.prefix_tokens.unwrap_or(shape.prompt_tokens / 4 * 3);
            ensure!(shape.prefix_tokens <= shape.prompt_tokens, "--prefix-tokens is above --prompt-tokens");
            lengths += &format!(", {} prefixes of {}", shape.prefixes, shape.prefix_tokens);
        }
        let requests = self.requests.or(self.duration.is_none().then_some(DEFAULT_REQUESTS));
        let (description, arrivals, clients) = match (self.load, self.rate) {
            (LoadKind::Poisson, None) => bail!("--load poisson needs --rate"),
            (LoadKind::Fixed, Some(_)) => bail!("--rate needs --load poisson, shared-prefix or mixed"),
            (_, Some(rate)) => {
                ensure!(self.concurrency.is_none(), "give --rate or --concurrency, not both");
                let mut rng = StdRng::seed_from_u64(self.seed);
                let times = std::iter::successors(Some(0.0), |at| Some(at - (1.0 - rng.random::<f64>()).ln() / rate));
                let times = times.take(requests.map_or(usize::MAX, |count| count as usize));
                let times = times.take_while(|&at| self.duration.is_none_or(|end| at < end));
                (format!("{rate}/s, {lengths}"), arrivals(times, shape)?, None)
            }
            (_, None) => {
                let count = self.concurrency.unwrap_or(1);
                let clients = Clients { count, requests, until: self.duration.map(Duration::from_secs_f64), shape };
                (format!("{count} at a time, {lengths}"), Vec::new(), Some(clients))
            }
        };
        Ok(Workload { description, arrivals, clients, window: None })
    }

    fn mixed(&self) -> Result<Workload> {
        ensure!(self.requests.is_none(), "a mixed load takes --duration-seconds, not --requests");
        let (duration, interval) = (self.duration.unwrap_or(45.0), self.rate.map_or(3.0, f64::recip));
        let long = RequestShape::unshared(2, self.prompt_tokens.unwrap_or(1024), 16);
        let times = (0..).map(|index| f64::from(index) * interval).take_while(|&at| at < duration);
        let steady = RequestShape::unshared(1, 32, self.output_tokens.unwrap_or(256));
        let count = self.concurrency.unwrap_or(4);
        Ok(Workload {
            description: format!("{count} streams, {} in every {interval:.1} s", long.prompt_tokens),
            arrivals: arrivals(times.map(|at| at + SETTLING.as_secs_f64()), long)?,
            clients: Some(Clients { count, requests: None, until: None, shape: steady }),
            window: Some(SETTLING..SETTLING + Duration::from_secs_f64(duration)),
        })
    }

    fn replay(&self, trace: &Trace, max_length: Option<u32>) -> Result<Workload> {
        let block_tokens = match (self.block_tokens, max_length) {
            (Some(tokens), _) => tokens,
            (None, Some(max_length)) => trace.fitting_block_tokens(max_length)?,
            (None, None) => bail!("the model's length is not known: give --max-model-len or --block-tokens"),
        };
        let speedup = self.speedup.unwrap_or(1.0);
        let arrivals = trace
            .arrivals(block_tokens, speedup)
            .take(self.requests.map_or(usize::MAX, |count| count as usize))
            .take_while(|arrival| self.duration.is_none_or(|end| arrival.at.as_secs_f64() < end))
            .collect();
        let description = format!("trace at {speedup}x, {block_tokens} tokens a block");
        Ok(Workload { description, arrivals, clients: None, window: None })
    }
}

fn arrivals(times: impl Iterator<Item = f64>, shape: RequestShape) -> Result<Vec<ScheduledRequest>> {
    let arrive = |(at, index)| ScheduledRequest { at: Duration::from_secs_f64(at), request: shape.request(index) };
    let arrivals: Vec<_> = times.zip(0..=MAX_REQUESTS as u32).map(arrive).collect();
    ensure!(
        arrivals.len() <= MAX_REQUESTS as usize,
        "--rate and --duration-seconds give more than {MAX_REQUESTS} requests"
    );
    Ok(arrivals)
}
