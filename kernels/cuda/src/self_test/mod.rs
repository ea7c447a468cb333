//! Checks on the model's shapes that every fast kernel gives the bits of a simple defining one, and picks the fastest.
//!
//! The defining kernels are in turn compared with a reference back end. The findings are cached for each kind of GPU.

mod attention;
mod child;
mod choose;
mod products;
mod record;
mod scenes;
mod suite;
mod tester;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_kernels::{ModelShapes, Result};
use baton_kv::KvType;

pub use self::child::{CHILD_COMMAND, run_child};
use self::record::{SelfTestRecord, Subject};
pub use self::tester::OpenReference;
use crate::driver::CublasLt;
use crate::findings::VariantFinding;
use crate::matrices::MatrixForm;
use crate::pack::WeightFormat;
use crate::{CudaBackend, CudaOptions, compile};

#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub enum SelfTest {
    /// Trusts Baton's own kernels, chooses them by a rule of thumb, and leaves cuBLASLt alone.
    #[default]
    Skip,
    /// Tests in this process, so a kernel that faults or hangs takes the process with it.
    InProcess,
    /// Tests in a child. The program must call [`run_child`] when it is given [`CHILD_COMMAND`].
    Child(PathBuf),
}

impl SelfTest {
    /// By default, a variant counts as hung after this long.
    pub const DEADLINE: Duration = Duration::from_secs(30);
}

#[derive(Clone, Debug)]
pub struct SelfTestOptions {
    pub mode: SelfTest,
    /// How long the child may spend on one trial of a variant.
    pub deadline: Duration,
    pub reference: OpenReference,
}

/// Opens a back end that runs the self-test when it is [prepared](baton_kernels::Backend::prepare).
pub fn open_with_self_test(options: &CudaOptions, test: SelfTestOptions) -> Result<CudaBackend> {
    let mut backend = CudaBackend::new(options)?;
    if !matches!(test.mode, SelfTest::Skip) {
        backend.on_prepare = Some(Arc::new(move |backend, shapes| prepare(backend, shapes, &test)));
    }
    Ok(backend)
}

/// A matrix with more outputs is a table of n-grams. It is only looked up, and a copy to test would take gigabytes.
const MOST_PRODUCT_OUTPUTS: usize = 1 << 22;

/// Returns the most rows that a matrix is tested with: enough to fill the GPU, in a small part of its memory.
fn most_rows(backend: &CudaBackend, shapes: &ModelShapes, form: MatrixForm) -> usize {
    let useful = shapes.step_rows.min(16 * backend.device.hardware.multiprocessors).next_power_of_two();
    let affordable = backend.gpu.memory_bytes / 128 / (form.outputs * size_of::<f32>());
    useful.min(1 << affordable.max(1).ilog2()).max(64)
}

/// Tests what the cache does not cover, and has the back end use what passed.
fn prepare(backend: &mut CudaBackend, shapes: &ModelShapes, test: &SelfTestOptions) -> Result<()> {
    let forms: Vec<MatrixForm> =
        backend.matrices.bands().map(|band| band.form).filter(|form| form.outputs <= MOST_PRODUCT_OUTPUTS).collect();
    // Adapters are in bfloat16, and may be loaded at any time.
    let formats = [WeightFormat::Bf16].into_iter().chain(forms.iter().map(|form| form.format)).map(Subject::Format);
    let products = forms.iter().map(|&form| Subject::Product { form, rows: most_rows(backend, shapes, form) });
    let mut subjects = vec![Subject::Operations];
    subjects.extend(shapes.attention.iter().any(|shape| shape.kv_type == KvType::Fp8).then_some(Subject::Fp8Pages));
    for subject in formats.chain(shapes.attention.iter().copied().map(Subject::Attention)).chain(products) {
        if !subjects.contains(&subject) {
            subjects.push(subject);
        }
    }

    let cublas = CublasLt::version().inspect_err(|error| tracing::warn!("dense products will be slower: {error}")).ok();
    let file = backend.options.cache.as_ref().map(|folder| folder.join(SelfTestRecord::file_name(backend, cublas)));
    let lock = file.as_deref().and_then(compile::lock_entry);
    let mut record = file.as_deref().and_then(SelfTestRecord::read).unwrap_or_default();
    if !record.missing(&subjects).is_empty() {
        tracing::info!("testing the kernels on {}, once for each shape of model", backend.gpu.name);
        let started = Instant::now();
        match &test.mode {
            SelfTest::Child(program) => {
                child::supervise(program, &backend.options, test.deadline, test.reference, &subjects, &mut record)?
            }
            _ => suite::run_here(&backend.options, test.reference, &subjects, &mut record)?,
        }
        tracing::info!("the kernels' self-test took {:.1} s", started.elapsed().as_secs_f64());
        if let Some(file) = &file {
            record.write(file);
        }
    }
    drop(lock);
    for VariantFinding { variant, verdict, subject, cause, .. } in &record.dropped {
        let cause = cause.as_ref().map(|cause| format!(" ({cause})")).unwrap_or_default();
        let retry = file.as_ref().map(|file| format!("; delete {} to test it again", file.display()));
        tracing::warn!(
            "dropped the kernel {variant}, which {verdict} in the test of {subject}{cause}{}",
            retry.unwrap_or_default()
        );
    }
    choose::apply(backend, &record, &subjects, cublas.unwrap_or_default())
}
