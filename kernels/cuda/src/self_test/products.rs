//! Tests and times every kernel that could multiply by one form of matrix, for each bucket of row counts.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_kernels::Result;

use super::tester::{ACTIVATIONS, BitPattern, Tester};
use crate::buffers::{FLOAT, GpuRows};
use crate::driver::profile::profile;
use crate::driver::{Algorithm, CublasLt, DeviceAllocation};
use crate::findings::VariantVerdict;
use crate::matrices::{GpuMatrix, MatrixForm};
use crate::ops::dense::{gemm, run_cublas};
use crate::ops::matmul::{GpuProduct, multiply};
use crate::ops::rows::{copy_rows, copy_scaled};
use crate::pack::{STEP, WeightFormat};
use crate::variants::Tiling;

/// This pattern gives pairs of bfloat16 from 1/128 to 1/8, of either sign.
const WEIGHTS: BitPattern = BitPattern(0x81ff_81ff, 0x3c00_3c00);
const CODES: BitPattern = BitPattern(u32::MAX, 0);
/// This pattern gives about 1/100, both as a float32 and as a 4-bit weight's scale with its remainder and zero point.
const SCALES: BitPattern = BitPattern(0x007f_007f, 0x3c00_3700);
/// These bytes are FP4 scales of one size, so that none hides another's error, and their word is a factor below 1.
const FP4_SCALES: BitPattern = BitPattern(0x0707_0707, 0x3838_3838);

/// One algorithm of cuBLASLt is tried at further row counts of its bucket for this long.
const SWEEP_TIME: Duration = Duration::from_millis(250);
const TIMINGS: usize = 3;
/// cuBLASLt counts as having the defining kernel's bits only if one of this many first suggestions has them. Further down
/// its list come kernels for older GPUs, which may have those bits but are no faster than Baton's own.
const LEADING_SUGGESTIONS: usize = 3;

/// Returns the most rows in each bucket.
pub(super) fn buckets(most_rows: usize) -> impl DoubleEndedIterator<Item = usize> {
    (3..=most_rows.ilog2()).map(|power| 1 << power)
}

/// Lists a bucket's row counts, with both ends first and the others in a scattered order.
fn row_counts(bucket: usize) -> Vec<usize> {
    let count = if bucket == 8 { 8 } else { bucket / 2 };
    let mut counts: Vec<_> = (0..count).map(|index| bucket - index * 613 % count).collect();
    counts.sort_by_key(|&rows| rows != bucket && rows != bucket - count + 1);
    counts
}

#[derive(Clone)]
enum ProductMethod {
    Own(Arc<Tiling>),
    Cublas(Algorithm),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Agreement {
    Exact,
    UpToRounding,
}

/// Random operands, and the product that they should give.
struct ProductCase {
    form: MatrixForm,
    matrix: GpuMatrix,
    rows: usize,
    input: GpuRows,
    expected: GpuRows,
    found: DeviceAllocation,
    _others: [DeviceAllocation; 3],
}

impl ProductCase {
    fn new(tester: &mut Tester, form: MatrixForm, rows: usize) -> Result<Self> {
        let (inputs, outputs) = (form.inputs.next_multiple_of(8), form.outputs.next_multiple_of(8));
        let (weights, matrix) = form.allocate(&tester.device().queue.context, 0)?;
        let [input, expected, found] =
            [2 * inputs, FLOAT * outputs, FLOAT * outputs].map(|bytes| tester.allocate(rows * bytes));
        let (input, expected, found, [code_bytes, scale_bytes]) = (input?, expected?, found?, form.bytes(outputs));
        tester.fill_random(
            matrix.codes,
            code_bytes,
            1,
            if form.format == WeightFormat::Bf16 { WEIGHTS } else { CODES },
        )?;
        tester.fill_random(
            matrix.scales,
            scale_bytes,
            2,
            if form.format == WeightFormat::Fp4 { FP4_SCALES } else { SCALES },
        )?;
        tester.fill_random(input.address(), input.bytes(), 3, ACTIVATIONS)?;
        let case = Self {
            form,
            matrix,
            rows,
            input: GpuRows::dense(input.address(), inputs, true),
            expected: GpuRows::dense(expected.address(), outputs, false),
            found,
            _others: [weights, input, expected],
        };
        if form.format == WeightFormat::Bf16 {
            case.magnify_rounding(tester)?;
        }
        case.expect(tester, &ProductMethod::Own(tester.variants.defining_product.clone())).map(|_| case)
    }

