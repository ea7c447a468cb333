//! `baton serve`: a router in this process, and one child process for each worker.

pub mod child;
mod supervisor;

use std::ffi::OsString;
use std::sync::Arc;

use anyhow::{Result, ensure};
use baton_engine::ModelConfig;
use baton_router::{Disaggregate, Discovery, RouterArgs, StaticWorkers};
use baton_text::{ChatTemplate, TextFiles};
use baton_wire::{Security, SecurityArgs, TelemetryArgs};
use baton_worker::{EngineArgs, HeldWeights};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, value_parser};
use futures::future::{join_all, try_join_all};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use self::child::WorkerLaunch;
use self::supervisor::Supervisor;
use crate::{flags, hub};

/// These shape a group, so an encoder does not get them.
const GROUP_VARIABLES: [&str; 5] =
    ["BATON_TP", "BATON_PP", "BATON_EXPERT_PARALLEL", "BATON_DP_ATTENTION", "BATON_SPARE_EXPERTS"];

#[derive(Args)]
pub struct ServeArgs {
    /// A hub name such as HuggingFaceTB/SmolLM2-360M-Instruct, or a folder
    model: String,
    /// Workers that compute prompts
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = value_parser!(u16).range(..=256))]
    prefill: u16,
    /// Workers that generate tokens
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = value_parser!(u16).range(..=256))]
    decode: u16,
    /// Workers that do both. For one worker alone, pass `--prefill 0 --decode 0 --both 1`, which is also the default
    /// where a pair would share a GPU, and with --accept-handoffs
    #[arg(long, default_value_t = 0, value_name = "N", value_parser = value_parser!(u16).range(..=256))]
    both: u16,
    /// Workers that encode images, video and audio for the others
    #[arg(long, default_value_t = 0, value_name = "N", value_parser = value_parser!(u16).range(..=256))]
    encoders: u16,
    #[command(flatten)]
    router: RouterArgs,
    #[command(flatten)]
    shared: SharedArgs,
}

/// The flags that every worker gets.
#[derive(Args)]
struct SharedArgs {
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    security: SecurityArgs,
    #[command(flatten)]
    telemetry: TelemetryArgs,
}

impl ServeArgs {
    pub fn telemetry(&self) -> &TelemetryArgs {
        &self.shared.telemetry
    }
}

