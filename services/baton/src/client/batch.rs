//! `baton batch`: its flags, and the router that it sends to, which may be one that it starts itself.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use baton_batch::{BatchEndpoint, BatchFiles, SendArgs};
use baton_wire::TelemetryArgs;
use clap::error::ErrorKind;
use clap::{ArgMatches, Args, Command, FromArgMatches, ValueEnum};
use reqwest::{Method, Url};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::{DEFAULT_URL, RouterClient, parse_url};
use crate::flags;
use crate::serve::{self, ServeArgs};

const FIRST_CALL_TIMEOUT: Duration = Duration::from_secs(15);
/// A router of its own would otherwise log every line of the input.
const DEFAULT_LOG_LEVEL: &str = "info,baton_router=warn";

#[derive(Args)]
#[command(dont_delimit_trailing_values = true, mut_arg("log_level", |arg| arg.default_value(DEFAULT_LOG_LEVEL)))]
pub struct BatchArgs {
    /// The requests, one on each line, in OpenAI's batch format
    input: PathBuf,
    /// The file for the results; a run resumes from those that it already has
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// The router's HTTP address
    #[arg(long, default_value = DEFAULT_URL, value_parser = parse_url)]
    url: Url,
    /// A key that the router accepts
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// Serve this hub name or folder for the length of the run, in place of --url
    #[arg(long)]
    model: Option<String>,
    /// After `--`, the flags of `baton serve` for that model
    #[arg(last = true, requires = "model", value_delimiter = ' ')]
    serve_flags: Vec<OsString>,
    #[command(flatten)]
    sending: SendArgs,
    #[command(flatten)]
    pub telemetry: TelemetryArgs,
}

/// `baton` is the whole command line's definition, and `given` what the user gave to `batch`.
pub async fn run(mut args: BatchArgs, baton: &Command, given: &ArgMatches, stop: CancellationToken) -> Result<()> {
    if is_url_chosen(given) {
        args.model = None;
    } else {
        // Loopback ports are open to every user of the machine.
        args.api_key.get_or_insert_with(|| format!("{:032x}", rand::random::<u128>()));
    }
    // The flags are checked first, since reading a large input takes a while.
    let own_server = args.model.as_deref().map(|model| serve_flags(model, &args, baton));
    let BatchArgs { input, output, url, api_key, sending, .. } = args;
    let stopping = stop.clone();
    let files = spawn_blocking(move || BatchFiles::open(&input, &output, &stopping)).await??;
    if files.lines_left() == 0 {
        return files.finish(Ok(()));
    }
    let Some(given) = own_server else { return send(files, RouterClient { url, api_key }, sending, stop).await };

    let (ready, address) = oneshot::channel::<String>();
    let sent = CancellationToken::new();
    let serving = serve::run(ServeArgs::from_arg_matches(&given)?, baton, &given, Some(ready), sent.clone());
    let sending = async {
        let _ends_the_server = sent.drop_guard();
        match stop.run_until_cancelled(address).await {
            Some(Ok(address)) => send(files, RouterClient { url: parse_url(&address)?, api_key }, sending, stop).await,
            _ => files.finish(Ok(())),
        }
    };
    // If the server fails, its error is the one that says why nothing was sent.
    let (served, sent) = tokio::join!(serving, sending);
    served.and(sent)
}

/// A flag outranks a variable. clap's own conflicts would refuse `--url` wherever `BATON_MODEL` is set.
fn is_url_chosen(given: &ArgMatches) -> bool {
    let (url, model) = (given.value_source("url"), given.value_source("model"));
    if url == model || url > model && given.value_source("serve_flags") >= url {
        let reason = "--url (BATON_URL) cannot be used with --model (BATON_MODEL) or the flags after `--`\n";
        clap::Error::raw(ErrorKind::ArgumentConflict, reason).exit();
    }
    url > model
}

fn serve_flags(model: &str, args: &BatchArgs, baton: &Command) -> ArgMatches {
    let TelemetryArgs { log_level, log_format, otlp_endpoint, trace_ratio } = &args.telemetry;
    let defaults = [
        ("host", Some("127.0.0.1".to_owned())),
        ("port", Some("0".to_owned())),
        ("grpc-port", Some("0".to_owned())),
        ("api-key", args.api_key.clone()),
        ("log-level", Some(log_level.clone())),
        ("log-format", log_format.to_possible_value().map(|format| format.get_name().to_owned())),
        ("otlp-endpoint", otlp_endpoint.clone()),
        ("trace-ratio", trace_ratio.map(|ratio| ratio.to_string())),
    ];
    let defaults = defaults.into_iter().filter_map(|(name, value)| Some((name.to_owned(), Some(value?))));
    let words = [model.into()].into_iter().chain(args.serve_flags.iter().cloned());
    flags::parse_for(baton.clone(), "serve", words.collect(), defaults.collect())
}

async fn send(mut files: BatchFiles, router: RouterClient, args: SendArgs, stop: CancellationToken) -> Result<()> {
    // A wrong address or key is told at once, and is not waited out as an outage would be.
    router.send(router.request(Method::GET, "/v1/models")?.timeout(FIRST_CALL_TIMEOUT)).await?;
    let endpoint = BatchEndpoint { client: router.client()?, base: router.base().to_owned() };
    let run = move || {
        let sent = files.send(endpoint, args, &stop);
        files.finish(sent)
    };
    spawn_blocking(run).await?
}
