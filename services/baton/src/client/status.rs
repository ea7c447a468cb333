//! `baton status`: the router's view of its workers, of versions and of each key's usage, as tables.

use std::collections::BTreeMap;

use anyhow::Result;
use baton_router::cluster::{AbsentModel, ClusterView, KeyUsage, RolloutView, VersionView, WorkerView};
use clap::Args;
use indicatif::HumanBytes;

use super::admin::AdminClient;

type Column<T> = (&'static str, fn(&T) -> String);

const WORKER_COLUMNS: [Column<WorkerView>; 18] = [
    ("ID", |worker| worker.id.clone()),
    ("ROLE", |worker| worker.role.clone()),
    ("STATE", |worker| worker.state.clone()),
    ("ADDRESS", |worker| worker.address.clone()),
    ("PID", |worker| worker.pid.to_string()),
    ("DEVICE", |worker| worker.device.clone()),
    ("KV", |worker| worker.kv_type.clone()),
    ("RUNNING", |worker| worker.running.to_string()),
    ("WAITING", |worker| worker.waiting.to_string()),
    ("FREE", |worker| worker.pages.free.to_string()),
    ("CACHED", |worker| worker.pages.cached.to_string()),
    ("IN USE", |worker| worker.pages.in_use.to_string()),
    ("QUARANTINED", |worker| worker.pages.quarantined.to_string()),
    ("TRANSPORT", |worker| worker.transfer.transport.clone()),
    ("SENT", |worker| HumanBytes(worker.transfer.bytes_sent).to_string()),
    ("RECEIVED", |worker| HumanBytes(worker.transfer.bytes_received).to_string()),
    ("VERSION", |worker| worker.weight_version.clone()),
    ("MODEL", |worker| worker.model.clone()),
];

/// A row is a model's name and one of its versions.
const VERSION_COLUMNS: [Column<(String, VersionView)>; 7] = [
    ("MODEL", |(model, _)| model.clone()),
    ("VERSION", |(_, version)| version.name.clone()),
    ("ID", |(_, version)| version.id.clone()),
    ("STANDING", |(_, version)| version.standing.clone()),
    ("SHARE", |(_, version)| format!("{}%", (version.percent * 100.0).round() / 100.0)),
    ("WORKERS", |(_, version)| version.workers.to_string()),
    ("SOURCE", |(_, version)| version.source.clone()),
];

const USAGE_COLUMNS: [Column<KeyUsage>; 8] = [
    ("KEY", |usage| usage.key.clone()),
    ("MODEL", |usage| usage.model.clone()),
    ("REQUESTS", |usage| usage.requests.values().sum::<u64>().to_string()),
    ("REFUSED", |usage| usage.refused_requests.to_string()),
    ("PROMPT TOKENS", |usage| usage.prompt_tokens.to_string()),
    ("CACHED", |usage| usage.cached_tokens.to_string()),
    ("GENERATED", |usage| usage.generated_tokens.to_string()),
    ("REFUSED TOKENS", |usage| usage.refused_tokens.to_string()),
];

#[derive(Args)]
pub struct StatusArgs {
    #[command(flatten)]
    admin: AdminClient,
}

pub async fn run(StatusArgs { admin }: StatusArgs) -> Result<()> {
    admin.print(admin.get("/v1/cluster", None).await?, |view| describe(&view))
}

pub(super) fn describe_rollouts(rollouts: &[RolloutView]) -> Vec<String> {
    let rows = rollouts.iter().flat_map(|it| it.versions.iter().map(|version| (it.model.clone(), version.clone())));
    table(&VERSION_COLUMNS, &Vec::from_iter(rows))
}

fn describe(view: &ClusterView) -> String {
    let mut lines =
        if view.workers.is_empty() { vec!["No workers.".to_owned()] } else { table(&WORKER_COLUMNS, &view.workers) };
    lines.extend(describe_groups(&view.workers));
    let refusal = |worker: &WorkerView| Some(format!("{} gets no requests: {}", worker.id, worker.reason.as_ref()?));
    lines.extend(view.workers.iter().filter_map(refusal));
    let warning = |worker: &WorkerView| Some(format!("{} warns: {}", worker.id, worker.warning.as_ref()?));
    lines.extend(view.workers.iter().filter_map(warning));
    lines.extend(view.unreachable.iter().map(|worker| format!("{} is unreachable: {}", worker.address, worker.error)));
    let absence = |model: &AbsentModel| format!("{} has no worker; requests held: {}", model.name, model.held);
    lines.extend(view.absent_models.iter().map(absence));
    lines.extend(view.discovery_error.iter().map(|error| format!("The router cannot reach etcd: {error}")));
    lines.extend(view.rollout_error.iter().map(|error| format!("The router cannot follow rollouts: {error}")));
    lines.extend(
        view.keys_error.iter().map(|error| format!("The key file was refused, and the older keys stay: {error}")),
    );
    // A lone version that no step has named is in the workers' table already.
    let is_plain =
        |rollout: &RolloutView| rollout.versions.iter().all(|it| it.standing == "open" && it.percent == 100.0);
    if !view.rollouts.iter().all(is_plain) {
        lines.push(String::new());
        lines.extend(describe_rollouts(&view.rollouts));
    }
    // Without named keys the table would only repeat the totals.
    if view.usage.iter().any(KeyUsage::is_of_named_key) {
        lines.push(String::new());
        lines.extend(table(&USAGE_COLUMNS, &view.usage));
    }
    lines.join("\n")
}

/// Gives a line for each group whose ranks are workers of their own.
fn describe_groups(workers: &[WorkerView]) -> impl Iterator<Item = String> {
    let mut groups = BTreeMap::<(&str, u32), BTreeMap<u32, &str>>::new();
    for (worker, group) in workers.iter().filter_map(|worker| Some((worker, worker.group.as_ref()?))) {
        groups.entry((&group.id, group.ranks)).or_default().insert(group.rank, &worker.id);
    }
    groups.into_iter().map(|((id, ranks), present)| {
        let names: Vec<&str> = (0..ranks).map(|rank| present.get(&rank).copied().unwrap_or("missing")).collect();
        format!("The ranks of group {id} step together: {}", names.join(", "))
    })
}

fn table<T, const N: usize>(columns: &[Column<T>; N], entries: &[T]) -> Vec<String> {
    let mut rows = vec![columns.map(|(heading, _)| heading.to_owned())];
    rows.extend(entries.iter().map(|entry| columns.map(|(_, cell)| cell(entry))));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..N).map(width).collect();
    let lines = rows.iter().map(|row| {
        let cells: Vec<String> = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().to_owned()
    });
    lines.collect()
}

