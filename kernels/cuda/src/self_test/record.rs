//! Names the subjects that the self-test tests, and keeps its findings in a file.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::path::Path;

use baton_kernels::HeadShape;
use serde::{Deserialize, Serialize};

use crate::driver::Algorithm;
use crate::findings::{VariantFinding, VariantVerdict};
use crate::matrices::MatrixForm;
use crate::pack::WeightFormat;
use crate::{CudaBackend, compile};

/// The file's version is part of its name, so another version's file is never read.
const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Subject {
    /// Compares the kernels with no variants, and the one that defines attention, with the CPU.
    Operations,
    /// Compares the KV store and the defining attention with the CPU, on FP8 pages.
    Fp8Pages,
    /// Compares the defining product with the CPU in each of its uses, and each variant with the defining product.
    Format(WeightFormat),
    /// Tests and times the kernels for one of the model's matrices, with up to `rows` rows.
    Product {
        form: MatrixForm,
        rows: usize,
    },
    Attention(HeadShape),
}

impl Display for Subject {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match *self {
            Self::Operations => write!(out, "basic operations"),
            Self::Fp8Pages => write!(out, "fp8 pages"),
            Self::Format(format) => write!(out, "{} products", format.name()),
            Self::Product { form: MatrixForm { format, outputs, inputs, groups, .. }, rows } => {
                let groups = if groups > 0 { format!(" in {groups} groups") } else { String::new() };
                write!(out, "a {} matrix of {outputs}x{inputs}{groups}, up to {rows} rows", format.name())
            }
            Self::Attention(HeadShape { key_dim, value_dim, output_dim, group, kv_type }) => {
                let kind = if value_dim == 0 { "latent attention" } else { "attention" };
                write!(out, "{} {kind} from {key_dim} to {output_dim} dimensions, in groups of {group}", kv_type.name())
            }
        }
    }
}

/// All that is known of one kind of GPU, with these kernels and libraries.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct SelfTestRecord {
    /// The findings are listed by the name of each subject whose test has finished.
    subjects: BTreeMap<String, Vec<VariantFinding>>,
    /// These variants are never used, whatever else they passed.
    pub dropped: Vec<VariantFinding>,
    /// [`VariantVerdict::Consistent`] algorithms agree with this one.
    pub cublas_reference: Option<Algorithm>,
}

impl SelfTestRecord {
    pub fn file_name(backend: &CudaBackend, cublas: Option<&str>) -> String {
        let hardware = &backend.device.hardware;
        let gpu = (&backend.gpu.name, hardware.multiprocessors, hardware.shared_bytes, backend.driver);
        let setting = format!("{:?}", (&backend.arithmetic, gpu, cublas, &backend.options.variants));
        format!("self-test-v{VERSION}-{}.json", &blake3::hash(setting.as_bytes()).to_hex()[..32])
    }

    /// A damaged file costs only the time to test again.
    pub fn read(file: &Path) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(file).ok()?).ok()
    }

    pub fn write(&self, file: &Path) {
        compile::store(file, &serde_json::to_vec(self).expect("a record is plain data"));
    }

    pub fn missing(&self, subjects: &[Subject]) -> Vec<Subject> {
        subjects.iter().copied().filter(|subject| !self.subjects.contains_key(&subject.to_string())).collect()
    }

    pub fn findings(&self, subject: Subject) -> &[VariantFinding] {
        self.subjects.get(&subject.to_string()).map_or(&[], Vec::as_slice)
    }

    pub fn is_dropped(&self, variant: &str) -> bool {
        self.dropped.iter().any(|finding| finding.variant == variant)
    }

    /// It is usual for some of cuBLASLt's algorithms to differ, but one of Baton's own kernels that does is broken.
    pub fn add(&mut self, subject: Subject, findings: Vec<VariantFinding>, cublas_reference: Option<Algorithm>) {
        let (wrong, others) = findings
            .into_iter()
            .partition(|finding| finding.verdict == VariantVerdict::Differs && finding.cublas.is_none());
        self.subjects.insert(subject.to_string(), others);
        self.dropped.extend::<Vec<_>>(wrong);
        self.cublas_reference = cublas_reference.or(self.cublas_reference);
    }
}
