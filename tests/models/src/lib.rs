//! Runs the checkpoints in `fixtures/` on an engine without a cluster.
//!
//! ```text
//! for fixture in Fixture::all() {
//!     let mut driver = Driver::group(&fixture.folder, &EngineOptions::default(), 2, 1)?;
//!     let outputs = fixture.run(&mut driver, 40)?;
//!     fixture.judge(&Outcome::of(&fixture, &outputs))?;
//! }
//! ```

mod driver;
mod fixture;
pub mod generated;
mod retrained;
mod threads;

use std::env;
use std::path::PathBuf;

pub use driver::{Driver, Sequence};
pub use fixture::{Case, CaseImage, Errors, Fixture, Outcome};
pub use retrained::retrained;

/// Returns a file or folder beside the fixtures.
pub fn path(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(name)
}

/// Returns the folder in `variable`, or else the model's in the Hugging Face cache. Panics if it is in neither.
pub fn downloaded(model: &str, variable: &str) -> PathBuf {
    let folder = |name: &str| env::var_os(name).map(PathBuf::from);
    let cached = || {
        let home = folder("HF_HOME").or_else(|| Some(folder("HOME")?.join(".cache/huggingface")));
        let hub = folder("HF_HUB_CACHE").or_else(|| Some(home?.join("hub")))?;
        let repository = hub.join(format!("models--{}", model.replace('/', "--")));
        let revision = std::fs::read_to_string(repository.join("refs/main")).ok()?;
        Some(repository.join("snapshots").join(revision.trim()))
    };
    folder(variable).or_else(cached).unwrap_or_else(|| panic!("download {model}, or set {variable} to its folder"))
}
