//! Lists the whole experts that a rank holds, layer by layer, with the load that they have seen.

use baton_kernels::{Activation, MatrixId, View};
use serde::{Deserialize, Serialize};

use super::placement::{ExpertCopy, ExpertPlacement, SlotSplit};
use crate::scratch::ScratchBuffer;
use crate::shard::ExpertShare;

/// A layer is placed anew only once it has seen this many slots for each expert, and this many steps.
const SLOTS_TO_MEASURE: u64 = 64;
const STEPS_TO_MEASURE: u64 = 16;

/// One projection of the experts that a rank loads.
pub struct ExpertMatrices {
    pub matrices: Vec<MatrixId>,
    /// This has a row for each matrix, and then one for each spare.
    pub bias: Option<View>,
    /// These are the biases of all the layer's experts, end to end.
    pub all_biases: Vec<f32>,
}

/// Each of these has a row for each slot.
#[derive(Clone, Copy)]
pub struct ExpertBuffers {
    pub projected: ScratchBuffer,
    pub activated: ScratchBuffer,
    pub outputs: ScratchBuffer,
}

/// A rank's own experts of one layer, as they were loaded.
pub struct WholeExperts {
    pub count: usize,
    pub top_k: usize,
    pub activation: Activation,
    /// The first and the last projection.
    pub projections: [ExpertMatrices; 2],
    /// The buffers have room for this many slots, which is as many as a step can have.
    pub capacity: usize,
    pub buffers: ExpertBuffers,
    /// These two hold the inputs that this rank's experts are given, and the outputs that its rows get back.
    pub dispatched: ScratchBuffer,
    pub combined: ScratchBuffer,
}

pub struct SpreadLayer {
    pub own: WholeExperts,
    /// Each projection has a matrix for each spare, unless the weights are released.
    pub spares: [Vec<MatrixId>; 2],
    pub placement: ExpertPlacement,
    /// The layer's experts are packed in different ways, so one would not fit the spare of another.
    pub is_mixed: bool,
    /// The slots of each expert. They are halved whenever the layer is placed, so the past fades.
    load: Vec<u64>,
    /// These two count from when the layer was last placed.
    fresh_slots: u64,
    fresh_steps: u64,
}

impl SpreadLayer {
    /// Lists one projection's matrices by their [positions](ExpertPlacement::position).
    pub fn matrices(&self, projection: usize) -> Vec<MatrixId> {
        [&self.own.projections[projection].matrices[..], &self.spares[projection]].concat()
    }
}

/// What one rank's experts have done since it started. A slot is one token's visit to one expert.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpertWork {
    pub slots: u64,
    /// This sums the slots of whichever rank of the stage had the most, in each layer of each step.
    pub busiest_slots: u64,
    /// Its spares hold this many copies now.
    pub copies: u64,
    pub copies_loaded: u64,
}

/// The copies of one layer's experts that are still to be made.
#[derive(Default)]
pub struct CopyQueue {
    pub layer: usize,
    pub waiting: Vec<ExpertCopy>,
    /// These move side by side, and go to different ranks. They have come to this byte of this projection.
    pub moving: Vec<ExpertCopy>,
    pub projection: usize,
    pub offset: usize,
}

/// It has no layers if experts are sliced.
pub struct HeldExperts {
    pub share: ExpertShare,
    pub layers: Vec<SpreadLayer>,
    pub queue: CopyQueue,
    pub work: ExpertWork,
}

impl HeldExperts {
    pub fn new(share: Option<ExpertShare>, experts: Vec<WholeExperts>) -> Self {
        let share = share.unwrap_or(ExpertShare { rank: 0, ranks: 1, spares: 0 });
        let layer = |own: WholeExperts| SpreadLayer {
            spares: Default::default(),
            placement: ExpertPlacement::new(own.count, share.ranks, share.spares),
            is_mixed: false,
            load: vec![0; own.count],
            fresh_slots: 0,
            fresh_steps: 0,
            own,
        };
        let (queue, work) = Default::default();
        Self { share, layers: experts.into_iter().map(layer).collect(), queue, work }
    }

    /// Goes on with other weights. The copies are of the old ones, but the measured load still stands.
    pub fn take_weights(&mut self, next: Vec<WholeExperts>) {
        self.layers.iter_mut().zip(next).for_each(|(layer, next)| layer.own = next);
        self.forget_copies();
    }

    pub fn forget_copies(&mut self) {
        for layer in &mut self.layers {
            layer.placement = ExpertPlacement::new(layer.own.count, self.share.ranks, self.share.spares);
            layer.is_mixed = false;
        }
        self.queue = CopyQueue::default();
    }

    pub fn work(&self) -> ExpertWork {
        let copies: usize = self.layers.iter().map(|layer| layer.placement.copies_on(self.share.rank)).sum();
        ExpertWork { copies: copies as u64, ..self.work }
    }

    /// Shares out the slots that all ranks have for a layer's experts, and counts them as its load.
    pub fn split(&mut self, layer: usize, counts: &[Vec<u64>]) -> SlotSplit {
        let layer = &mut self.layers[layer];
        let of_expert = |expert: usize| counts.iter().map(|own| own[expert]).sum::<u64>();
        let slots = Vec::from_iter((0..layer.own.count).map(of_expert));
        layer.load.iter_mut().zip(&slots).for_each(|(load, slots)| *load += slots);
        layer.fresh_slots += slots.iter().sum::<u64>();
        layer.fresh_steps += 1;
        let split = layer.placement.split(&slots);
        self.work.slots += split.totals[self.share.rank];
        self.work.busiest_slots += split.busiest();
        split
    }

    /// Gives the next layer its turn, and queues the copies that it should have. Taking one layer after each step bounds
    /// the time between two steps.
    pub fn place_next_layer(&mut self) {
        self.queue.layer = (self.queue.layer + 1) % self.layers.len();
        let layer = &mut self.layers[self.queue.layer];
        let is_measured = layer.fresh_slots >= SLOTS_TO_MEASURE * layer.own.count as u64;
        if is_measured && layer.fresh_steps >= STEPS_TO_MEASURE && !layer.is_mixed {
            self.queue.waiting = layer.placement.better_copies(&layer.load);
            layer.load.iter_mut().for_each(|load| *load /= 2);
            (layer.fresh_slots, layer.fresh_steps) = (0, 0);
        }
    }
}
