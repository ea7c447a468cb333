//! The checks on etcd and on each worker that it lists.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use anyhow::Result;
use baton_transport::{TransferProbe, TransportConfig, TransportKind};
use baton_wire::internal::{DescribeRequest, ProbeReply, ProbeRequest, WorkerInfo};
use baton_wire::{Etcd, Security, WorkerRecord, check_protocol, root_cause};
use tokio::time::timeout;
use tonic::{Code, Status};

use super::args::TransferArgs;
use super::report::Severity::{Note, Problem};
use super::report::{CheckResult, DoctorReport};
use super::versions;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn examine(
    etcd: Option<Etcd>,
    security: &Security,
    args: &TransferArgs,
    has_rdma: bool,
    report: &mut DoctorReport,
) -> Result<()> {
    let Some(etcd) = etcd else {
        let advice = "Give --etcd to check it and each of its workers. `baton serve` needs none.";
        return report.add("etcd", CheckResult::new(Note, "not checked", advice));
    };
    let members = match etcd.members().await {
        Ok(members) => members,
        Err(error) => {
            let advice = "Check --etcd and its credentials, and that most of etcd's members are up.";
            return report.add("etcd", CheckResult::new(Problem, error, advice));
        }
    };
    if members.is_empty() {
        let advice = "Start a worker, or check --etcd-prefix. A worker registers once its model is loaded.";
        return report.add("etcd", CheckResult::new(Note, "answers, and lists no worker", advice));
    }
    report.add("etcd", CheckResult::good(format!("answers; workers listed: {}", members.len())))?;
    let mut infos = Vec::new();
    // Workers are measured one at a time, so that they do not share this machine's link.
    for member in &members {
        let mut finding = match measure(member, security, args, &mut infos).await {
            Ok(reply) => judge(&reply, has_rdma && args.transport != TransportKind::Tcp),
            Err(finding) => finding,
        };
        finding.seen = format!("{} ({}) at {}: {}", member.id, member.role, member.address, finding.seen);
        report.add("worker", finding)?;
    }
    let findings = versions::findings(&etcd, &infos).await;
    findings.into_iter().try_for_each(|(subject, finding)| report.add(subject, finding))
}

/// Has a worker send pages to this machine. Adds its info to `infos` if it gives any.
async fn measure(
    member: &WorkerRecord,
    security: &Security,
    args: &TransferArgs,
    infos: &mut Vec<WorkerInfo>,
) -> Result<ProbeReply, CheckResult> {
    let mut client = security.worker_client(&member.address).map_err(|error| unreachable(&error.to_string()))?;
    let info = call(CALL_TIMEOUT, client.describe(DescribeRequest {})).await?;
    check_protocol(info.protocol).map_err(|error| CheckResult::new(Problem, error, "Run the same release on both."))?;
    infos.push(info);
    let (_probe, tickets) = listen(member, args).map_err(|error| {
        CheckResult::new(Problem, error, "Check --host, --advertise, --transport and --transfer-ports on this machine.")
    })?;
    call(CALL_TIMEOUT + TransferProbe::TIMEOUT, client.probe(ProbeRequest { tickets })).await
}

fn listen(member: &WorkerRecord, args: &TransferArgs) -> Result<(TransferProbe, Vec<Vec<u8>>)> {
    let any = if member.address.starts_with('[') { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let listening = (args.host.unwrap_or(any), 0).into();
    let own = |given| baton_worker::advertised(given, listening, Some(&member.address)).map(|address| address.ip());
    Ok(TransferProbe::listen(TransportConfig {
        kind: args.transport,
        bind: args.host.map_or_else(|| own(None), Ok)?,
        advertise: own(args.advertise.as_deref())?,
        ports: args.transfer_ports,
        rdma_devices: args.rdma_devices.clone(),
        ..TransportConfig::default()
    })?)
}

async fn call<T>(
    limit: Duration,
    call: impl Future<Output = Result<tonic::Response<T>, Status>>,
) -> Result<T, CheckResult> {
    let outcome = timeout(limit, call).await.map_err(|_| unreachable(&format!("no answer within {limit:?}")))?;
    outcome.map(tonic::Response::into_inner).map_err(|status| {
        let cause = root_cause(&status);
        match status.code() {
            Code::Unauthenticated => CheckResult::new(Problem, cause, "Give the workers' --cluster-secret."),
            Code::ResourceExhausted => CheckResult::new(Note, cause, "Run the doctor again in a moment."),
            Code::Aborted => {
                let advice = "The worker must be able to connect to this machine: check --advertise, open \
                              --transfer-ports in the firewall, and give both ends a --transport that they share.";
                CheckResult::new(Problem, format!("answers, but cannot send pages here: {cause}"), advice)
            }
            _ => unreachable(&cause),
        }
    })
}

fn unreachable(cause: &str) -> CheckResult {
    let advice = "Check that it runs, that its --advertise address is right and open in the firewall, and that \
                  both ends have the --cluster-ca settings or neither.";
    CheckResult::new(Problem, format!("cannot be reached: {cause}"), advice)
}

fn judge(reply: &ProbeReply, could_use_rdma: bool) -> CheckResult {
    let seen = format!("{:.2} GB/s over {}", reply.bytes as f64 / reply.seconds / 1e9, reply.transport);
    if could_use_rdma && reply.transport.ends_with("tcp") {
        let advice = "This machine has RDMA, but the transfer did not use it. Run the doctor on the worker's machine; \
                      both need one UCX version, one fabric and enough locked memory.";
        return CheckResult::new(Note, seen, advice);
    }
    CheckResult::good(seen)
}