    /// An output in bfloat16 would hide nearly every difference in how its sum was rounded. So in the odd rows the first
    /// product is huge and the last cancels it, which leaves the rounding of every step between in the leading digits.
    fn magnify_rounding(&self, tester: &mut Tester) -> Result<()> {
        let (device, last) = (tester.device(), self.input.columns() - 1);
        let ends = |rows: GpuRows| [rows.slice(0..1), rows.slice(last..last + 1)];
        let weights = ends(GpuRows::dense(self.matrix.codes, self.form.steps * STEP, true));
        let inputs = ends(self.input.skip(1).every_other());
        copy_rows(device, weights[0], weights[1], self.form.outputs)?;
        copy_scaled(device, inputs[0], (1 << 20) as f32, inputs[0], self.rows / 2)?;
        copy_scaled(device, inputs[0], -1.0, inputs[1], self.rows / 2)
    }

    /// Makes a method's result the one that others must give.
    fn expect(&self, tester: &mut Tester, method: &ProductMethod) -> Result<bool> {
        self.run(
            tester,
            method,
            GpuProduct { output: self.expected, ..self.product(self.rows, 0..self.form.outputs, false) },
        )
    }

    /// Makes a product of the last `rows` rows, so that a row's place in its batch changes with their number.
    fn product(&self, rows: usize, outputs: Range<usize>, is_bf16: bool) -> GpuProduct {
        let output = GpuRows::dense(self.found.address(), self.expected.columns(), is_bf16).slice(0..outputs.len());
        let (form, matrix) =
            (MatrixForm { outputs: outputs.len(), ..self.form }, self.form.skip(self.matrix, outputs.start));
        GpuProduct::new(self.input.skip(self.rows - rows), rows, form, matrix, output)
    }

    fn run(&self, tester: &mut Tester, method: &ProductMethod, product: GpuProduct) -> Result<bool> {
        match method {
            ProductMethod::Own(tiling) => multiply(tester.device(), tiling, product).map(|()| true),
            ProductMethod::Cublas(algorithm) => run_cublas(tester.device(), *algorithm, &gemm(&product, self.form)),
        }
    }

    /// Queues a product and its comparison. Returns false if it was refused.
    fn check(
        &self,
        tester: &mut Tester,
        method: &ProductMethod,
        product: GpuProduct,
        first_output: usize,
    ) -> Result<bool> {
        let (rows, output) = (product.rows as usize, product.output);
        tester.spoil(output, rows)?;
        if !self.run(tester, method, GpuProduct { accumulate: 0, ..product })? {
            return Ok(false);
        }
        if product.accumulate != 0 {
            // The sum of two equal results is exact, unless the kernel starts its own sum from the old one.
            self.run(tester, method, product)?;
            copy_scaled(tester.device(), output, 0.5, output, rows)?;
        }
        let expected = self.expected.skip(self.rows - rows).slice(first_output..first_output + output.columns());
        tester.compare(output, expected, rows, 0.0).map(|()| true)
    }