#[cfg(test)]
mod tests {
    use baton_router::cluster::GroupView;

    use super::*;

    #[test]
    fn a_group_lists_its_ranks_in_order_and_shows_a_gap() {
        let rank = |id: &str, rank| {
            let group = Some(GroupView { id: "g".into(), rank, ranks: 3 });
            WorkerView { id: id.into(), group, ..Default::default() }
        };
        let lines = Vec::from_iter(describe_groups(&[rank("a", 2), WorkerView::default(), rank("b", 0)]));
        assert_eq!(lines, ["The ranks of group g step together: b, missing, a"]);
    }

    #[test]
    fn columns_line_up_and_a_refusal_gives_its_reason() {
        let mut decode = WorkerView { id: "a".into(), role: "decode".into(), ..Default::default() };
        decode.transfer.bytes_received = 2048;
        let reason = Some("its version is held".into());
        let prefill = WorkerView { id: "a-longer-id".into(), role: "prefill".into(), reason, ..Default::default() };
        let text = describe(&ClusterView { workers: vec![decode, prefill], ..Default::default() });
        let lines: Vec<&str> = text.lines().collect();
        assert_eq!(lines[0].find("ROLE"), lines[1].find("decode"));
        assert_eq!(lines[0].find("ROLE"), lines[2].find("prefill"));
        assert_eq!(lines[0].find("RECEIVED"), lines[1].find("2.00 KiB"));
        assert_eq!(lines[3], "a-longer-id gets no requests: its version is held");
    }
}
