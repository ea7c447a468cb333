//! Describes what the self-test found out about each kernel variant.

use std::fmt::{self, Display, Formatter};

use serde::{Deserialize, Serialize};

use crate::driver::Algorithm;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum VariantVerdict {
    /// It gave the defining kernel's bits at every row count, chunk and slice that was tried.
    Equal,
    /// cuBLASLt rounds differently from the defining kernel, but this algorithm agrees with cuBLASLt's others.
    Consistent,
    Differs,
    Faulted,
    Hung,
    /// cuBLASLt refused some of the operands.
    Unavailable,
}

impl Display for VariantVerdict {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Equal | Self::Consistent => "passed",
            Self::Differs => "gave wrong results",
            Self::Faulted => "faulted",
            Self::Hung => "hung",
            Self::Unavailable => "could not run",
        })
    }
}

/// How one variant did.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VariantFinding {
    pub subject: String,
    pub variant: String,
    /// The variant was given at most this many rows.
    pub rows: usize,
    pub verdict: VariantVerdict,
    /// This is its time for that many rows, if it was timed.
    pub seconds: Option<f64>,
    /// This is what the driver said, if the variant faulted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    /// cuBLASLt's algorithm, and whether its output was bfloat16.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) cublas: Option<(Algorithm, bool)>,
}

impl VariantFinding {
    pub(crate) fn new(subject: impl Display, variant: &str, rows: usize, verdict: VariantVerdict) -> Self {
        Self {
            subject: subject.to_string(),
            variant: variant.into(),
            rows,
            verdict,
            seconds: None,
            cause: None,
            cublas: None,
        }
    }
}
