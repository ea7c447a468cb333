//! The checks that need no other process.

use anyhow::Result;
use baton_engine::Isa;
use baton_transport::TransportKind;
use baton_transport::ucx::{Inventory, Medium, locked_memory_limit};
use indicatif::HumanBytes;

use super::args::TransferArgs;
use super::report::Severity::{Note, Problem};
use super::report::{CheckResult, DoctorReport};

/// Less than this is too little for the smallest useful models and their pages.
const SCANT_MEMORY: u64 = 2 << 30;

/// Returns whether this machine has an RDMA device.
pub fn examine(args: &TransferArgs, report: &mut DoctorReport) -> Result<bool> {
    let memory = baton_worker::host_memory_bytes().map(|bytes| bytes as u64);
    report.add("cpu", cpu(Isa::best(), baton_worker::cores()))?;
    report.add("memory", host_memory(memory))?;
    let inventory = Inventory::take();
    let devices = inventory.as_ref().map(|inventory| inventory.devices(Medium::Verbs)).unwrap_or_default();
    report.add("ucx", inventory.as_ref().map_or_else(|error| no_ucx(&error.to_string(), args), ucx))?;
    report.add("rdma", rdma(inventory.as_ref().ok(), args.transport, &args.rdma_devices))?;
    report.add("locked memory", locked_memory(locked_memory_limit(), memory, !devices.is_empty()))?;
    Ok(!devices.is_empty())
}

fn cpu(isa: Isa, cores: usize) -> CheckResult {
    let seen = format!("{} kernels; usable cores: {cores}", isa.name());
    if isa != Isa::Portable {
        return CheckResult::good(seen);
    }
    CheckResult::new(
        Note,
        seen,
        "CPU workers are far faster with AVX2. In a virtual machine, pass the host's CPU through.",
    )
}

fn host_memory(bytes: Option<u64>) -> CheckResult {
    let Some(bytes) = bytes else {
        return CheckResult::new(Note, "unknown", "Mount /proc, or size each worker's pool with --kv-memory.");
    };
    let seen = format!("{}, with any container limit", HumanBytes(bytes));
    if bytes >= SCANT_MEMORY {
        return CheckResult::good(seen);
    }
    CheckResult::new(
        Note,
        seen,
        "A CPU worker needs memory for its weights and pages. Raise the limit, or use --quantize.",
    )
}

fn ucx(inventory: &Inventory) -> CheckResult {
    let [major, minor, release] = inventory.version;
    let usable = inventory.resources.iter().filter(|resource| resource.medium().is_some());
    let names: Vec<_> = usable.map(|resource| format!("{}/{}", resource.transport, resource.device)).collect();
    if names.is_empty() {
        let seen = format!("{major}.{minor}.{release}, with no transport that can carry pages");
        return CheckResult::new(Note, seen, "Unset UCX_TLS and UCX_NET_DEVICES.");
    }
    CheckResult::good(format!("{major}.{minor}.{release}: {}", names.join(", ")))
}

fn no_ucx(error: &str, args: &TransferArgs) -> CheckResult {
    let severity = if matches!(args.transport, TransportKind::Rdma | TransportKind::Ucx) { Problem } else { Note };
    let advice = "Only plain tcp can move pages. For shared memory and RDMA, install UCX (Debian: libucx0), \
                  and check UCX_TLS and UCX_NET_DEVICES.";
    CheckResult::new(severity, error, advice)
}

fn rdma(inventory: Option<&Inventory>, transport: TransportKind, named: &[String]) -> CheckResult {
    let severity = if transport == TransportKind::Rdma || !named.is_empty() { Problem } else { Note };
    if let Some(cause) = inventory.and_then(Inventory::unusable_rdma) {
        return CheckResult::new(
            severity,
            format!("no usable device: {cause}"),
            "Between machines, pages move over tcp.",
        );
    }
    let Some(inventory) = inventory.filter(|inventory| !inventory.devices(Medium::Verbs).is_empty()) else {
        let advice = "Between machines, pages move over tcp. With an RDMA NIC, install its driver and \
                      ibverbs-providers, bring its port up, and give containers /dev/infiniband.";
        return CheckResult::new(severity, "no device", advice);
    };
    match inventory.rdma_ports(named) {
        Ok(ports) => CheckResult::good(ports.join(", ")),
        Err(error) => CheckResult::new(Problem, error.to_string(), "Choose --rdma-devices from those."),
    }
}

fn locked_memory(limit: Option<u64>, memory: Option<u64>, has_rdma: bool) -> CheckResult {
    let Some(limit) = limit else { return CheckResult::good("unlimited") };
    if !has_rdma {
        return CheckResult::good(format!("{}; only RDMA needs more", HumanBytes(limit)));
    }
    if memory.is_some_and(|memory| limit >= memory) {
        return CheckResult::good(HumanBytes(limit));
    }
    let advice = "RDMA pins the whole KV pool. Use `ulimit -l unlimited`, LimitMEMLOCK=infinity in systemd, \
                  or the IPC_LOCK capability in a container.";
    // The pool may be small enough, and a capability lifts the limit without changing it.
    CheckResult::new(Note, HumanBytes(limit), advice)
}

#[cfg(test)]
mod tests {
    use baton_transport::ucx::Resource;

    use super::super::report::Severity::Good;
    use super::*;

    #[test]
    fn rdma_devices_are_judged_as_a_worker_would() {
        let severity = |transport: &str, named: &[String]| {
            let resources = vec![Resource { transport: transport.into(), device: "mlx5_0:1".into() }];
            rdma(Some(&Inventory { version: [1, 22, 0], resources }), TransportKind::Auto, named).severity
        };
        assert_eq!(
            ["mlx5_0", "mlx5_0:1", "mlx5_1"].map(|name| severity("rc_mlx5", &[name.into()])),
            [Good, Good, Problem]
        );
        assert_eq!(severity("srd", &[]), Note);
    }

    #[test]
    fn a_low_locked_memory_limit_matters_only_with_rdma() {
        let severity = |limit, has_rdma| locked_memory(limit, Some(64 << 30), has_rdma).severity;
        assert_eq!(severity(Some(8 << 20), true), Note);
        assert_eq!([severity(Some(8 << 20), false), severity(Some(64 << 30), true), severity(None, true)], [Good; 3]);
    }
}
