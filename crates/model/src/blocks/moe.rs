//! Implements a mixture of experts (MoE). Every rank holds its share of each expert's outputs.

use baton_kernels::{Activation, Epilogue, MatrixId, Routing, Storage, View};

use super::mlp::{Mlp, activate, projections};
use super::{ForwardPass, WriteMode};
use crate::Result;
use crate::config::{MoeConfig, SharedExpert};
use crate::loader::{ProjectionPart, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};

pub struct MoeBlock {
    router: MatrixId,
    routing: Routing,
    gate_up: Vec<MatrixId>,
    activation: Activation,
    down: Vec<MatrixId>,
    shared: Option<Mlp>,
    shared_gate: Option<MatrixId>,
    logits: ScratchBuffer,
    /// These three hold a row's choices side by side.
    projected: ScratchBuffer,
    activated: ScratchBuffer,
    outputs: ScratchBuffer,
    mixed: ScratchBuffer,
}

impl MoeBlock {
    pub fn load(loader: &mut WeightLoader, layer: &str, hidden: usize, experts: &MoeConfig) -> Result<Self> {
        let name = format!("{layer}.{}", experts.name);
        let MoeConfig { count, expert, mut routing, .. } = *experts;
        let intermediate = expert.intermediate;
        // A small error in the router picks another expert, so it is never quantized.
        let router = [ProjectionPart::whole(format!("{name}.{}", experts.router), count)];
        let router = loader.matrix(&router, hidden, Storage::Native)?;
        if let Some(bias) = experts.selection_bias {
            let bias = loader.values(&format!("{name}.{bias}"), &[count])?;
            routing.bias = Some(loader.constant(&bias)?);
        }
        let (mut gate_up, mut down) = (Vec::new(), Vec::new());
        for number in 0..count {
            let (parts, last) = projections(loader, &format!("{name}.{}.{number}", expert.name), &expert)?;
            gate_up.push(loader.matrix(&parts, hidden, loader.storage)?);
            down.push(loader.matrix(&[loader.share(last, hidden)?], intermediate, loader.storage)?);
        }
        let (mut shared, mut shared_gate) = (None, None);
        if let Some(SharedExpert { mlp, gated }) = experts.shared {
            shared = Some(Mlp::gated(loader, &name, hidden, &mlp)?);
            if gated {
                let gate = [ProjectionPart::whole(format!("{name}.{}_gate", mlp.name), 1)];
                shared_gate = Some(loader.matrix(&gate, hidden, Storage::Native)?);
            }
        }
        let (own_hidden, own_middle) = (loader.shard.share(hidden).len(), loader.shard.share(intermediate).len());
        Ok(Self {
            router,
            routing,
            gate_up,
            activation: expert.activation,
            down,
            shared,
            shared_gate,
            logits: loader.buffer(ScratchSlot::Small, count),
            projected: loader.buffer(ScratchSlot::Projected, routing.top_k * 2 * own_middle).bf16(),
            activated: loader.buffer(ScratchSlot::Activated, routing.top_k * intermediate).bf16(),
            outputs: loader.buffer(ScratchSlot::Wide, routing.top_k * own_hidden),
            mixed: loader.buffer(ScratchSlot::Mixed, own_hidden),
        })
    }

    pub fn run(&self, pass: &mut ForwardPass, input: View, mode: WriteMode, output: View) -> Result<()> {
        let (rows, top_k) = (input.rows, self.routing.top_k);
        let [projected, activated, outputs] = [self.projected, self.activated, self.outputs]
            .map(|buffer| pass.view(buffer, rows).reshape(rows * top_k, buffer.columns / top_k));
        let (logits, mixed) = (pass.view(self.logits, rows), pass.view(self.mixed, rows));

        pass.backend.matmul(input, self.router, Epilogue::STORE, logits)?;
        pass.backend.route(logits, &self.routing)?;
        pass.backend.expert_matmul(input, &self.gate_up, projected)?;
        activate(pass, projected, self.activation, activated)?;
        pass.backend.expert_matmul(activated, &self.down, outputs)?;
        pass.backend.mix_experts(outputs, mixed)?;

        if let Some(shared) = &self.shared {
            let shared_output = outputs.reshape(rows, mixed.columns);
            shared.run_own(pass, input, WriteMode::Replace, shared_output)?;
            if let Some(gate) = self.shared_gate {
                let weights = logits.reshape(rows, 1);
                pass.backend.matmul(input, gate, Epilogue::STORE, weights)?;
                pass.backend.activate(weights, Activation::Sigmoid, None, weights)?;
                pass.backend.scale_rows(weights, shared_output)?;
            }
            pass.backend.add(shared_output, 1.0, mixed)?;
        }
        let own = pass.own(output);
        match mode {
            WriteMode::Replace => pass.backend.copy(mixed, 1.0, own)?,
            WriteMode::Add(scale) => pass.backend.add(mixed, scale, own)?,
        }
        pass.gather_shares(output)
    }
}
