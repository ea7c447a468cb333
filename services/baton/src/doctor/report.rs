//! The result of one check, and how it is printed.

use std::fmt::Display;
use std::io::{Write, stdout};

use anyhow::Result;

use crate::client::printable;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Good,
    /// Baton works, but could be faster or do more.
    Note,
    Problem,
}

pub struct CheckResult {
    pub severity: Severity,
    pub seen: String,
    pub advice: Option<String>,
}

impl CheckResult {
    pub fn good(seen: impl Display) -> Self {
        Self { severity: Severity::Good, seen: seen.to_string(), advice: None }
    }

    pub fn new(severity: Severity, seen: impl Display, advice: impl Display) -> Self {
        Self { severity, seen: seen.to_string(), advice: Some(advice.to_string()) }
    }
}

/// Prints findings as they come, since a dead worker takes seconds to give up on.
#[derive(Default)]
pub struct DoctorReport {
    pub problems: usize,
}

impl DoctorReport {
    pub fn add(&mut self, subject: &str, CheckResult { severity, seen, advice }: CheckResult) -> Result<()> {
        let mark = match severity {
            Severity::Good => "ok",
            Severity::Note => "note",
            Severity::Problem => "PROBLEM",
        };
        self.problems += usize::from(severity == Severity::Problem);
        writeln!(stdout(), "{mark:8} {subject:14} {}", printable(&seen).replace('\n', " "))?;
        if let Some(advice) = advice {
            writeln!(stdout(), "{:23} -> {}", "", printable(&advice))?;
        }
        Ok(())
    }
}
