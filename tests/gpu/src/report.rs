//! Prints results in the form that the driver reads.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};
use serde_json::{Value, json};

fn print(check: &str, status: &str, details: Value) {
    let mut line = json!({"check": check, "status": status});
    for (key, value) in details.as_object().into_iter().flatten() {
        line[key] = value.clone();
    }
    println!("{line}");
}

pub fn measured(check: &str, details: Value) {
    print(check, "measured", details);
}

pub fn judged(check: &str, passed: bool, details: Value) {
    print(check, if passed { "passed" } else { "failed" }, details);
}

/// Reports that a check needs something which this machine lacks.
pub fn lacking(check: &str, reason: &str) {
    print(check, "skipped", json!({"reason": reason, "lacking": true}));
}

/// Reports an error or a panic as a failure, so that the next case still runs.
pub fn attempt(check: &str, case: &str, work: impl FnOnce() -> Result<()>) {
    let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!("it panicked; see the log")));
    if let Err(error) = outcome {
        judged(check, false, json!({"case": case, "reason": format!("{error:#}")}));
    }
}
