//! Opens and checks a model's folder, without loading its weights.

use std::hash::Hash;
use std::path::Path;
use std::sync::OnceLock;

use baton_kv::KvType;

use crate::config::{ConfigFields, DrafterConfig, ModelConfig};
use crate::drafter_files::{DrafterFiles, DrafterInfo, DrafterSource};
use crate::ensure;
use crate::tensors::Tensors;
use crate::{Result, Shard, Slice};

pub const ADAPTER_CONFIG: &str = "adapter_config.json";

#[derive(Debug)]
pub struct Checkpoint {
    config: ModelConfig,
    tensors: Tensors,
    fingerprint: OnceLock<String>,
    drafter: Option<DrafterFiles>,
    /// These two are what it was opened with.
    pub(crate) context: Option<usize>,
    pub(crate) drafter_source: Option<DrafterSource>,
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
        let (fingerprint, drafter, context, drafter_source) = Default::default();
        let mut tensors = Tensors::open(folder, "model")?;
        config.decoder.renames.iter().try_for_each(|(from, to)| tensors.rename(from, to))?;
        Ok(Self { config, tensors, fingerprint, drafter, context, drafter_source })
    }

    /// Has [`check_read`](Self::check_read) refuse floats that are not finite.
    pub(crate) fn watching_values(mut self) -> Self {
        self.tensors.watch_values();
        self
    }

    /// Ends a load, and refuses it if the files changed under it. A load that `has_packed` the matrices hashes the rest
    /// of the tensors first, so that its fingerprint is covered too.
    pub(crate) fn check_read(&self, has_packed: bool) -> Result<()> {
        if has_packed {
            self.fingerprint();
        }
        let of_drafter = self.drafter.as_ref().and_then(|drafter| drafter.tensors.as_ref());
        [&self.tensors].into_iter().chain(of_drafter).try_for_each(Tensors::check_read)
    }

    /// Says how long sequences may be, for a model whose rotary encoding depends on that.
    pub fn with_context(mut self, max_length: Option<usize>) -> Self {
        self.config.serve_context(max_length);
        self.context = max_length;
        self
    }

    /// Adds a drafter, which gives pages one more slot. It refuses one that does not fit the model.
    pub fn with_drafter(self, source: Option<&DrafterSource>) -> Result<Self> {
        let drafter = source.map(|source| DrafterFiles::open(source, &self.config, &self.tensors)).transpose()?;
        Ok(Self { drafter, drafter_source: source.cloned(), ..self })
    }

    /// Does the part of [`open`](Self::open) that needs only the JSON files, so that a model can be refused before its
    /// download. An EAGLE-3 head passes too.
    pub fn check_config(folder: impl AsRef<Path>) -> Result<()> {
        let top = ConfigFields::read(folder.as_ref(), "config.json")?;
        if DrafterConfig::is_head(&top) {
            return DrafterConfig::eagle3(&top).map(drop);
        }
        ModelConfig::read(folder.as_ref()).map(drop)
    }

    /// Tells whether a file is part of a checkpoint that has no index, since it is cut into slices as Grok's is.
    pub fn is_sliced_file(name: &str) -> bool {
        Tensors::slice_of_file(name).is_some()
    }

    /// Returns a hash of the configuration and of all tensors. The first call reads every tensor.
    pub fn fingerprint(&self) -> &str {
        self.fingerprint.get_or_init(|| self.tensors.digest(&self.config.canonical).to_hex()[..32].to_owned())
    }

    /// Returns `None` for a model that takes no images.
    pub fn image_processor(&self) -> Option<baton_media::Processor> {
        self.config.vision.as_ref().map(|vision| vision.processor.clone())
    }

    /// Tells whether an image's tokens attend to each other in both directions, so that no chunk may end among them.
    pub fn sees_images_whole(&self) -> bool {
        self.config.vision.is_some() && self.config.decoder.attentions().any(|attention| attention.bidirectional)
    }

    /// Returns what a shard would hold, or why the model cannot be cut that way. [`Shard::WHOLE`] gives the model's own
    /// layout.
    pub fn slice(&self, shard: Shard, kv_type: KvType) -> Result<Slice> {
        let slice = Slice::new(&self.config.decoder, shard, kv_type)?;
        Ok(if self.drafter.is_some() && shard.is_last_stage() { slice.with_drafter_slot() } else { slice })
    }

    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// For an EAGLE-3 head, the first call reads every tensor of it.
    pub fn drafter_info(&self) -> Option<DrafterInfo> {
        self.drafter.as_ref().map(|drafter| drafter.info(&self.config.decoder))
    }

    /// Returns what decides the loaded weights, the drafter's included, without reading a tensor.
    pub fn version(&self) -> impl Hash {
        let drafter = self.drafter.as_ref().map(|it| (it.tensors.as_ref().map(Tensors::file_versions), &it.canonical));
        (self.tensors.file_versions(), &self.config.canonical, drafter)
    }

    pub(crate) fn drafter(&self) -> Option<&DrafterFiles> {
        self.drafter.as_ref()
    }

    pub(crate) fn tensors(&self) -> &Tensors {
        &self.tensors
    }
}
