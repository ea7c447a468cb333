//! The LoRA adapters that a worker has loaded, by name.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use anyhow::Context;
use baton_model::{AdapterInfo, Engine};
use baton_wire::internal::Adapter;
use tonic::Status;

use crate::EngineArgs;

const MAX_ADAPTERS: usize = 256;

/// A job holds one of these for as long as it uses the adapter.
pub type Handle = Rc<AdapterInfo>;

pub struct Adapters {
    folder: Option<PathBuf>,
    named: BTreeMap<String, Handle>,
    /// Unloaded or replaced, but perhaps still in use.
    retired: Vec<Handle>,
}

impl Adapters {
    pub fn load(flags: &EngineArgs, model: &str, engine: &mut dyn Engine) -> anyhow::Result<Self> {
        let mut adapters = Self { folder: flags.adapter_dir.clone(), named: BTreeMap::new(), retired: Vec::new() };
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

    /// Loads `path`, which lies within `--adapter-dir`, in place of any adapter called `name`.
    pub fn add(&mut self, name: String, path: &str, engine: &mut dyn Engine) -> Result<(), Status> {
        let folder =
            self.folder.as_ref().ok_or_else(|| Status::failed_precondition("the worker has no --adapter-dir"))?;
        let path = Path::new(path).strip_prefix(folder).unwrap_or(Path::new(path));
        if !path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Err(Status::invalid_argument("an adapter's path must lie within --adapter-dir"));
        }
        if self.named.len() >= MAX_ADAPTERS && !self.named.contains_key(&name) {
            return Err(Status::failed_precondition(format!("a worker holds at most {MAX_ADAPTERS} adapters")));
        }
        let info =
            engine.load_adapter(&folder.join(path)).map_err(|error| Status::invalid_argument(error.to_string()))?;
        self.retired.extend(self.named.insert(name, Rc::new(info)));
        Ok(())
    }

    pub fn remove(&mut self, name: &str) -> Result<(), Status> {
        let handle =
            self.named.remove(name).ok_or_else(|| Status::not_found(format!("no adapter is called {name:?}")))?;
        self.retired.push(handle);
        Ok(())
    }

    /// Frees the retired adapters that no job uses. No step may be in flight.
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
