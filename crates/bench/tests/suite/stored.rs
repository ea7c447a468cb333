//! Files as each format's first release wrote them.

use std::path::{Path, PathBuf};

use baton_bench::BenchReport;
use baton_bench::plan::CostProfile;
use serde_json::Value;

fn stored(name: &str) -> (PathBuf, Value) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name);
    let whole = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    (path, whole)
}

#[test]
fn a_report_and_a_profile_of_each_format_open_whole() {
    let (path, whole) = stored("report-v1.json");
    assert_eq!(serde_json::to_value(BenchReport::read(&path).unwrap()).unwrap(), whole);
    for (path, whole) in ["profile-v1.json", "profile-v2.json"].map(stored) {
        assert_eq!(serde_json::to_value(CostProfile::read(&path).unwrap()).unwrap(), whole);
    }
}