/// `baton` is the whole command line's definition, and `given` what the user gave to `serve`. Once the
/// workers are ready, the server's URL goes to `ready`, or else to the log.
pub async fn run(
    args: ServeArgs,
    baton: &Command,
    given: &ArgMatches,
    ready: Option<oneshot::Sender<String>>,
    stop: CancellationToken,
) -> Result<()> {
    let ServeArgs { model, prefill, decode, both, encoders, router, shared: SharedArgs { engine, mut security, .. } } =
        args;
    let has_workers = [prefill, decode, both].iter().any(|&count| count > 0);
    ensure!(has_workers, "--prefill, --decode and --both are all 0, so there would be no worker");
    engine.shape()?;
    let accepts_handoffs = router.handoffs.accept_handoffs;
    router.handoffs.check(router.front.host, security.cluster_secret.is_some())?;
    // The model is downloaded once here, and the children then find it in the cache.
    let Some(folders) = stop.run_until_cancelled(hub::folders(&model, &engine)).await else { return Ok(()) };
    let folders = folders?;
    // A worker says what is wrong with a model that cannot be read.
    let generates = ModelConfig::read(&folders.model).ok().is_none_or(|config| config.decoder.has_head);

    let mut counts = vec![("prefill", prefill), ("decode", decode), ("both", both)];
    let is_chosen = router.routing.disaggregate == Disaggregate::Always
        || counts.iter().any(|(flag, _)| given.value_source(flag) != Some(ValueSource::DefaultValue));
    if !is_chosen && (!generates || accepts_handoffs) {
        counts = vec![("both", 1)];
    } else if !is_chosen && pair_would_share_a_gpu(&engine) {
        tracing::info!(
            "one worker will prefill and decode, since a pair would hold the weights twice on one GPU; \
             for a pair, pass --prefill 1 --decode 1"
        );
        counts = vec![("both", 1)];
    }
    let mut roles: Vec<&str> = counts.into_iter().flat_map(|(role, count)| vec![role; count.into()]).collect();
    let (serving, ranks) = (roles.len(), engine.tp * engine.pp);
    roles.extend(vec!["encoder"; encoders.into()]);
    // A worker has a device for each rank and an encoder has one, so several encoders fit in one worker's place.
    let places = serving + usize::from(encoders).div_ceil(ranks);

    let files = TextFiles::read(&folders.model)?;
    if router.front.requests.chat_template.is_none() && !router.front.tokens_only {
        // A worker cannot refuse a broken template, since it does not know whether its routers have another.
        ChatTemplate::check(None, &files)?;
    }
    drop(files);

    // There is always a secret, since loopback ports are open to every user of the machine.
    let secret = security.cluster_secret.get_or_insert_with(|| format!("{:032x}", rand::random::<u128>()));
    // In a handoff, the other server's workers and these call each other.
    let mut reachable = Vec::new();
    if accepts_handoffs {
        reachable.push(("BATON_HOST", router.front.host.to_string()));
        reachable.extend(router.handoffs.advertise.clone().map(|host| ("BATON_ADVERTISE", host)));
    }
    let launch_for = |index: usize| {
        let (count, place) = match index.checked_sub(serving) {
            Some(encoder) => (places * ranks, serving * ranks + encoder),
            None => (places, index),
        };
        let ours = [
            ("BATON_MODEL", model.clone()),
            ("BATON_CLUSTER_SECRET", secret.clone()),
            ("BATON_COLOCATED", (engine.colocated * count).to_string()),
            ("BATON_COLOCATED_INDEX", (engine.colocated_index * count + place).to_string()),
        ];
        let ours = ours.iter().chain(&reachable).map(|(name, value)| (name.into(), value.into()));
        let mut launch = launch(baton, given, ours)?;
        launch.variables.retain(|(name, _)| index < serving || GROUP_VARIABLES.iter().all(|&other| name != other));
        anyhow::Ok(launch)
    };
    let launches = (0..roles.len()).map(launch_for).collect::<Result<Vec<_>>>()?;

    let workers = StaticWorkers::new(if engine.dp_attention { serving * ranks } else { serving });
    let stop_workers = CancellationToken::new();
    let scheme = if router.front.tls_cert.is_some() { "https" } else { "http" };
    let (listening, address) = oneshot::channel();
    let route = async {
        let discovery = Discovery::Static(workers.clone());
        let on_listening = |http, _| _ = listening.send(http);
        baton_router::run(router, Security::load(&security)?, discovery, on_listening, stop.clone()).await?;
        // Only now has the last stream ended.
        stop_workers.cancel();
        anyhow::Ok(())
    };
    let supervise = async {
        let address = address.await?;
        let weights = Arc::new(HeldWeights::new(&engine, &folders));
        let starts =
            roles.iter().zip(&launches).map(|(role, launch)| Supervisor::start(launch, role, &workers, &weights));
        let Some(supervisors) = stop.run_until_cancelled(try_join_all(starts)).await else { return Ok(()) };
        let supervisors = supervisors?;
        let announce = stop.run_until_cancelled(async {
            workers.ready().await;
            let url = format!("{scheme}://{address}");
            match ready {
                Some(ready) => _ = ready.send(url),
                None if generates => tracing::info!("serving {model} at {url}; try `baton chat {url}`"),
                None => tracing::info!("serving {model} at {url}"),
            }
        });
        tokio::join!(announce, join_all(supervisors.into_iter().map(|each| each.run(&stop, &stop_workers))));
        Ok(())
    };
    tokio::try_join!(biased; route, supervise).map(|_| ())
}

fn pair_would_share_a_gpu(engine: &EngineArgs) -> bool {
    let wanted = 2 * engine.tp * engine.pp * engine.colocated;
    (1..wanted).contains(&baton_engine::usable_gpus(engine.device, engine.isa))
}

fn launch(
    baton: &Command,
    given: &ArgMatches,
    ours: impl IntoIterator<Item = (OsString, OsString)>,
) -> Result<WorkerLaunch> {
    let shared = flags::with_variables(SharedArgs::augment_args(Command::new("shared")));
    let mut variables = flags::as_variables(shared.get_arguments(), given);
    variables.extend(ours);

    let worker = baton.find_subcommand("worker").expect("it is a subcommand");
    let unset = worker.get_arguments().filter_map(|arg| Some(arg.get_env()?.to_owned())).collect();
    Ok(WorkerLaunch { program: std::env::current_exe()?, unset, variables })
}
