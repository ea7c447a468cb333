//! The checks on the versions that each model's workers run.

use std::collections::BTreeMap;

use baton_router::cluster::{StoredRelease, version_id_of};
use baton_routing::{Release, Standing};
use baton_wire::internal::WorkerInfo;
use baton_wire::{Etcd, ModelRecords, check_pairing};

use super::report::CheckResult;
use super::report::Severity::{Note, Problem};

/// Gives each finding with its subject.
pub async fn findings(etcd: &Etcd, infos: &[WorkerInfo]) -> Vec<(&'static str, CheckResult)> {
    let mut models = BTreeMap::<&str, BTreeMap<String, Vec<&WorkerInfo>>>::new();
    for info in infos {
        let (Some(model), Some(id)) = (&info.model, version_id_of(info)) else { continue };
        models.entry(&model.served_name).or_default().entry(id).or_default().push(info);
    }
    let (releases, mut findings) = (ModelRecords::<StoredRelease>::new(Some(etcd)), Vec::new());
    for (model, versions) in models {
        let finding = match releases.read(model).await {
            Ok(stored) => judge(model, &versions, &stored.map(|stored| stored.record.0).unwrap_or_default()),
            Err(error) => CheckResult::new(Note, error, "Routers follow a rollout only if they can read its record."),
        };
        findings.push(("versions", finding));
        for workers in versions.values() {
            findings.extend(workers.iter().filter_map(|info| Some(("pairing", pairing_problem(info, workers)?))));
        }
    }
    findings
}

fn judge(model: &str, versions: &BTreeMap<String, Vec<&WorkerInfo>>, release: &Release) -> CheckResult {
    let entries = versions.iter().map(|(id, workers)| {
        let ids: Vec<_> = workers.iter().map(|info| info.id.as_str()).collect();
        format!("{id} ({}) on {}", release.standing(id).label(), ids.join(", "))
    });
    let seen = format!("{model} has {}", entries.collect::<Vec<_>>().join("; "));
    let standings: Vec<_> = versions.keys().map(|id| release.standing(id)).collect();
    if standings.iter().all(|&standing| standing == Standing::RolledBack) {
        CheckResult::new(Problem, seen, "Nothing may serve it. Start another version, or run `baton rollout reset`.")
    } else if standings == [Standing::Open] {
        CheckResult::good(seen)
    } else {
        CheckResult::new(Note, seen, "A release is under way. `baton rollout` shows each version's name and share.")
    }
}

/// Reports a worker that routers may leave out. They use only the largest group of a version's workers that can pair.
fn pairing_problem(info: &WorkerInfo, workers: &[&WorkerInfo]) -> Option<CheckResult> {
    let group = |info: &WorkerInfo| workers.iter().filter(|other| check_pairing(info, other).is_ok()).count();
    let mut rivals = workers.iter().filter_map(|&rival| Some((rival, check_pairing(rival, info).err()?)));
    let (rival, mismatch) = rivals.find(|&(rival, _)| group(rival) >= group(info))?;
    let advice = "Routers give work only to the largest group of a version's workers that agree. Give them all the \
                  same flags, or give this worker another --served-model-name.";
    Some(CheckResult::new(Problem, format!("{} cannot pair with {}: {mismatch}", info.id, rival.id), advice))
}
