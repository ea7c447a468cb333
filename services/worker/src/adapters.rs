//! Loads LoRA adapters from their folders into the engine, at the start and on admin calls.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};
use baton_engine::Engine;
use baton_protocol::{AdapterInfo, AdapterRecord, AdapterRegistry, MAX_ADAPTERS};
use baton_sched::LoadedAdapters;
use tonic::Status;

use crate::args::EngineArgs;

pub struct AdapterLoader {
    folder: Option<PathBuf>,
    /// The folders of `--adapters`, which a call may load again.
    listed: Vec<PathBuf>,
    /// The admin calls that have been carried out here.
    registry: AdapterRegistry,
}

impl AdapterLoader {
    /// Loads the adapters that the flags list.
    pub fn start(
        flags: &EngineArgs,
        model: &str,
        loaded: &mut LoadedAdapters,
        engine: &mut dyn Engine,
    ) -> anyhow::Result<Self> {
        if let Some(folder) = &flags.adapter_dir {
            ensure!(folder.is_dir(), "--adapter-dir {} is not a folder", folder.display());
        }
        for (name, folder) in &flags.adapters {
            ensure!(name != model, "the adapter {name:?} has the model's own name");
            let info = engine.load_adapter(folder).with_context(|| format!("cannot load the adapter {name:?}"))?;
            ensure!(loaded.get(name).is_none(), "two adapters are called {name:?}");
            loaded.set(name, Some(info));
        }
        let listed = flags.adapters.iter().map(|(_, folder)| folder.clone()).collect();
        Ok(Self { folder: flags.adapter_dir.clone(), listed, registry: AdapterRegistry::default() })
    }

    /// Loads, replaces or unloads the adapter of that name, unless a later record has done so.
    pub fn apply(
        &mut self,
        mut record: AdapterRecord,
        loaded: &mut LoadedAdapters,
        engine: &mut dyn Engine,
    ) -> Result<(), Status> {
        if !self.registry.is_news(&record) {
            return Ok(());
        }
        let current = loaded.get(&record.name);
        match &record.path {
            Some(_) if current.is_some_and(|current| current.digest[..] == record.digest[..]) => {}
            Some(path) => {
                // Contents that are known to be outdated go, even if the new ones cannot be loaded.
                if !record.digest.is_empty() {
                    loaded.set(&record.name, None);
                }
                if loaded.get(&record.name).is_none() && loaded.count() >= MAX_ADAPTERS {
                    return Err(Status::failed_precondition(format!("a worker holds at most {MAX_ADAPTERS} adapters")));
                }
                let info = self.load(path, &record.digest, engine)?;
                tracing::info!(adapter = record.name, path, "loaded");
                loaded.set(&record.name, Some(info));
                record.digest = info.digest.to_vec();
            }
            None if current.is_some() => {
                tracing::info!(adapter = record.name, "unloaded");
                loaded.set(&record.name, None);
            }
            None => {}
        }
        self.registry.insert(record);
        loaded.raise_epoch();
        Ok(())
    }

    /// An empty `digest` allows any contents.
    fn load(&self, path: &str, digest: &[u8], engine: &mut dyn Engine) -> Result<AdapterInfo, Status> {
        let folder = self.locate(Path::new(path))?;
        let info = engine.load_adapter(&folder).map_err(|error| Status::invalid_argument(error.to_string()))?;
        if !digest.is_empty() && info.digest != digest {
            engine.unload_adapter(info.id);
            return Err(Status::failed_precondition(format!(
                "the files in {path} are not those that were first loaded"
            )));
        }
        Ok(info)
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

    pub fn records(&self) -> impl Iterator<Item = &AdapterRecord> {
        self.registry.records()
    }
}
