//! Tests whole engines on real and generated checkpoints.

mod arithmetic;
mod checkpoints;
mod compressed;
mod cuda;
mod dense;
mod drafters;
mod embedding;
mod encoders;
mod experts;
mod families;
mod following;
mod formats;
mod fp8;
mod gemma;
mod gemma_vision;
mod generation;
mod gpt_oss;
mod graphs;
mod hybrids;
mod identity;
mod images;
mod media_only;
mod needs;
mod own_layouts;
mod quantized;
mod qwen_vision;
mod reference;
mod released;
mod sparse;
mod states;
mod steps;
mod streams;
mod towers;
mod updates;
mod whole_experts;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use baton_engine::{Device, EngineOptions, KvCapacity, Result};
use baton_fixtures::{Driver, Fixture, Outcome};
use baton_protocol::RowOutput;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

fn options() -> EngineOptions {
    EngineOptions { device: Device::Cpu, kv: KvCapacity::Tokens(4096), ..EngineOptions::default() }
}

fn smollm() -> PathBuf {
    baton_fixtures::downloaded("HuggingFaceTB/SmolLM2-135M-Instruct", "BATON_TEST_MODEL")
}

fn outputs(fixture: &Fixture, options: &EngineOptions) -> Result<Vec<Vec<RowOutput>>> {
    fixture.run(&mut Driver::load(&fixture.folder, options)?, 40)
}

fn verdict(fixture: &Fixture, options: &EngineOptions) -> Result<String, String> {
    let outputs = outputs(fixture, options).unwrap_or_else(|error| panic!("{}: {error}", fixture.name));
    fixture.judge(&Outcome::of(fixture, &outputs))
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, naming: &str) {
    let Err(error) = result else { panic!("nothing was refused; expected an error naming {naming}") };
    assert!(error.to_string().contains(naming), "{error:?} does not name {naming}");
}

type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

/// A folder's files, to be altered.
struct Altered(TempDir);

impl Altered {
    fn of(folder: &Path) -> Self {
        let copy = Self(TempDir::new().unwrap());
        for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
            std::os::unix::fs::symlink(entry.path(), copy.path().join(entry.file_name())).unwrap();
        }
        copy
    }

    fn fixture(name: &str) -> Self {
        Self::of(&Fixture::named(name).folder)
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn bytes(self, file: &str, change: impl FnOnce(Vec<u8>) -> Vec<u8>) -> Self {
        let path = self.path().join(file);
        let old = fs::read(&path).unwrap_or_default();
        // It is a link, and writing through it would change the original.
        let _ = fs::remove_file(&path);
        fs::write(path, change(old)).unwrap();
        self
    }

    fn json(self, file: &str, change: impl FnOnce(&mut Value)) -> Self {
        self.bytes(file, |bytes| {
            let mut value = serde_json::from_slice(&bytes).unwrap_or_default();
            change(&mut value);
            value.to_string().into()
        })
    }

    /// Overwrites the keys that `changes` has.
    fn set(self, file: &str, changes: Value) -> Self {
        self.json(file, |value| changes.as_object().unwrap().iter().for_each(|(key, new)| value[key] = new.clone()))
    }

    fn tensors(self, file: &str, change: impl FnOnce(&mut Tensors)) -> Self {
        self.bytes(file, |bytes| {
            let stored = SafeTensors::deserialize(&bytes).unwrap();
            let owned = |view: TensorView| (view.dtype(), view.shape().to_vec(), view.data().to_vec());
            let mut tensors = stored.iter().map(|(name, view)| (name.to_owned(), owned(view))).collect();
            change(&mut tensors);
            let views = tensors
                .iter()
                .map(|(name, (dtype, shape, data))| (name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
            safetensors::serialize(views, None).unwrap()
        })
    }

    /// Fills the tensors whose names end with `suffix` with zeros.
    fn zeroed(self, suffix: &str) -> Self {
        self.tensors("model.safetensors", |tensors| {
            tensors.iter_mut().filter(|(name, _)| name.ends_with(suffix)).for_each(|(_, tensor)| tensor.2.fill(0));
        })
    }

    fn load(&self) -> Result<Driver> {
        Driver::load(self.path(), &options())
    }
}
