//! The LoRA adapters that a worker has loaded, by name.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use anyhow::Context;
use baton_engine::{AdapterInfo, Engine};
use baton_wire::AdapterLedger;
use baton_wire::internal::{Adapter, AdapterRecord};
use tonic::Status;

use crate::EngineArgs;

const MAX_ADAPTERS: usize = 256;

/// A job or a step holds one of these for as long as it uses the adapter.
pub type Handle = Rc<AdapterInfo>;

#[derive(Default)]
pub struct Adapters {
    folder: Option<PathBuf>,
    /// The folders of `--adapters`, which a call may load again.
    listed: Vec<PathBuf>,
    named: BTreeMap<String, Handle>,
    /// Unloaded or replaced, but perhaps still in use.
    retired: Vec<Handle>,
    /// The admin calls that have been carried out here.
    ledger: AdapterLedger,
    epoch: u64,
}

impl Adapters {
    pub fn load(flags: &EngineArgs, model: &str, engine: &mut dyn Engine) -> anyhow::Result<Self> {
        let listed = flags.adapters.iter().map(|(_, folder)| folder.clone()).collect();
        let mut adapters = Self { folder: flags.adapter_dir.clone(), listed, ..Self::default() };
        if let Some(folder) = &flags.adapter_dir {
            anyhow::ensure!(folder.is_dir(), "--adapter-dir {} is not a folder", folder.display());
        }
        for (name, folder) in &flags.adapters {
            anyhow::ensure!(name != model, "the adapter {name:?} has the model's own name");
            let info = engine.load_adapter(folder).with_context(|| format!("cannot load the adapter {name:?}"))?;
            anyhow::ensure!(
                adapters.named.insert(name.clone(), Rc::new(info)).is_none(),
                "two adapters are called {name:?}"
            );
        }
        Ok(adapters)
    }

    /// Loads, replaces or unloads the adapter of that name, unless a later record has done so.
    pub fn set(&mut self, mut record: AdapterRecord, engine: &mut dyn Engine) -> Result<(), Status> {
        if !self.ledger.is_news(&record) {
            return Ok(());
        }
        // Outdated contents go even if the new ones cannot be loaded.
        let is_outdated = |old: &Handle| !record.digest.is_empty() && old.digest[..] != record.digest[..];
        if self.named.get(&record.name).is_some_and(is_outdated) {
            self.retired.extend(self.named.remove(&record.name));
        }
        let replaced = match &record.path {
            Some(path) => {
                let handle = self.obtain(&record, path, engine)?;
                record.digest = handle.digest.to_vec();
                self.named.insert(record.name.clone(), handle.clone()).filter(|old| !Rc::ptr_eq(old, &handle))
            }
            None => self.named.remove(&record.name).inspect(|_| tracing::info!(adapter = record.name, "unloaded")),
        };
        self.retired.extend(replaced);
        self.ledger.insert(record);
        self.epoch += 1;
        Ok(())
    }

    fn obtain(&mut self, record: &AdapterRecord, path: &str, engine: &mut dyn Engine) -> Result<Handle, Status> {
        match self.named.get(&record.name) {
            Some(handle) if handle.digest[..] == record.digest[..] => return Ok(handle.clone()),
            None if self.named.len() >= MAX_ADAPTERS => {
                return Err(Status::failed_precondition(format!("a worker holds at most {MAX_ADAPTERS} adapters")));
            }
            _ => {}
        }
        let folder = self.locate(Path::new(path))?;
        let info = engine.load_adapter(&folder).map_err(|error| Status::invalid_argument(error.to_string()))?;
        if !record.digest.is_empty() && info.digest[..] != record.digest[..] {
            engine.unload_adapter(info.id);
            return Err(Status::failed_precondition(format!(
                "the files in {path} are not those that were first loaded"
            )));
        }
        tracing::info!(adapter = record.name, path, "loaded");
        Ok(Rc::new(info))
    }

    fn locate(&self, path: &Path) -> Result<PathBuf, Status> {
        if self.listed.iter().any(|listed| listed == path) {
            return Ok(path.to_owned());
        }
        let folder =
            self.folder.as_ref().ok_or_else(|| Status::failed_precondition("the worker has no --adapter-dir"))?;
        let path = path.strip_prefix(folder).unwrap_or(path);
        if !path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Err(Status::invalid_argument("an adapter's path must lie within --adapter-dir"));
        }
        Ok(folder.join(path))
    }

    pub fn records(&self) -> Vec<AdapterRecord> {
        self.ledger.records().cloned().collect()
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Frees the retired adapters that nothing uses any more.
    pub fn sweep(&mut self, engine: &mut dyn Engine) {
        let unused = self.retired.extract_if(.., |handle| Rc::strong_count(handle) == 1);
        unused.for_each(|handle| engine.unload_adapter(handle.id));
    }

    /// The adapter with this name and these contents.
    pub fn find(&self, wanted: &Adapter) -> Option<Handle> {
        self.named.get(&wanted.name).filter(|info| info.digest[..] == wanted.digest[..]).cloned()
    }

    pub fn list(&self) -> Vec<Adapter> {
        self.named.iter().map(|(name, info)| Adapter { name: name.clone(), digest: info.digest.to_vec() }).collect()
    }
}
