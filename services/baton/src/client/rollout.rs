//! `baton rollout`: shows a model's versions, and takes the steps of a release.

use anyhow::{Result, ensure};
use baton_router::cluster::{RolloutAction, RolloutChange, RolloutView, Rollouts};
use clap::{Args, ValueEnum};

use super::admin::AdminClient;
use super::status::describe_rollouts;

#[derive(Clone, Copy, ValueEnum)]
enum RolloutCommand {
    /// List the versions and their shares
    Show,
    /// Keep the requests on one version, so that versions which start later get none
    Hold,
    /// Give a version --percent of the requests
    Canary,
    /// Give a version the requests, and end the hold
    Promote,
    /// Take a version's requests away, and end the hold
    Rollback,
    /// Forget every step, so that shares follow the workers
    Reset,
}

#[derive(Args)]
#[command(mut_arg("url", |url| url.long("url")))]
pub struct RolloutArgs {
    /// What to do
    #[arg(default_value = "show")]
    step: RolloutCommand,
    /// A version's name or id [default: the serving one for `hold`, else the canary]
    #[arg(value_name = "VERSION")]
    version_name: Option<String>,
    /// The canary's share of the requests, from 0 to 100
    #[arg(long, value_name = "NUMBER", required_if_eq("step", "canary"))]
    percent: Option<f64>,
    /// The served name [default: the only model]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Take the step only if the model's rollout still has this revision
    #[arg(long, value_name = "NUMBER")]
    if_revision: Option<i64>,
    #[command(flatten)]
    admin: AdminClient,
}

pub async fn run(
    RolloutArgs { step, version_name: version, percent, model, if_revision, admin }: RolloutArgs,
) -> Result<()> {
    const PATH: &str = "/v1/cluster/rollout";
    ensure!(percent.is_none_or(f64::is_finite), "--percent must be from 0 to 100");
    let step = match step {
        RolloutCommand::Show => {
            let is_plain = version.is_none() && percent.is_none() && if_revision.is_none();
            ensure!(is_plain, "`show` takes no version, --percent or --if-revision");
            let reply = admin.get(PATH, model.as_deref()).await?;
            return admin.print(reply, |Rollouts { rollouts }| describe(&rollouts));
        }
        RolloutCommand::Hold => RolloutAction::Hold,
        RolloutCommand::Canary => RolloutAction::Canary,
        RolloutCommand::Promote => RolloutAction::Promote,
        RolloutCommand::Rollback => RolloutAction::Rollback,
        RolloutCommand::Reset => RolloutAction::Reset,
    };
    let change = RolloutChange { step, model, version, percent, if_revision };
    let reply = admin.post(PATH, &serde_json::to_value(change)?).await?;
    admin.print(reply, |rollout: RolloutView| describe(&[rollout]))
}

fn describe(rollouts: &[RolloutView]) -> String {
    if rollouts.iter().all(|rollout| rollout.versions.is_empty()) {
        return "No version has a worker.".into();
    }
    let revisions = rollouts.iter().map(|rollout| format!("{} is at revision {}.", rollout.model, rollout.revision));
    describe_rollouts(rollouts).into_iter().chain(revisions).collect::<Vec<_>>().join("\n")
}
