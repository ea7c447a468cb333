//! Reports what the self-test finds on the model's shapes.

use std::time::Instant;

use anyhow::{Result, ensure};
use baton_cuda::{CudaBackend, VariantFinding, VariantVerdict};
use baton_kernels::{Backend, HeadShape};
use baton_kv::KvType;
use serde_json::json;

use crate::matrices::{self, Format};
use crate::report;
use crate::setup::Setup;

fn is_cublaslt(finding: &VariantFinding) -> bool {
    finding.variant.starts_with("cublaslt")
}

fn count(findings: &[&VariantFinding], wanted: impl Fn(&VariantVerdict) -> bool) -> usize {
    findings.iter().filter(|finding| wanted(&finding.verdict)).count()
}

/// A variant of cuBLASLt that differs is dropped and costs only speed, so it is a measurement. One that faults or
/// hangs is a failure, since that points at Baton's calls.
pub fn pinning(setup: &Setup) -> Result<()> {
    let (model, mut backend) = (setup.sizes.model, setup.backend()?);
    matrices::load_layer(&mut backend, model, Format::Bf16, 0)?;
    matrices::load(&mut backend, ("head", model.vocab, model.hidden), Format::Bf16, 0)?;
    let start = Instant::now();
    backend.prepare(&setup.shapes(vec![model.head_shape()]))?;
    report::measured("self-test", json!({"seconds": start.elapsed().as_secs_f64()}));

    let theirs: Vec<_> = backend.findings().iter().filter(|finding| is_cublaslt(finding)).collect();
    let tried = count(&theirs, |verdict| !matches!(verdict, VariantVerdict::Unavailable));
    if tried == 0 {
        report::lacking("cublaslt", "no variant of cuBLASLt was available");
    } else {
        let equal = count(&theirs, |verdict| matches!(verdict, VariantVerdict::Equal));
        let consistent = count(&theirs, |verdict| matches!(verdict, VariantVerdict::Consistent));
        report::measured(
            "cublaslt",
            json!({"equal": equal, "consistent": consistent, "tried": tried, "findings": theirs}),
        );
    }
    for broken in
        theirs.iter().filter(|finding| matches!(finding.verdict, VariantVerdict::Faulted | VariantVerdict::Hung))
    {
        report::judged("variants", false, json!({"case": "cuBLASLt", "reason": json!(broken).to_string()}));
    }
    judge_own("bf16, with the head", &backend)
}

pub fn compare(setup: &Setup) -> Result<()> {
    for format in Format::ALL.into_iter().filter(|&format| format != Format::Bf16) {
        report::attempt("variants", format.name(), || {
            let mut backend = setup.backend()?;
            matrices::load_layer(&mut backend, setup.sizes.model, format, 0)?;
            backend.prepare(&setup.shapes(Vec::new()))?;
            judge_own(format.name(), &backend)
        });
    }
    let mut backend = setup.backend()?;
    let in_fp8 = setup.sizes.other_heads().map(|shape| HeadShape { kv_type: KvType::Fp8, ..shape });
    backend.prepare(&setup.shapes(setup.sizes.other_heads().chain(in_fp8).collect()))?;
    judge_own("other models' heads", &backend)
}

fn judge_own(case: &str, backend: &CudaBackend) -> Result<()> {
    let own: Vec<_> = backend.findings().iter().filter(|finding| !is_cublaslt(finding)).collect();
    let tried = count(&own, |verdict| !matches!(verdict, VariantVerdict::Unavailable));
    let equal = count(&own, |verdict| matches!(verdict, VariantVerdict::Equal));
    ensure!(tried > 0, "the self-test tried no variant for {case}");
    let mut details = json!({"case": case, "equal": equal, "tried": tried, "findings": own});
    if let Some(bad) =
        own.iter().find(|finding| !matches!(finding.verdict, VariantVerdict::Equal | VariantVerdict::Unavailable))
    {
        details["reason"] = format!("{} dropped, such as {}", tried - equal, json!(bad)).into();
    }
    report::judged("variants", equal == tried, details);
    Ok(())
}
