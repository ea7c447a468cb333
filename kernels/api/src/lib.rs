//! Defines the operations that a forward pass is made of. `baton-cpu` and `baton-cuda` implement them.
//!
//! Model code sees only [`Backend`]. `docs/develop/kernels.md` has the data layouts and the rules that keep results
//! bit-identical.

mod backend;
mod compression;
mod error;
mod host_memory;
mod index;
mod kv_place;
mod mapped;
mod ngrams;
mod norm;
mod ops;
mod recurrence;
mod stage;
mod state;
mod streams;
pub mod tile;
mod view;
mod weights;

pub use backend::{
    Backend, Broadcast, KEPT_SAMPLES, Lookup, MatrixImage, PageWork, RowToken, SequenceRows, gate_halves,
    gate_in_two_steps,
};
pub use compression::{Compression, Entries, EntryHeads, EntryReach, TailPiece, TailPlace};
pub use error::{Error, Result};
pub use host_memory::{HostRoom, host_memory_bytes};
pub use index::{ChosenKeys, KeyIndex, KeyPooling, Sparsity};
pub use kv_place::{CellHeads, KvHeads, KvPlace};
pub use mapped::{FileVersion, MappedFile};
pub use ngrams::{NgramHead, NgramTables};
pub use norm::{Norm, NormKind};
pub use ops::{Activation, Attention, Epilogue, ExpertScoring, HeadShape, ModelShapes, Rotary, Routing};
pub use recurrence::{Convolution, ConvolutionInputs, MatrixRecurrence, RecurrentHeads, UpdateRule};
pub use stage::{StageOpener, StagedMatrices, WeightStage};
pub use state::StatePlace;
pub use streams::{MOST_STREAMS, StreamBalance, StreamWork};
pub use view::{BufferId, MatrixId, View};
pub use weights::{
    ByteCode, ByteWeights, FloatType, Floats, Fp4, Int4, Int4Packing, MatrixPart, Storage, StoredRow, Weights,
    e4m3_to_f32,
};