    /// Tries a slice of the outputs, a sum with the old output, and at least four of the bucket's row counts.
    fn verify(
        &self,
        tester: &mut Tester,
        method: &ProductMethod,
        bucket: usize,
        is_bf16: bool,
        time: Duration,
    ) -> Result<VariantVerdict> {
        let (outputs, started) = (self.form.outputs, Instant::now());
        let first = outputs / 24 * 8;
        let mut ran =
            self.check(tester, method, self.product(bucket - 1, first..outputs - outputs / 3, is_bf16), first)?;
        for (index, counts) in row_counts(bucket).chunks(4).enumerate() {
            if index > 0 && started.elapsed() >= time {
                break;
            }
            for (place, &rows) in counts.iter().enumerate() {
                let accumulate = (!is_bf16 && place == 1).into();
                ran &= self.check(
                    tester,
                    method,
                    GpuProduct { accumulate, ..self.product(rows, 0..outputs, is_bf16) },
                    0,
                )?;
            }
            match (tester.all_matched()?, ran) {
                (false, _) => return Ok(VariantVerdict::Differs),
                (true, false) => return Ok(VariantVerdict::Unavailable),
                (true, true) => {}
            }
        }
        Ok(VariantVerdict::Equal)
    }

    /// Returns the best time of a few runs. Each finds the weights out of the cache, as a step does.
    fn time(&self, tester: &mut Tester, method: &ProductMethod, rows: usize, is_bf16: bool) -> Result<f64> {
        let mut best = f64::INFINITY;
        for _ in 0..TIMINGS {
            let device = tester.device();
            let bytes = device.workspace.bytes().min(2 * device.hardware.l2_bytes);
            let workspace = device.workspace.address();
            device.queue.fill(workspace, bytes, 0)?;
            let (ran, kernels) =
                profile(|| self.run(tester, method, self.product(rows, 0..self.form.outputs, is_bf16)))?;
            best = best.min(if ran? { kernels.iter().map(|kernel| kernel.seconds).sum() } else { f64::INFINITY });
        }
        Ok(best)
    }

    fn suggestions(&self, tester: &mut Tester, rows: usize, is_bf16: bool) -> Result<Vec<Algorithm>> {
        let (gemm, device) = (gemm(&self.product(rows, 0..self.form.outputs, is_bf16), self.form), tester.device());
        device.cublas.as_ref().map_or(Ok(Vec::new()), |cublas| cublas.suggest(&gemm, device.queue.stream()?))
    }

