//! Opens and checks a model's folder, without loading its weights.

use std::path::Path;
use std::sync::OnceLock;

use baton_kernels::FileVersion;
use baton_kv::KvType;

use crate::config::ModelConfig;
use crate::ensure;
use crate::tensors::Tensors;
use crate::{Result, Shard, Slice};

pub const ADAPTER_CONFIG: &str = "adapter_config.json";

#[derive(Debug)]
pub struct Checkpoint {
    config: ModelConfig,
    tensors: Tensors,
    fingerprint: OnceLock<String>,
}

impl Checkpoint {
    /// Reads the configuration and the tensor index, and refuses a model that cannot be run.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        if folder.join(ADAPTER_CONFIG).exists() {
            let advice = format!("serve it with --adapters NAME={}", folder.display());
            let has_model = folder.join("config.json").exists();
            ensure!(
                has_model,
                Unsupported,
                "the folder holds an adapter and no model: name its base model, and {advice}"
            );
            // transformers would apply it without being asked.
            tracing::warn!("the adapter in the model's folder is not applied to the model; {advice}");
        }
        let config = ModelConfig::read(folder)?;
        Ok(Self { config, tensors: Tensors::open(folder, "model")?, fingerprint: OnceLock::new() })
    }

    /// Does the part of [`open`](Self::open) that needs only the JSON files, so that a model can be refused before its
    /// download.
    pub fn check_config(folder: impl AsRef<Path>) -> Result<()> {
        ModelConfig::read(folder.as_ref()).map(drop)
    }

    /// Returns a hash of the configuration and of all tensors. The first call reads every tensor.
    pub fn fingerprint(&self) -> &str {
        self.fingerprint.get_or_init(|| self.tensors.digest(&self.config.canonical).to_hex()[..32].to_owned())
    }

    /// Returns `None` for a model that takes no images.
    pub fn image_processor(&self) -> Option<baton_media::Processor> {
        self.config.vision.as_ref().map(|vision| vision.processor.clone())
    }

    /// Returns what a shard would hold, or why the model cannot be cut that way. [`Shard::WHOLE`] gives the model's own
    /// layout.
    pub fn slice(&self, shard: Shard, kv_type: KvType) -> Result<Slice> {
        Slice::new(&self.config.decoder, shard, kv_type)
    }

    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    pub fn file_versions(&self) -> Vec<FileVersion> {
        self.tensors.file_versions()
    }

    pub(crate) fn tensors(&self) -> &Tensors {
        &self.tensors
    }
}
