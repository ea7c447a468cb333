//! A model's folder, checked but not loaded.

use std::path::Path;
use std::sync::OnceLock;

use crate::config::Config;
use crate::tensors::Tensors;
use crate::{Result, Shard, Slice};

#[derive(Debug)]
pub struct Checkpoint {
    config: Config,
    tensors: Tensors,
    fingerprint: OnceLock<String>,
}

impl Checkpoint {
    /// Reads the configuration and the tensor index, and refuses a model that cannot be run.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let config = Config::read(folder.as_ref())?;
        Ok(Self { config, tensors: Tensors::open(folder.as_ref(), "model")?, fingerprint: OnceLock::new() })
    }

    /// The part of [`open`](Self::open) that needs only the JSON files, to refuse a model before its download.
    pub fn check_config(folder: impl AsRef<Path>) -> Result<()> {
        Config::read(folder.as_ref()).map(drop)
    }

    /// A hash of the configuration and of all tensors. The first call reads every tensor.
    pub fn fingerprint(&self) -> &str {
        self.fingerprint.get_or_init(|| self.tensors.digest(&self.config.canonical).to_hex()[..32].to_owned())
    }

    /// What a shard would hold, or why the model cannot be cut that way. [`Shard::WHOLE`] gives the model's own layout.
    pub fn slice(&self, shard: Shard) -> Result<Slice> {
        Slice::new(&self.config.decoder, shard)
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn tensors(&self) -> &Tensors {
        &self.tensors
    }
}