    /// Tells whether an algorithm gives the expected result.
    fn matches(&self, tester: &mut Tester, algorithm: Algorithm, agreement: Agreement) -> Result<bool> {
        let (method, product) =
            (ProductMethod::Cublas(algorithm), self.product(self.rows, 0..self.form.outputs, false));
        let ran = self.check(tester, &method, product, 0)?;
        let is_equal = tester.all_matched()?;
        if is_equal || !ran || agreement == Agreement::Exact {
            return Ok(ran && is_equal);
        }
        let tolerance = 1e-4 * (self.form.inputs as f32).sqrt();
        tester.compare(product.output.every_other(), self.expected.every_other(), self.rows / 2, tolerance)?;
        tester.all_matched()
    }
}

pub(super) fn test(tester: &mut Tester, form: MatrixForm, rows: usize) -> Result<()> {
    let case = ProductCase::new(tester, form, rows)?;
    for bucket in buckets(rows) {
        let is_plausible = |tiling: &&Arc<Tiling>| 4 * tiling.rows >= bucket.min(256) && tiling.rows <= 2 * bucket;
        for tiling in tester.variants.tilings_for(form.format).filter(is_plausible).cloned().collect::<Vec<_>>() {
            let (name, method) = (tiling.function.name, ProductMethod::Own(tiling));
            let (verdict, seconds) = tester.trying(name, bucket, |tester| {
                Ok((
                    case.verify(tester, &method, bucket, false, Duration::ZERO)?,
                    case.time(tester, &method, bucket, false)?,
                ))
            })?;
            tester.found(name, bucket, verdict).seconds = Some(seconds);
        }
    }
    if form.format == WeightFormat::Bf16 && tester.may_use_cublas { test_cublas(tester, &case) } else { Ok(()) }
}

/// Returns `None` if a leading algorithm has the defining kernel's bits. Otherwise it returns the first that is right
/// but for its rounding.
fn find_reference(tester: &mut Tester) -> Result<Option<Algorithm>> {
    // This product fills the GPU, and is the same for every model.
    let rows = (16 * tester.device().hardware.multiprocessors).next_power_of_two().min(2048);
    let (format, steps) = (WeightFormat::Bf16, (rows / 8).min(64));
    let probe = MatrixForm {
        format,
        outputs: 2 * rows,
        steps,
        half_steps_per_group: 2 * steps,
        groups: 0,
        inputs: steps * STEP,
    };
    let case = ProductCase::new(tester, probe, rows)?;
    tester.trying(CublasLt::NAME, case.rows, |tester| {
        tester.backend.open_cublas()?;
        let mut reference = None;
        for algorithm in case.suggestions(tester, case.rows, false)?.into_iter().take(LEADING_SUGGESTIONS) {
            if case.matches(tester, algorithm, Agreement::Exact)? {
                return Ok(None);
            }
            if reference.is_none() && case.matches(tester, algorithm, Agreement::UpToRounding)? {
                reference = Some(algorithm);
            }
        }
        Ok(reference)
    })
}

fn test_cublas(tester: &mut Tester, case: &ProductCase) -> Result<()> {
    let reference = match tester.cublas_reference {
        Some(known) => known,
        None => find_reference(tester)?,
    };
    tester.cublas_reference = Some(reference);
    if let Some(algorithm) = reference {
        let adopt = |tester: &mut Tester| {
            Ok(case.matches(tester, algorithm, Agreement::UpToRounding)?
                && case.expect(tester, &ProductMethod::Cublas(algorithm))?)
        };
        if !tester.trying(CublasLt::NAME, case.rows, adopt)? {
            return Ok(());
        }
    }
    for is_bf16 in [false, true] {
        // For few rows it may suggest only kernels that split sums, so the last bucket's winner competes too.
        let mut winner = if is_bf16 { None } else { reference };
        for bucket in buckets(case.rows).rev() {
            let mut algorithms =
                tester.trying(CublasLt::NAME, bucket, |tester| case.suggestions(tester, bucket, is_bf16))?;
            algorithms.extend(winner.filter(|winner| !algorithms.contains(winner)));
            let mut timed = Vec::new();
            for algorithm in algorithms {
                let time = |tester: &mut Tester| case.time(tester, &ProductMethod::Cublas(algorithm), bucket, is_bf16);
                timed.push((tester.trying(CublasLt::NAME, bucket, time)?, algorithm));
            }
            timed.sort_by(|a, b| a.0.total_cmp(&b.0));
            for (seconds, algorithm) in timed.into_iter().filter(|(seconds, _)| seconds.is_finite()) {
                let verify = |tester: &mut Tester| {
                    case.verify(tester, &ProductMethod::Cublas(algorithm), bucket, is_bf16, SWEEP_TIME)
                };
                let verdict = tester.trying(CublasLt::NAME, bucket, verify)?;
                let passed = verdict == VariantVerdict::Equal;
                let verdict = if passed && reference.is_some() { VariantVerdict::Consistent } else { verdict };
                let finding = tester.found(&algorithm.name(), bucket, verdict);
                (finding.seconds, finding.cublas) = (Some(seconds), Some((algorithm, is_bf16)));
                if passed {
                    winner = Some(algorithm);
                    break;
                }
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_buckets_list_every_row_count_once_and_their_ends_first() {
        let mut all: Vec<_> = buckets(4096).flat_map(row_counts).collect();
        all.sort_unstable();
        assert!(all.into_iter().eq(1..=4096));
        assert_eq!([&row_counts(8)[..2], &row_counts(512)[..2]], [[8, 1], [512, 257]]);
    }
}
