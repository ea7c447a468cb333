//! Plans the activation buffers. They are reserved while blocks load, allocated once, and shared by all layers.

use baton_kernels::{Backend, View};

use crate::Result;

/// Buffers in one slot share memory, so a block keeps values that are alive together in different slots.
#[derive(Clone, Copy, Debug)]
pub enum ScratchSlot {
    Residual,
    /// The residual stream of the rows that give outputs.
    Narrowed,
    Normed,
    /// A block's output before it joins the residual stream.
    Delta,
    /// The output of a block's first projection.
    Projected,
    /// The input of a block's last projection.
    Activated,
    Rotary,
    LowRank,
    /// MLA's keys, an index's, or the router's logits.
    Small,
    /// MLA's queries, or the experts' outputs.
    Wide,
    /// An index's queries, MLA's outputs, or the experts' weighted sum.
    Mixed,
    /// The keys that an index chose, which later layers may attend to as well.
    Chosen,
    /// What a router reads, and then the experts' result, while `Delta` holds that of the dense block beside them.
    Beside,
    /// The inputs that a rank's whole experts are given.
    Dispatched,
    /// The outputs that come back from whole experts.
    Combined,
    /// The experts that each layer chose, in a step that asks for them.
    ExpertLog,
    /// The per-layer embeddings, which last through all layers.
    LayerInputs,
    /// Several residual streams, normalized for the projection that weighs them.
    NormedStreams,
    /// The gates of several streams, or their weighted sum.
    StreamGates,
    /// The weights with which a block reads several streams, and then writes to them.
    StreamWeights,
    /// The vision encoder's residual stream, which must outlast the steps between its slices.
    Tile,
    /// The vision encoder's queries, keys and values, which must too.
    TileHeads,
    /// The residual stream at the layers that a drafter reads, or then the drafter's input.
    Tapped,
    /// The drafter's states, some of which are kept from step to step.
    Drafter,
    Logits,
}

const SLOTS: usize = ScratchSlot::Logits as usize + 1;

#[derive(Clone, Copy, Debug)]
pub struct ScratchBuffer {
    slot: ScratchSlot,
    pub columns: usize,
    is_bf16: bool,
}

impl ScratchBuffer {
    /// Lets a GPU keep the values in 16 bits. Use it where that loses no more than transformers does in bfloat16.
    pub fn bf16(self) -> Self {
        Self { is_bf16: true, ..self }
    }
}

/// The floats that each slot needs.
#[derive(Clone, Default, PartialEq)]
pub struct ScratchPlan([usize; SLOTS]);

impl ScratchPlan {
    pub fn reserve(&mut self, slot: ScratchSlot, rows: usize, columns: usize) -> ScratchBuffer {
        let floats = &mut self.0[slot as usize];
        *floats = rows.saturating_mul(columns).max(*floats);
        ScratchBuffer { slot, columns, is_bf16: false }
    }

    pub fn allocate(&self, backend: &mut dyn Backend) -> Result<ModelScratch> {
        Ok(ModelScratch(self.0.iter().map(|floats| backend.allocate(1, (*floats).max(1))).collect::<Result<_, _>>()?))
    }
}

pub struct ModelScratch(Vec<View>);

impl ModelScratch {
    pub fn view(&self, buffer: ScratchBuffer, rows: usize) -> View {
        View { is_bf16: buffer.is_bf16, ..self.0[buffer.slot as usize].reshape(rows, buffer.columns) }
    }
}
