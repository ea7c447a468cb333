//! The admin calls that show a model's versions, and take the steps of a release.

use std::sync::Arc;

use baton_routing::{Refusal, RolloutStep};
use baton_wire::RecordError;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::lineup::Lineup;
use super::releases::StoredRelease;
use super::worker_sets::WorkerSets;

/// A step is tried this often, if other calls keep changing the record under it.
const ATTEMPTS: usize = 4;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Rollouts {
    pub rollouts: Vec<RolloutView>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RolloutView {
    pub model: String,
    /// This changes with every step, and is 0 before the first.
    pub revision: i64,
    /// Those that have a worker, and then any other that is stable, a canary or rolled back.
    pub versions: Vec<VersionView>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct VersionView {
    /// Its label, or else its id.
    pub name: String,
    pub id: String,
    /// `open`, `stable`, `canary`, `held`, `retired` or `rolled_back`.
    pub standing: String,
    /// Its share of the requests, from 0 to 100.
    pub percent: f64,
    /// Its workers that take requests.
    pub workers: usize,
    /// The hub name or folder that its workers started from.
    pub source: String,
    /// The digest of its weights.
    pub digest: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RolloutAction {
    Hold,
    Canary,
    Promote,
    Rollback,
    Reset,
}

/// A misspelt field is refused, since the step would otherwise be about another version.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RolloutChange {
    pub step: RolloutAction,
    /// Optional when one model is served.
    pub model: Option<String>,
    /// A name or an id. Optional where it is plain which version is meant.
    pub version: Option<String>,
    /// For `canary`, from 0 to 100.
    pub percent: Option<f64>,
    /// Take the step only if the rollout still has this revision.
    pub if_revision: Option<i64>,
}

impl RolloutView {
    pub(super) fn of(model: String, lineup: &Lineup) -> Self {
        let standing = |id: &str| lineup.release.standing(id).label().to_owned();
        let live = lineup.versions.iter().zip(lineup.shares()).map(|(model, share)| VersionView {
            name: model.version.name.to_string(),
            id: model.version.id.clone(),
            standing: standing(&model.version.id),
            // Rounding hides the last bits of a division, so that a canary shows the share that it was given.
            percent: (share * 1e8).round() / 1e6,
            workers: model.version.accepting,
            source: model.info().source.clone(),
            digest: model.version.weights.digest.clone(),
        });
        let absent = lineup.release.decided().filter(|it| lineup.versions.iter().all(|live| live.version.id != it.id));
        let absent = absent.map(|it| VersionView {
            name: it.name.clone(),
            id: it.id.clone(),
            standing: standing(&it.id),
            ..VersionView::default()
        });
        Self { model, revision: lineup.revision, versions: live.chain(absent).collect() }
    }
}

impl RolloutChange {
    fn step(&self) -> Result<RolloutStep, Refusal> {
        match (self.step, self.percent) {
            (RolloutAction::Canary, Some(percent)) => Ok(RolloutStep::Canary { percent }),
            (RolloutAction::Canary, None) => Err(invalid("percent", "a canary needs one".into())),
            (_, Some(_)) => Err(invalid("percent", "only a canary takes one".into())),
            (RolloutAction::Hold, None) => Ok(RolloutStep::Hold),
            (RolloutAction::Promote, None) => Ok(RolloutStep::Promote),
            (RolloutAction::Rollback, None) => Ok(RolloutStep::RollBack),
            (RolloutAction::Reset, None) => Ok(RolloutStep::Reset),
        }
    }
}

/// Lists the rollouts of these base models.
pub(super) fn list(sets: &WorkerSets, models: Vec<String>) -> Vec<RolloutView> {
    models.into_iter().map(|model| RolloutView::of(model.clone(), &sets.lineup(&model))).collect()
}

pub(super) async fn change(sets: &WorkerSets, model: String, change: &RolloutChange) -> Result<RolloutView, Refusal> {
    let (step, version) = (change.step()?, change.version.as_deref().filter(|name| !name.is_empty()));
    let unavailable = |error: RecordError| Refusal::Unavailable(error.to_string());
    for _ in 0..ATTEMPTS {
        let stored = sets.releases.records.read(&model).await.map_err(unavailable)?;
        let expected = stored.as_ref().map(|stored| stored.revision);
        let (before, revision) = stored.map_or_else(|| sets.releases.get(&model), |it| (it.record.0, it.revision));
        if change.if_revision.is_some_and(|wanted| wanted != revision) {
            return Err(invalid("if_revision", format!("the rollout is at revision {revision}")));
        }
        let release = Arc::new(Arc::unwrap_or_clone(before).after(step, version, &sets.lineup(&model).live())?);
        let revision = match sets.releases.records.swap(&model, expected, Some(&StoredRelease(release.clone()))).await {
            Err(RecordError::Conflict) => continue,
            written => written.map_err(unavailable)?,
        };
        tracing::info!(model, ?step, version, revision, "the rollout has changed");
        let lineup = Lineup { release, revision, ..sets.lineup(&model) };
        return Ok(RolloutView::of(model, &lineup));
    }
    Err(unavailable(RecordError::Conflict))
}

fn invalid(field: &'static str, message: String) -> Refusal {
    Refusal::Invalid { field: Some(field), message }
}
