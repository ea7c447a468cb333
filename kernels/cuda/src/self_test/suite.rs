//! Runs the right test for each subject.

use baton_kernels::Result;

use super::record::{SelfTestRecord, Subject};
use super::tester::{OpenReference, TestEvent, Tester};
use super::{attention, products, scenes};
use crate::CudaOptions;

pub(super) fn run(tester: &mut Tester, subjects: &[Subject]) -> Result<()> {
    for &subject in subjects {
        tester.begin(subject);
        match subject {
            Subject::Operations => scenes::test_operations(tester)?,
            Subject::Fp8Pages => scenes::test_fp8_pages(tester)?,
            Subject::Format(format) => scenes::test_format(tester, format)?,
            Subject::Product { form, rows } => products::test(tester, form, rows)?,
            Subject::Attention(shape) => attention::test(tester, shape)?,
        }
        tester.finish();
    }
    Ok(())
}

/// Tests what the record lacks, in this process.
pub(super) fn run_here(
    options: &CudaOptions,
    reference: OpenReference,
    subjects: &[Subject],
    record: &mut SelfTestRecord,
) -> Result<()> {
    let (missing, dropped) = (record.missing(subjects), record.dropped.iter().map(|finding| finding.variant.clone()));
    let dropped: Vec<_> = dropped.collect();
    let mut report = |event| {
        if let TestEvent::Done { subject, findings, cublas_reference } = event {
            record.add(subject, findings, cublas_reference);
        }
    };
    run(&mut Tester::open(options, reference, &dropped, &mut report)?, &missing)
}
