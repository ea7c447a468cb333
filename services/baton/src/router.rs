//! Runs `baton router`, a router that finds its workers in etcd, or drives servers of vLLM and SGLang.

use anyhow::{Context, Result, ensure};
use baton_engine::{Generation, ModelOutline};
use baton_foreign::{ForeignArgs, ForeignEngines, ForeignModel};
use baton_protocol::ModelInfo;
use baton_router::{Discovery, RouterArgs};
use baton_text::TextFiles;
use baton_wire::{Etcd, EtcdArgs, Security, SecurityArgs, TelemetryArgs};
use clap::Args;
use serde_json::{Map, Value};
use tokio_util::sync::CancellationToken;

use crate::hub;

#[derive(Args)]
pub struct RouterCommand {
    #[command(flatten)]
    etcd: EtcdArgs,
    #[command(flatten)]
    foreign: ForeignArgs,
    #[command(flatten)]
    tokenizer: TokenizerArgs,
    #[command(flatten)]
    router: RouterArgs,
    #[command(flatten)]
    security: SecurityArgs,
    #[command(flatten)]
    pub telemetry: TelemetryArgs,
}

#[derive(Args)]
#[command(next_help_heading = "vLLM and SGLang")]
struct TokenizerArgs {
    /// The engines' model, as a hub name or a folder; only its tokenizer, template and settings are read
    #[arg(long, value_name = "MODEL")]
    tokenizer: Option<String>,
    /// A branch, tag or commit of that model [default: main]
    #[arg(long, value_name = "REV", requires = "tokenizer")]
    tokenizer_revision: Option<String>,
    /// Settings that replace those of that model's generation_config.json, such as '{"temperature": 0.5}'
    #[arg(long, value_name = "JSON")]
    override_generation_config: Option<Map<String, Value>>,
}

pub async fn run(command: RouterCommand, stop: CancellationToken) -> Result<()> {
    let RouterCommand { etcd, foreign, tokenizer, router, security, .. } = command;
    let etcd = Etcd::new(&etcd)?.map(Box::new);
    let security = Security::load(&security)?;
    let discovery = match &tokenizer.tokenizer {
        None => {
            ensure!(!foreign.name_engines(), "engines need --tokenizer MODEL, since the router handles their text");
            Discovery::Etcd(etcd.context("a router needs --etcd URL or --engines; `baton serve` runs without etcd")?)
        }
        Some(model) => {
            ensure!(
                foreign.name_engines() || etcd.is_some(),
                "--tokenizer needs --engines, --engine-selector or --etcd"
            );
            ensure!(!router.routing.balance, "--balance changes roles, which vLLM and SGLang cannot do");
            ensure!(
                !router.handoffs.accept_handoffs,
                "--accept-handoffs needs Baton's own workers, and no --tokenizer"
            );
            let Some(model) = stop.run_until_cancelled(read_model(model, &tokenizer)).await else { return Ok(()) };
            Discovery::Engines(Box::new(ForeignEngines::new(&foreign, model.context("--tokenizer")?)?), etcd)
        }
    };
    let on_listening = |http, grpc| tracing::info!(%http, %grpc, "listening");
    baton_router::run(router, security, discovery, on_listening, stop).await
}

/// The model may be of a family that Baton's own workers cannot run.
async fn read_model(model: &str, args: &TokenizerArgs) -> Result<ForeignModel> {
    let folder = hub::text_folder(model, args.tokenizer_revision.as_deref()).await?;
    let files = TextFiles::read(&folder)?;
    ensure!(files.has_tokenizer(), "{model} has no tokenizer.json");
    let tokenizer = files.tokenizer()?;
    let outline = ModelOutline::read(&folder, tokenizer.vocab_size())?;
    let overrides = args.override_generation_config.clone().unwrap_or_default();
    // Each engine has a context of its own.
    let Generation { eos_ids, suppressed_ids, defaults, most_tokens } =
        Generation::read_outlined(&folder, &outline, 0, &overrides, tokenizer.eos_id(), |name| {
            tokenizer.special_id(name)
        })?;
    let info = ModelInfo {
        source: model.to_owned(),
        model_type: outline.model_type,
        architectures: outline.architectures,
        vocab_size: outline.vocab.try_into()?,
        hidden_size: outline.hidden.try_into()?,
        eos_ids,
        suppressed_ids,
        defaults,
        most_tokens,
        ..ModelInfo::default()
    };
    Ok(ForeignModel { files, info })
}
