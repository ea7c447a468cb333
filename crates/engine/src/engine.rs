//! Defines the interface through which a worker runs steps.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use baton_kv::{CacheGroups, KvMemory, PageLayout, WholePages};
use baton_model::{DrafterInfo, Result, ensure};
use baton_protocol::{
    AdapterId, AdapterInfo, ExpertShape, MemoryParts, ModelTask, Pooling, RowOutput, Step, TileRows, TileSlice,
};
use baton_transport::{EventCallback, JoinedTransport, StartError, TransportConfig};

use crate::expert_meter::ExpertMeter;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct EngineInfo {
    /// The pages have this layout. A group gives that of the whole model.
    pub layout: PageLayout,
    pub groups: CacheGroups,
    /// The memory has this many pages.
    pub pages: usize,
    /// The device's name, such as `cpu/avx512-bf16`.
    pub device: String,
    /// This says why the device is not the one that the machine seems meant for, and what to do about it.
    pub warning: Option<String>,
    /// Engines with equal `weights` and `arithmetic` give the same bits.
    pub arithmetic: String,
    /// This is the checkpoint's [fingerprint](baton_model::Checkpoint::fingerprint).
    pub weights: String,
    pub model_type: String,
    pub architectures: Vec<String>,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub max_length: usize,
    pub max_running: usize,
    pub max_prefill_tokens: usize,
    /// This is the sum of `max_running` and `max_prefill_tokens`, and for an encoder also of `max_length`.
    pub max_step_tokens: usize,
    pub pooling: Pooling,
    /// The checkpoint does not scale its embeddings to unit length.
    pub unnormalized: bool,
    /// A classifier's steps give its logits in place of hidden states.
    pub task: ModelTask,
    /// An encoder's chunks are whole prompts, and use no pages.
    pub is_encoder: bool,
    pub takes_images: bool,
    /// Only a model that has this gives routed experts.
    pub experts: Option<ExpertShape>,
    /// This many steps may be in flight.
    pub depth: usize,
    /// This many of the steps in flight compute at the same time.
    pub stages: usize,
    /// An engine with a drafter answers [`Chunk::draft`](baton_protocol::Chunk::draft).
    pub drafter: Option<DrafterInfo>,
}

impl EngineInfo {
    /// Without an output head, steps may ask only for hidden states.
    pub fn has_head(&self) -> bool {
        self.task == ModelTask::Generate
    }

    /// Returns the tokens of the sequences that it can hold at once. Only the number of slots limits an encoder's.
    pub fn pool_tokens(&self) -> usize {
        if self.is_encoder { self.max_running * self.max_length } else { self.groups.pool_tokens(self.pages) }
    }

    /// Returns the longest sequence that its pool has room for.
    pub fn longest_in_pool(&self) -> usize {
        if self.is_encoder { self.max_length } else { self.groups.longest(self.pages) }
    }

    /// Names what a page holds, for page names and pairing. That is the KV type, and the drafter if there is one.
    pub fn page_format(&self) -> String {
        let kv_type = self.layout.kv_type.name();
        self.drafter.as_ref().map_or(kv_type.into(), |drafter| format!("{kv_type}+{}", drafter.identity))
    }
}

/// Gets an engine's next weights ready beside its steps. Calls block and take turns, so they need a thread of their own.
pub trait WeightUpdater: Send + Sync {
    /// Reads and checks a checkpoint, in place of any that was prepared, and returns its fingerprint. Nothing reads the
    /// folder afterwards. An error leaves nothing prepared, and the engine as it was.
    fn prepare(&self, folder: &Path) -> Result<String>;

    /// Frees what was prepared.
    fn discard(&self);
}

pub trait Engine: Send {
    fn info(&self) -> &EngineInfo;

    /// Returns the pages, unless they lie in a group's ranks.
    fn memory(&self) -> Option<Arc<KvMemory>>;

    /// Returns the way by which storage reads and writes pages, beside the steps.
    fn whole_pages(&self) -> Arc<dyn WholePages>;

    /// Starts moving pages to and from other workers, beside the steps. Call it at most once.
    fn start_transport(
        &self,
        config: TransportConfig,
        on_event: EventCallback,
    ) -> std::result::Result<JoinedTransport, StartError>;

    /// Returns a counter that rises at least once a layer, and on the CPU also within long operations.
    fn progress(&self) -> Arc<AtomicU64>;

    fn expert_meter(&self) -> ExpertMeter {
        ExpertMeter::default()
    }

    /// Starts a step, and on the CPU runs all of it. After an error the step is not in flight; see
    /// [`is_fatal`](baton_model::Error::is_fatal).
    fn submit(&mut self, step: Step) -> Result<()>;

    /// Waits for the oldest step, and returns the outputs that each chunk asked for. The pages that it wrote are now in
    /// the memory. In a group every rank of the last stage returns the same outputs, and other stages return none.
    fn complete(&mut self) -> Result<Vec<Vec<RowOutput>>>;

    /// Runs a slice of the vision encoder, also while steps are in flight. Some slices give rows of the tile's embeddings.
    /// In a group only the first stage has the encoder, and other stages do nothing.
    fn encode(&mut self, slice: TileSlice) -> Result<Option<TileRows>>;

    /// Loads a PEFT LoRA adapter. An error leaves the engine as it was.
    fn load_adapter(&mut self, folder: &Path) -> Result<AdapterInfo>;

    /// No step in flight may use the adapter.
    fn unload_adapter(&mut self, id: AdapterId);

    fn weight_updater(&self) -> Arc<dyn WeightUpdater>;

    /// Changes to the prepared weights, which have this fingerprint. Adapters and pages stay as they are, and released
    /// weights stay released. An error that is not [fatal](baton_model::Error::is_fatal) changes nothing.
    fn commit_weights(&mut self, fingerprint: &str) -> Result<()>;

    /// Gives the memory of these parts back, and refuses steps until all are resumed. The pages lose their contents. No
    /// step or transfer may be in flight.
    ///
    /// After an error of this or the next, [`released`](Self::released) tells what is left, and the call may be repeated.
    fn release_memory(&mut self, parts: MemoryParts) -> Result<()>;

    fn resume_memory(&mut self, parts: MemoryParts) -> Result<()>;

    fn released(&self) -> MemoryParts;
}

pub fn check_idle(steps_in_flight: usize) -> Result<()> {
    ensure!(steps_in_flight == 0, BadStep, "a step is in flight");
    Ok(())
}

pub fn check_resident(released: MemoryParts) -> Result<()> {
    ensure!(!released.weights, BadStep, "the weights are released");
    ensure!(!released.kv, BadStep, "the KV memory is released");
    Ok(())
}
