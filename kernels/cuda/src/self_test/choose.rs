//! Turns the self-test's findings into the choice of kernels that a back end uses.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use baton_kernels::Result;

use super::products::buckets;
use super::record::{SelfTestRecord, Subject};
use crate::CudaBackend;
use crate::driver::CublasLt;
use crate::findings::{VariantFinding, VariantVerdict};
use crate::matrices::MatrixForm;
use crate::pack::WeightFormat;
use crate::variants::{KernelChoice, RowBucket, Variants};

pub(super) fn apply(
    backend: &mut CudaBackend,
    record: &SelfTestRecord,
    subjects: &[Subject],
    cublas_version: &str,
) -> Result<()> {
    let findings = || subjects.iter().flat_map(|&subject| record.findings(subject));
    let passed =
        |name: &str| findings().any(|finding| finding.variant == name && finding.verdict == VariantVerdict::Equal);
    backend.device.variants.retain(|name| passed(name) && !record.is_dropped(name));
    backend.findings = findings().chain(&record.dropped).cloned().collect();

    let products = || {
        subjects.iter().filter_map(|&subject| match subject {
            Subject::Product { form, rows } => Some((form, rows, record.findings(subject))),
            _ => None,
        })
    };
    // If cuBLASLt rounds differently from Baton's kernels, it must take every row of every dense matrix, or none.
    let covers = |(form, rows, findings): (MatrixForm, usize, &[VariantFinding])| {
        form.format != WeightFormat::Bf16
            || buckets(rows).all(|rows| fastest_cublas(findings, rows, VariantVerdict::Consistent)[0].is_some())
    };
    let cublas_verdict = match record.cublas_reference {
        _ if record.is_dropped(CublasLt::NAME) => None,
        None => Some(VariantVerdict::Equal),
        Some(reference) if products().all(covers) => {
            backend.arithmetic += &format!("/{}-{cublas_version}", reference.name());
            Some(VariantVerdict::Consistent)
        }
        Some(_) => {
            tracing::warn!("dense products will be slower: cuBLASLt's results here depend on the batch");
            None
        }
    };
    let choose = |(form, rows, findings)| {
        (form, Arc::new(choose(&backend.device.variants, form, rows, findings, cublas_verdict)))
    };
    let choice: HashMap<MatrixForm, Arc<KernelChoice>> = products().map(choose).collect();
    backend.matrices.bands().for_each(|band| band.choice = choice.get(&band.form).cloned());

    let name =
        |bucket: &RowBucket| if bucket.algorithms == [None; 2] { bucket.tiling.function.name } else { CublasLt::NAME };
    let used: BTreeSet<_> = choice.values().flat_map(|choice| &choice.buckets).map(name).collect();
    tracing::info!("products use {}", used.iter().copied().collect::<Vec<_>>().join(", "));
    if used.contains(CublasLt::NAME) { backend.open_cublas() } else { Ok(()) }
}

fn seconds(finding: &VariantFinding) -> f64 {
    finding.seconds.unwrap_or(f64::INFINITY)
}

fn fastest<'a>(
    findings: impl Iterator<Item = &'a VariantFinding>,
    rows: usize,
    verdict: VariantVerdict,
) -> Option<&'a VariantFinding> {
    findings
        .filter(|finding| (finding.rows, finding.verdict) == (rows, verdict))
        .min_by(|a, b| seconds(a).total_cmp(&seconds(b)))
}

/// Returns the fastest algorithm for float32 outputs, and that for bfloat16 outputs.
fn fastest_cublas(findings: &[VariantFinding], rows: usize, verdict: VariantVerdict) -> [Option<&VariantFinding>; 2] {
    [false, true].map(|wanted| {
        fastest(
            findings.iter().filter(|finding| finding.cublas.is_some_and(|(_, is_bf16)| is_bf16 == wanted)),
            rows,
            verdict,
        )
    })
}

/// Chooses a kernel for each bucket. A cuBLASLt algorithm is used only if it has the verdict `cublas_verdict`.
fn choose(
    variants: &Variants,
    form: MatrixForm,
    most_rows: usize,
    findings: &[VariantFinding],
    cublas_verdict: Option<VariantVerdict>,
) -> KernelChoice {
    let needs_cublas = cublas_verdict == Some(VariantVerdict::Consistent);
    let tiling_of =
        |finding: &VariantFinding| variants.tilings.iter().find(|tiling| tiling.function.name == finding.variant);
    let bucket = |rows| {
        let own = fastest(findings.iter().filter(|finding| tiling_of(finding).is_some()), rows, VariantVerdict::Equal);
        let cublas = cublas_verdict.map_or([None; 2], |verdict| fastest_cublas(findings, rows, verdict));
        let is_better = |theirs: &&VariantFinding| needs_cublas || own.is_none_or(|own| seconds(theirs) < seconds(own));
        let wins = cublas.iter().flatten().any(is_better);
        RowBucket {
            rows,
            tiling: own.and_then(tiling_of).cloned().unwrap_or_else(|| variants.tiling(form.format, rows)),
            algorithms: if wins { cublas.map(|finding| Some(finding?.cublas?.0)) } else { [None; 2] },
        }
    };
    KernelChoice { buckets: buckets(most_rows).map(bucket).collect(), needs_cublas }
}
