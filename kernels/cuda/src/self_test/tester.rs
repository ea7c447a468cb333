//! Holds what the tests share: a back end of their own, comparisons on the device, and reports of what is being tried.

use baton_kernels::{Backend, Error, Result};
use serde::{Deserialize, Serialize};

use super::record::Subject;
use crate::buffers::GpuRows;
use crate::device::CudaDevice;
use crate::driver::{Algorithm, CublasLt, DeviceAddress, DeviceAllocation, LaunchShape};
use crate::findings::{VariantFinding, VariantVerdict};
use crate::kernels::parameters;
use crate::variants::Variants;
use crate::{CudaBackend, CudaOptions};

#[derive(Serialize, Deserialize)]
pub(super) enum TestEvent {
    /// If the process now dies or falls silent, this variant is to blame.
    Trying(VariantFinding),
    /// No variant is being tried.
    Idle,
    Done {
        subject: Subject,
        findings: Vec<VariantFinding>,
        cublas_reference: Option<Algorithm>,
    },
    /// The GPU admits no second process.
    CannotOpen(String),
    Failed(String),
}

/// Opens the back end that the defining kernels are compared with, which is the CPU's.
pub type OpenReference = fn() -> Result<Box<dyn Backend>>;

pub(super) struct Tester<'a> {
    pub reference: OpenReference,
    pub backend: CudaBackend,
    /// These are the variants that have not been dropped.
    pub variants: Variants,
    /// The outer `None` means that cuBLASLt has not been probed yet. The inner is `None` if it has the defining
    /// kernel's bits, and otherwise the algorithm that its others must agree with.
    pub cublas_reference: Option<Option<Algorithm>>,
    pub may_use_cublas: bool,
    subject: Subject,
    findings: Vec<VariantFinding>,
    flag: DeviceAllocation,
    report: &'a mut dyn FnMut(TestEvent),
}

/// Masks for random words: the bits that vary, and the bits that are always set.
#[derive(Clone, Copy)]
pub(super) struct BitPattern(pub u32, pub u32);

/// This pattern gives pairs of bfloat16 from 1/8 to 2, of either sign.
pub(super) const ACTIVATIONS: BitPattern = BitPattern(0x81ff_81ff, 0x3e00_3e00);

impl<'a> Tester<'a> {
    pub fn open(
        options: &CudaOptions,
        reference: OpenReference,
        dropped: &[String],
        report: &'a mut dyn FnMut(TestEvent),
    ) -> Result<Self> {
        let backend = CudaBackend::new(options)?;
        let is_kept = |name: &str| dropped.iter().all(|dropped| dropped != name);
        let mut variants = backend.device.variants.clone();
        variants.retain(is_kept);
        let flag = DeviceAllocation::new(&backend.device.queue.context, size_of::<u32>(), "the self-test")?;
        backend.device.queue.fill(flag.address(), flag.bytes(), 0)?;
        let may_use_cublas = is_kept(CublasLt::NAME) && options.allows(CublasLt::NAME) && CublasLt::version().is_ok();
        let (subject, findings) = (Subject::Operations, Vec::new());
        Ok(Self {
            reference,
            backend,
            variants,
            cublas_reference: None,
            may_use_cublas,
            subject,
            findings,
            flag,
            report,
        })
    }

    pub fn begin(&mut self, subject: Subject) {
        self.subject = subject;
    }

    /// Reports the findings of the subject that was begun last.
    pub fn finish(&mut self) {
        let (findings, cublas_reference) = (std::mem::take(&mut self.findings), self.cublas_reference.flatten());
        (self.report)(TestEvent::Done { subject: self.subject, findings, cublas_reference });
    }

    pub fn device(&mut self) -> &mut CudaDevice {
        &mut self.backend.device
    }

    /// Runs `work`, which may fault or hang because of this variant.
    pub fn trying<T>(&mut self, variant: &str, rows: usize, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.device().queue.drain()?;
        (self.report)(TestEvent::Trying(VariantFinding::new(self.subject, variant, rows, VariantVerdict::Faulted)));
        let result = work(self).and_then(|result| self.device().queue.drain().map(|()| result));
        // Memory that has run out is no variant's fault.
        if matches!(result, Ok(_) | Err(Error::OutOfMemory(_))) {
            (self.report)(TestEvent::Idle);
        }
        result
    }

    pub fn found(&mut self, variant: &str, rows: usize, verdict: VariantVerdict) -> &mut VariantFinding {
        if verdict == VariantVerdict::Differs {
            self.variants.retain(|name| name != variant);
        }
        self.findings.push(VariantFinding::new(self.subject, variant, rows, verdict));
        self.findings.last_mut().expect("one was just added")
    }

    pub fn allocate(&self, bytes: usize) -> Result<DeviceAllocation> {
        DeviceAllocation::new(&self.backend.device.queue.context, bytes, "the self-test")
    }

    fn whole_gpu(&self, items: usize) -> LaunchShape {
        LaunchShape::looping([4 * self.backend.device.hardware.multiprocessors, 1], items)
    }

    pub fn fill_random(&self, address: DeviceAddress, bytes: usize, seed: u32, pattern: BitPattern) -> Result<()> {
        self.fill_runs(address, 1, [bytes, 0], seed, pattern)
    }

    /// Fills `count` runs, and skips a gap after each. Both sizes are in bytes, of whole words.
    pub fn fill_runs(
        &self,
        address: DeviceAddress,
        count: usize,
        run_and_gap: [usize; 2],
        seed: u32,
        BitPattern(varied, fixed): BitPattern,
    ) -> Result<()> {
        let (device, [run, gap]) = (&self.backend.device, run_and_gap.map(|bytes| bytes / size_of::<u32>()));
        let words = count * run;
        let parameters = parameters![address, words as u64, run as u64, gap as u64, seed, varied, fixed];
        device.queue.launch(&device.kernels.fill_random, self.whole_gpu(words), parameters)
    }

    /// Fills rows with NaN, so that a kernel which leaves some out is caught.
    pub fn spoil(&self, rows: GpuRows, count: usize) -> Result<()> {
        self.backend.device.queue.fill(rows.data, count * rows.stride_bytes(), 0xff)
    }

    /// Queues a comparison, whose result [`all_matched`](Self::all_matched) includes.
    pub fn compare(&self, found: GpuRows, expected: GpuRows, rows: usize, tolerance: f32) -> Result<()> {
        let (device, shape) = (&self.backend.device, self.whole_gpu(found.columns().div_ceil(8)));
        let parameters = parameters![found, expected, rows as u32, tolerance, self.flag.address()];
        device.queue.launch(&device.kernels.find_difference, shape, parameters)
    }

    /// Tells whether all comparisons since the last call found their values within the tolerance.
    pub fn all_matched(&mut self) -> Result<bool> {
        let (mut flag, address) = ([0; size_of::<u32>()], self.flag.address());
        self.device().queue.download(address, &mut flag)?;
        self.device().queue.fill(address, flag.len(), 0)?;
        Ok(flag == [0; 4])
    }
}
