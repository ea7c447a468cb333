//! The interface through which a worker runs steps.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use baton_kv::{Arena, DevicePool, PageLayout};
use baton_model::{Pooling, Result};
use baton_protocol::{AdapterId, AdapterInfo, RowOutput, Step, TileSlice};

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct EngineInfo {
    /// Of [`Engine::arena`].
    pub layout: PageLayout,
    /// In the arena.
    pub pages: usize,
    /// How many pages may be in use at once; the rest only cache.
    pub resident_pages: usize,
    /// Such as `cpu/avx512-bf16`.
    pub device: String,
    /// Why this is not the device that the machine seems meant for, and what to do.
    pub warning: Option<String>,
    /// Engines with equal `weights` and `arithmetic` give the same bits.
    pub arithmetic: String,
    /// See [`Checkpoint::fingerprint`].
    pub weights: String,
    pub model_type: String,
    pub architectures: Vec<String>,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub max_length: usize,
    pub max_running: usize,
    pub max_prefill_tokens: usize,
    /// The sum of those two.
    pub max_step_tokens: usize,
    pub pooling: Pooling,
    /// False for an embedding checkpoint with no output head, whose reads may ask only for hidden states.
    pub has_head: bool,
    pub takes_images: bool,
    /// How many steps may be in flight.
    pub depth: usize,
    /// How many of them compute at the same time.
    pub stages: usize,
}

pub trait Engine: Send {
    fn info(&self) -> &EngineInfo;

    fn arena(&self) -> Arc<Arena>;

    /// The GPU's copy of the arena's pages, if one GPU in this process holds them whole.
    fn device_pool(&self) -> Option<Arc<dyn DevicePool>> {
        None
    }

    /// Rises at least once a layer, and on the CPU also within long operations.
    fn progress(&self) -> Arc<AtomicU64>;

    /// Starts a step, and on the CPU runs all of it. After an error the step is not in flight; see
    /// [`Error::is_fatal`].
    fn submit(&mut self, step: Step) -> Result<()>;

    /// Waits for the oldest step, and returns a reading for each read of each chunk. The pages that it wrote are now in
    /// the arena. In a group every rank of the last stage returns the same readings, and other stages return none.
    fn complete(&mut self) -> Result<Vec<Vec<RowOutput>>>;

    /// Runs a slice of the vision encoder, also while steps are in flight. A tile's last slice gives its embeddings.
    /// In a group only the first stage has the encoder, and other stages do nothing.
    fn encode(&mut self, slice: TileSlice) -> Result<Option<Vec<f32>>>;

    /// Loads a PEFT LoRA adapter. An error leaves the engine as it was.
    fn load_adapter(&mut self, folder: &Path) -> Result<AdapterInfo>;

    /// No step in flight may use the adapter.
    fn unload_adapter(&mut self, id: AdapterId);
}
