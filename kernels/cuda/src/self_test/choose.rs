//! From the self-test's findings to the kernels that a back end uses.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use baton_kernels::Result;

use super::products::buckets;
use super::record::{Record, Subject};
use crate::CudaBackend;
use crate::driver::CublasLt;
use crate::findings::{Finding, Verdict};
use crate::matrices::Form;
use crate::pack::Format;
use crate::variants::{Bucket, Pinned, Variants};

pub(super) fn apply(
    backend: &mut CudaBackend,
    record: &Record,
    subjects: &[Subject],
    cublas_version: &str,
) -> Result<()> {
    let findings = || subjects.iter().flat_map(|&subject| record.findings(subject));
    let passed = |name: &str| findings().any(|finding| finding.variant == name && finding.verdict == Verdict::Equal);
    backend.device.variants.retain(|name| passed(name) && !record.is_dropped(name));
    backend.findings = findings().chain(&record.dropped).cloned().collect();

    let products = || {
        subjects.iter().filter_map(|&subject| match subject {
            Subject::Product { form, rows } => Some((form, rows, record.findings(subject))),
            _ => None,
        })
    };
    // With bits of its own, cuBLASLt takes every row of every dense matrix, or none.
    let covers = |(form, rows, findings): (Form, usize, &[Finding])| {
        form.format != Format::Bf16
            || buckets(rows).all(|rows| fastest_cublas(findings, rows, Verdict::Consistent)[0].is_some())
    };
    let cublas_verdict = match record.cublas_reference {
        _ if record.is_dropped(CublasLt::NAME) => None,
        None => Some(Verdict::Equal),
        Some(reference) if products().all(covers) => {
            backend.arithmetic += &format!("/{}-{cublas_version}", reference.name());
            Some(Verdict::Consistent)
        }
        Some(_) => {
            tracing::warn!("dense products will be slower: cuBLASLt's results here depend on the batch");
            None
        }
    };
    let pin =
        |(form, rows, findings)| (form, Arc::new(pin(&backend.device.variants, form, rows, findings, cublas_verdict)));
    let pinned: HashMap<Form, Arc<Pinned>> = products().map(pin).collect();
    backend.matrices.bands().for_each(|band| band.pinned = pinned.get(&band.form).cloned());

    let name =
        |bucket: &Bucket| if bucket.algorithms == [None; 2] { bucket.tiling.function.name } else { CublasLt::NAME };
    let used: BTreeSet<_> = pinned.values().flat_map(|pinned| &pinned.buckets).map(name).collect();
    tracing::info!("products use {}", used.iter().copied().collect::<Vec<_>>().join(", "));
    if used.contains(CublasLt::NAME) { backend.open_cublas() } else { Ok(()) }
}

fn seconds(finding: &Finding) -> f64 {
    finding.seconds.unwrap_or(f64::INFINITY)
}

fn fastest<'a>(findings: impl Iterator<Item = &'a Finding>, rows: usize, verdict: Verdict) -> Option<&'a Finding> {
    findings
        .filter(|finding| (finding.rows, finding.verdict) == (rows, verdict))
        .min_by(|a, b| seconds(a).total_cmp(&seconds(b)))
}

/// For float32 and for bfloat16 outputs.
fn fastest_cublas(findings: &[Finding], rows: usize, verdict: Verdict) -> [Option<&Finding>; 2] {
    [false, true].map(|wanted| {
        fastest(
            findings.iter().filter(|finding| finding.cublas.is_some_and(|(_, is_bf16)| is_bf16 == wanted)),
            rows,
            verdict,
        )
    })
}

/// `cublas_verdict` is what an algorithm needs in order to be used, if any may be.
fn pin(
    variants: &Variants,
    form: Form,
    most_rows: usize,
    findings: &[Finding],
    cublas_verdict: Option<Verdict>,
) -> Pinned {
    let needs_cublas = cublas_verdict == Some(Verdict::Consistent);
    let tiling_of = |finding: &Finding| variants.tilings.iter().find(|tiling| tiling.function.name == finding.variant);
    let bucket = |rows| {
        let own = fastest(findings.iter().filter(|finding| tiling_of(finding).is_some()), rows, Verdict::Equal);
        let cublas = cublas_verdict.map_or([None; 2], |verdict| fastest_cublas(findings, rows, verdict));
        let is_better = |theirs: &&Finding| needs_cublas || own.is_none_or(|own| seconds(theirs) < seconds(own));
        let wins = cublas.iter().flatten().any(is_better);
        Bucket {
            rows,
            tiling: own.and_then(tiling_of).cloned().unwrap_or_else(|| variants.tiling(form.format, rows)),
            algorithms: cublas.map(|finding| Some(finding.filter(|_| wins)?.cublas?.0)),
        }
    };
    Pinned { buckets: buckets(most_rows).map(bucket).collect(), needs_cublas }
}
